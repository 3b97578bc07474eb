"""The interface that each implementation of the ops follows. `reference.py` defines the results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.quantized_weight import QuantizedWeight

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2"]
Product = Callable[[Tensor], Tensor]
UnpackedProduct = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # takes what `F.linear` takes
# Makes `cos_sin` in one call, from positions [tokens], float32 frequencies and their amplitude.
RotaryTable = Callable[[Tensor, Tensor, float], Tensor]
Upload = Callable[[np.ndarray], Tensor]  # copies an array to the device, without waiting for it
# Repeats a step's work on the same memory, for at least this many of its rows.
Replay = Callable[[int], None]
Recorder = Callable[[Callable[[], None], int], Replay]  # takes the step, and its number of rows

# A chunk with more tokens is long. Long chunks come last in a step, and no graph has room for one.
MAX_SHORT_CHUNK = 512
# With more rows, a GPU's quantised product may go to another library's kernel.
MANY_ROWS = 256
# The scores that an indexer keeps at once on a GPU: 256 MiB. A step with more takes its queries in turns.
MAX_INDEX_SCORES = 1 << 26

# One row's sampling parameters. The GPU kernels read it as eight 32-bit words.
SAMPLING_OPTIONS = np.dtype(
    [
        ("seed", np.int64),
        ("step", np.int64),  # how many tokens the request has generated
        ("temperature", np.float32),  # 0 is greedy
        ("min_p", np.float32),
        ("top_p", np.float32),
        ("top_k", np.int32),  # from 1 to the size of the vocabulary, unless all rows are greedy
    ]
)


class PagedKV(NamedTuple):
    """One layer's part of the KV pool. Slot `block * block_size + offset` holds one token."""

    keys: Tensor  # [blocks, block_size, kv_heads, head_size], in the model's dtype or in FP8
    values: Tensor


class KeyRanges(NamedTuple):
    """The host's copy of an AttentionBatch's arrays of the same names."""

    query_starts: np.ndarray
    key_starts: np.ndarray
    key_ends: np.ndarray
    table_starts: np.ndarray


class AttentionPlan(NamedTuple):
    """How a kernel divides one step's attention among its programs. All layers share it."""

    work: Tensor
    launch: Any  # the kernel's grids and buffer sizes, which a CUDA graph fixes


class AttentionPlanner(Protocol):
    """Makes the plans of an implementation whose attention kernel needs them."""

    def plan(self, ranges: KeyRanges, upload: Upload) -> AttentionPlan:
        """Divide the attention over one step's `ranges` among the kernel's programs."""

    def narrow(self, plan: AttentionPlan, key_starts: Tensor, key_ends: Tensor) -> None:
        """Fit `plan` to the true ranges, on the device. They lie within those that it was made for."""

    def reserve(self, max_tokens: int, max_queries: int, are_whole: bool = False) -> AttentionPlan:
        """Allocate an empty plan for a CUDA graph. Any step within these bounds can upload its work to it.

        If the sequences `are_whole`, each has no keys but those of its queries.
        """


@dataclass
class AttentionBatch:
    """Which keys each query of a step sees. Tensors are int32.

    A query sees one range of its sequence's keys. Causal order, a sliding window, a bidirectional
    span and cross-attention are all just different ranges. An empty range gives zeros.
    """

    query_starts: Tensor  # [seqs + 1]
    key_starts: Tensor  # [tokens]
    key_ends: Tensor  # [tokens], exclusive
    block_ids: Tensor  # the block tables of all sequences, concatenated
    table_starts: Tensor  # [seqs], into block_ids
    num_decodes: int  # the sequences with a single query; they come first
    max_queries: int  # of any one sequence
    max_keys: int  # an upper bound on key_ends
    plan: AttentionPlan | None = None  # for the ops that have a planner
    long_chunks: tuple[range, ...] = ()  # the positions of the last sequences, as in StepBounds
    # Each sequence is here in full, as in an encoder, and its keys begin at its first query's `key_starts`.
    # Otherwise they begin at 0. A CPU counts its tiles from there, so that a sequence's place changes no bit.
    are_whole: bool = False
    memo: Any = field(default=None, repr=False)  # what an implementation derives once for all layers

    @classmethod
    def from_host(
        cls, ranges: KeyRanges, block_ids: np.ndarray, planner: AttentionPlanner | None, upload: Upload
    ) -> "AttentionBatch":
        """Upload `ranges` and `block_ids`, and plan their work."""

        def uploaded(array: np.ndarray) -> Tensor:
            return upload(array.astype(np.int32))

        counts = np.diff(ranges.query_starts)
        is_leading_decode = np.cumprod(counts == 1)
        return cls(
            query_starts=uploaded(ranges.query_starts),
            key_starts=uploaded(ranges.key_starts),
            key_ends=uploaded(ranges.key_ends),
            block_ids=uploaded(block_ids),
            table_starts=uploaded(ranges.table_starts),
            num_decodes=int(is_leading_decode.sum()),
            max_queries=int(counts.max()),
            max_keys=int(ranges.key_ends.max()),
            plan=planner.plan(ranges, upload) if planner else None,
        )

    @property
    def num_seqs(self) -> int:
        return self.table_starts.shape[0]


