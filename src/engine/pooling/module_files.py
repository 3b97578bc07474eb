"""Reads the JSON files of sentence-transformers into structs, and refuses the keys that we do not know."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from despina.engine.config.checkpoint import read_json
from despina.engine.config.modules import broken, lacking
from despina.engine.config.parsing import Count, PositiveCount
from despina.errors import LoadError

TOKENS = "token_embeddings"
SENTENCE = "sentence_embedding"
SCORES = "scores"
CAUSAL_LOGITS = "causal_logits"

_Struct = TypeVar("_Struct", bound=msgspec.Struct)


class _Strict(msgspec.Struct, forbid_unknown_fields=True):
    """A module's config. Any further key might change its result."""


class ModelFile(msgspec.Struct, frozen=True, kw_only=True):
    """config_sentence_transformers.json. The library passes over other keys too."""

    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    similarity_fn_name: str | None = None
    truncate_dim: PositiveCount | None = None
    activation_fn: str | None = None


class ModalityEntry(_Strict):
    """Which of the model's methods takes one kind of input, and which of its outputs is kept."""

    method: str
    method_output_name: str | list[str | int] | None
    format: str = "auto"  # of a message's content, which PoolingTemplate finds by trial


class TransformerFile(_Strict):
    """sentence_bert_config.json, which is the Transformer module's."""

    transformer_task: str = "feature-extraction"
    modality_config: dict[str, ModalityEntry] = {}
    module_output_name: str | None = None
    processing_kwargs: dict[str, dict[str, Any] | None] | None = None
    max_seq_length: Annotated[float, msgspec.Meta(ge=1)] | None = None  # 1e30 stands for no limit
    do_lower_case: bool | None = None
    unpad_inputs: bool | None = None  # which changes no result
    backend: str | None = None  # which the library ignores
    query_length: Any = None
    document_length: Any = None
    query_expansion: Any = None
    model_kwargs: dict[str, Any] = {}
    processor_kwargs: dict[str, Any] = {}
    config_kwargs: dict[str, Any] = {}
    # The former names of those three.
    model_args: dict[str, Any] = {}
    tokenizer_args: dict[str, Any] = {}
    config_args: dict[str, Any] = {}


PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class PoolingFile(_Strict):
    """The config.json of a Pooling module."""

    pooling_mode: PoolingMode | list[PoolingMode] | None = None
    include_prompt: bool = True
    # The library only reports this size, so published files have wrong ones.
    embedding_dimension: int | None = None
    word_embedding_dimension: int | None = None
    # Earlier versions wrote a switch for each mode.
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: bool = False
    pooling_mode_lasttoken: bool = False

    @property
    def modes(self) -> list[PoolingMode]:
        """The modes, in the order in which their results are joined."""
        if self.pooling_mode:
            return self.pooling_mode if isinstance(self.pooling_mode, list) else [self.pooling_mode]
        switches: dict[PoolingMode, bool] = {
            "cls": self.pooling_mode_cls_token,
            "max": self.pooling_mode_max_tokens,
            "mean": self.pooling_mode_mean_tokens,
            "mean_sqrt_len_tokens": self.pooling_mode_mean_sqrt_len_tokens,
            "weightedmean": self.pooling_mode_weightedmean_tokens,
            "lasttoken": self.pooling_mode_lasttoken,
        }
        return [mode for mode, is_on in switches.items() if is_on] or ["mean"]


class DenseFile(_Strict):
    """The config.json of a Dense module."""

    in_features: PositiveCount
    out_features: PositiveCount
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: str = SENTENCE
    module_output_name: str | None = None


class LayerNormFile(_Strict):
    """The config.json of a LayerNorm module."""

    dimension: PositiveCount


class NormalizeFile(_Strict):
    """The config.json of a Normalize module."""

    module_input_name: str = SENTENCE
    module_output_name: str | None = None


class LogitScoreFile(_Strict):
    """The config.json of a LogitScore module."""

    true_token_id: Count
    false_token_id: Count | None = None
    module_input_name: str = CAUSAL_LOGITS


class MultiVectorMaskFile(_Strict):
    """The config.json of a MultiVectorMask module."""

    skiplist_words: list[str] | None = None
    skiplist_tasks: str | list[str] | None = None
    keep_only_token_ids: list[int] | None = None


def read_file(root: Path, name: str, struct: type[_Struct], is_optional: bool = False) -> _Struct:
    """Read the file `name` below `root`. An optional one that is missing gives the defaults."""
    try:
        values = read_json(root / name)
    except LoadError as error:
        raise broken(f"we {error}") from error
    if values is None and not is_optional:
        raise broken(f"lacks {name}")
    try:
        return msgspec.convert(values or {}, struct)
    except msgspec.ValidationError as error:
        raise lacking(f"an option in {name} ({error})") from error


def torch_class(path: str) -> str | None:
    """Return the name of the class at `path`, if it is one of PyTorch's layers."""
    if not path.startswith("torch.nn.") or path.startswith("torch.nn.functional."):
        return None
    return path.rpartition(".")[2]
