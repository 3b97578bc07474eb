"""Sampling in two launches, with no sort: a search for each row's cut-off, then a Gumbel-max draw.

`ops/sampling.py` defines the result, Gumbel noise included.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.engine.ops import sampling
from despina.engine.ops.interface import SAMPLING_OPTIONS, Upload

_TILE = tl.constexpr(4096)
_PIVOTS = tl.constexpr(8)
_SEARCH_TILE = tl.constexpr(2048)  # each pivot keeps a tile of sums in registers
_GROUP_SIZE = tl.constexpr(sampling.GROUP_SIZE)
# The low bits of a float32 that are zero if it came from this dtype. The search skips them.
_ZERO_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}


def _word_of(field: str) -> tl.constexpr:
    """Return where a field lies in a row's SAMPLING_OPTIONS, in 32-bit words."""
    assert SAMPLING_OPTIONS.fields is not None
    byte_offset = SAMPLING_OPTIONS.fields[field][1]
    return tl.constexpr(byte_offset // 4)


_WORDS = tl.constexpr(SAMPLING_OPTIONS.itemsize // 4)
_SEED = _word_of("seed")
_STEP = _word_of("step")
_TEMPERATURE = _word_of("temperature")
_MIN_P = _word_of("min_p")
_TOP_P = _word_of("top_p")
_TOP_K = _word_of("top_k")


@triton.jit
def _load_logits(row: tl.tensor, columns: tl.tensor, size: tl.tensor) -> tl.tensor:
    logits = tl.load(row + columns, mask=columns < size, other=float("-inf"))
    return logits.to(tl.float32)


@triton.jit
def _load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _load_uint64(word: tl.tensor) -> tl.tensor:
    return tl.load(word.to(tl.pointer_type(tl.uint64)))


@triton.jit
def _scaled(logits: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Shift and divide `logits` for the softmax. The largest gives 0, even if it has overflowed."""
    is_top = logits == top
    return tl.where(is_top, 0.0, (logits - top) / temperature)


@triton.jit
def _rank_of(value: tl.tensor, ZERO_BITS: tl.constexpr) -> tl.tensor:
    """Map the float `value` to an integer that sorts in the same order."""
    bits = value.to(tl.int32, bitcast=True)
    magnitude = ((bits & 0x7FFFFFFF) >> ZERO_BITS).to(tl.int64)
    return tl.where(bits < 0, -magnitude, magnitude)


@triton.jit
def _value_of(rank: tl.tensor, ZERO_BITS: tl.constexpr) -> tl.tensor:
    """Undo `_rank_of`."""
    bits = tl.abs(rank).to(tl.int32) << ZERO_BITS
    magnitude = bits.to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)


@triton.jit
def _raise_cutoff(
    row: tl.tensor,
    size: tl.tensor,
    cutoff: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    target: tl.tensor,
    BY_MASS: tl.constexpr,
    ZERO_BITS: tl.constexpr,
) -> tl.tensor:
    """Find the highest cut-off that keeps `target` tokens, or that much mass. A pass tries eight pivots."""
    low = _rank_of(cutoff, ZERO_BITS)
    high = _rank_of(top, ZERO_BITS) + 1
    while high - low > 1:
        stride = tl.cdiv(high - low, _PIVOTS + 1)
        distances = stride * (tl.arange(0, _PIVOTS) + 1)
        pivots = tl.minimum(low + distances, high - 1)
        thresholds = _value_of(pivots, ZERO_BITS)[:, None]
        sums = tl.zeros([_PIVOTS, _SEARCH_TILE], tl.float32)
        for first in tl.range(0, size, _SEARCH_TILE, num_stages=4):
            columns = first + tl.arange(0, _SEARCH_TILE)[None, :]
            logits = _load_logits(row, columns, size)
            weights = tl.exp((logits - top) / temperature) if BY_MASS else 1.0
            sums = tl.where(logits >= thresholds, sums + weights, sums)
        keeps_enough = tl.sum(sums, axis=1) >= target
        low = tl.max(tl.where(keeps_enough, pivots, low), axis=0)
        higher_pivots = tl.where(pivots > low, pivots, high)
        high = tl.min(higher_pivots, axis=0)
    return tl.maximum(cutoff, _value_of(low, ZERO_BITS))


@triton.jit
def cutoff_kernel(
    bounds: tl.tensor, logits: tl.tensor, words: tl.tensor, size: tl.tensor, ZERO_BITS: tl.constexpr
) -> None:
    """Write a row's largest logit, and the least that min-p, top-k and top-p keep."""
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * size
    words += index * _WORDS
    tops = tl.full([_TILE], float("-inf"), tl.float32)
    for first in tl.range(0, size, _TILE, num_stages=4):
        values = _load_logits(row, first + tl.arange(0, _TILE), size)
        tops = tl.maximum(tops, values)
    top = tl.max(tops, axis=0)

    cutoff = top  # a greedy row keeps only its largest
    temperature = _load_float(words + _TEMPERATURE)
    if temperature > 0:
        min_p = _load_float(words + _MIN_P)
        top_p = _load_float(words + _TOP_P)
        top_k = tl.load(words + _TOP_K)
        cutoff = tl.full([], float("-inf"), tl.float32)
        if min_p > 0:
            cutoff = top + temperature * tl.log(min_p)
        if top_k < size:
            count = top_k.to(tl.float32)
            cutoff = _raise_cutoff(
                row=row,
                size=size,
                cutoff=cutoff,
                top=top,
                temperature=temperature,
                target=count,
                BY_MASS=False,
                ZERO_BITS=ZERO_BITS,
            )
        if top_p < 1:
            masses = tl.zeros([_TILE], tl.float32)
            for first in tl.range(0, size, _TILE, num_stages=4):
                values = _load_logits(row, first + tl.arange(0, _TILE), size)
                is_kept = values >= cutoff
                weights = tl.exp((values - top) / temperature)
                masses += tl.where(is_kept, weights, 0.0)
            mass = top_p * tl.sum(masses, axis=0)
            cutoff = _raise_cutoff(
                row=row,
                size=size,
                cutoff=cutoff,
                top=top,
                temperature=temperature,
                target=mass,
                BY_MASS=True,
                ZERO_BITS=ZERO_BITS,
            )
    bounds += 2 * index
    tl.store(bounds, top)
    tl.store(bounds + 1, cutoff)


@triton.jit
def _mix(x: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """Return output number `counter` of the SplitMix64 generator seeded with `x`."""
    x = x + (counter.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _gumbel(state: tl.tensor, counters: tl.tensor) -> tl.tensor:
    """Compute -log(-log(u)) without float64, which most GPUs do slowly."""
    bits = _mix(state, counters) >> 12
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-52
    # Near 1, where the noise is largest, float32 holds 1 - u but not u.
    flipped = bits ^ 0xFFFFFFFFFFFFF
    rest = (flipped.to(tl.float32) + 0.5) * 2.0**-52
    tail = 1 / 2 + rest * (1 / 3 + rest / 4)
    series = rest * (1 + rest * tail)  # of -log(1 - rest)
    is_near_one = rest < 1 / 32
    exponential = tl.where(is_near_one, series, -tl.log(uniform))
    return -tl.log(exponential)


@triton.jit
def draw_kernel(
    token_ids: tl.tensor, bounds: tl.tensor, logits: tl.tensor, words: tl.tensor, size: tl.tensor
) -> None:
    """Draw a group of tokens by its mass, then a token within it. A greedy row takes its first argmax."""
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * size
    words += index * _WORDS
    bounds += 2 * index
    top = tl.load(bounds)
    cutoff = tl.load(bounds + 1)
    temperature = _load_float(words + _TEMPERATURE)
    is_greedy = temperature == 0
    temperature = tl.where(is_greedy, 1.0, temperature)
    seed = _load_uint64(words + _SEED)
    step = _load_uint64(words + _STEP)
    state = _mix(seed, step)

    # Draw the group. A tile has several groups, and each lane keeps the best of those that it has seen.
    members = tl.arange(0, _GROUP_SIZE)
    lanes = tl.arange(0, _TILE // _GROUP_SIZE)
    best_scores = tl.full(lanes.shape, float("-inf"), tl.float32)
    best_groups = lanes * 0
    for first in tl.range(0, size, _TILE, num_stages=3):
        groups = lanes + first // _GROUP_SIZE
        columns = groups[:, None] * _GROUP_SIZE + members[None, :]
        values = _load_logits(row, columns, size)
        is_kept = values >= cutoff
        weights = tl.exp(_scaled(values, top, temperature))
        masses = tl.sum(tl.where(is_kept, weights, 0.0), axis=1)
        log_masses = tl.log(tl.maximum(masses, 1e-37))
        noisy = log_masses + _gumbel(state, groups + _GROUP_SIZE)
        has_mass = masses > 0
        scores = tl.where(is_greedy, 0.0, noisy)
        scores = tl.where(has_mass, scores, float("-inf"))
        best_groups = tl.where(scores > best_scores, groups, best_groups)
        best_scores = tl.maximum(scores, best_scores)
    is_best = best_scores == tl.max(best_scores, axis=0)
    group = tl.min(tl.where(is_best, best_groups, size), axis=0)

    # Draw a token within it.
    first_token = group * _GROUP_SIZE
    candidates = _load_logits(row, first_token + members, size)
    noise = tl.where(is_greedy, 0.0, _gumbel(state, members))
    is_candidate = candidates >= cutoff
    member_scores = _scaled(candidates, top, temperature) + noise
    member_scores = tl.where(is_candidate, member_scores, float("-inf"))
    member = tl.argmax(member_scores, 0)
    token_ids += index
    token_id = tl.minimum(first_token + member, size - 1)  # NaN logits must not leave the vocabulary
    tl.store(token_ids, token_id)


def find_cutoffs(logits: Tensor, words: Tensor) -> Tensor:
    """Return float32 [rows, 2]: each row's largest logit, and the least that may be drawn.

    `words` is the rows' SAMPLING_OPTIONS, as int32.
    """
    num_rows, vocab_size = logits.shape
    bounds = logits.new_empty((num_rows, 2), dtype=torch.float32)
    zero_bits = _ZERO_BITS[logits.dtype]
    grid = (num_rows,)
    cutoff_kernel[grid](bounds, logits, words, vocab_size, ZERO_BITS=zero_bits, num_warps=16)
    return bounds


def sample(logits: Tensor, options: np.ndarray, upload: Upload) -> Tensor:
    """Choose a token for each row. If all rows are greedy, an argmax is enough."""
    if not options["temperature"].any():
        return logits.argmax(dim=-1)
    num_rows, vocab_size = logits.shape
    words = upload(options.view(np.int32))
    token_ids = logits.new_empty(num_rows, dtype=torch.int64)
    bounds = find_cutoffs(logits, words)
    grid = (num_rows,)
    draw_kernel[grid](token_ids, bounds, logits, words, vocab_size, num_warps=16)
    return token_ids
