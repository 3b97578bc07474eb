"""Says how a model's final hidden states become vectors and scores, and how its inputs are written.

This is plain data. A family gives the recipe of its architecture, and `pooling/checkpoint_recipe.py`
completes it from the checkpoint's files and the settings.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# The two that start with `token_` give a row for each token, and the others one row for the whole input.
Task = Literal["embed", "classify", "token_embed", "token_classify"]
Mode = Literal["cls", "last", "mean", "max", "mean_sqrt_len", "weighted_mean"]
FinalActivation = Literal["normalize", "softmax", "sigmoid", "identity"]
InnerActivation = Literal["identity", "tanh", "relu", "leaky_relu", "elu", "gelu", "silu", "mish", "sigmoid"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]


@dataclass(frozen=True, kw_only=True)
class Dense:
    """A linear layer and its activation. Its tensors are `<name>.weight` and perhaps `<name>.bias`."""

    name: str
    in_size: int
    out_size: int
    has_bias: bool
    activation: InnerActivation = "identity"
    folder: str = ""  # of a sentence-transformers module; empty for the model's own weights
    has_residual: bool = False  # its input is added, through the matrix `residual` if the sizes differ


@dataclass(frozen=True, kw_only=True)
class LayerNorm:
    """A LayerNorm, whose tensors are named as those of a `Dense`."""

    name: str
    size: int
    eps: float
    has_bias: bool
    folder: str = ""


@dataclass(frozen=True)
class Normalize:
    """Scales each row to a length of 1, ahead of further steps."""


@dataclass(frozen=True, kw_only=True)
class TokenLogits:
    """The logits that the language model's own head gives to a few tokens."""

    tokens: tuple[int | str, ...]  # each is an id, or an entry of the tokenizer's vocabulary
    is_difference: bool = False  # the only result is the first token's logit less the second's
    softcap: float | None = None


@dataclass(frozen=True, kw_only=True)
class Calibrate:
    """Turns each logit into `(logit - mean) / sigma`."""

    mean: float
    sigma: float


HeadStep = Dense | LayerNorm | Normalize | TokenLogits | Calibrate


@dataclass(frozen=True, kw_only=True)
class Head:
    """Makes one task's result: pool the tokens, take the steps, cut to `dimensions`, and activate."""

    size: int  # of each row of the result
    modes: tuple[Mode, ...] = ()  # their results are concatenated. With none, each token keeps its row
    steps: tuple[HeadStep, ...] = ()
    activation: FinalActivation = "normalize"
    is_activated: bool = True  # unless a request says otherwise, by `use_activation`


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What a model can compute besides text. The first of `heads` serves a request that names no task."""

    heads: Mapping[Task, Head]
    labels: tuple[str, ...] = ()  # of a classifier's scores
    similarity: Similarity = "cosine"  # by which vectors of `embed` score a document against a query
    compares_vectors: bool = True  # a chat model's would rank documents by chance
    obstacle: str | None = None  # why it has no heads, without a subject

    # The vectors' sizes.
    sizes: tuple[int, ...] = ()  # those that it was trained for. If there are none, any will do
    default_size: int | None = None

    # The inputs.
    prompts: Mapping[str, str] = field(default_factory=dict)  # texts to put before an input, by name
    default_prompt_name: str | None = None
    pools_prompt: bool = True  # if not, the prompt's tokens are left out of the pooling
    max_length: int | None = None  # in tokens, where it is less than the model's positions
    lowers_case: bool = False
    uses_chat_template: bool = False  # even a bare text, or a query and a document, are put into it
    leaves_texts_bare: bool = False  # the template is only for a query with a document
    template_options: Mapping[str, Any] = field(default_factory=dict)  # such as `add_generation_prompt`

    @property
    def has_tokens_by_text(self) -> bool:
        """Whether vLLM's keys make its classifier. A LogitScore module has ids, and its files say all."""
        steps = [step for head in self.heads.values() for step in head.steps]
        return any(isinstance(step, TokenLogits) and isinstance(step.tokens[0], str) for step in steps)

    def weight_prefixes(self) -> tuple[str, ...]:
        """Return how the names of the heads' tensors start, for those that are in the model's own files."""
        prefixes = []
        for head in self.heads.values():
            for step in head.steps:
                if isinstance(step, Dense | LayerNorm) and not step.folder:
                    prefixes.append(f"{step.name}.")
        return tuple(prefixes)


def last_token_recipe(size: int) -> Recipe:
    """Return the recipe of a decoder that generates: its last token's state, or each token's, normalised."""
    return Recipe(heads={"embed": Head(size=size, modes=("last",)), "token_embed": Head(size=size)})
