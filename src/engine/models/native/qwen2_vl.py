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

NUM_AXES = 3  # of M-RoPE: time, height and width
_MAX_ASPECT_RATIO = 200  # the processor refuses more
# The processor rounds each side up to whole tokens, which can pass `max_pixels`, the more so for a thin
# image. A square with this many more rows and columns of tokens is larger than any such image.
_ROUNDING_MARGIN = 8


def _block_positions(media: ProcessedMedia) -> np.ndarray:
    """Return [3, tokens]: the time, row and column of each token of an image, or of a block of frames."""
    rows, columns = media.inputs["grid"][0]
    shape = (len(media.frame_steps), rows, columns)
    positions = np.indices(shape).reshape(NUM_AXES, -1)
    positions[0] = np.take(media.frame_steps, positions[0])
    return positions


class Qwen2VL(VisionFamily):
    """The first of the Qwen VL families, and the base class of the later ones."""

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
        axes: list[int] = []
        for index, size in enumerate(sections):
            axes += [index % NUM_AXES] * size
        count = len(spec.rotary.frequencies)
        if len(axes) != count:
            raise LoadError(f"`mrope_section` is {sections}, but must add up to a head's {count} frequencies")
        rotary = replace(spec.rotary, axes=tuple(axes))
        return replace(spec, rotary=rotary)

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        if ".qkv." in name:
            names = [name.replace(".qkv.", f".{part}_proj.") for part in "qkv"]
            return zip(names, weight.tensor_split(3), strict=True)
        return super().convert_weight(name, weight)

    def placeholders(self, count: int) -> str:
        return f"<|vision_start|>{self.placeholder}<|vision_end|>" * count

    @property
    def _token_side(self) -> int:
        """The side of the square that one token covers, in pixels."""
        config = self.config.vision_config
        return int(config.patch_size * config.spatial_merge_size)

    @property
    def window_size(self) -> int | None:
        """The side of the tower's attention windows, in tokens."""
        return None

    def default_options(self, settings: Settings) -> dict[str, Any]:
        """Keep an item to half the context: a photo can take 16,384 tokens, and a video far more."""
        context_length = settings.max_model_len or self.config.text_config.max_position_embeddings
        max_tokens = max(context_length // 2, 1)
        fitting_pixels = max_tokens * self._token_side**2
        checkpoint_pixels = self.processor.image_processor.size["longest_edge"]
        limits = {
            "max_pixels": min(checkpoint_pixels, fitting_pixels),
            "total_pixels": fitting_pixels,
        }
        values = limits | super().default_options(settings)
        return self.parse_options(values, defaults=None, error_type=LoadError)

    def parse_options(
        self, values: Options, defaults: Options | None, error_type: type[DespinaError]
    ) -> dict[str, Any]:
        options = super().parse_options(values, defaults, error_type)
        if defaults:
            most = defaults["total_pixels"]
            if options.get("total_pixels", 0) > most:
                raise error_type(f"mm_processor_kwargs: `total_pixels` is over this model's {most}")
        # The model's `max_pixels` bounds a request's, which in turn bounds its `min_pixels`.
        limit = (defaults or options).get("max_pixels", math.inf)
        for name in ("max_pixels", "min_pixels"):
            if options.get(name, 0) > limit:
                raise error_type(
                    f"mm_processor_kwargs: `{name}` is {options[name]}, over the `max_pixels` of {limit}"
                )
            limit = options.get(name, limit)
        return options

    def process(self, image: Image.Image, options: Options) -> ProcessedMedia:
        longest = _MAX_ASPECT_RATIO * min(image.size)
        if max(image.size) > longest:
            width = min(image.width, longest)
            height = min(image.height, longest)
            image = image.resize((width, height))
        processor = self.processor.image_processor
        # What this processor calls edges are areas.
        max_pixels = options.get("max_pixels", processor.size["longest_edge"])
        min_pixels = options.get("min_pixels", processor.size["shortest_edge"])
        size = {"shortest_edge": min(min_pixels, max_pixels), "longest_edge": max_pixels}
        output = processor(image, size=size, return_tensors="pt", **RAW_PIXELS)

        merge_size = processor.merge_size
        _, patch_rows, patch_columns = output["image_grid_thw"][0].tolist()
        order, inputs = arrange_patches(patch_rows, patch_columns, merge_size, self.window_size)
        num_tokens = len(order)
        num_frames = processor.temporal_patch_size
        # [tokens, patches, 3, frames, pixels]
        shape = (num_tokens, merge_size**2, 3, num_frames, -1)
        patches = output["pixel_values"].view(shape)
        # The processor repeats an image as frames, so only the first is sent.
        first_frame = patches[torch.from_numpy(order), :, :, 0]
        inputs |= self.pixel_inputs(first_frame.flatten(0, 1))
        token_ids = [self.config.image_token_id] * num_tokens
        return ProcessedMedia(token_ids, np.arange(num_tokens), inputs)

    def largest_item(self, defaults: Options) -> ProcessedMedia:
        pixels_a_side = defaults["max_pixels"] ** 0.5
        tokens_a_side = math.ceil(pixels_a_side / self._token_side) + _ROUNDING_MARGIN
        side = tokens_a_side * self._token_side
        image = Image.new("RGB", (side, side))
        return self.process(image, {"max_pixels": side**2})

    def assemble(self, token_ids: list[int], placed: list[PlacedMedia]) -> Prompt:
        """Build the Prompt with M-RoPE position shifts.

        An image's tokens share one time position, and count rows and columns from it. A video's frames are
        either such images, or one block in which time advances. Text continues past the largest position.
        """
        prompt = super().assemble(token_ids, placed)
        if not placed:
            return prompt
        # The last column is for the tokens that follow the prompt.
        num_columns = len(token_ids) + 1
        shifts = np.zeros((NUM_AXES, num_columns), np.int32)
        for item in placed:
            block = _block_positions(item.media)
            size = block.shape[1]
            block_starts = item.start + item.media.embedding_offsets[::size]
            for start in block_starts:
                end = start + size
                shifts[:, start:end] += block - np.arange(size)
                num_positions = block.max() + 1
                shifts[:, end:] += num_positions - size
        return replace(prompt, position_shifts=shifts)

    def tower_spec(self) -> DecoderSpec:
        config = self.config.vision_config
        return tower_spec(
            num_layers=config.depth,
            hidden_size=config.embed_dim,
            num_heads=config.num_heads,
            mlp_size=int(config.embed_dim * config.mlp_ratio),
            activation=config.hidden_act,
            norm_style=NormStyle(1e-6, centred=True),
            rotary=qwen_rotary(config, config.embed_dim),
        )

    def build_encoder(self, ops: Ops) -> QwenEncoder:
        output_size = self.config.text_config.hidden_size
        spec = self.tower_spec()
        return QwenEncoder(self.config.vision_config, spec, ops, output_size)
