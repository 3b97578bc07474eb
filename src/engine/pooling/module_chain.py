"""Follows a sentence-transformers model's modules, and gives the heads that compute the same.

Each module reads one named feature and writes another. Here a feature is the head that would give it.
"""

import posixpath
import re
from dataclasses import replace
from typing import TypeVar

import msgspec

from despina.engine.config.modules import Module, lacking
from despina.engine.config.recipe import (
    Dense,
    Head,
    HeadStep,
    InnerActivation,
    LayerNorm,
    Mode,
    Normalize,
    Task,
    TokenLogits,
)
from despina.engine.models.family import Family
from despina.engine.pooling import module_files as files
from despina.engine.pooling.module_files import CAUSAL_LOGITS, SCORES, SENTENCE, TOKENS

_Struct = TypeVar("_Struct", bound=msgspec.Struct)

_MODES: dict[files.PoolingMode, Mode] = {
    "cls": "cls",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len",
    "weightedmean": "weighted_mean",
    "lasttoken": "last",
}
_ACTIVATIONS: dict[str | None, InnerActivation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "ReLU": "relu",
    "LeakyReLU": "leaky_relu",
    "ELU": "elu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Mish": "mish",
    "Sigmoid": "sigmoid",
}
_LAYER_NORM_EPS = 1e-5  # PyTorch's default, which the module keeps
# Keys by which some models scale their logits after the head.
_LOGIT_SCALE = re.compile(r"logits?_(scal|mul).*|(lm_head|output)_multiplier.*|dim_model_base")
_GENERATING_TASKS = ("text-generation", "any-to-any")


def _with_step(head: Head, step: HeadStep, size: int) -> Head:
    """Append `step`. If the head ended by normalising, that becomes a step too."""
    steps = (*head.steps, Normalize(), step) if head.is_activated else (*head.steps, step)
    return replace(head, steps=steps, size=size, is_activated=False)


