"""Qwen3-Next, and Qwen3.5 with its successors: dense or with experts, with or without Qwen3-VL's tower."""

import re
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from typing import Any

from torch import Tensor

from despina.engine.layers.delta_net import DeltaNetSpec, Heads
from despina.engine.layers.hybrid import HybridDecoder, HybridSpec
from despina.engine.layers.spec import ExpertsSpec, Shard, activation_named, require_model_type, shared_fields
from despina.engine.models.family import Family
from despina.engine.models.native.moe import check_expert_sizes, qwen3_experts, split_experts
from despina.engine.models.native.qwen3_vl import Qwen3VL, interleaved_axes
from despina.engine.ops.interface import NormStyle, Router
from despina.errors import LoadError

_LAYER_TYPES = {"linear_attention", "full_attention"}


def _delta_net(config: Any, is_quantized: bool = False) -> DeltaNetSpec:
    keys = Heads(config.linear_num_key_heads, config.linear_key_head_dim)
    values = Heads(config.linear_num_value_heads, config.linear_value_head_dim)
    return DeltaNetSpec(keys, values, config.linear_conv_kernel_dim, is_quantized)


def _experts(config: Any) -> ExpertsSpec | None:
    experts = None
    if config.model_type == "qwen3_next":
        experts = qwen3_experts(config, config.norm_topk_prob)
    elif config.model_type == "qwen3_5_moe_text":
        router = Router(config.num_experts, config.num_experts_per_tok)
        layers = frozenset(range(config.num_hidden_layers))
        experts = ExpertsSpec(router, config.moe_intermediate_size, layers)
    if experts is None:
        return None
    check_expert_sizes(config, experts)
    router = experts.router._replace(has_shared=True)
    return experts._replace(router=router, shared_size=config.shared_expert_intermediate_size)


def _refuse_variants(config: Any) -> None:
    require_model_type(config, "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
    if set(config.layer_types) != _LAYER_TYPES:
        raise LoadError("`layer_types` must have linear_attention and full_attention, and no other type")
    if activation_named(config.hidden_act) != "silu":
        raise LoadError(f"`hidden_act` is {config.hidden_act!r}, and our convolution has only silu")
    if config.linear_conv_kernel_dim < 2:
        raise LoadError("a `linear_conv_kernel_dim` under 2 is not supported")
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise LoadError("`linear_num_value_heads` is not a multiple of `linear_num_key_heads`")


def _hybrid_spec(config: Any, tied_head: bool, is_quantized: bool) -> HybridSpec:
    """Build the spec of the language model that `config` describes."""
    _refuse_variants(config)
    if config.model_type == "qwen3_5_moe_text":  # its only MLPs are the shared experts
        config = copy(config)
        config.intermediate_size = config.shared_expert_intermediate_size
    layer_types = enumerate(config.layer_types)
    fields = shared_fields(config)
    fields["tied_head"] = tied_head
    spec = HybridSpec(
        **fields,
        norm_style=NormStyle(config.rms_norm_eps, weight_offset=1.0),
        activation="silu",
        qk_norm=True,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        experts=_experts(config),
        delta_net=_delta_net(config, is_quantized),
        recurrent_layers=tuple(index for index, kind in layer_types if kind == "linear_attention"),
    )
    return spec.sharded(Shard())  # which lists its states


def _fused_parts(module: str, config: Any) -> tuple[int, dict[str, int]] | None:
    """Say how the rows of a stored `module` are laid out, if it holds several of our matrices.

    They come in equal groups, each of which has some rows of each matrix in turn. Return the number of
    groups, and each matrix's height.
    """
    keys, values, *_ = _delta_net(config)
    inputs = {"in_proj_q": keys.width, "in_proj_k": keys.width, "in_proj_v": values.width}
    query_size = config.num_attention_heads * config.head_dim
    layouts = {
        "q_proj": (config.num_attention_heads, {"q_proj": query_size, "gate_proj": query_size}),
        "conv1d": (1, {"conv1d_q": keys.width, "conv1d_k": keys.width, "conv1d_v": values.width}),
        "in_proj_qkv": (1, inputs),
        # These two are Qwen3-Next's.
        "in_proj_qkvz": (keys.number, inputs | {"in_proj_z": values.width}),
        "in_proj_ba": (keys.number, {"in_proj_b": values.number, "in_proj_a": values.number}),
    }
    return layouts.get(module)


def _convert_decoder_weight(name: str, weight: Tensor, config: Any) -> list[tuple[str, Tensor]]:
    """Split a tensor that holds several of our matrices, so that the ranks can divide each by head."""
    path, _, kind = name.rpartition(".")
    parent, _, module = path.rpartition(".")
    layout = _fused_parts(module, config)
    if layout is None:
        return split_experts(name, weight, config)
    num_groups, heights = layout
    if weight.shape[:1] != (sum(heights.values()),):
        return [(name, weight)]  # which the caller refuses by name
    if weight.dim() > 2:
        weight = weight.flatten(1)
    groups = weight.unflatten(0, (num_groups, -1))
    parts = groups.split([height // num_groups for height in heights.values()], dim=1)
    converted = []
    for part_name, part in zip(heights, parts, strict=True):
        converted.append((f"{parent}.{part_name}.{kind}", part.flatten(0, 1)))
    return converted


def _stored_matrix(path: str, config: Any) -> str:
    """Return the path of the stored matrix that our matrix at `path` is split from."""
    if config.model_type == "qwen3_next":
        path = re.sub(r"in_proj_[qkvz]$", "in_proj_qkvz", path)
    else:
        path = re.sub(r"in_proj_[qkv]$", "in_proj_qkv", path)
    return path.replace("self_attn.gate_proj", "self_attn.q_proj")


class Qwen35Text(Family):
    """Qwen3-Next, or the language model of Qwen3.5. A tower in its checkpoint is left out."""

    decoder_class = HybridDecoder
    weight_renames = ((r"^model\.language_model\.", "model."), *Family.weight_renames)

    def decoder_spec(self) -> HybridSpec:
        config = self.config.get_text_config(decoder=True)
        tied_head = config.tie_word_embeddings or self.config.tie_word_embeddings
        return _hybrid_spec(config, tied_head, is_quantized=self.quantization is not None)

    def stored_path(self, path: str) -> str:
        config = self.config.get_text_config(decoder=True)
        return super().stored_path(_stored_matrix(path, config))

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        if name.startswith("decoder.visual."):
            return []
        return _convert_decoder_weight(name, weight, self.config.get_text_config(decoder=True))


class Qwen35(Qwen3VL):
    """It processes its media as Qwen3-VL does, and takes the same positions in time, height and width."""

    decoder_class = HybridDecoder

    def decoder_spec(self) -> HybridSpec:
        config = self.config.text_config
        spec = _hybrid_spec(
            config, self.config.tie_word_embeddings, is_quantized=self.quantization is not None
        )
        sections = config.rope_parameters.get("mrope_section", [11, 11, 10])
        axes = interleaved_axes(sections, len(spec.rotary.frequencies))
        return replace(spec, rotary=replace(spec.rotary, axes=axes))

    def stored_path(self, path: str) -> str:
        return super().stored_path(_stored_matrix(path, self.config.text_config))

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        if name.startswith("decoder."):
            return _convert_decoder_weight(name, weight, self.config.text_config)
        return super().convert_weight(name, weight)
