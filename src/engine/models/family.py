"""The base class of model families, which adapt a checkpoint's config, weights and prompts to the engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig

from despina.engine.config.checkpoint import Checkpoint, read_json
from despina.engine.config.recipe import Recipe, last_token_recipe
from despina.engine.layers.decoder import Decoder
from despina.engine.layers.spec import ModelSpec
from despina.engine.models.classifiers import classifier_recipe, is_classifier, unpooled_pad_id
from despina.engine.models.text_rules import TextRules
from despina.engine.models.unread_keys import check_any_model
from despina.engine.quantization.config import read_quantization
from despina.engine.tokenization.kimi import load_kimi_tokenizer, needs_tiktoken_file
from despina.engine.tokenization.tekken import load_tekken
from despina.errors import LoadError, describe

# With mistral-common installed, transformers would prefer a tokenizer that has no `tokenizers` backend.
LOADING_OPTIONS = {"trust_remote_code": False, "mistral_format": False}
Renames = tuple[tuple[str, str], ...]  # each is a pattern and its replacement


def _add_eos_of_remote_code(tokenizer: Any, config: dict[str, Any]) -> None:
    """gte-Qwen2's own tokenizer class appends the token that is pooled, which its tokenizer.json does not."""
    is_asked = config.get("auto_map") and config.get("add_eos_token")
    if is_asked and tokenizer.encode("a")[-1] != tokenizer.eos_token_id:
        tokenizer.add_bos_token = bool(config.get("add_bos_token"))
        tokenizer.add_eos_token = True


class Family(TextRules, ABC):
    """What is particular to one architecture.

    The frontend makes one too, so it must be cheap to build. For a text model it may get a `FamilySummary`.
    """

    # Applied in order to each of the checkpoint's weight names. Ours start with `decoder.` or `encoder.`.
    weight_renames: ClassVar[Renames] = (
        (r"^model\.", "decoder."),
        (r"^lm_head\.", "decoder.lm_head."),
    )
    # If not empty, only weights that start with one of these patterns are read, with that part replaced.
    weight_view: Renames = ()
    bidirectional_prompt: ClassVar[bool] = False  # all the prompt's tokens attend to each other
    can_attend_both_ways: ClassVar[bool] = False  # it reads the config's keys that ask for that
    backend_name: ClassVar[str] = "native"  # a key of the registry's back ends
    decoder_class: ClassVar[type[Decoder]] = Decoder  # that the native back end builds from the spec
    transcribes: ClassVar[bool] = False  # its prompts are Whisper's

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.quantization = read_quantization(checkpoint)
        self.config = self.load_config()
        check_any_model(self.config, self.bidirectional_prompt, self.can_attend_both_ways)

    @abstractmethod
    def decoder_spec(self) -> ModelSpec: ...

    @property
    def media_family(self) -> Any:
        """The family itself if it is a MediaFamily, and else None. Asking so imports no media's code."""
        return None

    @property
    def model_type(self) -> str:
        return self.config.model_type

    @property
    def vocab_size(self) -> int:
        return self.decoder_spec().vocab_size

    @property
    def num_token_ids(self) -> int:
        """The number of distinct tokens in prompts, with those that have an embedding but no logit."""
        spec = self.decoder_spec()
        return spec.vocab_size + spec.extra_embeddings

    @property
    def config_eos_ids(self) -> Any:
        """The config's `eos_token_id`: a token, a list of them, or None."""
        eos_ids = getattr(self.config, "eos_token_id", None)
        if eos_ids is None:
            return getattr(self.config.get_text_config(), "eos_token_id", None)
        return eos_ids

    @property
    def is_recurrent(self) -> bool:
        """Whether some of its layers keep a state in place of keys and values."""
        return bool(self.decoder_spec().states)

    @property
    def generates(self) -> bool:
        """Whether it is made to write text. An encoder or a classifier is not."""
        return not is_classifier(self.config)

    @property
    def num_segments(self) -> int:
        """How many token types it tells apart. A token of type `t` has `t * vocab_size` added to its id."""
        return 1

    @property
    def state_size(self) -> int:
        """The size of a token's final hidden state."""
        spec = self.decoder_spec()
        return spec.embedding_size or spec.hidden_size

    def own_recipe(self) -> Recipe:
        """Return how the architecture pools, where neither the checkpoint's files nor the settings say."""
        if is_classifier(self.config):
            return classifier_recipe(self.config, self.state_size)
        return last_token_recipe(self.state_size)

    @cached_property
    def unpooled_pad_id(self) -> int | None:
        return unpooled_pad_id(self.config, self.own_recipe())

    def load_config(self) -> Any:
        """Read the checkpoint's config with `hf_overrides`, as an object of transformers' class for it."""
        values = self.checkpoint.read_config()
        if values == self.checkpoint.read_json("config.json"):
            return AutoConfig.from_pretrained(self.checkpoint.folder, trust_remote_code=False)
        if values["model_type"] == "mistral" and "layer_types" in values:  # as AutoConfig has it
            values["model_type"] = "ministral"
        config_class = CONFIG_MAPPING[values["model_type"]]
        try:
            return config_class.from_dict(values)
        except (AttributeError, KeyError) as error:
            cause = describe(error)
            if isinstance(error, AttributeError) and error.name == "max_position_embeddings":
                cause = "they ask for a scaled RoPE, and it has no `max_position_embeddings` to scale"
            raise LoadError(
                f"with `hf_overrides`, transformers cannot read a config of the type {values['model_type']}: "
                f"{cause}"
            ) from error

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast  # of no use to the engine process

        folder = self.checkpoint.tokenizer_folder
        if self.checkpoint.gguf and folder == self.checkpoint.folder:
            # For some model types, AutoTokenizer would put its own rules in place of the file's.
            return PreTrainedTokenizerFast.from_pretrained(folder)
        has_usual_file = (folder / "tokenizer.json").is_file()
        if not has_usual_file and (folder / "tekken.json").is_file():
            return load_tekken(folder)
        if needs_tiktoken_file(folder):
            return load_kimi_tokenizer(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder, **LOADING_OPTIONS)
        if (self.checkpoint.root / "modules.json").is_file() and not self.checkpoint.is_for_generation:
            _add_eos_of_remote_code(tokenizer, read_json(folder / "tokenizer_config.json") or {})
        return tokenizer

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        """Rearrange or split `weight`, whose `name` has been through `weight_renames`."""
        return [(name, weight)]

    def stored_path(self, path: str) -> str:
        """Return what a `quantization_config` calls the decoder's matrix at `path`, which is `layers...`."""
        prefix = "model.language_model" if hasattr(self.config, "text_config") else "model"
        return f"{prefix}.{path}"
