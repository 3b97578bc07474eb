"""CLIP and SigLIP, which embed texts and images into one space, each by a tower of its own.

The text tower is the decoder. An image is a prompt of one token, whose vector passes the decoder unchanged.
"""

import math
import re
import string
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from tokenizers import Regex, normalizers
from torch import Tensor, nn

from despina.engine.config.recipe import Head, Recipe
from despina.engine.kv_cache.inputs import LayerCache
from despina.engine.layers.decoder import Decoder
from despina.engine.layers.linear import Linear, empty_parameter
from despina.engine.layers.pixels import RAW_PIXELS
from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.tower import Encoder, Layers
from despina.engine.layers.transformer import AttentionInputs, Mlp, StepInputs
from despina.engine.models.family import LOADING_OPTIONS
from despina.engine.models.media_family import VisionFamily
from despina.engine.models.native.siglip import VIT_RENAMES, ClipVitEncoder, VitEncoder, vit_spec
from despina.engine.models.processed_media import Options, ProcessedMedia
from despina.engine.models.unread_keys import check_own_towers, check_uniform_layers
from despina.engine.ops.interface import Ops
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest, LoadError

_OLD_EOS_ID = 2  # CLIP's first configs have it by mistake, and their EOS is the highest id
_RENAMES = (
    (r"^(model\.)?text_model\.embeddings\.token_embedding\.", "decoder.embed_tokens."),
    (r"^(model\.)?text_model\.embeddings\.position_embedding\.", "decoder.embed_positions."),
    (r"^(model\.)?text_model\.encoder\.", "decoder."),
    (r"^(model\.)?text_model\.final_layer_norm\.", "decoder.norm."),
    (r"^(model\.)?(text_projection|text_model\.head)\.", "decoder.projection."),
    (r"^(model\.)?(?!decoder\.)", "encoder."),
    *VIT_RENAMES,
    (r"\.layer_norm1\.", ".input_layernorm."),
    (r"\.layer_norm2\.", ".post_attention_layernorm."),
    (r"\.out_proj\.", ".o_proj."),
    (r"\.fc1\.", ".up_proj."),
    (r"\.fc2\.", ".down_proj."),
    (r"^encoder\.head\.attention\.", "encoder.head."),
)


