"""Idefics3 and SmolVLM: a Llama decoder, and an image cut into square tiles."""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from despina.engine.layers.pixels import RAW_PIXELS
from despina.engine.layers.spec import DecoderSpec
from despina.engine.models.media_family import VisionFamily
from despina.engine.models.native.llama import llama_spec
from despina.engine.models.native.siglip import VIT_RENAMES, SiglipEncoder, vit_spec
from despina.engine.models.processed_media import FRAME_OPTIONS, LongestEdge, Options, ProcessedMedia
from despina.engine.models.video import VideoInput
from despina.engine.ops.interface import Ops


class _SmolVLMVideo(VideoInput):
    """Each frame is one tile, after a line of text with its time."""

    def sampling(self, metadata: Any, options: Options) -> Options:
        return {name: options[name] for name in FRAME_OPTIONS if name in options}  # `num_frames` is a cap

    def process(self, frames: np.ndarray, metadata: Any, options: Options) -> ProcessedMedia:
        # The processor enlarges frames before it shrinks them, so it gets them one by one.
        tiles = []
        for frame in frames:
            output = self.processor(
                frame[None], do_sample_frames=False, input_data_format="channels_last", **RAW_PIXELS
            )
            tiles.append(self.pixel_inputs(output["pixel_values"][0]))
        # The tokens depend only on the frames' number and times, so one pixel of each will do.
        dots = frames[:, :1, :1]
        output = self.run_processor(dots, metadata, do_resize=False)
        token_ids = output["input_ids"][0].numpy()
        offsets = np.flatnonzero(token_ids == self.family.config.image_token_id)
        return ProcessedMedia(
            token_ids=token_ids.tolist(),
            embedding_offsets=offsets,
            inputs=tiles[0],
            later_frames=tiles[1:],
        )


class Idefics3(VisionFamily):
    """Idefics3 or SmolVLM. A checkpoint whose processor takes video, as SmolVLM2's does, gets that too."""

    weight_renames = (
        (r"^model\.text_model\.", "decoder."),
        (r"^lm_head\.", "decoder.lm_head."),
        (r"^model\.connector\.", "encoder.multi_modal_projector."),
        (r"^model\.", "encoder."),
        *VIT_RENAMES,
    )
    processor_options: ClassVar = {"size": LongestEdge, "do_image_splitting": bool}

    @cached_property
    def video(self) -> VideoInput | None:
        if hasattr(self.processor, "video_processor"):
            return _SmolVLMVideo(self)
        return None

    def decoder_spec(self) -> DecoderSpec:
        spec = llama_spec(self.config.text_config)
        return replace(spec, tied_head=self.config.tie_word_embeddings)

    def longest_edge(self, defaults: Options) -> int:
        """Return the checkpoint's limit, or a higher one in `defaults`: a larger image is only more tiles."""
        own = self.processor.image_processor.size["longest_edge"]
        if "size" not in defaults:
            return own
        return max(own, defaults["size"]["longest_edge"])

    def largest_item(self, defaults: Options) -> ProcessedMedia:
        edge = self.longest_edge(defaults)
        options = {"size": {"longest_edge": edge}, "do_image_splitting": True}
        image = Image.new("RGB", (edge, edge))
        return self.process(image, options)

    def tower_spec(self) -> DecoderSpec:
        return vit_spec(self.config.vision_config)

    def build_encoder(self, ops: Ops) -> SiglipEncoder:
        """Build a plain SigLIP encoder. It needs no mask, as each tile is resized to the full square."""
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

        projector = Idefics3Connector(self.config)
        return SiglipEncoder(self.config.vision_config, ops, projector)
