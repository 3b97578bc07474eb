"""Multi-head latent attention (MLA) over a cache that keeps only latents and rotary keys.

One matrix, the up projection, turns a latent into every head's key and value. Decodes and short chunks absorb
it into their queries and results, and attend to the latents themselves. That takes over three times the
arithmetic for each key, so a long chunk expands the latents instead, a bounded number at a time.
"""

from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.kv_cache.inputs import StepCache
from despina.engine.kv_cache.kinds.latent import LatentAttention
from despina.engine.layers.linear import Linear, UnpackedLinearMethod, frozen_parameter
from despina.engine.layers.transformer import scaled
from despina.engine.ops.interface import AttentionBatch, ChosenKeys, Ops, PartialAttention
from despina.engine.ops.quantized_weight import QuantizedWeight
from despina.engine.ops.reference import slots_of

KEYS_AT_ONCE = 4096  # that are expanded; with DeepSeek-V3's 128 heads they take 256 MiB


class AdaptedByHead(Protocol):
    """The wrapper of an up projection that adapters change. It adds what each row's adapter adds."""

    def adapt_heads(self, output: Tensor, x: Tensor, part: slice, is_transposed: bool = False) -> None:
        """Do so for the product of each head of `x` with that `part` of the head's outputs.

        The transposed product has no bias: one in the keys adds the same to all of a query's scores.
        """

    def adapt_as_row(self, output: Tensor, x: Tensor, row: int) -> None:
        """Do so for the whole product, with the adapter of one `row` of the step for all of `x`."""


class LatentQueries(NamedTuple):
    """A step's queries, as [tokens, heads, size], and the factor on their scores."""

    plain: Tensor  # the part that meets the keys from the up projection
    rotary: Tensor  # the rest, which has been rotated
    scale: float

    def of_rows(self, rows: slice) -> "LatentQueries":
        return LatentQueries(self.plain[rows], self.rotary[rows], self.scale)


def make_dense(layer: Linear, like: Tensor) -> None:
    """Have a loaded up projection keep its matrix as plain numbers, since no kernel multiplies it by head."""
    (matrix,) = layer.method.loaded_matrices(layer)
    if isinstance(matrix, QuantizedWeight):
        matrix = matrix.dequantize(like.dtype)
    layer.weight = frozen_parameter(matrix.to(like))
    layer.method = UnpackedLinearMethod()


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each head of `x` [tokens, heads, inputs] by its own of `matrices` [heads, inputs, outputs]."""
    output = x.new_empty((*x.shape[:2], matrices.shape[2]))
    torch.bmm(x.transpose(0, 1), matrices, out=output.transpose(0, 1))
    return output


class UpProjection:
    """The products with this rank's share of an up projection, which has no bias and has been made dense."""

    def __init__(self, layer: Any, kind: LatentAttention) -> None:
        self.kind = kind
        self._weight = layer.weight
        self._heads = layer.weight.view(-1, kind.key_size + kind.value_size, kind.latent_size)
        self._keys = slice(0, kind.key_size)
        self._values = slice(kind.key_size, None)
        self._adapted: AdaptedByHead | None = None if isinstance(layer, Linear) else layer

    def absorb(self, queries: Tensor) -> Tensor:
        """Turn `queries`, which are the step's first rows, into queries for the latents."""
        absorbed = _by_head(queries, self._heads[:, self._keys])
        if self._adapted:
            self._adapted.adapt_heads(absorbed, queries, self._keys, is_transposed=True)
        return absorbed

    def values(self, attended: Tensor) -> Tensor:
        """Turn each head's mean of the latents, for the step's first rows, into its mean of the values."""
        values = _by_head(attended, self._heads[:, self._values].mT)
        if self._adapted:
            self._adapted.adapt_heads(values, attended, self._values)
        return values

    def expand(self, latents: Tensor, row: int) -> Tensor:
        """Return each head's keys and values for `latents`, which belong to the sequence of `row`."""
        expanded = F.linear(latents, self._weight)
        if self._adapted:
            self._adapted.adapt_as_row(expanded, latents, row)
        return expanded.view(len(latents), len(self._heads), -1)


