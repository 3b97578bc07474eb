"""Random inputs for one step's attention, and the numbers that it must give."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu.timing import DEVICE, DTYPE
from despina.engine.ops.interface import PagedKV

BLOCK_SIZE = 16
_MAX_CHECKED_QUERIES = 32  # of each sequence
_TOLERANCE = 0.02  # bfloat16 itself is off by about 0.004


class Heads(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_size: int


def integers(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def starts_of(counts: list[int]) -> Tensor:
    return integers([0, *accumulate(counts)])


class AttentionInputs:
    """Causal attention for `sequences` of (queries, keys), whose queries are their last tokens.

    Blocks lie in random order. Calls take `num_layers` caches in turn, as a step's layers do, so that
    none finds its keys still in the L2 cache.
    """

    def __init__(self, sequences: list[tuple[int, int]], heads: Heads, num_layers: int) -> None:
        self.sequences, self.heads, self.scale = sequences, heads, heads.head_size**-0.5
        self.query_counts = [num_queries for num_queries, _ in sequences]
        self.key_counts = [num_keys for _, num_keys in sequences]
        widths = [-(-num_keys // BLOCK_SIZE) for num_keys in self.key_counts]
        self.tables = torch.randperm(sum(widths)).to(DEVICE, torch.int32).split(widths)
        like = {"device": DEVICE, "dtype": DTYPE}
        shape = (2, sum(widths), BLOCK_SIZE, heads.num_kv_heads, heads.head_size)
        self.layers = [PagedKV(*torch.randn(shape, **like)) for _ in range(num_layers)]
        self.queries = torch.randn(sum(self.query_counts), heads.num_heads, heads.head_size, **like)

    @property
    def kv_bytes(self) -> int:
        """The bytes of keys and values that one call has to read."""
        return 2 * sum(self.key_counts) * self.heads.num_kv_heads * self.heads.head_size * DTYPE.itemsize

    @property
    def num_operations(self) -> int:
        """Count both products, over the pairs of a query and a key that it sees."""
        pairs = sum(queries * keys - queries * (queries - 1) // 2 for queries, keys in self.sequences)
        return 4 * pairs * self.heads.num_heads * self.heads.head_size

    def contiguous(self, paged: Tensor) -> Tensor:
        """Gather one layer's keys or values into [tokens, kv_heads, head_size], sequence after sequence."""
        tables = zip(self.tables, self.key_counts, strict=True)
        return torch.cat([paged[table.long()].flatten(0, 1)[:count] for table, count in tables])

    def check(self, output: Tensor) -> None:
        """Raise unless `output` is the first layer's attention, by a float32 computation of some queries."""
        keys, values = (self.contiguous(paged).split(self.key_counts) for paged in self.layers[0])
        queries, outputs = self.queries.split(self.query_counts), output.split(self.query_counts)
        for query, key, value, actual in zip(queries, keys, values, outputs, strict=True):
            rows = torch.arange(len(query) - 1, -1, -(1 + len(query) // _MAX_CHECKED_QUERIES), device=DEVICE)
            grouped = query[rows].float().unflatten(1, (self.heads.num_kv_heads, -1))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, key.float()) * self.scale
            is_later = torch.arange(len(key), device=DEVICE) > (len(key) - len(query) + rows)[:, None]
            weights = scores.masked_fill(is_later, -torch.inf).softmax(dim=-1)
            expected = torch.einsum("hgqk,khd->qhgd", weights, value.float()).flatten(1, 2)
            require_close(actual[rows], expected, "float32 attention")


def require_close(actual: Tensor, expected: Tensor, source: str) -> None:
    """Compare [tokens, heads, head_size] outputs by each token's relative error: long contexts' are tiny."""
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    error = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    if not error < _TOLERANCE:
        raise ValueError(f"the output differs from {source} by {error:.1%}")
