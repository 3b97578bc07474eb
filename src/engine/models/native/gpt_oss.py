"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

import re
from collections.abc import Iterable

from torch import Tensor

from despina.engine.layers.spec import DecoderSpec, ExpertsSpec, shared_fields, sliding_layers_of
from despina.engine.models.family import Family
from despina.engine.models.native.moe import check_expert_sizes
from despina.engine.ops.interface import Gate, NormStyle, Router
from despina.errors import LoadError

_STACKED = re.compile(r"(?P<experts>.*\.experts)\.(?P<parts>gate_up|down)_proj(?P<bias>_bias)?")
_QUICK_GELU_FACTOR = 1.702
_USUAL_LIMIT = 7.0


class GptOss(Family):
    """Its experts have their own activation, whatever `hidden_act` says."""

    weight_renames = (*Family.weight_renames, (r"\.mlp\.router\.", ".mlp.gate."))

    def decoder_spec(self) -> DecoderSpec:
        config = self.config
        factor = getattr(config, "swiglu_alpha", _QUICK_GELU_FACTOR)
        if factor != _QUICK_GELU_FACTOR:
            raise LoadError(f"`swiglu_alpha` is {factor}, and our experts have only {_QUICK_GELU_FACTOR}")
        limit = float(getattr(config, "swiglu_limit", _USUAL_LIMIT))
        experts = ExpertsSpec(
            router=Router(config.num_local_experts, config.num_experts_per_tok),
            mlp_size=config.intermediate_size,
            layers=frozenset(range(config.num_hidden_layers)),
            gate=Gate("quick_gelu", limit=limit, up_offset=1.0, has_bias=True),
            router_bias=True,
        )
        check_expert_sizes(config, experts)
        return DecoderSpec(
            **shared_fields(config),
            norm_style=NormStyle(config.rms_norm_eps),
            activation="quick_gelu",
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            has_sinks=True,
            sliding_window=config.sliding_window,
            sliding_layers=sliding_layers_of(config),
            experts=experts,
        )

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        """Split a stack [experts, inputs, outputs], or its biases. Outputs of `gate` and `up` alternate."""
        match = _STACKED.fullmatch(name)
        if not match:
            return [(name, weight)]
        kind = "bias" if match["bias"] else "weight"
        if weight.dim() == 3:
            weight = weight.mT
        elif kind == "weight" or weight.dim() != 2:
            return [(name, weight)]  # which the caller refuses by name
        parts = match["parts"].split("_")
        converted = []
        for expert, fused in enumerate(weight):
            for first_row, part in enumerate(parts):
                rows = fused[first_row :: len(parts)]
                converted.append((f"{match['experts']}.{expert}.{part}_proj.{kind}", rows))
        return converted
