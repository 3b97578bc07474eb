"""The CPU's attention gives a query the same bits in any batch, on each instruction set that can run here."""

import ctypes
import platform
import random
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from despina.engine.layers.tower import BLOCK_SIZE, TowerLayout
from despina.engine.ops import reference
from despina.engine.ops.cpu import compiler, native
from despina.engine.ops.cpu.bindings import Kernels
from despina.engine.ops.interface import AttentionBatch, KeyRanges, PagedKV, RelativeBias
from tests.engine.ops.test_processors import BUILDS, FLAGS

IS_X86 = platform.machine() == "x86_64"
# Attention multiplies no bytes, and where there is real AMX, the native build uses it.
RUNNABLE_BUILDS = [name for name, (_, needs) in BUILDS.items() if IS_X86 and needs <= FLAGS]
OTHER_BUILDS = [name for name in RUNNABLE_BUILDS if "vnni" not in name and name != "amx"]
STORAGES = [torch.float32, torch.bfloat16, torch.float8_e4m3fn]


class AttentionKernels(Kernels):
    """The functions of a library that has only attention."""

    def _function(self, name, signature):
        if hasattr(self.library, name):
            return super()._function(name, signature)
        return None


@pytest.fixture(scope="module", params=["native", *OTHER_BUILDS])
def build(request, tmp_path_factory):
    """Make the native ops attend with this build's kernels."""
    if request.param == "native":
        yield
        return
    options, _ = BUILDS[request.param]
    switch = tmp_path_factory.mktemp("attention") / "switch.c"
    switch.write_text("int has_amx = 1;")
    sources = [source for source in compiler._SOURCES if source.name.endswith(("attention.c", ".h"))]
    emulation = [option for option in options if option.endswith(".h")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "_COMMAND", (*compiler._COMMAND, *options))
        library = compiler.load_library([*sources, switch, *map(Path, emulation)])
        patch.setattr(native, "_kernels", AttentionKernels(library))
        yield
    if emulation:
        assert ctypes.c_long.in_dll(library, "num_amx_products").value > 0


@pytest.fixture(autouse=True)
def restored_threads():
    num_threads = torch.get_num_threads()
    yield
    torch.set_num_threads(num_threads)


@dataclass
class Layer:
    num_kv_heads: int
    num_heads: int
    head_size: int
    storage: torch.dtype
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None
    bias_table: torch.Tensor | None = None


@dataclass
class Text:
    queries: torch.Tensor
    keys_and_values: torch.Tensor  # [2, tokens, kv_heads, head_size]
    starts: np.ndarray
    ends: np.ndarray


@dataclass
class Chunk:
    text: Text
    tokens: slice


def random_layer(rng, storage, is_wide):
    num_kv_heads = rng.choice([1, 2, 3])
    num_heads = num_kv_heads * rng.choice([1, 1, 3, 4, 7])
    head_size = rng.choice([7, 24, 40, 64, 64, 72, 96, 128])
    if is_wide:  # a slot exceeds a page of memory, and so the kernel fetches several heads together
        head_size = 64
        num_heads = num_kv_heads = 4096 // (head_size * storage.itemsize) + 1
    layer = Layer(num_kv_heads, num_heads, head_size, storage)
    if rng.random() < 0.3:
        layer.soft_cap = 5.0
    if rng.random() < 0.3:
        layer.sinks = 4 * torch.randn(num_heads)
    if rng.random() < 0.3:
        layer.bias_table = 2 * torch.randn(num_heads, 2 * rng.choice([3, 40]) + 1)
    return layer


def random_ranges(rng, length):
    """Return the starts and the ends of each token's keys, for one of the kinds of attention."""
    positions = np.arange(length)
    size = rng.choice([5, 70])
    causal_ends = positions + 1
    window_starts = np.maximum(causal_ends - size, 0)
    any_bounds = np.sort(np.array([rng.choices(range(length + 1), k=2) for _ in positions]))
    kinds = {
        "causal": (0 * positions, causal_ends),
        "window": (window_starts, causal_ends),
        "chunked": (positions - positions % size, causal_ends),
        "bidirectional": (0 * positions, np.full(length, length)),
        "local": (window_starts, np.minimum(positions + size, length)),
        "any": (any_bounds[:, 0], any_bounds[:, 1]),
    }
    return rng.choice(list(kinds.values()))


def random_text(rng, layer):
    length = rng.choice([rng.randint(1, 40), rng.randint(65, 200)])
    queries = 3 * torch.randn(length, layer.num_heads, layer.head_size)
    keys_and_values = torch.randn(2, length, layer.num_kv_heads, layer.head_size)
    # Keys that grow make later tiles raise a softmax's top.
    keys_and_values[0] *= torch.linspace(0.3, 1.5, length)[:, None, None]
    return Text(queries.bfloat16().float(), keys_and_values, *random_ranges(rng, length))