class LatentShape(NamedTuple):
    """The widths in latent attention. A row of its pool is a latent and then a rotary key."""

    latent_size: int
    rotary_size: int
    key_size: int  # of the part of a head's key that comes from the latent
    value_size: int


class PartialAttention(NamedTuple):
    """Attention over the keys so far, to which further keys can be added. Both are contiguous float32."""

    attended: Tensor  # [queries, heads, value_size]
    log_sums: Tensor  # [queries, heads]: the logarithm of each softmax's denominator

    @classmethod
    def of_no_keys(cls, queries: Tensor, value_size: int) -> "PartialAttention":
        """Start one. Its logarithms are finite, so that a query without keys needs no case of its own."""
        num_queries, num_heads, _ = queries.shape
        attended = queries.new_zeros((num_queries, num_heads, value_size), dtype=torch.float32)
        return cls(attended, attended.new_full((num_queries, num_heads), -1e30))


class NormStyle(NamedTuple):
    """What tells one model's norms from another's."""

    eps: float
    centred: bool = False  # LayerNorm, not RMSNorm
    weight_offset: float = 0.0  # Gemma scales by 1 + weight


class HeadNorms(NamedTuple):
    """The weights [head_size] of an RMSNorm on each head. A projection without weights has no norm."""

    query: Tensor | None = None
    key: Tensor | None = None
    value: Tensor | None = None
    style: NormStyle = NormStyle(0.0)


NO_NORMS = HeadNorms()


class Sandwich(NamedTuple):
    """The weights [size] of the RMSNorms between one block of a layer and the next."""

    after: Tensor  # on the block's output
    before: tuple[Tensor, ...]  # on the new residual: one for each reader of it, and at most three
    eps: float
    scale: Tensor | None = None  # [1]: it multiplies the new residual
    branches: tuple[Tensor, ...] = ()  # for a block of two branches: on each, before they are added


class Router(NamedTuple):
    """How a mixture of experts (MoE) chooses each token's experts, and weighs them."""

    num_experts: int
    top_k: int
    renormalises: bool = True  # so that the chosen scores add up to `scale`
    is_sigmoid: bool = False  # else softmax
    num_groups: int = 1  # grouped top-k: only the `top_groups` with the best pairs of experts compete
    top_groups: int = 1
    scale: float = 1.0
    scales_experts: bool = False  # each expert has a learned factor on its score
    has_shared: bool = False  # every token also passes one more expert, whose score is its logit's sigmoid

    @property
    def num_chosen(self) -> int:
        return self.top_k + self.has_shared


class Gate(NamedTuple):
    """What an expert or an MLP does between its two products."""

    activation: Activation
    gated: bool = True
    limit: float = math.inf  # clamps the gate from above, and the other half from both sides
    up_offset: float = 0.0  # added to the other half
    has_bias: bool = False  # in both products


class ExpertWeights(NamedTuple):
    """One projection of all the experts on this rank. Its sizes are multiples of 8."""

    weight: Any  # [experts * out_size, in_size]: a Tensor or a QuantizedWeight, unless packed
    bias: Tensor | None  # [experts * out_size]
    count_held: int


class StateShape(NamedTuple):
    """One sequence's float32 state in one recurrent op."""

    kind: Literal["conv", "delta", "mamba"]
    sizes: tuple[int, ...]  # a convolution's last inputs, [taps - 1, channels]; or [heads, key, value]


class PagedState(NamedTuple):
    """One recurrent op's part of the KV pool. A state takes several blocks, and this op uses one of them."""

    blocks: Tensor  # float32 [blocks, *sizes]; only each block's own part is contiguous
    part: int  # which of a state's blocks


