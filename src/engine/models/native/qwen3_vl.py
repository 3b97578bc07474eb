"""Qwen3-VL, dense or with experts: Qwen2-VL's images, with deep-stack features and interleaved M-RoPE."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from torch import Tensor

from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.tower import tower_spec
from despina.engine.models.native.moe import moe_spec, qwen3_experts, split_experts
from despina.engine.models.native.qwen2_vl import NUM_AXES, Qwen2VL
from despina.engine.models.native.qwen_tower import (
    QWEN_TOWER_RENAMES,
    Qwen3Encoder,
    deepstack_layers,
    qwen_rotary,
)
from despina.engine.models.native.qwen_video import Qwen3Video
from despina.engine.ops.interface import NormStyle, Ops

QWEN3_TOWER_RENAMES = (
    (r"(visual\..*merger.*)\.norm\.", r"\1.ln_q."),
    (r"(visual\..*merger.*)\.linear_fc1\.", r"\1.mlp.0."),
    (r"(visual\..*merger.*)\.linear_fc2\.", r"\1.mlp.2."),
    (r"\.linear_fc", ".fc"),
    *QWEN_TOWER_RENAMES,
)


def interleaved_axes(sections: list[int], num_frequencies: int) -> tuple[int, ...]:
    """Let time, height and width take turns, each until its section is used up. Time has the rest."""
    axes = []
    for index in range(num_frequencies):
        turn, axis = divmod(index, NUM_AXES)
        axes.append(axis if turn < sections[axis] else 0)
    return tuple(axes)


class Qwen3VL(Qwen2VL):
    """Some of the tower's earlier states are added to the outputs of the decoder's first layers."""

    weight_renames: ClassVar[tuple[tuple[str, str], ...]] = QWEN3_TOWER_RENAMES + Qwen2VL.weight_renames

    @cached_property
    def video(self) -> Qwen3Video:
        return Qwen3Video(self, self.window_size)

    def decoder_spec(self) -> DecoderSpec:
        config = self.config.text_config
        experts = None
        if "moe" in config.model_type:
            experts = qwen3_experts(config, renormalises=True)
        spec = moe_spec(
            config,
            experts,
            tied_head=self.config.tie_word_embeddings,
            qk_norm=True,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            num_deepstack=len(deepstack_layers(self.config.vision_config)),
        )
        sections = config.rope_parameters.get("mrope_section", [24, 20, 20])
        axes = interleaved_axes(sections, len(spec.rotary.frequencies))
        rotary = replace(spec.rotary, axes=axes)
        return replace(spec, rotary=rotary, sliding_window=None, sliding_layers=frozenset())

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        if name.startswith("decoder."):
            return split_experts(name, weight, self.config.text_config)
        return super().convert_weight(name, weight)

    def tower_spec(self) -> DecoderSpec:
        config = self.config.vision_config
        return tower_spec(
            num_layers=config.depth,
            hidden_size=config.hidden_size,
            num_heads=config.num_heads,
            mlp_size=config.intermediate_size,
            activation=config.hidden_act,
            norm_style=NormStyle(1e-6, centred=True),
            rotary=qwen_rotary(config, config.hidden_size),
        )

    def build_encoder(self, ops: Ops) -> Qwen3Encoder:
        output_size = self.config.text_config.hidden_size
        spec = self.tower_spec()
        return Qwen3Encoder(self.config.vision_config, spec, ops, output_size)