def random_chunks(rng, text):
    length = len(text.queries)
    bounds = [0]
    while bounds[-1] < length:
        bounds.append(min(bounds[-1] + rng.choice([1, 1, 1, 2, 3, 8, 17, 70]), length))
    return [Chunk(text, slice(start, end)) for start, end in pairwise(bounds)]


def attend_chunks(attend, layer, chunks, block_size):
    """Attend the chunks as one batch. The pool holds NaN in each slot that its chunk does not reach."""
    width = max(len(chunk.text.queries) for chunk in chunks) // block_size + 1
    tables = torch.randperm(len(chunks) * width).view(len(chunks), width)
    pool = torch.full((2, tables.numel(), block_size, layer.num_kv_heads, layer.head_size), torch.nan)
    starts = [chunk.text.starts[chunk.tokens] for chunk in chunks]
    ends = [chunk.text.ends[chunk.tokens] for chunk in chunks]
    for chunk, table, own_starts, own_ends in zip(chunks, tables, starts, ends, strict=True):
        keys = torch.arange(own_starts.min(), own_ends.max())
        pool[:, table[keys // block_size], keys % block_size] = chunk.text.keys_and_values[:, keys]
    counts = [len(own_starts) for own_starts in starts]
    ranges = KeyRanges(
        query_starts=np.cumsum([0, *counts]),
        key_starts=np.concatenate(starts),
        key_ends=np.concatenate(ends),
        table_starts=np.arange(len(chunks)) * width,
    )
    batch = AttentionBatch.from_host(ranges, tables.flatten().numpy(), None, torch.from_numpy)
    bias = None
    if layer.bias_table is not None:
        positions = [torch.arange(chunk.tokens.start, chunk.tokens.stop) for chunk in chunks]
        bias = RelativeBias(layer.bias_table, torch.cat(positions).int())
    queries = torch.cat([chunk.text.queries[chunk.tokens] for chunk in chunks])
    cache = PagedKV(*pool.to(layer.storage))
    output = attend(queries, cache, batch, layer.head_size**-0.5, layer.soft_cap, layer.sinks, bias=bias)
    return output.split(counts)


def have_same_bits(first, second):
    return torch.equal(first.view(torch.int32), second.view(torch.int32))


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_a_query_has_the_same_bits_in_any_chunk_and_batch(build, storage):
    tolerance = 0.015 if storage == torch.bfloat16 else 3e-5
    for seed in range(12):
        rng = random.Random(f"{storage} {seed}")
        torch.manual_seed(seed)
        layer = random_layer(rng, storage, is_wide=seed == 0 and storage.itemsize > 1)
        chunks = []
        alone = {}
        torch.set_num_threads(1)
        for _ in range(2):
            text = random_text(rng, layer)
            whole = [Chunk(text, slice(0, len(text.queries)))]
            [alone[id(text)]] = attend_chunks(native.attend, layer, whole, block_size=16)
            [expected] = attend_chunks(reference.attend, layer, whole, block_size=16)
            torch.testing.assert_close(alone[id(text)], expected, atol=tolerance, rtol=0)
            chunks += random_chunks(rng, text)
        rng.shuffle(chunks)
        while chunks:
            batch = [chunks.pop() for _ in range(min(rng.choice([1, 2, 13]), len(chunks)))]
            batch.sort(key=lambda chunk: chunk.tokens.stop - chunk.tokens.start)
            torch.set_num_threads(rng.choice([1, 1, 2, 3]))
            results = attend_chunks(native.attend, layer, batch, block_size=rng.choice([1, 5, 16]))
            torch.set_num_threads(1)
            for chunk, result in zip(batch, results, strict=True):
                assert have_same_bits(result, alone[id(chunk.text)][chunk.tokens]), (seed, chunk.tokens)


def tower_batch(lengths):
    inputs = TowerLayout(np.array(lengths)).attention_inputs(None, torch.from_numpy)
    return inputs.groups[0].batch


def attend_from_pool(projected, lengths, storage):
    queries, keys, values = projected.unbind(1)
    num_blocks = len(projected) // BLOCK_SIZE + 1
    pool = torch.full((2, num_blocks * BLOCK_SIZE, *keys.shape[1:]), torch.nan)
    pool[:, : len(projected)] = torch.stack([keys, values])
    cache = PagedKV(*pool.unflatten(1, (num_blocks, BLOCK_SIZE)).to(storage))
    return native.attend(queries.contiguous(), cache, tower_batch(lengths), 0.3, None)


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_an_image_has_the_same_bits_wherever_it_lies_in_a_batch(build, storage):
    torch.manual_seed(0)
    lengths = [1, 37, 150, 1, 81]
    projected = 2 * torch.randn(sum(lengths), 3, 2, 40)
    images = projected.split(lengths)
    alone = torch.cat([attend_from_pool(image, [len(image)], storage) for image in images])
    assert have_same_bits(attend_from_pool(projected, lengths, storage), alone)
    if storage == torch.float32:
        in_place = native.attend_in_place(*projected.unbind(1), BLOCK_SIZE, tower_batch(lengths), 0.3)
        assert have_same_bits(in_place, alone)
