"""Persimmon: biased LayerNorm, an ungated MLP, and rotary on half of each head."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from despina.engine.layers.spec import DecoderSpec, activation_named, require_model_type, shared_fields
from despina.engine.models.family import Family
from despina.engine.ops.interface import NormStyle

# transformers 4, for which these checkpoints were written, assumed this. transformers 5 assumes 10,000.
_ROPE_THETA = 25_000.0

DECODER_RENAMES = (
    (r"\.final_layernorm\.", ".norm."),
    (r"\.([qk])_layernorm\.", r".\1_norm."),
    (r"\.dense\.", ".o_proj."),
    (r"\.dense_h_to_4h\.", ".up_proj."),
    (r"\.dense_4h_to_h\.", ".down_proj."),
)


def restore_rope_theta(config: Any, *stored_configs: dict[str, Any]) -> None:
    """Set `config`'s rope_theta from the first of `stored_configs` that has one, or to the old default."""
    for stored in stored_configs:
        rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
        theta = (stored | rope).get("rope_theta")
        if theta:
            config.rope_parameters["rope_theta"] = theta
            return
    config.rope_parameters["rope_theta"] = _ROPE_THETA


def persimmon_spec(config: Any) -> DecoderSpec:
    """Build the spec of a Persimmon, alone or as Fuyu's decoder."""
    require_model_type(config, "persimmon")
    return DecoderSpec(
        **shared_fields(config),
        norm_style=NormStyle(config.layer_norm_eps, centred=True),
        activation=activation_named(config.hidden_act),
        gated_mlp=False,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        qk_norm=config.qk_layernorm,
    )


def split_qkv(name: str, weight: Tensor, num_heads: int) -> Iterable[tuple[str, Tensor]]:
    """Split a fused QKV `weight`, whose rows are ordered [head, 3, dimension]. Others pass unchanged."""
    if ".query_key_value." not in name:
        return [(name, weight)]
    by_head = weight.unflatten(0, (num_heads, 3, -1))
    converted = []
    for index, projection in enumerate(["q_proj", "k_proj", "v_proj"]):
        matrix = by_head[:, index].flatten(0, 1)
        matrix_name = name.replace("query_key_value", projection)
        converted.append((matrix_name, matrix))
    return converted


class Persimmon(Family):
    """The text model on which Fuyu is built."""

    weight_renames = Family.weight_renames + DECODER_RENAMES

    def load_config(self) -> Any:
        config = super().load_config()
        restore_rope_theta(config, self.checkpoint.read_config())
        return config

    def decoder_spec(self) -> DecoderSpec:
        return persimmon_spec(self.config)

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        return split_qkv(name, weight, self.config.num_attention_heads)