class _TextTower(Decoder):
    """Gives each text token its projected state, and each image's token the vector that it came with.

    That vector lies in the columns for deep-stack features, which are zero for text.
    """

    has_projection_bias: ClassVar[bool] = False

    def __init__(self, spec: DecoderSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        assert spec.embedding_size
        self.projection = Linear(spec.hidden_size, spec.embedding_size, bias=self.has_projection_bias)
        self.can_drop_rows = False

    def forward(self, x: Tensor, inputs: StepInputs, caches: list[LayerCache]) -> Tensor:
        width = self.spec.hidden_size
        states = super().forward(x[:, :width], inputs, caches)
        text_vectors = self.projection(states)
        if x.shape[1] == width:
            return text_vectors
        image_vectors = x[:, width : width + self.projection.out_size]
        is_image = image_vectors.ne(0).any(dim=1, keepdim=True)
        return torch.where(is_image, image_vectors, text_vectors)


class _SiglipTextTower(_TextTower):
    has_projection_bias = True


def _as_decoder_rows(vectors: Tensor, text_spec: DecoderSpec) -> Tensor:
    """Put images' `vectors` into the columns where the text tower looks for them."""
    num_before = text_spec.hidden_size
    num_after = text_spec.media_size - num_before - vectors.shape[1]
    return F.pad(vectors, (num_before, num_after))


class _ClipImageTower(ClipVitEncoder):
    """An image's vector is the projected state of its class token."""

    is_batch_invariant = True

    def __init__(self, config: Any, ops: Ops, text_spec: DecoderSpec) -> None:
        vision = config.vision_config
        super().__init__(vision, ops)
        self.visual_projection = Linear(vision.hidden_size, config.projection_dim, bias=False)
        self._text_spec = text_spec

    def forward(self, attention: AttentionInputs, pixel_values: Tensor) -> Layers:
        (x,) = yield from self.tower(self.embed(pixel_values), attention)
        class_states = self.post_layernorm(x[:: self.fixed_rows])
        return _as_decoder_rows(self.visual_projection(class_states), self._text_spec)


class _AttentionPool(nn.Module):
    """SigLIP's head: one learned query attends to an image's patches, and an MLP follows."""

    def __init__(self, spec: DecoderSpec, ops: Ops) -> None:
        super().__init__()
        width = spec.hidden_size
        self._head_shape = (spec.num_heads, spec.head_size)
        self.probe = empty_parameter(1, width)
        self.q_proj = Linear(width, width, bias=True)
        self.k_proj = Linear(width, width, bias=True)
        self.v_proj = Linear(width, width, bias=True)
        self.o_proj = Linear(width, width, bias=True)
        self.layernorm = nn.LayerNorm(width, spec.norm_style.eps)
        self.mlp = Mlp(spec, ops)

    def forward(self, patches: Tensor, num_images: int) -> Tensor:
        """Pool `patches` [images * patches, hidden] into [images, hidden]."""
        query = self.q_proj(self.probe).view(self._head_shape)
        keys = self.k_proj(patches).view(num_images, -1, *self._head_shape)
        values = self.v_proj(patches).view_as(keys)
        _, head_size = self._head_shape
        scores = (keys.float() * query.float()).sum(dim=3, keepdim=True) * head_size**-0.5
        pooled = (scores.softmax(dim=1) * values).sum(dim=1)
        x = self.o_proj(pooled.flatten(1).to(patches.dtype))
        return x + self.mlp(self.layernorm(x))


class _SiglipImageTower(VitEncoder):
    """An image's vector is what its head pools from all the patches."""

    def __init__(self, config: Any, ops: Ops, text_spec: DecoderSpec) -> None:
        super().__init__(config, ops, has_class_token=False)
        self.head = _AttentionPool(self.tower.spec, ops)
        self._text_spec = text_spec

    def forward(self, attention: AttentionInputs, pixel_values: Tensor) -> Layers:
        x = self.embed_patches(pixel_values) + self.position_embedding.weight
        (x,) = yield from self.tower(x.flatten(0, 1), attention)
        vectors = self.head(self.post_layernorm(x), len(pixel_values))
        return _as_decoder_rows(vectors, self._text_spec)


class _TwoTowers(VisionFamily):
    """What CLIP and SigLIP share. Each input is one text or one image."""

    weight_renames = _RENAMES
    needs_template = False

    def load_config(self) -> Any:
        config = super().load_config()
        check_uniform_layers(config)
        check_own_towers(config)
        return config

    @property
    def generates(self) -> bool:
        return False

    def _text_spec(self, vector_size: int, is_causal: bool) -> DecoderSpec:
        config = self.config.text_config
        return replace(
            vit_spec(config),
            vocab_size=config.vocab_size,
            max_positions=config.max_position_embeddings,
            learned_positions=True,
            tied_head=True,
            keeps_keys=False,
            is_causal=is_causal,
            embedding_size=vector_size,
            num_deepstack=math.ceil(vector_size / config.hidden_size),
        )

    def tower_spec(self) -> DecoderSpec:
        return vit_spec(self.config.vision_config)

    def own_recipe(self) -> Recipe:
        size = self.decoder_spec().embedding_size
        assert size
        return Recipe(heads={"embed": Head(size=size, modes=("last",))})

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        if name.startswith("encoder.logit_"):  # a scale and a bias that turn a cosine into a logit
            return []
        return super().convert_weight(name, weight)

    def stored_path(self, path: str) -> str:
        return f"text_model.encoder.{path}"

    @property
    def placeholder(self) -> str:
        """Any token would do, since an image has no text beside it."""
        return str(self.processor.tokenizer.eos_token)

    @property
    def lone_image_prompt(self) -> str:
        return self.placeholder

    def tokenize(self, text: str, tokenizer: Tokenizer) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=text != self.lone_image_prompt)

    def process(self, image: Image.Image, options: Options) -> ProcessedMedia:
        output = self.processor.image_processor(image, return_tensors="pt", **RAW_PIXELS)
        token_ids = [self.processor.tokenizer.eos_token_id]
        return ProcessedMedia(token_ids, np.arange(1), self.pixel_inputs(output["pixel_values"]))


