"""Llama's relatives with a mixture of experts (MoE): Mixtral, Qwen3-MoE and GLM-4 MoE."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from despina.engine.layers.experts import ALIGNMENT
from despina.engine.layers.spec import DecoderSpec, ExpertsSpec, activation_named, shared_fields
from despina.engine.models.family import Family
from despina.engine.ops.interface import NormStyle, Router
from despina.errors import LoadError

_STACKED = re.compile(r"(?P<experts>.*\.experts)\.(?P<parts>gate_up|down)_proj")


def check_expert_sizes(config: Any, experts: ExpertsSpec) -> None:
    """Refuse `experts` whose sizes the kernels cannot take."""
    if config.hidden_size % ALIGNMENT or experts.mlp_size % ALIGNMENT:
        raise LoadError(f"experts whose sizes are not multiples of {ALIGNMENT} are not supported")


def moe_spec(config: Any, experts: ExpertsSpec | None, **fields: Any) -> DecoderSpec:
    """Build the spec of a Llama with `experts`. `fields` add to those that `config` gives."""
    if experts:
        check_expert_sizes(config, experts)
    window = getattr(config, "sliding_window", None)
    sliding_layers = range(config.num_hidden_layers) if window else ()
    return DecoderSpec(
        **shared_fields(config) | fields,
        norm_style=NormStyle(config.rms_norm_eps),
        activation=activation_named(config.hidden_act),
        sliding_window=window,
        sliding_layers=frozenset(sliding_layers),
        experts=experts,
    )


def qwen3_experts(config: Any, renormalises: bool) -> ExpertsSpec | None:
    """Read which of a Qwen3's layers have experts, and of what size."""
    if not config.num_experts:
        return None
    step = config.decoder_sparse_step
    sparse_layers = range(step - 1, config.num_hidden_layers, step)
    layers = frozenset(sparse_layers).difference(config.mlp_only_layers)
    router = Router(config.num_experts, config.num_experts_per_tok, renormalises)
    return ExpertsSpec(router, config.moe_intermediate_size, layers)


def split_experts(name: str, weight: Tensor, config: Any) -> list[tuple[str, Tensor]]:
    """Split a tensor that stacks all the experts. Some checkpoints store it transposed."""
    match = _STACKED.fullmatch(name)
    if not match or weight.dim() != 3:
        return [(name, weight)]
    parts = match["parts"].split("_")
    hidden_axis = 1 if parts == ["down"] else 2
    if weight.shape[hidden_axis] != config.hidden_size:
        weight = weight.mT
    converted = []
    for expert, fused in enumerate(weight):
        matrices = fused.tensor_split(len(parts))
        for part, matrix in zip(parts, matrices, strict=True):
            matrix_name = f"{match['experts']}.{expert}.{part}_proj.weight"
            converted.append((matrix_name, matrix))
    return converted


class MoeFamily(Family):
    """A text family whose checkpoints store each expert apart, or all of a layer's in one tensor."""

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        return split_experts(name, weight, self.config)


class Mixtral(MoeFamily):
    """Mistral with experts in every layer."""

    weight_renames = (
        *Family.weight_renames,
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
    )

    def decoder_spec(self) -> DecoderSpec:
        config = self.config
        router = Router(config.num_local_experts, config.num_experts_per_tok)
        layers = frozenset(range(config.num_hidden_layers))
        experts = ExpertsSpec(router, config.intermediate_size, layers)
        return moe_spec(config, experts)


class Qwen3Moe(MoeFamily):
    """Qwen3 with experts, in all or some of its layers."""

    def decoder_spec(self) -> DecoderSpec:
        experts = qwen3_experts(self.config, self.config.norm_topk_prob)
        bias = self.config.attention_bias
        return moe_spec(self.config, experts, qk_norm=True, qkv_bias=bias, output_bias=bias)


class Glm4Moe(MoeFamily):
    """GLM-4 MoE: dense first layers, and then shared experts and a sigmoid router that picks by group."""

    weight_renames = (*Family.weight_renames, (r"\.gate\.e_score_correction_bias$", ".score_bias"))

    def decoder_spec(self) -> DecoderSpec:
        config = self.config
        count = config.n_routed_experts
        num_groups = config.n_group
        size = config.moe_intermediate_size
        if count % num_groups or count < 2 * num_groups:
            raise LoadError(f"{count} experts cannot form {num_groups} groups (`n_group`) of two or more")
        router = Router(
            num_experts=count,
            top_k=config.num_experts_per_tok,
            renormalises=config.norm_topk_prob,
            is_sigmoid=True,
            num_groups=num_groups,
            top_groups=config.topk_group,
            scale=config.routed_scaling_factor,
        )
        layers = frozenset(range(config.first_k_dense_replace, config.num_hidden_layers))
        shared_size = size * config.n_shared_experts
        experts = ExpertsSpec(router, size, layers, shared_size)
        spec = moe_spec(config, experts, qk_norm=config.use_qk_norm, qkv_bias=config.attention_bias)
        return replace(spec, sliding_window=None, sliding_layers=frozenset())

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        """Drop the layer after the last, which is for multi-token prediction (MTP)."""
        if name.startswith(f"decoder.layers.{self.config.num_hidden_layers}."):
            return []
        return super().convert_weight(name, weight)
