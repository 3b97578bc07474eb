"""A tensor-parallel rank's runner. Rank 0 alone schedules, encodes and samples, then broadcasts."""

from enum import IntEnum

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from despina.engine.parallel.wire import decode_step, encode_step
from despina.engine.request import MediaItem
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.scheduler.output import SchedulerOutput
from despina.errors import DespinaError

_FRAME_BYTES = 8 << 10  # holds a decode step of some 700 requests
_LENGTH_BYTES = 8


class Signal(IntEnum):
    """What rank 0 may send in place of a step, as a length that no step has. See commands.py."""

    PREPARE_COMMAND = -1
    APPLY_COMMAND = -2


def broadcast_signal(signal: Signal) -> None:
    frame = bytearray(signal.to_bytes(_LENGTH_BYTES, "little", signed=True)).ljust(_FRAME_BYTES, b"\0")
    dist.broadcast(torch.frombuffer(frame, dtype=torch.uint8), 0)


def broadcast_step(scheduled: SchedulerOutput) -> None:
    """Broadcast `scheduled` in one frame. Only long new prompts overflow it and need a second broadcast."""
    data = encode_step(scheduled)
    message = bytearray(len(data).to_bytes(_LENGTH_BYTES, "little") + data).ljust(_FRAME_BYTES, b"\0")
    whole = torch.frombuffer(message, dtype=torch.uint8)
    dist.broadcast(whole[:_FRAME_BYTES], 0)
    if len(whole) > _FRAME_BYTES:
        dist.broadcast(whole[_FRAME_BYTES:], 0)


def _receive(num_bytes: int) -> bytes:
    dist.broadcast(buffer := torch.empty(num_bytes, dtype=torch.uint8), 0)
    return buffer.numpy().tobytes()


def receive_step() -> SchedulerOutput | Signal:
    message = _receive(_FRAME_BYTES)
    length = int.from_bytes(message[:_LENGTH_BYTES], "little", signed=True)
    if length < 0:
        return Signal(length)
    end = _LENGTH_BYTES + length
    if end > _FRAME_BYTES:
        message += _receive(end - _FRAME_BYTES)
    return decode_step(message[_LENGTH_BYTES:end])


class RankRunner(ModelRunner):
    def _encode(
        self, wanted: list[tuple[int, MediaItem]], failures: dict[int, DespinaError]
    ) -> dict[bytes, Tensor]:
        """Encode `wanted` on rank 0 and broadcast it. A failed item is zeros; rank 0 drops its request."""
        decoder = self.model.decoder
        encoded = super()._encode(wanted, failures) if self.model.shard.rank == 0 else {}
        for key, item in {item.key: item for _, item in wanted}.items():
            if key not in encoded:
                encoded[key] = self.model.like.new_zeros(len(item.positions), decoder.spec.media_size)
            encoded[key] = encoded[key].contiguous()
            dist.broadcast(encoded[key], 0)
        return encoded

    def _share_drafts(self, drafts: Tensor) -> None:
        dist.broadcast(drafts, 0)

    def _run_sampler(
        self, logits: Tensor, req_indices: np.ndarray, depths: np.ndarray, failures: dict[int, DespinaError]
    ) -> tuple[Tensor, list[Tensor]]:
        if self.model.shard.rank == 0:
            token_ids, ranking = super()._run_sampler(logits, req_indices, depths, failures)
        else:
            token_ids = logits.new_empty(len(req_indices), dtype=torch.int64)
            ranking = []
        if len(req_indices):
            dist.broadcast(token_ids, 0)
        return token_ids, ranking
