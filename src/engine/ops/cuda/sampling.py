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
# Where a row's options lie, in 32-bit words.
_WORDS = tl.constexpr(SAMPLING_OPTIONS.itemsize // 4)
_SEED, _STEP, _TEMPERATURE, _MIN_P, _TOP_P, _TOP_K = (
    tl.constexpr(offset // 4) for _, offset, *_ in (SAMPLING_OPTIONS.fields or {}).values()
)
# The low bits of a float32 that are zero if it came from this dtype. The search skips them.
_ZERO_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}


@triton.jit
def _load_logits(row: tl.tensor, columns: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.load(row + columns, mask=columns < size, other=float("-inf")).to(tl.float32)


@triton.jit
def _load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _scaled(logits: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.where(logits == top, 0.0, (logits - top) / temperature)  # also for a `top` that has overflowed


@triton.jit
def _rank_of(value: tl.tensor, ZERO_BITS: tl.constexpr) -> tl.tensor:
    """Map the float `value` to an integer that sorts in the same order."""
    bits = value.to(tl.int32, bitcast=True)
    magnitude = ((bits & 0x7FFFFFFF) >> ZERO_BITS).to(tl.int64)
    return tl.where(bits < 0, -magnitude, magnitude)


@triton.jit
def _value_of(rank: tl.tensor, ZERO_BITS: tl.constexpr) -> tl.tensor:
    magnitude = (tl.abs(rank).to(tl.int32) << ZERO_BITS).to(tl.float32, bitcast=True)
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
    low, high = _rank_of(cutoff, ZERO_BITS), _rank_of(top, ZERO_BITS) + 1
    while high - low > 1:
        stride = tl.cdiv(high - low, _PIVOTS + 1)
        pivots = tl.minimum(low + stride * (tl.arange(0, _PIVOTS) + 1), high - 1)
        thresholds = _value_of(pivots, ZERO_BITS)[:, None]
        sums = tl.zeros([_PIVOTS, _SEARCH_TILE], tl.float32)
        for first in tl.range(0, size, _SEARCH_TILE, num_stages=4):
            logits = _load_logits(row, first + tl.arange(0, _SEARCH_TILE)[None, :], size)
            weights = tl.exp((logits - top) / temperature) if BY_MASS else 1.0
            sums = tl.where(logits >= thresholds, sums + weights, sums)
        low = tl.max(tl.where(tl.sum(sums, axis=1) >= target, pivots, low), axis=0)
        high = tl.min(tl.where(pivots > low, pivots, high), axis=0)
    return tl.maximum(cutoff, _value_of(low, ZERO_BITS))


@triton.jit
def cutoff_kernel(
    bounds: tl.tensor, logits: tl.tensor, words: tl.tensor, size: tl.tensor, ZERO_BITS: tl.constexpr
) -> None:
    """Write a row's largest logit, and the least that min-p, top-k and top-p keep."""
    row, words = logits + tl.program_id(0).to(tl.int64) * size, words + tl.program_id(0) * _WORDS
    tops = tl.full([_TILE], float("-inf"), tl.float32)
    for first in tl.range(0, size, _TILE, num_stages=4):
        tops = tl.maximum(tops, _load_logits(row, first + tl.arange(0, _TILE), size))
    top = tl.max(tops, axis=0)
    cutoff, temperature = top, _load_float(words + _TEMPERATURE)
    if temperature > 0:
        min_p, top_p = _load_float(words + _MIN_P), _load_float(words + _TOP_P)
        top_k = tl.load(words + _TOP_K)
        cutoff = tl.full([], float("-inf"), tl.float32)
        if min_p > 0:
            cutoff = top + temperature * tl.log(min_p)
        if top_k < size:
            cutoff = _raise_cutoff(
                row, size, cutoff, top, temperature, top_k.to(tl.float32), False, ZERO_BITS
            )
        if top_p < 1:
            masses = tl.zeros([_TILE], tl.float32)
            for first in tl.range(0, size, _TILE, num_stages=4):
                values = _load_logits(row, first + tl.arange(0, _TILE), size)
                masses += tl.where(values >= cutoff, tl.exp((values - top) / temperature), 0.0)
            target = top_p * tl.sum(masses, axis=0)
            cutoff = _raise_cutoff(row, size, cutoff, top, temperature, target, True, ZERO_BITS)
    tl.store(bounds + 2 * tl.program_id(0), top)
    tl.store(bounds + 2 * tl.program_id(0) + 1, cutoff)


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
    rest = ((bits ^ 0xFFFFFFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-52
    series = rest * (1 + rest * (1 / 2 + rest * (1 / 3 + rest / 4)))
    return -tl.log(tl.where(rest < 1 / 32, series, -tl.log(uniform)))


@triton.jit
def draw_kernel(
    token_ids: tl.tensor, bounds: tl.tensor, logits: tl.tensor, words: tl.tensor, size: tl.tensor
) -> None:
    """Draw a group of tokens by its mass, then a token within it. A greedy row takes its first argmax."""
    row, words = logits + tl.program_id(0).to(tl.int64) * size, words + tl.program_id(0) * _WORDS
    top, cutoff = tl.load(bounds + 2 * tl.program_id(0)), tl.load(bounds + 2 * tl.program_id(0) + 1)
    is_greedy = _load_float(words + _TEMPERATURE) == 0
    temperature = tl.where(is_greedy, 1.0, _load_float(words + _TEMPERATURE))
    seed = tl.load((words + _SEED).to(tl.pointer_type(tl.uint64)))
    state = _mix(seed, tl.load((words + _STEP).to(tl.pointer_type(tl.uint64))))

    members, lanes = tl.arange(0, _GROUP_SIZE), tl.arange(0, _TILE // _GROUP_SIZE)
    best_scores, best_groups = tl.full(lanes.shape, float("-inf"), tl.float32), lanes * 0
    for first in tl.range(0, size, _TILE, num_stages=3):
        groups = lanes + first // _GROUP_SIZE
        values = _load_logits(row, groups[:, None] * _GROUP_SIZE + members[None, :], size)
        masses = tl.sum(tl.where(values >= cutoff, tl.exp(_scaled(values, top, temperature)), 0.0), axis=1)
        noisy = tl.log(tl.maximum(masses, 1e-37)) + _gumbel(state, groups + _GROUP_SIZE)
        scores = tl.where(masses > 0, tl.where(is_greedy, 0.0, noisy), float("-inf"))
        best_groups = tl.where(scores > best_scores, groups, best_groups)
        best_scores = tl.maximum(scores, best_scores)
    group = tl.min(tl.where(best_scores == tl.max(best_scores, axis=0), best_groups, size), axis=0)

    candidates = _load_logits(row, group * _GROUP_SIZE + members, size)
    noise = tl.where(is_greedy, 0.0, _gumbel(state, members))
    member = tl.argmax(
        tl.where(candidates >= cutoff, _scaled(candidates, top, temperature) + noise, float("-inf")), 0
    )
    # NaN logits must not leave the vocabulary.
    tl.store(token_ids + tl.program_id(0), tl.minimum(group * _GROUP_SIZE + member, size - 1))


def find_cutoffs(logits: Tensor, words: Tensor) -> Tensor:
    """Return float32 [rows, 2]: each row's largest logit, and the least that may be drawn.

    `words` is the rows' SAMPLING_OPTIONS, as int32.
    """
    bounds = logits.new_empty((len(logits), 2), dtype=torch.float32)
    cutoff_kernel[(len(logits),)](
        bounds, logits, words, logits.shape[1], ZERO_BITS=_ZERO_BITS[logits.dtype], num_warps=16
    )
    return bounds


def sample(logits: Tensor, options: np.ndarray, upload: Upload) -> Tensor:
    if not options["temperature"].any():
        return logits.argmax(dim=-1)
    words, token_ids = upload(options.view(np.int32)), logits.new_empty(len(logits), dtype=torch.int64)
    bounds = find_cutoffs(logits, words)
    draw_kernel[(len(logits),)](token_ids, bounds, logits, words, logits.shape[1], num_warps=16)
    return token_ids
