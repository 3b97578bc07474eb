"""Qwen3-VL, dense or with experts: Qwen2-VL's images, with deep-stack features and interleaved M-RoPE."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from torch import Tensor

from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.tower import tower_spec
from despina.engine.models.native.moe import moe_spec, qwen3_experts, split_experts
from despina.engine.models.native.qwen2_vl import Qwen2VL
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


class Qwen3VL(Qwen2VL):
    weight_renames: ClassVar[tuple[tuple[str, str], ...]] = (*QWEN3_TOWER_RENAMES, *Qwen2VL.weight_renames)

    @cached_property
    def video(self) -> Qwen3Video:
        return Qwen3Video(self, self.window_size)

    def decoder_spec(self) -> DecoderSpec:
        config = self.config.text_config
        spec = moe_spec(
            config,
            qwen3_experts(config, renormalises=True) if "moe" in config.model_type else None,
            tied_head=self.config.tie_word_embeddings,
            qk_norm=True,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            num_deepstack=len(deepstack_layers(self.config.vision_config)),
        )
        # Time, height and width take turns, until a section is used up. Time has the rest.
        sections = config.rope_parameters.get("mrope_section", [24, 20, 20])
        axes = tuple(at % 3 * (at < 3 * sections[at % 3]) for at in range(len(spec.rotary.frequencies)))
        return replace(
            spec, rotary=replace(spec.rotary, axes=axes), sliding_window=None, sliding_layers=frozenset()
        )

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        if name.startswith("decoder."):
            return split_experts(name, weight, self.config.text_config)
        return super().convert_weight(name, weight)

    def tower_spec(self) -> DecoderSpec:
        config = self.config.vision_config
        sizes = (config.depth, config.hidden_size, config.num_heads, config.intermediate_size)
        rotary = qwen_rotary(config, config.hidden_size)
        return tower_spec(*sizes, config.hidden_act, norm_style=NormStyle(1e-6, centred=True), rotary=rotary)

    def build_encoder(self, ops: Ops) -> Qwen3Encoder:
        output_size = self.config.text_config.hidden_size
        return Qwen3Encoder(self.config.vision_config, self.tower_spec(), ops, output_size)