class StateBatch(NamedTuple):
    """Where each sequence of a step finds and leaves its recurrent state. Tensors are int32.

    A chunk is cut into segments, and the state is saved after each. A state is named by the index after that
    of its first block in `block_ids`. So zeros, which a graph pads with, mean no tokens and no state.
    """

    first_rows: Tensor  # [seqs], or longer
    lengths: Tensor  # [seqs]: the decodes come first, and the padding last
    sources: Tensor  # [tokens]: the state before the token
    targets: Tensor  # [tokens]: the state after the token's segment; it may be the source, or 0 to save none
    rows_left: Tensor  # [tokens]: how many more tokens the segment has
    block_ids: Tensor
    max_length: int


class Selection(NamedTuple):
    """How many keys an indexer chooses for each query.

    It scores whole pools of `pool_size` tokens. The tokens after the last whole pool are always chosen.
    """

    top_k: int  # in pools
    pool_size: int = 1

    @property
    def max_keys(self) -> int:
        return (self.top_k + 1) * self.pool_size - 1


class ChosenKeys(NamedTuple):
    """The keys that each query of a step reads in indexed attention. Tensors are int32 and contiguous."""

    slots: Tensor  # [tokens, Selection.max_keys], by rising position; those past a row's count are undefined
    counts: Tensor  # [tokens]


class IndexerShape(NamedTuple):
    """How a model uses the ops of an indexer."""

    selection: Selection
    num_heads: int
    size: int
    rotary_size: int
    is_interleaved: bool


@dataclass(frozen=True)
class OpShapes:
    """How one model uses the ops. Kernels are compiled for these, so the self-test also warms them up."""

    device: torch.device
    dtype: torch.dtype
    block_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    rotary_size: int
    norm_style: NormStyle
    qk_norm: bool
    activation: Activation
    gated: bool
    soft_cap: float | None
    has_sinks: bool = False
    has_relative_bias: bool = False
    value_norm: bool = False
    shares_kv: bool = False  # some layers have only queries
    has_sandwich: bool = False  # the model calls `sandwich_norm`
    latent: LatentShape | None = None  # if the attention is latent, and so has ops of its own
    indexer: IndexerShape | None = None  # if the attention is indexed, and so has ops of its own
    router: Router | None = None
    gate: Gate | None = None  # of the experts
    states: tuple[StateShape, ...] = ()
    precision: torch.dtype | None = None  # as in Ops
    kv_dtype: torch.dtype | None = None  # of the pool, if that is neither `precision` nor `dtype`


class Norm(Protocol):
    """RMSNorm or LayerNorm, fused with the residual sum before it."""

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, style: NormStyle
    ) -> tuple[Tensor, Tensor]:
        """Return the norm of `x + residual`, and that sum. `x` is [tokens, size] or [tokens, heads, size]."""


class SandwichNorm(Protocol):
    """The norm after a block, the residual sum, and the norms before the next block."""

    def __call__(
        self, outputs: Sequence[Tensor], residual: Tensor, sandwich: Sandwich
    ) -> tuple[list[Tensor], Tensor]:
        """Add a block's `outputs`, one for each branch, to `residual`. All are contiguous [tokens, size].

        Return the new residual as each norm of `sandwich.before` leaves it, and the new residual itself.
        """


class Activate(Protocol):
    """An MLP's activation, fused with its gate."""

    def __call__(self, x: Tensor, activation: Activation, gated: bool, rest: Tensor | None = None) -> Tensor:
        """Apply `activation` to `x`: [tokens, size], or if gated, [tokens, 2 * size] with the gate first.

        A gated one's second half may come apart, as `rest`. The rows of both are dense.
        """


class RotateAndStore(Protocol):
    """The heads' norms and the rotary embedding (RoPE), fused with the write to the KV pool."""

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        cos_sin: Tensor,
        slots: Tensor,
        cache: PagedKV,
        norms: HeadNorms = NO_NORMS,
        kv_scales: tuple[float, float] = (1.0, 1.0),
    ) -> Tensor:
        """Write the rotated keys and the values to `slots`, and return the rotated queries.

        The first three are [tokens, heads, head_size] views of one projection. `cos_sin` is float32
        [tokens, rotary_size]: cosines, then sines. Dimensions past `rotary_size` are not rotated.

        The `norms` come before the rotation, and keys and values are divided by `kv_scales` after it. The
        queries' heads may lie apart. Keys and values may have no heads, and then nothing is stored.
        """


