"""The contract that each implementation of the ops keeps. `reference.py` defines the results."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
Product = Callable[[Tensor], Tensor]
# Repeats a step's work on the same memory, for at least this many of its rows.
Replay = Callable[[int], None]
Recorder = Callable[[Callable[[], None], int], Replay]  # takes the step, and its number of rows


class PagedKV(NamedTuple):
    """One layer's part of the pool. Slot `block * block_size + offset` holds one token."""

    keys: Tensor  # [blocks, block_size, kv_heads, head_size]
    values: Tensor


@dataclass
class AttentionBatch:
    """Which keys each query of a step sees. Tensors are int32.

    A query sees one range of its sequence's keys. Causal order, a sliding window, a span that attends
    both ways and cross-attention are all just different ranges. An empty range gives zeros.
    """

    query_starts: Tensor  # [seqs + 1]
    key_starts: Tensor  # [tokens]
    key_ends: Tensor  # [tokens], exclusive
    block_ids: Tensor  # the block tables of all sequences, end to end
    table_starts: Tensor  # [seqs], into block_ids
    num_decodes: int  # the sequences with a single query; they come first
    max_queries: int  # of any one sequence
    max_keys: int  # an upper bound on key_ends
    memo: Any = field(default=None, repr=False)  # what an implementation derives once for all layers

    @property
    def num_seqs(self) -> int:
        return self.table_starts.shape[0]


class NormStyle(NamedTuple):
    eps: float
    centred: bool = False  # LayerNorm, not RMSNorm
    weight_offset: float = 0.0  # Gemma scales by 1 + weight


class Norm(Protocol):
    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, style: NormStyle
    ) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum. `x` is [tokens, size] or [tokens, heads, size]."""


class Activate(Protocol):
    def __call__(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """`x` is [tokens, size], or [tokens, 2 * size] with the gate first."""


class RotateAndStore(Protocol):
    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, cos_sin: Tensor, slots: Tensor, cache: PagedKV
    ) -> Tensor:
        """Write the rotated keys and the values to `slots`, and return the rotated queries.

        The first three are [tokens, heads, head_size] views of one projection. `cos_sin` is float32
        [tokens, rotary_size]: cosines, then sines. Dimensions past `rotary_size` are not rotated.
        """


class Attend(Protocol):
    def __call__(
        self, queries: Tensor, cache: PagedKV, batch: AttentionBatch, scale: float, soft_cap: float | None
    ) -> Tensor:
        """`queries` and the result are contiguous [tokens, heads, head_size]."""


class Truncate(Protocol):
    def __call__(self, logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        """Apply top-k, then top-p, in place: the rest become -inf. Ties with the last token kept stay.

        `logits` is contiguous float32 [rows, vocabulary], and each row's largest is 0. `top_k` is int32.
        """


@dataclass(frozen=True)
class Ops:
    norm: Norm
    activate: Activate
    rotate_and_store: RotateAndStore
    attend: Attend
    truncate: Truncate
    # From a weight and a bias to their product with [tokens, size], in a faster layout; or to None.
    pack_linear: Callable[[Tensor, Tensor | None], Product | None] | None = None
    capturable: bool = False  # no op waits for the device, so a step can be a CUDA graph
    record: Recorder | None = None  # for a CPU, in place of a CUDA graph
