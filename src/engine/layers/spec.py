"""DecoderSpec, which holds all that differs between decoders, and helpers that read it from a config."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from despina.engine.layers.rotary import Rotary
from despina.engine.ops.interface import Activation, NormStyle, OpShapes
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
    if name not in _ACTIVATIONS:
        raise LoadError(f"activation {name!r} is not supported; supported: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def shared_fields(config: Any, layer_type: str | None = None) -> dict[str, Any]:
    """Read the DecoderSpec fields that all of transformers' RoPE decoders name alike in `config`."""
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return {
        "vocab_size": config.vocab_size,
        "max_positions": config.max_position_embeddings,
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

    def share_of(self, count: int) -> range:
        """Return this rank's part of `count` items. With fewer items than ranks, several ranks share each."""
        start = self.rank * count // self.num_ranks
        return range(start, max(start + 1, (self.rank + 1) * count // self.num_ranks))


_ALONE = Shard()


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    max_positions: int
    num_layers: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    rotary: Rotary
    norm_style: NormStyle
    activation: Activation
    tied_head: bool
    extra_embeddings: int = 0  # rows past the vocabulary, which the head lacks
    embedding_scale: float = 1.0
    embedding_size: int | None = None  # where embeddings and the head are projected to and from hidden_size
    learned_positions: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    gated_mlp: bool = True
    qk_norm: bool = False  # on each head's query and key
    sandwich_norms: bool = False  # on the outputs of attention and of the MLP
    norms_after_residual: bool = False  # post-norm: on the residual stream itself, not on a branch's input
    attention_scale: float | None = None  # by default 1 / sqrt(head_size)
    attention_soft_cap: float | None = None
    logit_soft_cap: float | None = None
    sliding_window: int | None = None
    sliding_layers: frozenset[int] = frozenset()
    sliding_rotary: Rotary | None = None  # where the sliding-window layers have their own
    gated_cross_layers: frozenset[int] = frozenset()  # these attend to the media, not to the text
    cross_attention_in_each_layer: bool = False  # after its self-attention
    overflows_float16: bool = False  # its activations are known to pass 65,504
    shard: Shard = _ALONE  # the sizes above are those of the whole model

    def sharded(self, shard: Shard) -> "DecoderSpec":
        """Return the spec for `shard`. Raises if the heads cannot be divided among its number of ranks."""
        heads, kv_heads = self.num_heads, self.num_kv_heads
        sizes = [
            n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)
        ]
        if shard.num_ranks not in sizes:
            raise LoadError(
                f"`tensor_parallel_size` is {shard.num_ranks}, which does not divide the model's {heads} "
                f"heads and {kv_heads} KV heads; these sizes do: {', '.join(map(str, sizes))}"
            )
        return replace(self, shard=shard)

    @property
    def local_heads(self) -> tuple[int, int]:
        """This rank's numbers of query heads and KV heads."""
        return self.num_heads // self.shard.num_ranks, len(self.shard.share_of(self.num_kv_heads))

    @property
    def num_self_layers(self) -> int:
        return self.num_layers - len(self.gated_cross_layers)

    @property
    def num_cross_layers(self) -> int:
        return self.num_layers if self.cross_attention_in_each_layer else len(self.gated_cross_layers)

    @property
    def flops_per_key(self) -> int:
        """The FLOPs of one query on one key, summed over the full-attention layers."""
        num_full_layers = max(1, self.num_self_layers - len(self.sliding_layers))
        return 4 * num_full_layers * self.local_heads[0] * self.head_size

    def op_shapes(self, device: torch.device, dtype: torch.dtype, block_size: int) -> OpShapes:
        return OpShapes(
            device=device,
            dtype=dtype,
            block_size=block_size,
            hidden_size=self.hidden_size,
            mlp_size=len(self.shard.share_of(self.mlp_size)),
            num_heads=self.local_heads[0],
            num_kv_heads=self.local_heads[1],
            head_size=self.head_size,
            rotary_size=2 * len(self.rotary.frequencies),
            norm_style=self.norm_style,
            qk_norm=self.qk_norm or bool(self.gated_cross_layers),
            activation=self.activation,
            gated=self.gated_mlp,
            soft_cap=self.attention_soft_cap,
        )
