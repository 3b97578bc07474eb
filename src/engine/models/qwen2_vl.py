"""Qwen2-VL: a tower that takes an image at its own size, and rotary positions in time, height and width."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from PIL import Image
from torch import Tensor, nn
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel

from despina.engine.core.request import Prompt
from despina.engine.models.media_family import Options, PlacedMedia, ProcessedMedia, VisionFamily
from despina.engine.models.spec import DecoderSpec, activation_named, shared_fields, sliding_layers
from despina.engine.ops.interface import NormStyle
from despina.engine.parsing import PositiveCount
from despina.engine.settings import Settings
from despina.errors import DespinaError, LoadError

_MAX_ASPECT_RATIO = 200  # the processor refuses more
# The processor rounds each side up to whole tokens, which can pass `max_pixels`. At that ratio, it adds
# fewer tokens than this many more rows and columns would add to a square.
_ROUNDING_MARGIN = 8


class _Encoder(nn.Module):
    def __init__(self, tower: Any) -> None:
        super().__init__()
        self.visual = tower
        # A convolution whose kernel is its whole input is a matrix product, which has faster kernels.
        weight = tower.patch_embed.proj.weight
        tower.patch_embed = nn.Linear(weight[0].numel(), len(weight), bias=False)

    def forward(self, pixel_values: Tensor, grid_thw: Tensor) -> Tensor:
        return self.visual(pixel_values, grid_thw).pooler_output


class Qwen2VL(VisionFamily):
    weight_renames = (
        (r"^(model\.)?visual\.", "encoder.visual."),
        (r"^model\.(language_model\.)?", "decoder."),
        (r"^lm_head\.", "decoder.lm_head."),
        (r"\.patch_embed\.proj\.", ".patch_embed."),
    )
    processor_options: ClassVar = {"min_pixels": PositiveCount, "max_pixels": PositiveCount}
    user_turn = "<|im_start|>user\n"
    tower_class: ClassVar[type] = Qwen2VisionTransformerPretrainedModel

    def decoder_spec(self) -> DecoderSpec:
        config = self.config.text_config
        spec = DecoderSpec(
            **shared_fields(config) | {"tied_head": self.config.tie_word_embeddings},
            norm_style=NormStyle(config.rms_norm_eps),
            activation=activation_named(config.hidden_act),
            qkv_bias=True,
            window=config.sliding_window,
            windowed_layers=sliding_layers(config),
        )
        sections = config.rope_parameters.get("mrope_section", [16, 24, 24])
        axes = tuple(index % 3 for index, size in enumerate(sections) for _ in range(size))
        if len(axes) != (count := len(spec.rotary.frequencies)):
            raise LoadError(f"`mrope_section` is {sections}, but must add up to a head's {count} frequencies")
        return replace(spec, rotary=replace(spec.rotary, axes=axes))

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        return [(name, weight.flatten(1) if name.endswith(".patch_embed.weight") else weight)]

    def markers(self, count: int) -> str:
        return f"<|vision_start|>{self.marker}<|vision_end|>" * count

    @property
    def _token_side(self) -> int:
        """In pixels."""
        return int(self.config.vision_config.patch_size * self.config.vision_config.spatial_merge_size)

    def default_options(self, settings: Settings) -> dict[str, Any]:
        """Left alone, a photo takes up to 16,384 tokens, and a short context would refuse it."""
        context_length = settings.max_model_len or self.config.text_config.max_position_embeddings
        fitting = max(context_length // 2, 1) * self._token_side**2
        limit = {"max_pixels": min(self.processor.image_processor.size["longest_edge"], fitting)}
        options = super().default_options(settings)
        return self.parse_options(limit | options, None, LoadError)

    def parse_options(
        self, values: Options, defaults: Options | None, error_type: type[DespinaError]
    ) -> dict[str, Any]:
        options = super().parse_options(values, defaults, error_type)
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
        most = options.get("max_pixels", processor.size["longest_edge"])
        least = min(options.get("min_pixels", processor.size["shortest_edge"]), most)
        output = processor(image, size={"shortest_edge": least, "longest_edge": most}, return_tensors="pt")
        inputs = {
            "pixel_values": output["pixel_values"].numpy(),
            "grid_thw": output["image_grid_thw"].numpy(),
        }
        count = len(inputs["pixel_values"]) // processor.merge_size**2
        return ProcessedMedia([self.config.image_token_id] * count, np.arange(count), inputs)

    def largest_item(self, defaults: Options) -> ProcessedMedia:
        tokens_a_side = math.ceil(defaults["max_pixels"] ** 0.5 / self._token_side) + _ROUNDING_MARGIN
        side = tokens_a_side * self._token_side
        return self.process(Image.new("RGB", (side, side)), {"max_pixels": side**2})

    def assemble(self, token_ids: list[int], placed: list[PlacedMedia]) -> Prompt:
        """An image's tokens share a time and count rows and columns from it. Text goes on past them all."""
        shifts = np.zeros((3, len(token_ids) + 1), np.int32)
        for _, start, media in placed:
            _, rows, columns = media.inputs["grid_thw"][0] // self.config.vision_config.spatial_merge_size
            end = start + rows * columns
            shifts[:, start:end] += np.indices((1, rows, columns)).reshape(3, -1) - np.arange(end - start)
            shifts[:, end:] += max(rows, columns) - rows * columns
        return replace(super().assemble(token_ids, placed), position_shifts=shifts if placed else None)

    def build_encoder(self) -> nn.Module:
        return _Encoder(self.tower_class(self.config.vision_config))
