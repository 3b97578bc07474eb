"""Qwen2-VL: a tower that takes an image at its own size, and M-RoPE over time, height and width."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from despina.engine.config.parsing import PositiveCount
from despina.engine.config.settings import Settings
from despina.engine.layers.pixels import RAW_PIXELS
from despina.engine.layers.spec import DecoderSpec, activation_named, shared_fields, sliding_layers_of
from despina.engine.layers.tower import tower_spec
from despina.engine.models.media_family import VisionFamily
from despina.engine.models.native.qwen_tower import (
    QWEN_TOWER_RENAMES,
    QwenEncoder,
    arrange_patches,
    qwen_rotary,
)
from despina.engine.models.native.qwen_video import QwenVideo
from despina.engine.models.processed_media import Options, PlacedMedia, ProcessedMedia
from despina.engine.ops.interface import NormStyle, Ops
from despina.engine.request import Prompt
from despina.errors import DespinaError, LoadError

_MAX_ASPECT_RATIO = 200  # the processor refuses more
# The processor rounds each side up to whole tokens, which can pass `max_pixels`. At that ratio, it adds
# fewer tokens than this many more rows and columns would add to a square.
_ROUNDING_MARGIN = 8


class Qwen2VL(VisionFamily):
    weight_renames: ClassVar[tuple[tuple[str, str], ...]] = (
        *QWEN_TOWER_RENAMES,
        (r"^model\.(language_model\.)?", "decoder."),
        (r"^lm_head\.", "decoder.lm_head."),
    )
    processor_options: ClassVar = {
        "min_pixels": PositiveCount,
        "max_pixels": PositiveCount,
        "total_pixels": PositiveCount,
    }
    user_prefix = "<|im_start|>user\n"

    @cached_property
    def video(self) -> QwenVideo:
        return QwenVideo(self, self.window_size)

    def decoder_spec(self) -> DecoderSpec:
        config = self.config.text_config
        spec = DecoderSpec(
            **shared_fields(config) | {"tied_head": self.config.tie_word_embeddings},
            norm_style=NormStyle(config.rms_norm_eps),
            activation=activation_named(config.hidden_act),
            qkv_bias=True,
            sliding_window=config.sliding_window,
            sliding_layers=sliding_layers_of(config),
        )
        sections = config.rope_parameters.get("mrope_section", [16, 24, 24])
        axes = tuple(index % 3 for index, size in enumerate(sections) for _ in range(size))
        if len(axes) != (count := len(spec.rotary.frequencies)):
            raise LoadError(f"`mrope_section` is {sections}, but must add up to a head's {count} frequencies")
        return replace(spec, rotary=replace(spec.rotary, axes=axes))

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        if ".qkv." in name:
            names = (name.replace(".qkv.", f".{part}_proj.") for part in "qkv")
            return zip(names, weight.tensor_split(3), strict=True)
        return super().convert_weight(name, weight)

    def placeholders(self, count: int) -> str:
        return f"<|vision_start|>{self.placeholder}<|vision_end|>" * count

    @property
    def _token_side(self) -> int:
        """The side of the square that one token covers, in pixels."""
        return int(self.config.vision_config.patch_size * self.config.vision_config.spatial_merge_size)

    @property
    def window_size(self) -> int | None:
        """The side of the tower's attention windows, in tokens."""
        return None

    def default_options(self, settings: Settings) -> dict[str, Any]:
        """Keep an item to half the context: a photo can take 16,384 tokens, and a video far more."""
        context_length = settings.max_model_len or self.config.text_config.max_position_embeddings
        fitting = max(context_length // 2, 1) * self._token_side**2
        limit = {"max_pixels": min(self.processor.image_processor.size["longest_edge"], fitting)}
        limit["total_pixels"] = fitting
        return self.parse_options(limit | super().default_options(settings), None, LoadError)

    def parse_options(
        self, values: Options, defaults: Options | None, error_type: type[DespinaError]
    ) -> dict[str, Any]:
        options = super().parse_options(values, defaults, error_type)
        if defaults and options.get("total_pixels", 0) > (most := defaults["total_pixels"]):
            raise error_type(f"mm_processor_kwargs: `total_pixels` is over this model's {most}")
        limit = (defaults or options).get("max_pixels", math.inf)
        for name in ("max_pixels", "min_pixels"):
            if options.get(name, 0) > limit:
                raise error_type(
                    f"mm_processor_kwargs: `{name}` is {options[name]}, over the `max_pixels` of {limit}"
                )
            limit = options.get(name, limit)
        return options

    def process(self, image: Image.Image, options: Options) -> ProcessedMedia:
        if max(image.size) > (longest := _MAX_ASPECT_RATIO * min(image.size)):
            image = image.resize((min(image.width, longest), min(image.height, longest)))
        processor = self.processor.image_processor
        # Its "edges" are areas.
        max_pixels = options.get("max_pixels", processor.size["longest_edge"])
        min_pixels = min(options.get("min_pixels", processor.size["shortest_edge"]), max_pixels)
        size = {"shortest_edge": min_pixels, "longest_edge": max_pixels}
        output = processor(image, size=size, return_tensors="pt", **RAW_PIXELS)
        merge_size = processor.merge_size
        rows, columns = (output["image_grid_thw"][0, 1:] // merge_size).tolist()
        order, inputs = arrange_patches(rows, columns, merge_size, self.window_size or max(rows, columns))
        # [tokens, patches, 3, frames, pixels], whose frames are all the same
        patches = output["pixel_values"].view(len(order), merge_size**2, 3, processor.temporal_patch_size, -1)
        inputs |= self.pixel_inputs(patches[torch.from_numpy(order), :, :, 0].flatten(0, 1))
        return ProcessedMedia([self.config.image_token_id] * len(order), np.arange(len(order)), inputs)

    def largest_item(self, defaults: Options) -> ProcessedMedia:
        tokens_a_side = math.ceil(defaults["max_pixels"] ** 0.5 / self._token_side) + _ROUNDING_MARGIN
        side = tokens_a_side * self._token_side
        return self.process(Image.new("RGB", (side, side)), {"max_pixels": side**2})

    def assemble(self, token_ids: list[int], placed: list[PlacedMedia]) -> Prompt:
        """Build the Prompt with M-RoPE position shifts.

        An image's tokens share one time position, and count rows and columns from it. A video's frames are
        either such images, or one block in which time advances. Text continues past the largest position.
        """
        shifts = np.zeros((3, len(token_ids) + 1), np.int32)
        for _, start, media in placed:
            rows, columns = media.inputs["grid"][0]
            block = np.indices((len(media.frame_steps), rows, columns)).reshape(3, -1)
            block[0], size = np.take(media.frame_steps, block[0]), block.shape[1]
            for first in media.embedding_offsets[::size] + start:
                shifts[:, first : first + size] += block - np.arange(size)
                shifts[:, first + size :] += block.max() + 1 - size
        return replace(super().assemble(token_ids, placed), position_shifts=shifts if placed else None)

    def tower_spec(self) -> DecoderSpec:
        config = self.config.vision_config
        sizes = (config.depth, config.embed_dim, config.num_heads, int(config.embed_dim * config.mlp_ratio))
        rotary = qwen_rotary(config, config.embed_dim)
        return tower_spec(*sizes, config.hidden_act, norm_style=NormStyle(1e-6, centred=True), rotary=rotary)

    def build_encoder(self, ops: Ops) -> QwenEncoder:
        output_size = self.config.text_config.hidden_size
        return QwenEncoder(self.config.vision_config, self.tower_spec(), ops, output_size)