class _KeyPart(NamedTuple):
    """Those of a long chunk's keys that are expanded together."""

    slots: Tensor
    key_ends: Tensor  # of the chunk's queries, counted from the first of these keys


class _LongChunk(NamedTuple):
    rows: slice
    parts: list[_KeyPart]


def _long_chunks(batch: AttentionBatch, block_size: int) -> list[_LongChunk]:
    """Find the rows and the keys of the long chunks. The first layer does so for all."""
    if batch.memo is None:
        batch.memo = []
        row = len(batch.key_ends) - sum(map(len, batch.long_chunks))
        first_seq = batch.num_seqs - len(batch.long_chunks)
        for seq, positions in enumerate(batch.long_chunks, start=first_seq):
            rows = slice(row, row + len(positions))
            row = rows.stop
            indices = torch.arange(positions.stop, device=batch.key_ends.device)
            slots = slots_of(batch, batch.table_starts[seq], indices, block_size)
            parts = []
            for first in range(0, positions.stop, KEYS_AT_ONCE):
                parts.append(_KeyPart(slots[first : first + KEYS_AT_ONCE], batch.key_ends[rows] - first))
            batch.memo.append(_LongChunk(rows, parts))
    return batch.memo


def _attend_absorbed(ops: Ops, up: UpProjection, queries: LatentQueries, cache: StepCache) -> Tensor:
    stored_scale, _ = cache.scales
    absorbed = up.absorb(queries.plain)
    scale = queries.scale * stored_scale
    attended = ops.attend_latents(absorbed, queries.rotary, cache.pages.keys, cache.batch, scale)
    return up.values(scaled(attended, stored_scale))


def _attend_expanded(
    ops: Ops, up: UpProjection, queries: LatentQueries, cache: StepCache, chunk: _LongChunk
) -> Tensor:
    stored_scale, _ = cache.scales
    latent_size = up.kind.latent_size
    by_slot = cache.pages.keys.flatten(0, 2)
    plain, rotary, scale = queries.of_rows(chunk.rows)
    partial = PartialAttention.of_no_keys(plain, up.kind.value_size)
    for slots, key_ends in chunk.parts:
        stored = scaled(by_slot[slots].to(plain.dtype), stored_scale)
        expanded = up.expand(stored[:, :latent_size], chunk.rows.start)
        rotary_keys = stored[:, latent_size:]
        ops.attend_expanded(plain, rotary, expanded, rotary_keys, key_ends, scale, partial)
        del expanded  # before the next is made
    return partial.attended


def attend(ops: Ops, up: UpProjection, queries: LatentQueries, cache: StepCache) -> Tensor:
    """Attend a step's rows to the stored latents, and return [tokens, heads, value_size]."""
    batch = cache.batch
    if not batch.long_chunks:
        return _attend_absorbed(ops, up, queries, cache)
    chunks = _long_chunks(batch, block_size=cache.pages.keys.shape[1])
    num_tokens, num_heads, _ = queries.plain.shape
    output = queries.plain.new_empty((num_tokens, num_heads, up.kind.value_size))
    num_seqs = batch.num_seqs - len(chunks)
    if num_seqs:
        rows = slice(chunks[0].rows.start)
        short = replace(
            batch,
            query_starts=batch.query_starts[: num_seqs + 1],
            table_starts=batch.table_starts[:num_seqs],
            long_chunks=(),
        )
        output[rows] = _attend_absorbed(ops, up, queries.of_rows(rows), cache._replace(batch=short))
    for chunk in chunks:
        output[chunk.rows] = _attend_expanded(ops, up, queries, cache, chunk)
    return output


def attend_chosen(
    ops: Ops, up: UpProjection, queries: LatentQueries, cache: StepCache, chosen: ChosenKeys
) -> Tensor:
    """Attend each row to its own `chosen` latents. No two rows share them, so none is worth expanding."""
    stored_scale, _ = cache.scales
    whole = torch.cat([up.absorb(queries.plain), queries.rotary], dim=2)
    scale = queries.scale * stored_scale
    attended = ops.attend_chosen(whole, cache.pages, chosen, scale, up.kind.latent_size)
    return up.values(scaled(attended, stored_scale))