class AddLoRA(Protocol):
    """The second half of LoRA, for each row's own adapter. Only a CPU's ops have it."""

    def __call__(self, output: Tensor, low_rank: Tensor, b: Tensor, is_other_slot: Tensor) -> None:
        """Add to each row of `output` the product of its slot's part of `low_rank` with that slot's B.

        `low_rank` is [rows, slots, rank], and `b` is a contiguous [slots, rank, outputs]. `is_other_slot` is
        [rows, slots, 1], or has one row for all.
        """


class FusedMlp(Protocol):
    """A whole MLP in one kernel, which only a CPU's ops have."""

    def __call__(
        self,
        x: Tensor,
        up: Product,
        down: Product,
        activation: Activation,
        gated: bool,
        rest: Product | None = None,
    ) -> Tensor | None:
        """Run an MLP's products and the activation between them as one. Return None if it cannot fuse these.

        A `gated` one's `up` gives the gate and then the rest, unless `rest` is a product of its own.
        """


class RelativeBias(NamedTuple):
    """A learned term of each attention score, by the head and by the key's index less the query's."""

    table: Tensor  # contiguous float32 [heads, 2 * reach + 1]; a greater distance takes the outer column
    positions: Tensor  # int32 [tokens]: each query's index among its sequence's keys; they rise by one

    @property
    def reach(self) -> int:
        return self.table.shape[1] // 2


class Attend(Protocol):
    """Attention over the KV pool, for decodes and prompts alike."""

    def __call__(
        self,
        queries: Tensor,
        cache: PagedKV,
        batch: AttentionBatch,
        scale: float,
        soft_cap: float | None,
        sinks: Tensor | None = None,
        *,
        bias: RelativeBias | None = None,
    ) -> Tensor:
        """Run paged attention. `queries` and the result are contiguous [tokens, heads, head_size].

        `sinks` is float32 [heads]: a further score in each softmax, whose value is zero.
        `bias` is added to the scaled scores, before the soft cap.
        """


class AttendInPlace(Protocol):
    """Attention on a step's own keys and values where the projection left them. Only a CPU's ops have it."""

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        block_size: int,
        batch: AttentionBatch,
        scale: float,
        *,
        bias: RelativeBias | None = None,
    ) -> Tensor:
        """Do what `Attend` does with a pool whose slots are the rows of `keys` and `values`.

        The three are views [tokens, heads, head_size] of one tensor.
        """


class StoreLatents(Protocol):
    """Latent attention's RoPE, fused with the write to the KV pool."""

    def __call__(
        self,
        rotary_queries: Tensor,
        latents: Tensor,
        rotary_keys: Tensor,
        cos_sin: Tensor,
        is_interleaved: bool,
        slots: Tensor,
        pool: Tensor,
    ) -> Tensor:
        """Write each token's latent and its rotated key to its slot, and return the rotated queries.

        The queries are a view [tokens, heads, size], and the next two are views [tokens, size]. `cos_sin` is
        contiguous. If `is_interleaved`, neighbours are rotated together. The results are always in halves.
        """


class AttendLatents(Protocol):
    """Latent attention with absorbed weights: a row of the pool is every head's key, and starts its value."""

    def __call__(
        self,
        latent_queries: Tensor,
        rotary_queries: Tensor,
        pool: Tensor,
        batch: AttentionBatch,
        scale: float,
    ) -> Tensor:
        """Return each head's weighted mean of the latents. The queries are contiguous [tokens, heads, size].

        `batch` has no long chunks.
        """


class AttendExpanded(Protocol):
    """Latent attention of one sequence, over some of its keys that have been expanded for each head."""

    def __call__(
        self,
        queries: Tensor,
        rotary_queries: Tensor,
        expanded: Tensor,
        rotary_keys: Tensor,
        key_ends: Tensor,
        scale: float,
        partial: PartialAttention,
    ) -> None:
        """Add these keys to `partial`. Each query sees those before its end, which may lie outside them.

        `expanded` is contiguous [keys, heads, key_size + value_size], and `rotary_keys` is a view
        [keys, size]. `queries` is a view, and `rotary_queries` is contiguous.
        """


