"""Counts the bytes that a load reads from a checkpoint and that it holds, on ranks in real processes.

It watches torch's ops, and knows nothing of the loaders. A tensor in a mapped file is one whose memory torch
does not own.
"""

import os
import weakref
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.lib.stride_tricks import as_strided
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.layers.spec import Shard
from despina.engine.models.backend import LoadOptions
from despina.engine.models.registry import load_backend, load_family
from despina.engine.models.transformers import attention_calls
from despina.engine.ops import quantized_check
from despina.engine.ops.reference import REFERENCE_OPS
from tests.support.ranks import FORKS

_TOUCH_NO_MEMORY = ("aten::set_", "aten::empty", "aten::new_empty", "aten::empty_like", "aten::empty_strided")


class Usage(NamedTuple):
    read: int  # of the files. A byte counts again each time that it is mapped anew and used
    peak: int  # of the memory that has been written, and of the mapped bytes that have been used
    held: int  # the same, once the model has been loaded, without the proof's logits


def _tensors(tree):
    leaves = tree_leaves(tree)
    return [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.numel() and not leaf.is_meta]


def _rows_used(name, args):
    """Return the rows of its first argument that an op reads."""
    if name == "aten::embedding":
        return args[1].numpy()
    if name == "aten::index_select" and args[1] == 0:
        return args[2].numpy()
    return ...


class _Meter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.read = self.peak = self.held = 0
        self._sizes = {}  # by a storage's id
        self._is_used = {}  # for each byte of a mapped one

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        name = op._schema.name
        if op.is_view or name in _TOUCH_NO_MEMORY:
            return result
        for tensor in _tensors(args):
            if not tensor.untyped_storage().resizable():
                self._use(tensor, _rows_used(name, args) if tensor is args[0] else ...)
        for tensor in _tensors(result):
            storage = tensor.untyped_storage()
            if storage.resizable() and id(storage) not in self._sizes:
                self._grow(storage, storage.nbytes())
        return result

    def _use(self, tensor, rows):
        storage = tensor.untyped_storage()
        is_used = self._is_used.setdefault(id(storage), np.zeros(storage.nbytes(), bool))
        size = tensor.itemsize
        strides = [stride * size for stride in tensor.stride()]
        view = as_strided(is_used[tensor.storage_offset() * size :], (*tensor.shape, size), (*strides, 1))
        view[rows] = True
        num_new = np.count_nonzero(is_used) - self._sizes.get(id(storage), 0)
        self.read += num_new
        self._grow(storage, num_new)

    def _grow(self, storage, num_bytes):
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = 0
            weakref.finalize(storage, self._forget, id(storage))
        self._sizes[id(storage)] += num_bytes
        self.held += num_bytes
        self.peak = max(self.peak, self.held)

    def _forget(self, key):
        self.held -= self._sizes.pop(key)
        self._is_used.pop(key, None)


def measure_load(folder, rank, num_ranks, dtype=torch.bfloat16, **settings):
    """Load a rank's share, which includes the model's own pass for the proof, and check that it passes."""
    settings = parse_settings({"model": str(folder), **settings})
    backend = load_backend(load_family(Checkpoint.open(settings)))
    options = LoadOptions(
        device=torch.device("cpu"),
        dtype=dtype,
        precision=None,
        shard=Shard(rank, num_ranks, settings.enable_expert_parallel),
        seed=0 if settings.load_format == "dummy" else None,
        choose_ops=lambda _: REFERENCE_OPS,
        wait_for_device=lambda: None,
    )
    with _Meter() as meter:
        model = backend.load(options)
        proof_bytes = model.proof.logits.nbytes if model.proof else 0
        usage = Usage(meter.read, meter.peak, meter.held - proof_bytes)
    backend.prove(model, settings.block_size, [])
    return usage


def _serve(connection, store_file, rank, num_ranks):
    os.environ |= {"HF_DEACTIVATE_ASYNC_LOAD": "1", "GLOO_SOCKET_IFNAME": "lo"}  # a meter sees one thread
    os.environ["DESPINA_OPS"] = "reference"  # nor can it see what the kernels in C read
    torch.set_num_threads(1)
    # The checks of kernels and masks take a few MB whatever the model, which would outweigh a tiny one.
    quantized_check._ROW_COUNTS = (1,)
    attention_calls._FAR = 64
    dist.init_process_group("gloo", init_method=f"file://{store_file}", rank=rank, world_size=num_ranks)
    while True:
        folder, settings = connection.recv()
        connection.send(measure_load(folder, rank, num_ranks, **settings))


@contextmanager
def measuring_ranks(store_file, num_ranks=2):
    """Yield a function that loads a folder on all the ranks, and returns each one's Usage."""
    connections = []
    processes = []

    def measure(folder, **settings):
        for connection in connections:
            connection.send((folder, settings))
        return [connection.recv() for connection in connections]

    try:
        for rank in range(num_ranks):
            ours, theirs = FORKS.Pipe()
            process = FORKS.Process(target=_serve, args=(theirs, store_file, rank, num_ranks))
            process.start()
            theirs.close()
            connections.append(ours)
            processes.append(process)
        yield measure
    finally:
        for process in processes:
            process.kill()
            process.join()