class ModuleChain:
    """The features that the modules have written so far. A feature is activated if it is normalised."""

    def __init__(self, family: Family, own_heads: dict[Task, Head]) -> None:
        self._family = family
        self._own_heads = own_heads
        self._states = Head(size=family.state_size, is_activated=False)
        self._features: dict[str, Head] = {}
        self._scores_by_logits = False
        self.pools_prompt = True

    def start(self, module: Module, transformer: files.TransformerFile) -> None:
        """Take the first module, which runs the model."""
        task = transformer.transformer_task
        entries = [entry for name, entry in transformer.modality_config.items() if name != "message"]
        has_towers = module.name == "CLIPModel" or any(entry.method != "forward" for entry in entries)
        if task == "feature-extraction" and has_towers:
            name, head = SENTENCE, self._tower_head(transformer)
        elif task == "feature-extraction":
            self._check_outputs(transformer, "last_hidden_state")
            name, head = TOKENS, self._states
        elif task == "sequence-classification":
            self._check_outputs(transformer, "logits")
            name, head = SCORES, replace(self._own_head("classify", task), is_activated=False)
        elif task == "retrieval":
            self._check_outputs(transformer, "embeddings")
            name, head = TOKENS, self._own_head("token_embed", task)
        elif task in _GENERATING_TASKS:
            self._check_outputs(transformer, "logits")
            name, head = CAUSAL_LOGITS, self._states
        else:
            raise lacking(f"the `transformer_task` {task!r}")
        if transformer.module_output_name not in (None, name):
            raise lacking(f"the `module_output_name` {transformer.module_output_name!r} for {task}")
        self._features[name] = head

    def _own_head(self, task: Task, transformer_task: str) -> Head:
        head = self._own_heads.get(task)
        if head is None or not head.steps:
            raise lacking(f"the `transformer_task` {transformer_task!r} on an architecture without that head")
        return head

    def _tower_head(self, transformer: files.TransformerFile) -> Head:
        """Return the head of a model such as CLIP, which pools and projects by itself."""
        for modality, entry in transformer.modality_config.items():
            is_usual = entry.method == f"get_{modality}_features"
            if modality != "message" and not (
                is_usual and entry.method_output_name in (None, "pooler_output")
            ):
                raise lacking(f"the `method` {entry.method!r} for {modality}")
        head = self._own_heads.get("embed")
        if head is None or self._family.generates:
            raise lacking("the features of towers, on an architecture that has none")
        return replace(head, is_activated=False)

    def _check_outputs(self, transformer: files.TransformerFile, expected: str) -> None:
        for entry in transformer.modality_config.values():
            if entry.method != "forward":
                raise lacking(f"the `method` {entry.method!r}")
            if entry.method_output_name not in (expected, [expected]):
                raise lacking(f"the `method_output_name` {entry.method_output_name!r}")

    def add(self, module: Module) -> None:
        """Take a later module."""
        match module.name:
            case "Pooling":
                self._pool(module)
            case "Dense":
                self._dense(module)
            case "LayerNorm":
                self._layer_norm(module)
            case "Normalize":
                self._normalize(module)
            case "LogitScore":
                self._logit_score(module)
            case "MultiVectorMask":
                self._mask(module)
            case "Dropout":  # which acts only in training
                pass
            case _:
                raise lacking(f"a {module.name} module after the first")

    def _read(self, module: Module, struct: type[_Struct], is_optional: bool = False) -> _Struct:
        if not module.path and is_optional:  # the config.json there is the model's
            return struct()
        name = posixpath.join(module.path, "config.json")
        return files.read_file(self._family.checkpoint.root, name, struct, is_optional)

    def _input(self, module: Module, name: str, size: int | None = None) -> Head:
        head = self._features.get(name)
        if head is None or (name == CAUSAL_LOGITS) != (module.name == "LogitScore"):
            raise lacking(f"a {module.name} module that reads `{name}` at that place")
        if size not in (None, head.size):
            raise lacking(f"a {module.name} module for {size} features after a module that gives {head.size}")
        return head

    def _pool(self, module: Module) -> None:
        config = self._read(module, files.PoolingFile)
        if self._input(module, TOKENS) != self._states:
            raise lacking("a Pooling module after one that changes each token's vector")
        modes = tuple(_MODES[mode] for mode in config.modes)
        self._features[SENTENCE] = replace(self._states, modes=modes, size=len(modes) * self._states.size)
        self.pools_prompt = config.include_prompt

    def _dense(self, module: Module) -> None:
        config = self._read(module, files.DenseFile)
        activation = _ACTIVATIONS.get(files.torch_class(config.activation_function))
        if activation is None:
            raise lacking(f"a Dense module whose activation is {config.activation_function}")
        step = Dense(
            name="linear",
            folder=module.path,
            in_size=config.in_features,
            out_size=config.out_features,
            has_bias=config.bias,
            activation=activation,
            has_residual=config.use_residual,
        )
        head = self._input(module, config.module_input_name, step.in_size)
        output_name = config.module_output_name or config.module_input_name
        self._features[output_name] = _with_step(head, step, step.out_size)

    def _layer_norm(self, module: Module) -> None:
        size = self._read(module, files.LayerNormFile).dimension
        step = LayerNorm(name="norm", folder=module.path, size=size, eps=_LAYER_NORM_EPS, has_bias=True)
        self._features[SENTENCE] = _with_step(self._input(module, SENTENCE, size), step, size)

    def _normalize(self, module: Module) -> None:
        config = self._read(module, files.NormalizeFile, is_optional=True)
        head = self._features.get(config.module_input_name)
        if head:  # without its input, the library's module does nothing
            output_name = config.module_output_name or config.module_input_name
            self._features[output_name] = replace(head, is_activated=True)

    def _logit_score(self, module: Module) -> None:
        config = self._read(module, files.LogitScoreFile)
        self._input(module, config.module_input_name)
        text_config = self._family.config.get_text_config(decoder=True)
        for key, value in text_config.to_dict().items():
            if _LOGIT_SCALE.fullmatch(key) and value not in (None, 1):
                raise lacking(f"a LogitScore module on logits that `{key}` scales")
        token_ids = [config.true_token_id]
        if config.false_token_id is not None:
            token_ids.append(config.false_token_id)
        if max(token_ids) >= self._family.decoder_spec().vocab_size:
            raise lacking(f"a LogitScore module whose token {max(token_ids)} is past the vocabulary")
        step = TokenLogits(
            tokens=tuple(token_ids),
            is_difference=len(token_ids) == 2,
            softcap=getattr(text_config, "final_logit_softcapping", None),
        )
        self._features[SCORES] = Head(size=1, modes=("last",), steps=(step,), is_activated=False)
        self._scores_by_logits = True

    def _mask(self, module: Module) -> None:
        config = self._read(module, files.MultiVectorMaskFile, is_optional=True)
        for key in ("skiplist_words", "keep_only_token_ids"):
            if getattr(config, key):
                raise lacking(f"a MultiVectorMask module that drops tokens (`{key}`)")

    def heads(self) -> dict[Task, Head]:
        """Return the heads for the features that the last module has left."""
        scores = self._features.get(SCORES)
        sentence = self._features.get(SENTENCE)
        tokens = self._features.get(TOKENS)
        if scores:
            if not scores.modes:
                raise lacking("a score for each token")
            steps = (*scores.steps, Normalize()) if scores.is_activated else scores.steps
            classifier: dict[Task, Head] = {"classify": replace(scores, steps=steps, is_activated=True)}
            return classifier | self._own_heads if self._scores_by_logits else classifier
        if sentence and not sentence.modes:
            raise lacking(f"`{SENTENCE}` that no Pooling module has made")
        if sentence and tokens:
            if tokens == self._states and len(sentence.modes) == 1:  # as in vLLM, they take the same steps
                tokens = replace(sentence, modes=())
            return {"embed": sentence, "token_embed": tokens}
        if sentence:
            return {"embed": sentence}
        if tokens and tokens.modes:
            raise lacking(f"`{TOKENS}` that are pooled")
        if tokens and tokens != self._states:
            return {"token_embed": tokens}
        return self._own_heads  # the modules say nothing about pooling