class StoreIndexKeys(Protocol):
    """An indexer's rotary embedding, fused with the write of its keys to the KV pool."""

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        cos_sin: Tensor,
        is_interleaved: bool,
        slots: Tensor,
        pages: Tensor,
    ) -> Tensor:
        """Write the rotated `keys` [tokens, size] to `slots`, and return the rotated `queries`.

        `queries` is [tokens, heads, size]. Both have dense rows, and `cos_sin` is as in `RotateAndStore`.
        If `is_interleaved`, neighbours are paired, and the results are laid out as if halves had been.
        `pages` is [blocks, page_size, 1, size], with any strides in its first two dimensions. Slot
        `block * page_size + offset` is one key, and nothing is written for a negative slot.
        """


class ChooseKeys(Protocol):
    """The indexer of indexed (sparse) attention: its scores and their top-k."""

    def __call__(
        self,
        queries: Tensor,
        weights: Tensor,
        pages: Tensor,
        batch: AttentionBatch,
        selection: Selection,
    ) -> ChosenKeys:
        """Choose the keys with the best scores, sum(weights * relu(queries @ key)). The earlier wins a tie.

        `queries` is contiguous [tokens, heads, size], and `weights` contiguous [tokens, heads]. `pages` has
        an index key for each pool of a block. The ranges of `batch` count tokens, from 0.
        """


class AttendChosen(Protocol):
    """Attention over the keys that an indexer has chosen."""

    def __call__(
        self, queries: Tensor, cache: PagedKV, chosen: ChosenKeys, scale: float, latent_size: int | None
    ) -> Tensor:
        """Attend with contiguous `queries` [tokens, heads, head_size]. A query without keys gives zeros.

        With a `latent_size`, a value is that many of its key's first numbers, and the result is as narrow.
        """


class Sample(Protocol):
    """Temperature, min-p, top-k and top-p, and then a seeded draw."""

    def __call__(self, logits: Tensor, options: np.ndarray, upload: Upload) -> Tensor:
        """Choose a token for each row of `logits`, by that row of `options`, an array of SAMPLING_OPTIONS.

        `logits` is contiguous [rows, vocabulary], in any float dtype. The result is int64.
        """


