"""What the engine knows of a decoder: ModelSpec for any, and DecoderSpec for those built from our layers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from despina.engine.kv_cache.kinds.attention import sliding_or_full
from despina.engine.kv_cache.kinds.base import CacheKind
from despina.engine.kv_cache.kinds.cross_attention import CrossAttentionKV
from despina.engine.kv_cache.kinds.one_step import OneStepAttention
from despina.engine.kv_cache.spec import AttentionLayer, AttentionSpec, flops_per_key, keys_last_one_step
from despina.engine.layers.rotary import Rotary
from despina.engine.ops.interface import Activation, Gate, NormStyle, OpShapes, Router, StateShape
from despina.errors import LoadError

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "relu2",
}


def activation_named(name: Any) -> Activation:
    """Return our activation for a config's `name`, or raise a LoadError."""
    if name not in _ACTIVATIONS:
        raise LoadError(f"activation {name!r} is not supported; supported: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def yarn_positions(config: Any) -> int:
    """Return how far YaRN stretches the context, or 0. Qwen's recipe keeps `max_position_embeddings`."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "yarn":
        return 0
    original = rope.get("original_max_position_embeddings", 0)
    factor = rope.get("factor") or 1
    return int(original * factor)


def shared_fields(config: Any, layer_type: str | None = None) -> dict[str, Any]:
    """Read the DecoderSpec fields that all of transformers' RoPE decoders name alike in `config`."""
    head_size = getattr(config, "head_dim", None)
    if not head_size:
        head_size = config.hidden_size // config.num_attention_heads
    return {
        "vocab_size": config.vocab_size,
        "max_positions": max(config.max_position_embeddings, yarn_positions(config)),
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "mlp_size": config.intermediate_size,
        "num_heads": config.num_attention_heads,
        "num_kv_heads": getattr(config, "num_key_value_heads", config.num_attention_heads),
        "head_size": head_size,
        "rotary": Rotary.from_config(config, head_size, layer_type),
        "tied_head": getattr(config, "tie_word_embeddings", False),
    }


def sliding_layers_of(config: Any) -> frozenset[int]:
    """Return the indices of the layers that `config` gives a sliding window."""
    return frozenset(index for index, kind in enumerate(config.layer_types) if kind == "sliding_attention")


def require_model_type(config: Any, *supported: str) -> None:
    """Check that a sub-model's `config` has a `supported` type, which the architecture does not imply."""
    if config.model_type not in supported:
        raise LoadError(
            f"a {config.model_type!r} part is not supported in this family; supported: {', '.join(supported)}"
        )


class Shard(NamedTuple):
    """A tensor-parallel rank, and the number of ranks."""

    rank: int = 0
    num_ranks: int = 1
    expert_parallel: bool = False  # each rank holds whole experts, and not a slice of each

    def share_of(self, count: int) -> range:
        """Return this rank's part of `count` items. With fewer items than ranks, several ranks share each."""
        start = self.rank * count // self.num_ranks
        end = (self.rank + 1) * count // self.num_ranks
        return range(start, max(start + 1, end))


_ALONE = Shard()


def _can_divide(spec: AttentionSpec, num_ranks: int) -> bool:
    if spec.num_heads % num_ranks:
        return False
    is_divided = spec.num_kv_heads % num_ranks == 0
    is_replicated = num_ranks % spec.num_kv_heads == 0
    return is_divided or is_replicated


class ExpertsSpec(NamedTuple):
    """The layers whose MLP is a mixture of experts."""

    router: Router
    mlp_size: int  # of each expert
    layers: frozenset[int]
    shared_size: int = 0  # of the shared experts together, which every token passes
    gate: Gate | None = None  # if it is more than the decoder's activation
    router_bias: bool = False  # on the router's logits


class LayerAttention(NamedTuple):
    """A decoder layer's calls of attention. A recurrent layer has neither."""

    text: AttentionLayer | None = None
    cross: AttentionLayer | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ABC):
    """The sizes that the runner and start-up need of any decoder."""

    vocab_size: int
    max_positions: int
    hidden_size: int
    mlp_size: int
    extra_embeddings: int = 0  # rows past the vocabulary, which the head lacks
    embedding_size: int | None = None  # where embeddings and the head are projected to and from hidden_size
    overflows_float16: bool = False  # its activations are known to pass 65,504
    states: tuple[StateShape, ...] = ()  # of its recurrent ops, in the order in which they run
    num_deepstack: int = 0  # further features of a media token, which are added after the first layers
    shard: Shard = _ALONE  # the sizes are those of the whole model

    @property
    @abstractmethod
    def attention_layers(self) -> list[AttentionLayer]:
        """What each attention layer keeps, in the order in which they run."""

    @property
    def has_kv_cache(self) -> bool:
        """Whether a request keeps anything from one step to the next. An encoder's does not."""
        return not keys_last_one_step(self.attention_layers)

    def rank_counts(self) -> list[int]:
        """Return the numbers of ranks that can divide the heads. KV heads are replicated if too few."""
        whole = replace(self, shard=_ALONE)
        specs = {layer.spec for layer in whole.attention_layers}
        fewest_heads = min((spec.num_heads for spec in specs), default=1)
        counts = []
        for num_ranks in range(1, fewest_heads + 1):
            if all(_can_divide(spec, num_ranks) for spec in specs):
                counts.append(num_ranks)
        return counts

    @abstractmethod
    def op_shapes(self, device: torch.device, dtype: torch.dtype, block_size: int) -> OpShapes:
        """Return the shapes that the ops are chosen and checked for, on this rank."""

    def fit_shapes(self, shapes: OpShapes, layer: AttentionLayer) -> OpShapes:
        """Return the model's `shapes` as they are in `layer`."""
        return layer.spec.fit(shapes)

    @property
    def media_size(self) -> int:
        """The width of the encoder's rows."""
        return self.hidden_size * (1 + self.num_deepstack)

    def sharded(self, shard: Shard) -> Self:
        """Return the spec for `shard`. Raises if the heads cannot be divided among its number of ranks."""
        sizes = self.rank_counts()
        if shard.num_ranks not in sizes:
            whole = replace(self, shard=_ALONE).attention_layers[0].spec
            raise LoadError(
                f"`tensor_parallel_size` is {shard.num_ranks}, which does not divide the model's "
                f"{whole.num_heads} heads and {whole.num_kv_heads} KV heads; these sizes do: "
                f"{', '.join(map(str, sizes))}"
            )
        return replace(self, shard=shard)

    @property
    def flops_per_key(self) -> int:
        """The FLOPs of one query on one key, summed over the full-attention layers."""
        return flops_per_key(self.attention_layers)


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(ModelSpec):
    """The structure of a decoder that is built from our layers. Each family reads one from its config."""

    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    rotary: Rotary
    norm_style: NormStyle
    activation: Activation
    tied_head: bool
    embedding_scale: float = 1.0
    learned_positions: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    gated_mlp: bool = True
    qk_norm: bool = False  # on each head's query and key
    value_norm: bool = False  # on each head's value, without a weight
    has_sinks: bool = False  # a learned score for each head, which takes a share of its softmax
    sandwich_norms: bool = False  # on the outputs of attention and of the MLP
    attention_scale: float | None = None  # by default 1 / sqrt(head_size)
    attention_soft_cap: float | None = None
    logit_soft_cap: float | None = None
    keeps_keys: bool = True  # if not, each input is computed whole in one step, and nothing is generated
    is_causal: bool = True  # if not, a token sees later ones too, and `keeps_keys` must be off
    sliding_window: int | None = None  # the latest keys; if not causal, the keys on each side of a token
    sliding_layers: frozenset[int] = frozenset()
    sliding_rotary: Rotary | None = None  # where the sliding-window layers have their own
    gated_cross_layers: frozenset[int] = frozenset()  # these attend to the media, not to the text
    cross_attention_in_each_layer: bool = False  # after its self-attention
    experts: ExpertsSpec | None = None

    @property
    def local_heads(self) -> tuple[int, int]:
        """This rank's numbers of query heads and KV heads."""
        num_heads = self.num_heads // self.shard.num_ranks
        kv_heads = self.shard.share_of(self.num_kv_heads)
        return num_heads, len(kv_heads)

    @property
    def experts_gate(self) -> Gate | None:
        """What an expert does between its two products, if there are any."""
        if self.experts is None:
            return None
        return self.experts.gate or Gate(self.activation)

    def attention_of(self, index: int) -> LayerAttention:
        """Return what the layer at `index` attends to, on this rank."""
        num_heads, num_kv_heads = self.local_heads
        full = AttentionSpec(num_heads, num_kv_heads, self.head_size)
        cross = AttentionLayer(full._replace(kind=CrossAttentionKV()))
        if index in self.gated_cross_layers:
            return LayerAttention(cross=cross)
        window = self.sliding_window if index in self.sliding_layers else None
        text = AttentionLayer(full._replace(kind=self._text_kind(window)))
        if self.cross_attention_in_each_layer:
            return LayerAttention(text, cross)
        return LayerAttention(text)

    def _text_kind(self, window: int | None) -> CacheKind:
        if not self.is_causal:
            assert not self.keeps_keys
            return OneStepAttention(radius=window)
        if self.keeps_keys:
            return sliding_or_full(window)
        return OneStepAttention(radius=window - 1 if window else None, is_causal=True)

    @property
    def attention_layers(self) -> list[AttentionLayer]:
        layers: list[AttentionLayer] = []
        for index in range(self.num_layers):
            layers += filter(None, self.attention_of(index))
        return layers

    def op_shapes(self, device: torch.device, dtype: torch.dtype, block_size: int) -> OpShapes:
        num_heads, num_kv_heads = self.local_heads
        return OpShapes(
            device=device,
            dtype=dtype,
            block_size=block_size,
            hidden_size=self.hidden_size,
            mlp_size=len(self.shard.share_of(self.mlp_size)),
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_size=self.head_size,
            rotary_size=2 * len(self.rotary.frequencies),
            norm_style=self.norm_style,
            qk_norm=self.qk_norm or bool(self.gated_cross_layers),
            activation=self.activation,
            gated=self.gated_mlp,
            soft_cap=self.attention_soft_cap,
            has_sinks=self.has_sinks,
            value_norm=self.value_norm,
            router=self.experts.router if self.experts else None,
            gate=self.experts_gate,
        )
