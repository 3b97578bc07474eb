"""ColPali and ColQwen2: vision models that give a vector for each token of a query or of a page."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

from tokenizers.processors import TemplateProcessing
from torch import Tensor

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.recipe import Dense, Head, Recipe
from despina.engine.layers.spec import DecoderSpec, require_model_type
from despina.engine.models.media_family import VisionFamily
from despina.engine.models.native.paligemma import PaliGemma
from despina.engine.models.native.qwen2_5_vl import Qwen25VL
from despina.engine.models.native.qwen2_vl import Qwen2VL
from despina.engine.models.unread_keys import check_own_decoder, check_own_towers, check_uniform_layers
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import LoadError

_NUM_AUGMENTATION_TOKENS = 10  # after each query
_PROJECTION = "embedding_proj_layer"
_SKIPPED = "decoder.skipped"
_RETRIEVER_RENAMES = (
    # The pooler loads the projection, and nothing needs the language model's head.
    (rf"^.*\b({_PROJECTION}|lm_head)\..*", _SKIPPED),
    (r"^(model\.)?vlm\.(model\.)*", "model."),
)


class _Retriever(VisionFamily):
    """What a retriever adds to the vision model that it wraps. `config` is that model's."""

    wrapped_type: str

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        require_model_type(self.config, self.wrapped_type)
        check_uniform_layers(self.config)
        check_own_decoder(self.config.text_config, cast(DecoderSpec, self.decoder_spec()))
        check_own_towers(self.config)
        self.tower_spec()  # which refuses the variants that the family lacks

    def load_config(self) -> Any:
        outer = super().load_config()
        self._vector_size: int = outer.embedding_dim
        config = outer.vlm_config
        config.dtype = outer.dtype or config.dtype
        return config

    @property
    def generates(self) -> bool:
        return False

    def own_recipe(self) -> Recipe:
        projection = Dense(
            name=_PROJECTION,
            in_size=self.config.text_config.hidden_size,
            out_size=self._vector_size,
            has_bias=True,
        )
        return Recipe(heads={"token_embed": Head(size=self._vector_size, steps=(projection,))})

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        if name == _SKIPPED:
            return []
        return super().convert_weight(name, weight)

    def stored_path(self, path: str) -> str:
        return f"vlm.language_model.{path}"

    def load_tokenizer(self) -> Any:
        """Make the end that the processor gives to a query the tokenizer's own, so truncation spares it."""
        tokenizer = super().load_tokenizer()
        if tokenizer.num_special_tokens_to_add():
            raise LoadError(
                "the tokenizer adds special tokens of its own, which this family does not support"
            )
        end = self.processor.query_augmentation_token * _NUM_AUGMENTATION_TOKENS + "\n"
        encoded = tokenizer.backend_tokenizer.encode(end, add_special_tokens=False)
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single="$A end",
            pair="$A $B end",
            special_tokens=[{"id": "end", "ids": encoded.ids, "tokens": encoded.tokens}],
        )
        return tokenizer

    def tokenize(self, text: str, tokenizer: Tokenizer) -> list[int]:
        """Tokenize an image's prompt, which does not end as a query does."""
        return tokenizer.encode(text, add_special_tokens=False)


class ColPali(_Retriever, PaliGemma):
    """A retriever on PaliGemma, in which all of an input's tokens attend to each other."""

    wrapped_type = "paligemma"
    weight_renames = _RETRIEVER_RENAMES + PaliGemma.weight_renames

    def decoder_spec(self) -> DecoderSpec:
        return replace(super().decoder_spec(), tied_head=True)

    @property
    def lone_image_prompt(self) -> str:
        processor = self.processor
        return f"{self.placeholder}{processor.tokenizer.bos_token}{processor.visual_prompt_prefix}\n"

    def pooling_text(self, text: str, is_query: bool) -> str:
        """Write `text` as a query. For the processor, every text is one."""
        return f"{self.processor.tokenizer.bos_token}{self.processor.query_prefix}{text}"


class ColQwen2(_Retriever, Qwen2VL):
    """A retriever on Qwen2-VL."""

    wrapped_type = "qwen2_vl"
    weight_renames = _RETRIEVER_RENAMES + Qwen2VL.weight_renames
    video = None  # type: ignore[assignment]

    def decoder_spec(self) -> DecoderSpec:
        return replace(super().decoder_spec(), tied_head=True)

    @property
    def lone_image_prompt(self) -> str:
        return str(self.processor.visual_prompt_prefix)

    def pooling_text(self, text: str, is_query: bool) -> str:
        """Write `text` as a query. For the processor, every text is one."""
        return f"{self.processor.query_prefix}{text}"


class ColQwen25(ColQwen2, Qwen25VL):
    """A retriever on Qwen2.5-VL."""

    wrapped_type = "qwen2_5_vl"
