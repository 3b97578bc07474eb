"""Idefics3 and SmolVLM: a Llama decoder, and an image cut into square tiles."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from PIL import Image
from torch import Tensor, nn
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer

from despina.engine.models.family import ProcessedMedia, VisionFamily
from despina.engine.models.llama import llama_spec
from despina.engine.models.spec import DecoderSpec
from despina.errors import InvalidRequest

_TOWERS = {
    "idefics3": (Idefics3VisionTransformer, Idefics3Connector),
    "smolvlm": (SmolVLMVisionTransformer, SmolVLMConnector),
}
_Edge = Annotated[int, msgspec.Meta(ge=1)]
_Size = Annotated[dict[Literal["longest_edge"], _Edge], msgspec.Meta(min_length=1)]


class _Encoder(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        tower, connector = _TOWERS[config.model_type]
        self.vision_model = tower(config.vision_config)
        self.connector = connector(config)

    def forward(self, pixel_values: Tensor) -> Tensor:
        # [1, tiles, 3, side, side]. Each tile is resized to the full square, so no pixel needs a mask.
        features = self.vision_model(pixel_values=pixel_values[0]).last_hidden_state
        return self.connector(features).flatten(0, 1)


class Idefics3(VisionFamily):
    weight_renames = (
        (r"^model\.text_model\.", "decoder."),
        (r"^lm_head\.", "decoder.lm_head."),
        (r"^model\.", "encoder."),
    )
    processor_options: ClassVar = {"size": _Size, "do_image_splitting": bool}

    def decoder_spec(self) -> DecoderSpec:
        return replace(llama_spec(self.config.text_config), tied_head=self.config.tie_word_embeddings)

    def process(self, image: Image.Image, options: Mapping[str, Any]) -> ProcessedMedia:
        return self.expand_marker(image, ["pixel_values"], **options)

    def _longest_edge(self, defaults: Mapping[str, Any]) -> int:
        own = self.processor.image_processor.size["longest_edge"]
        return max(own, defaults["size"]["longest_edge"]) if "size" in defaults else own

    def largest_image(self, defaults: Mapping[str, Any]) -> tuple[Image.Image, Mapping[str, Any]]:
        edge = self._longest_edge(defaults)
        return Image.new("RGB", (edge, edge)), {"size": {"longest_edge": edge}, "do_image_splitting": True}

    def check_options(self, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        if "size" in options and options["size"]["longest_edge"] > (limit := self._longest_edge(defaults)):
            edge = options["size"]["longest_edge"]
            raise InvalidRequest(
                f"`mm_processor_kwargs`: `longest_edge` is {edge}, over this model's {limit}"
            )

    def build_encoder(self) -> nn.Module:
        return _Encoder(self.config)