class Clip(_TwoTowers):
    """Its text tower is causal, and a text's vector is that of its first EOS token."""

    decoder_class = _TextTower

    def decoder_spec(self) -> DecoderSpec:
        return self._text_spec(self.config.projection_dim, is_causal=True)

    def build_encoder(self, ops: Ops) -> Encoder:
        return _ClipImageTower(self.config, ops, self.decoder_spec())

    def pooling_tokens(self, token_ids: list[int]) -> list[int]:
        """Drop the tokens after the one that is pooled, which does not see them."""
        eos_id = self.config.text_config.eos_token_id
        has_old_id = eos_id == _OLD_EOS_ID
        if has_old_id:
            eos_id = self.processor.tokenizer.eos_token_id
        if eos_id not in token_ids:
            raise InvalidRequest(
                f"this model pools a text at its EOS token, {eos_id}, and the text has none; "
                "add it, or leave `add_special_tokens` on"
            )
        pooled_id = max(token_ids) if has_old_id else eos_id
        return token_ids[: token_ids.index(pooled_id) + 1]


class Siglip(_TwoTowers):
    """Its text tower sees both ways. A text is padded to the full length, and pooled at the last position."""

    decoder_class = _SiglipTextTower

    def decoder_spec(self) -> DecoderSpec:
        vision = self.config.vision_config
        if not getattr(vision, "vision_use_head", True):
            raise LoadError("the config's `vision_use_head` is false, so an image has no vector")
        size = (
            getattr(self.config.text_config, "projection_size", None) or self.config.text_config.hidden_size
        )
        if size != vision.hidden_size:
            raise LoadError(f"the texts' vectors have the size {size}, but the images' {vision.hidden_size}")
        return self._text_spec(size, is_causal=False)

    def build_encoder(self, ops: Ops) -> Encoder:
        return _SiglipImageTower(self.config.vision_config, ops, self.decoder_spec())

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        prefix, is_fused, kind = name.partition(".in_proj_")
        if is_fused:
            names = [f"{prefix}.{part}_proj.{kind}" for part in "qkv"]
            return zip(names, weight.tensor_split(3), strict=True)
        return super().convert_weight(name, weight)

    def pooling_tokens(self, token_ids: list[int]) -> list[int]:
        """Pad the text as it was padded in training, where the padding was not masked."""
        tokenizer = self.processor.tokenizer
        num_missing = self.config.text_config.max_position_embeddings - len(token_ids)
        padding = [tokenizer.pad_token_id] * num_missing
        if tokenizer.padding_side == "left":
            return padding + token_ids
        return token_ids + padding

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoImageProcessor, SiglipProcessor

        images = AutoImageProcessor.from_pretrained(self.checkpoint.folder, trust_remote_code=False)
        return SiglipProcessor(images, self._read_tokenizer())

    def load_tokenizer(self) -> Any:
        return self.processor.tokenizer

    def _read_tokenizer(self) -> Any:
        """Read tokenizer.json, even where the checkpoint names the first SigLIP's sentencepiece class."""
        from transformers import AutoTokenizer, PreTrainedTokenizerFast
        from transformers.models.auto.tokenization_auto import get_tokenizer_config

        folder = self.checkpoint.tokenizer_folder
        if get_tokenizer_config(folder).get("tokenizer_class") != "SiglipTokenizer":
            return AutoTokenizer.from_pretrained(folder, **LOADING_OPTIONS)
        if not (folder / "tokenizer.json").is_file():
            raise LoadError(
                "the checkpoint has no tokenizer.json; set `tokenizer` to one that has, "
                "such as google/siglip-base-patch16-224"
            )
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        # That class drops all punctuation, but the published file keeps slashes and angle brackets.
        punctuation = Regex(f"[{re.escape(string.punctuation)}]")
        backend = tokenizer.backend_tokenizer
        steps = [normalizers.Replace(punctuation, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        return tokenizer
