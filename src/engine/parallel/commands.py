"""Carries out a command on every rank or on none, while the steps go on.

A command has two halves. Each rank prepares it on a thread of its own, which may be slow and may fail, and
changes nothing. If all have succeeded, they apply it between the same two steps, which is quick and certain.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

import msgspec
import numpy as np
import torch
import torch.distributed as dist

from despina.engine.parallel.group import JOIN_TIMEOUT
from despina.engine.parallel.rank_runner import Signal, broadcast_signal
from despina.engine.runner.commands import AddAdapter, Command, RemoveAdapter
from despina.engine.runner.model_runner import ModelRunner
from despina.errors import DespinaError, describe

logger = logging.getLogger(__name__)

_REFUSAL_BYTES = 4096


def _broadcast(array: np.ndarray, group: Any) -> None:
    if array.size:
        dist.broadcast(torch.from_numpy(array), 0, group)


def _send_command(command: Command, group: Any) -> None:
    """Send `command` as MessagePack with its arrays' sizes, and then the arrays from where they lie."""
    arrays = []

    def set_aside(array: np.ndarray) -> int:
        arrays.append(array)
        return array.size

    header = bytearray(msgspec.msgpack.encode(command, enc_hook=set_aside))
    header_size = np.array([len(header)], np.int64)
    _broadcast(header_size, group)
    _broadcast(np.frombuffer(header, np.uint8), group)
    for array in arrays:
        _broadcast(array, group)


def _receive_command(group: Any) -> Command:
    def receive_bytes(_: type, size: int) -> np.ndarray:
        array = np.empty(size, np.uint8)
        _broadcast(array, group)
        return array

    header_size = np.zeros(1, np.int64)
    _broadcast(header_size, group)
    header = receive_bytes(np.ndarray, int(header_size[0]))
    command: Command = msgspec.msgpack.decode(header.data, type=Command, dec_hook=receive_bytes)
    return command


def _first_refusal(own: str, group: Any) -> str:
    """Return the refusal of the first rank that has one. Every rank gets the same."""
    encoded = own.encode(errors="replace")[:_REFUSAL_BYTES]
    padded = bytearray(encoded).ljust(_REFUSAL_BYTES, b"\0")
    sent = torch.frombuffer(padded, dtype=torch.uint8)
    num_ranks = dist.get_world_size(group)
    gathered = [torch.empty_like(sent) for _ in range(num_ranks)]
    dist.all_gather(gathered, sent, group)
    for row in gathered:
        refusal = row.numpy().tobytes().rstrip(b"\0")
        if refusal:
            return refusal.decode(errors="replace")
    return ""


class CommandRunner:
    """One rank's part in commands. Call its methods between steps, on the thread that runs them."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._shard = runner.model.shard
        self._thread = ThreadPoolExecutor(1, "despina-commands")
        self._prepared: SimpleQueue[Callable[[], None]] = SimpleQueue()  # in the order of their commands
        self._group: Any = None  # apart from the steps' group, so that a large command holds up no step

    def prepare(self, command: Command | None = None) -> Future[str]:
        """Start to prepare `command`, which only rank 0 gives. The result is the refusal, or empty."""
        self._tell_ranks(Signal.PREPARE_COMMAND)
        if self._shard.num_ranks > 1 and self._group is None:
            self._group = dist.new_group(backend="gloo", timeout=JOIN_TIMEOUT)
        return self._thread.submit(self._prepare, command)

    def apply(self) -> None:
        """Apply the oldest command that was prepared without a refusal."""
        self._tell_ranks(Signal.APPLY_COMMAND)
        change = self._prepared.get()
        change()

    def follow(self, signal: Signal) -> None:
        """On a further rank, do what rank 0 is doing."""
        if signal is Signal.PREPARE_COMMAND:
            self.prepare()
        else:
            self.apply()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _tell_ranks(self, signal: Signal) -> None:
        if self._shard.num_ranks > 1 and self._shard.rank == 0:
            broadcast_signal(signal)

    def _prepare(self, command: Command | None) -> str:
        if command is None:
            command = _receive_command(self._group)
        elif self._group:
            _send_command(command, self._group)
        refusal = ""
        try:
            change = self._change_for(command)
        except Exception as error:
            refusal = describe(error)
            if not isinstance(error, DespinaError):
                logger.exception("A command failed")
        if self._group:
            refusal = _first_refusal(refusal, self._group)
        if not refusal:
            self._prepared.put(change)
        return refusal

    def _change_for(self, command: Command) -> Callable[[], None]:
        """Do the slow half of `command`, and return the quick half."""
        device = self._runner.model.device
        if device.type == "cuda":  # or pinning memory on this thread would open GPU 0
            torch.cuda.set_device(device)
        adapters = self._runner.adapters
        assert adapters is not None
        match command:
            case AddAdapter(number, name, folder, files):
                adapter = adapters.prepare(name, folder, files)
                return partial(adapters.add, number, adapter)
            case RemoveAdapter(number):
                return partial(adapters.remove, number)
