"""Pixtral as Mistral publishes it: params.json, consolidated.safetensors and tekken.json."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from torch import Tensor
from transformers import (
    LlavaConfig,
    MistralConfig,
    PixtralImageProcessor,
    PixtralProcessor,
    PixtralVisionConfig,
)

from despina.engine.models.native.pixtral import TOWER_RENAMES, Pixtral
from despina.engine.tokenization.tekken import load_tekken
from despina.errors import LoadError

_DEFAULT_POSITIONS = 128_000
# What later Mistral models add to params.json. Ignoring any of them would give wrong outputs.
_UNSUPPORTED = (
    "moe",
    "yarn",
    "quantization",
    "quantization_config",
    "add_pre_mm_projector_layer_norm",
    "sliding_window",
    "llama_4_scaling",
    "tied_embeddings",
)
_ROTATED = re.compile(r"^(decoder|encoder)\..*\.[qk]_proj\.weight$")


class MistralFormatPixtral(Pixtral):
    """Builds transformers' config and processor from Mistral's files, and is then a Pixtral."""

    weight_renames = (
        (r"^vision_encoder\.", "encoder.vision_tower."),
        (r"^vision_language_adapter\.w_in\.", "encoder.multi_modal_projector.linear_1."),
        (r"^vision_language_adapter\.w_out\.", "encoder.multi_modal_projector.linear_2."),
        (r"^tok_embeddings\.", "decoder.embed_tokens."),
        (r"^output\.", "decoder.lm_head."),
        (r"^(layers|norm)\.", r"decoder.\1."),
        (r"\.w([qkvo])\.", r".\1_proj."),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
        *TOWER_RENAMES,  # the decoder's layers are named as the tower's are
    )

    def load_config(self) -> Any:
        if self.checkpoint.hf_overrides:
            raise LoadError("`hf_overrides` changes config.json, which Mistral's own format lacks")
        text = self.checkpoint.read_json("params.json") or {}
        vision = text.get("vision_encoder")
        if not vision:
            raise LoadError(
                "in Mistral's own format only Pixtral is supported, and params.json has no `vision_encoder`"
            )
        found = []
        for key in _UNSUPPORTED:
            if text.get(key) or vision.get(key):
                found.append(key)
        if found:
            raise LoadError(f"params.json has {', '.join(found)}, which Pixtral has not; it is not supported")
        return LlavaConfig(
            text_config=MistralConfig(
                vocab_size=text["vocab_size"],
                hidden_size=text["dim"],
                intermediate_size=text["hidden_dim"],
                num_hidden_layers=text["n_layers"],
                num_attention_heads=text["n_heads"],
                num_key_value_heads=text["n_kv_heads"],
                head_dim=text["head_dim"],
                rms_norm_eps=text["norm_eps"],
                rope_theta=text["rope_theta"],
                max_position_embeddings=text.get("max_position_embeddings", _DEFAULT_POSITIONS),
                sliding_window=None,
            ),
            vision_config=PixtralVisionConfig(
                hidden_size=vision["hidden_size"],
                intermediate_size=vision["intermediate_size"],
                num_hidden_layers=vision["num_hidden_layers"],
                num_attention_heads=vision["num_attention_heads"],
                image_size=vision["image_size"],
                patch_size=vision["patch_size"],
                rope_theta=vision["rope_theta"],
                hidden_act="silu",
            ),
            image_token_index=vision.get("image_token_id", 10),
            vision_feature_layer=-1,
            vision_feature_select_strategy="full",
            multimodal_projector_bias=vision.get("adapter_bias", True),
        )

    @cached_property
    def processor(self) -> Any:
        tokenizer = load_tekken(self.checkpoint.folder)
        edge = self.config.vision_config.image_size
        patch = self.config.vision_config.patch_size
        patch_size = {"height": patch, "width": patch}
        images = PixtralImageProcessor(size={"longest_edge": edge}, patch_size=patch_size)
        return PixtralProcessor(images, tokenizer, patch_size=patch, chat_template=tokenizer.chat_template)

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        """Permute Q and K weights from Mistral's interleaved RoPE to ours, which pairs a head's halves."""
        match = _ROTATED.match(name)
        if match:
            config = self.config.vision_config
            if match[1] == "decoder":
                config = self.config.text_config
            num_pairs = config.head_dim // 2
            pairs = weight.unflatten(0, (-1, num_pairs, 2))
            weight = pairs.transpose(1, 2).flatten(0, 2)
        return super().convert_weight(name, weight)