class Route(Protocol):
    """The router of a mixture of experts."""

    def __call__(
        self, logits: Tensor, bias: Tensor | None, router: Router, expert_scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return each token's experts and their scores: int32 and float32 [tokens, top_k], in any order.

        `logits` is contiguous [tokens, experts]. `bias`, float32 [experts], counts only for the choice.
        A shared expert has the logit and the number after the others', and padding may follow that logit.
        It comes last in the results, as one more column.
        `expert_scales`, float32 [experts], multiply the final scores.
        """


class Experts(Protocol):
    """The MLPs of a mixture of experts."""

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        scores: Tensor,
        up: ExpertWeights,
        down: ExpertWeights,
        gate: Gate,
        first_expert: int,
    ) -> Tensor:
        """Run `x`, contiguous [tokens, size], through the experts `ids`, and sum by `scores` (fused MoE).

        The weights hold the experts from `first_expert` on. Any other gives zeros.
        """


class Convolve(Protocol):
    """The short convolution of a recurrent layer."""

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: PagedState, batch: StateBatch
    ) -> Tensor:
        """Apply a short causal convolution to each channel. `x` is [tokens, channels], with dense rows.

        `weight` is contiguous [channels, taps], and its last tap weighs the token itself.
        """


class Scan(Protocol):
    """The recurrence of a recurrent layer."""

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decays: Tensor,
        rates: Tensor,
        is_delta: bool,
        state: PagedState,
        batch: StateBatch,
    ) -> Tensor:
        """Run linear attention: S = exp(log_decay) S + rate key value^T, and the result is S^T query.

        That is Mamba 2. The gated delta rule first subtracts from the value what the decayed S holds for the
        key; it scales keys to length 1, and queries to 1 / sqrt(size). The first three are [tokens, heads,
        size] with dense rows; neighbouring heads may share a query and a key. The next two are contiguous
        float32 [tokens, heads].
        """


class DeltaGates(NamedTuple):
    """The inputs from which the gated delta rule makes its `log_decays` and its `rates`."""

    steps: Tensor  # [tokens, heads], as is the next; they are views of one projection
    rate_logits: Tensor
    log_speeds: Tensor  # float32 [heads], as is the next
    step_biases: Tensor


class DeltaRule(Protocol):
    """The gated delta rule, fused with its gates."""

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        gates: DeltaGates,
        state: PagedState,
        batch: StateBatch,
    ) -> Tensor:
        """Run `Scan` with log_decay = -exp(log_speed) softplus(step + bias) and rate = sigmoid(logit)."""


class GatedNorm(Protocol):
    """RMSNorm of each head, fused with the gate after it."""

    def __call__(self, x: Tensor, gates: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Return the norm of `x`, contiguous [tokens, heads, size], times the SiLU of as many `gates`."""


class SigmoidGate(Protocol):
    """The gate on the output of attention, or of a shared expert."""

    def __call__(self, x: Tensor, gates: Tensor, addend: Tensor | None) -> Tensor:
        """Return `x` times the sigmoid of `gates`, plus the `addend`.

        `x` and `addend` are contiguous [tokens, size]. `gates` is [tokens, size or 1], with dense rows.
        """


class PackedExperts(Protocol):
    """One layer's experts, bound to an outside kernel."""

    def __call__(self, x: Tensor, ids: Tensor, scores: Tensor, first_expert: int) -> Tensor:
        """Do what `Experts` does, with the weights and the gate that were packed."""


class OutsideProduct(NamedTuple):
    """Another library's kernel for a quantised linear layer. It takes over from ours at `min_rows`.

    `pack` takes the weight, the bias, and a tensor with the model's device and dtype. It returns None
    where the kernel does not apply. Its product must read the weight's own codes, and keep no copy.
    """

    name: str
    min_rows: int
    pack: Callable[[QuantizedWeight, Tensor | None, Tensor], Product | None]


class OutsideExperts(NamedTuple):
    """Another library's kernel for a layer's quantised experts. Here `min_rows` is the mean for each expert.

    `pack` takes the up and the down projection, the gate, and a tensor with the model's device and dtype.
    """

    name: str
    min_rows: int
    pack: Callable[[ExpertWeights, ExpertWeights, Gate, Tensor], PackedExperts | None]


@dataclass(frozen=True)
class Ops:
    """One implementation of all the ops: the reference, the CPU's or the GPU's. A model's layers call it."""

    norm: Norm
    sandwich_norm: SandwichNorm
    activate: Activate
    rotate_and_store: RotateAndStore
    attend: Attend
    store_latents: StoreLatents
    attend_latents: AttendLatents
    attend_expanded: AttendExpanded
    store_index_keys: StoreIndexKeys
    choose_keys: ChooseKeys
    attend_chosen: AttendChosen
    sample: Sample
    route: Route
    experts: Experts
    convolve: Convolve
    scan: Scan
    delta_rule: DeltaRule
    gated_norm: GatedNorm
    sigmoid_gate: SigmoidGate
    pack_quantized: Callable[[QuantizedWeight, Tensor | None], Product]  # returns its product, with the bias
    # Repacks a weight and a bias, and returns their faster product with [tokens, size]; None if it cannot.
    pack_linear: Callable[[Tensor, Tensor | None], Product | None] | None = None
    multiply_unpacked: UnpackedProduct = F.linear
    add_lora: AddLoRA | None = None
    fused_mlp: FusedMlp | None = None
    attend_in_place: AttendInPlace | None = None
    # Joins a product from `pack_quantized` and the gate after it, for 1 to MANY_ROWS rows; None if it cannot.
    fuse_gate: Callable[[Product, Gate], Product | None] | None = None
    rotary_table: RotaryTable | None = None
    # Repacks a projection. `experts` takes only the results.
    pack_experts: Callable[[ExpertWeights], ExpertWeights] = lambda same: same
    outside_products: tuple[OutsideProduct, ...] = ()  # `outside.py` has their order
    outside_experts: tuple[OutsideExperts, ...] = ()
    precision: torch.dtype | None = None  # to which products and KV are rounded, if not the tensors' dtype
    capturable: bool = False  # no op waits for the device, so a step can be a CUDA graph
    is_batch_invariant: bool = False  # a row's results have the same bits whatever other rows a call has
    record: Recorder | None = None  # for a CPU, in place of a CUDA graph
    attention_planner: Callable[[OpShapes], AttentionPlanner] | None = None

    def planner_for(self, shapes: OpShapes) -> AttentionPlanner | None:
        if self.attention_planner is None:
            return None
        return self.attention_planner(shapes)
