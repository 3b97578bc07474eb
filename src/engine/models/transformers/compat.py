"""Every patch of transformers: where we replace its functions, set its attributes or use its private names.

Each is a `Patch`, with the names that it needs and the versions that it was tested on. A name that is gone
fails the load, or is logged. The seams that transformers offers, such as `AttentionInterface`, are not here.

The first patches act before transformers is imported, and the frontend must not import its model code. So
this file imports neither torch nor transformers at the top.
"""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from copy import deepcopy
from enum import Enum, auto
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from despina.errors import LoadError, describe

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from despina.engine.config.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


class Patch(NamedTuple):
    """Some names inside transformers that we rely on."""

    purpose: str
    module: str  # that has them, below `transformers`; where many models' files do, one of those
    names: tuple[str, ...]
    tested: tuple[str, str]  # the first and the last minor version
    owner: str | None = None  # the class in `module` whose instances have the names

    def find(self, owner: Any = None) -> list[Any]:
        """Return what the names stand for in `owner`, or in the module. Raise if one is gone."""
        try:
            if owner is None:
                owner = importlib.import_module(f"transformers.{self.module}")
            return [attrgetter(name)(owner) for name in self.names]
        except (AttributeError, ImportError) as error:
            raise self.failure(describe(error)) from error

    def failure(self, cause: str) -> LoadError:
        version = sys.modules["transformers"].__version__
        first, last = self.tested
        return LoadError(
            f"transformers {version} lacks what we need {self.purpose}: {cause}; "
            f"install a version from {first} to {last}"
        )


# A faster start. If one of these fails, the load goes on without it.

HIDDEN_PACKAGES = Patch(
    purpose="to keep it from importing packages that a text model does not use",
    module="utils",
    names=(
        "is_torchvision_available",
        "is_accelerate_available",
        "is_kernels_available",
        "is_torch_distributed_available",
    ),
    tested=("5.17", "5.27"),
)
MODEL_INDEX = Patch(
    purpose="to spare it a second scan of its models' files",
    module="utils.import_utils",
    names=("define_import_structure",),
    tested=("5.17", "5.27"),
)
_UNUSED_PACKAGES = ("torchvision", "accelerate", "kernels")  # by a text model


def skip_unused_imports(checkpoint: Checkpoint) -> None:
    """Import transformers for `checkpoint` alone. Call this only in a process that serves just that model."""
    is_too_late = any(name in sys.modules for name in ["transformers", *_UNUSED_PACKAGES])
    if not (checkpoint.may_take_media or is_too_late):
        _try_shortcut(_hide_packages)
    import_transformers()


def import_transformers() -> None:
    """Import transformers and the index of its models. Neither imports torch."""
    _try_shortcut(_import_model_index)


def _try_shortcut(shortcut: Callable[[], None]) -> None:
    try:
        shortcut()
    except Exception as error:
        logger.warning("The model starts more slowly. The cause: %s", describe(error))


def _hide_packages() -> None:
    """Tell transformers that torch.distributed and `_UNUSED_PACKAGES` are absent. It caches the answers.

    Its configs would import them all, and with them torch's compiler and sympy: 2.7 s and 240 MiB.
    """
    import torch.distributed as dist

    is_available = dist.is_available
    dist.is_available = lambda: False
    modules: dict[str, Any] = sys.modules
    for name in _UNUSED_PACKAGES:
        modules[name] = None  # so that importing it fails
    try:
        for ask in HIDDEN_PACKAGES.find():
            ask()
    finally:
        dist.is_available = is_available
        for name in _UNUSED_PACKAGES:
            del modules[name]


def _import_model_index() -> None:
    """Import `transformers.models` with the index that its parent has cached. A scan takes half a second."""
    (scan,) = MODEL_INDEX.find()
    from transformers.utils import import_utils

    models_folder = Path(import_utils.__file__).parents[1] / "models"
    index: dict[frozenset[str], dict[str, Any]] = {}  # the names in each file, by the packages that it needs
    for packages, files in scan(models_folder, prefix="models").items():
        index[packages] = {}
        for file, names in files.items():
            if file.startswith("models."):
                index[packages][file.removeprefix("models.")] = names
    if "llama.configuration_llama" not in index.get(frozenset(), {}):
        raise MODEL_INDEX.failure("its index has another form")
    vars(import_utils)["define_import_structure"] = lambda _: index
    try:
        importlib.import_module("transformers.models")
    finally:
        vars(import_utils)["define_import_structure"] = scan


def drop_vocabulary_lists(tokenizer: Any) -> None:
    """Free the Python lists that `tokenizer`'s class built its backend from. They are twice its size.

    Only saving the tokenizer would read them again. If they have other names, they just stay.
    """
    if hasattr(tokenizer, "backend_tokenizer"):
        for name in ("_vocab", "_vocab_scores", "_merges"):
            vars(tokenizer).pop(name, None)


# Configs, and building a model from one.

IMPLEMENTATIONS = Patch(
    purpose="to choose a model's attention and experts",
    module="configuration_utils",
    owner="PreTrainedConfig",
    names=("_attn_implementation", "_experts_implementation"),
    tested=("5.17", "5.27"),
)
FROM_CONFIG = Patch(
    purpose="to build a model without reading weights",
    module="modeling_utils",
    names=("PreTrainedModel._from_config",),
    tested=("5.17", "5.27"),
)


def prepare_config(config: Any) -> None:
    """Remove from `config` what would make transformers load or run the model otherwise than we need.

    Every config passes here first. So the guard also covers the functions below, where setting a name that
    transformers does not read would do nothing.
    """
    IMPLEMENTATIONS.find(config)
    # A config may name kernels that transformers would download and run. These two reach its parts too.
    config._attn_implementation = None
    config._experts_implementation = None
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)  # we read the codes ourselves
        part.return_dict = True


def attention_of(model: Any) -> str:
    """Return the name of the language model's attention function."""
    return model.config.get_text_config(decoder=True)._attn_implementation


def set_attention(model: Any, name: str) -> None:
    """Choose the language model's attention function. A tower keeps its own.

    The public `set_attn_implementation` only warns and changes nothing, if it thinks a model unfit.
    """
    model.config.get_text_config(decoder=True)._attn_implementation = name


def set_experts(experts: Any, name: str) -> None:
    """Choose the function of `ExpertsInterface` that runs `experts`, and all that share their config."""
    experts.config._experts_implementation = name


def from_config(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """Build a model with random weights. Only the Auto classes have a public way to do that."""
    FROM_CONFIG.find()
    return model_class._from_config(deepcopy(config), dtype=dtype)


# The names of weights.

CONVERSION_MAPPING = Patch(
    purpose="to list how it converts a checkpoint's weights",
    module="conversion_mapping",
    names=("get_model_conversion_mapping",),
    tested=("5.17", "5.27"),
)
WEIGHT_RENAMING = Patch(
    purpose="to find the model's name for a checkpoint's weight",
    module="core_model_loading",
    names=("rename_source_key", "WeightRenaming", "WeightConverter"),
    tested=("5.17", "5.27"),
)


class Joining(Enum):
    """What transformers does to a checkpoint's tensor on the way to a weight."""

    AS_IT_IS = auto()
    TURNED_TO_FIT = auto()  # each matrix of a stack is transposed, unless it has the weight's shape already
    ONE_BY_ONE = auto()  # it is stacked with other experts' tensors, and several such stacks joined by rows
    STACKS_BY_ROWS = auto()  # it is a stack, and is joined with others by rows
    OTHERWISE = auto()


class Conversion(NamedTuple):
    """How a checkpoint's tensor reaches the model."""

    target: str  # the name of the model's weight
    joining: Joining = Joining.AS_IT_IS
    part: int = 0  # its place among what is joined by rows


_STACK = ("MergeModulelist", {"dim": 0})
_BY_ROWS = ("Concatenate", {"dim": 1})
# By the operations' classes and settings. One that has been renamed or has a new setting fits none of these.
_JOININGS = (
    ([("Transpose", {"dim0": 1, "dim1": 2, "check_dims": True})], Joining.TURNED_TO_FIT),
    ([_STACK], Joining.ONE_BY_ONE),
    ([_STACK, _BY_ROWS], Joining.ONE_BY_ONE),
    ([_BY_ROWS], Joining.STACKS_BY_ROWS),
)


def _joining_of(converter: Any) -> Joining:
    steps = []
    for operation in converter.operations:
        settings = vars(operation).items()
        given = {key: value for key, value in settings if value is not None and value is not False}
        steps.append((type(operation).__name__, given))
    for known_steps, joining in _JOININGS:
        if steps == known_steps and len(converter.target_patterns) == 1:
            return joining
    return Joining.OTHERWISE


class WeightNames:
    """Names a checkpoint's tensors as transformers does when it loads them into `model`."""

    def __init__(self, model: Any) -> None:
        (list_changes,) = CONVERSION_MAPPING.find()
        self._rename, renaming, converter = WEIGHT_RENAMING.find()
        changes = list_changes(model)
        self._renamings = [change for change in changes if isinstance(change, renaming)]
        self._converters = [change for change in changes if isinstance(change, converter)]
        self._by_pattern = {}  # how a tensor that matches it is joined, and as which part
        for change in self._converters:
            for part, pattern in enumerate(change.source_patterns):
                self._by_pattern[pattern] = (_joining_of(change), part)

    def renamed(self, name: str, prefix: str | None = None, tensors: Any = None) -> str:
        """Rename a tensor. Given the model's `tensors`, its base model's `prefix` is added or removed too."""
        new_name, _ = self._rename(name, self._renamings, [], prefix, tensors)
        return new_name

    def conversion(self, name: str, prefix: str, tensors: Any) -> Conversion:
        """Say which tensor `name` ends up in, even if it is split or stacked with others on the way."""
        target, pattern = self._rename(name, self._renamings, self._converters, prefix, tensors)
        if target not in tensors and name in tensors:  # it has the model's own name already
            return Conversion(name)
        if pattern is None:
            return Conversion(target)
        return Conversion(target, *self._by_pattern[pattern])


# Functions that each model's file defines for itself, and that have no interface. A model that does not call
# them shows in its trace: a recurrent layer is then refused, and RoPE is counted as a slow path.

ROPE = Patch(
    purpose="to leave RoPE to our kernel",
    module="models.llama.modeling_llama",
    names=("apply_rotary_pos_emb",),
    tested=("5.17", "5.27"),
)
# 5.27's `causal_conv1d_forward` would serve too, but 5.17 lacks it. Without a cache, it calls this function.
CONVOLUTION = Patch(
    purpose="to keep a convolution's state in the KV pool",
    module="models.lfm2.modeling_lfm2",
    names=("causal_conv1d_fn",),
    tested=("5.17", "5.27"),
)
DELTA_RULE = Patch(
    purpose="to keep the delta rule's state in the KV pool",
    module="models.qwen3_next.modeling_qwen3_next",
    names=("torch_chunk_gated_delta_rule",),
    tested=("5.17", "5.27"),
)
MAMBA2 = Patch(
    purpose="to keep Mamba 2's state in the KV pool",
    module="models.nemotron_h.modeling_nemotron_h",
    names=("mamba2_chunk_scan",),
    tested=("5.17", "5.27"),
)

# The step or the trace that this thread is running. It finds the KV pool, the states and the batch itself.
current_run: ContextVar[Any] = ContextVar("current_run", default=None)


@contextmanager
def running(run: Any) -> Iterator[None]:
    """Send the calls of hooked functions to `run`, which is a step or a trace."""
    token = current_run.set(run)
    try:
        yield
    finally:
        current_run.reset(token)


def hook_function(model: nn.Module, patch: Patch, ours: Callable[..., Any]) -> None:
    """Wrap the function of `patch` in those of `model`'s files that have it.

    `ours` is given the current run, the model's own function and its arguments. Outside `running`, the
    wrapper only passes the call on, so other users of transformers see no change.
    """
    (name,) = patch.names
    file_names = {type(module).__module__ for module in model.modules()}
    for file_name in file_names:
        file = sys.modules[file_name]
        theirs = vars(file).get(name)
        is_hooked = isinstance(theirs, partial) and theirs.func is _dispatch
        if theirs and not is_hooked:
            setattr(file, name, partial(_dispatch, theirs, ours))


def _dispatch(theirs: Callable[..., Any], ours: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    run = current_run.get()
    if run is None:
        return theirs(*arguments, **options)
    return ours(run, theirs, *arguments, **options)


# One module's `forward`. This needs only that the model calls its modules, which the proof at load checks.


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Have `module`, and no other of its class, run `forward`."""
    module.__dict__["forward"] = forward


def restore_forward(module: nn.Module) -> None:
    """Have `module` run its class's `forward` again."""
    module.__dict__.pop("forward", None)


@contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Have `module` run `forward` for a while."""
    before = module.__dict__.get("forward")
    replace_forward(module, forward)
    try:
        yield
    finally:
        restore_forward(module)
        if before:
            replace_forward(module, before)


def embedding_as(model: Any, embeddings: Tensor) -> AbstractContextManager[None]:
    """Return a context in which `model`'s first lookup of tokens gives `embeddings` [tokens, size]."""
    table = model.get_input_embeddings()

    def look_up(*_: object, **__: object) -> Tensor:
        del table.__dict__["forward"]
        return embeddings[None]

    return replacing_forward(table, look_up)


# Experts. Those that lack a name stay in transformers' code, which is counted as a slow path.

EXPERTS = Patch(
    purpose="to read the layout and the gate of experts",
    module="models.mixtral.modeling_mixtral",
    owner="MixtralExperts",
    names=("has_gate", "has_bias", "is_transposed", "_apply_gate"),
    tested=("5.17", "5.27"),
)
LLAMA4_EXPERTS = Patch(
    purpose="to run Llama 4's experts only on their own tokens",
    module="models.llama4.modeling_llama4",
    owner="Llama4TextMoe",
    names=("router", "top_k", "hidden_dim", "shared_expert", "experts.act_fn"),
    tested=("5.17", "5.27"),
)


class ExpertsLayout(NamedTuple):
    """How a module of experts stores its weights, and what it computes beside its projections."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool  # its weights are [experts, inputs, outputs]
    apply_gate: Callable[[Tensor], Tensor]  # what it computes between its two projections
    has_norm: bool = False  # it normalises each expert's output


def is_llama4_experts(module: nn.Module) -> bool:
    """Recognise Llama 4's experts. They are outside `ExpertsInterface`, and run on every token."""
    return type(module).__name__ == "Llama4TextExperts"


def is_experts(module: nn.Module) -> bool:
    """Recognise a module of experts whose work we can take over."""
    return hasattr(module, "_apply_gate") or is_llama4_experts(module)


def experts_layout(module: Any) -> ExpertsLayout:
    """Read the layout of a module that `is_experts`."""
    if is_llama4_experts(module):
        apply_gate = partial(_gate_by_first_half, module.act_fn)
        return ExpertsLayout(has_gate=True, has_bias=False, is_transposed=True, apply_gate=apply_gate)
    has_gate, has_bias, is_transposed, apply_gate = EXPERTS.find(module)
    if not has_gate:
        apply_gate = module.act_fn
    # 5.17 has no such experts. If the name changes, the norm's weights or the proof still show it.
    has_norm = getattr(module, "has_post_expert_norm", False)
    return ExpertsLayout(has_gate, has_bias, is_transposed, apply_gate, has_norm)


def _gate_by_first_half(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return activation(gate) * up


def route_llama4(block: nn.Module, run_experts: Callable[..., Tensor]) -> None:
    """Have Llama 4's `block` call `run_experts(experts, rows, expert_ids, scores)`, as other models do."""
    LLAMA4_EXPERTS.find(block)
    replace_forward(block, partial(_llama4_forward, block, run_experts))


def _llama4_forward(
    block: Any, run_experts: Callable[..., Tensor], hidden_states: Tensor
) -> tuple[Tensor, Tensor]:
    """Llama 4 scales an expert's input by its score, and not its output. So each choice is a row."""
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    expert_ids = logits.topk(block.top_k).indices
    chosen_scores = scores.gather(1, expert_ids)
    by_choice = x[:, None] * chosen_scores[..., None]
    rows = by_choice.flatten(0, 1)
    row_ids = expert_ids.view(-1, 1)
    routed = run_experts(block.experts, rows, row_ids, row_ids.new_ones(row_ids.shape))
    by_token = routed.view(len(x), block.top_k, -1)
    return block.shared_expert(x) + by_token.sum(dim=1), logits


# Latent and indexed attention, and n-gram embeddings, whose `forward` we replace.

LATENT_ATTENTION = Patch(
    purpose="to keep only the latents of latent attention",
    module="models.deepseek_v3.modeling_deepseek_v3",
    owner="DeepseekV3Attention",
    names=("kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj", "scaling", "layer_idx"),
    tested=("5.17", "5.27"),
)
INDEXER = Patch(
    purpose="to keep an indexer's keys in the KV pool",
    module="models.deepseek_v32.modeling_deepseek_v32",
    owner="DeepseekV32Indexer",
    names=("wq_b", "wk", "k_norm", "weights_proj"),
    tested=("5.17", "5.27"),
)
POOLED_ATTENTION = Patch(
    purpose="to run Qwen4's indexed attention on the KV pool",
    module="models.qwen4_exp.modeling_qwen4_exp",
    owner="Qwen4ExpTextAttention",
    names=(
        "q_norm",
        "k_norm",
        "scaling",
        "indexer.index_qk_proj",
        "indexer.q_layernorm",
        "indexer.k_layernorm",
    ),
    tested=("5.17", "5.27"),
)
NGRAM_EMBEDDING = Patch(
    purpose="to keep the tokens of Qwen4's n-grams in the KV pool",
    module="models.qwen4_exp.modeling_qwen4_exp",
    owner="Qwen4ExpTextNGramEmbedding",
    names=(
        "eos_token_id",
        "ngram_size",
        "heads_per_ngram",
        "layer_multipliers",
        "ngram_heads_vocab_sizes",
        "ngram_heads_offsets",
    ),
    tested=("5.17", "5.27"),
)
NGRAM_CONVOLUTION = Patch(
    purpose="to keep the state of the convolution after Qwen4's n-grams in the KV pool",
    module="models.qwen4_exp.modeling_qwen4_exp",
    owner="Qwen4ExpTextPLELayer",
    names=("_short_conv",),
    tested=("5.17", "5.27"),
)


def replace_ngram_convolution(layer: nn.Module, ours: Callable[[Any, Tensor], Tensor]) -> None:
    """Have `layer` call `ours` with the current run and its hidden states, if there is a run."""
    (theirs,) = NGRAM_CONVOLUTION.find(layer)

    def convolve(hidden_states: Tensor, *arguments: Any, **options: Any) -> Tensor:
        run = current_run.get()
        if run is None:
            return theirs(hidden_states, *arguments, **options)
        return ours(run, hidden_states)

    layer.__dict__["_short_conv"] = convolve


# Llama 4's temperature tuning.

LLAMA4_TEMPERATURE = Patch(
    purpose="to scale Llama 4's queries by their positions",
    module="models.llama4.modeling_llama4",
    owner="Llama4TextAttention",
    names=("attn_temperature_tuning", "use_rope", "floor_scale", "attn_scale"),
    tested=("5.17", "5.27"),
)


class Temperature(NamedTuple):
    """How an attention layer's queries grow with their position."""

    floor_scale: int  # the number of positions after which they grow again
    attn_scale: float


def take_over_temperatures(model: Any) -> dict[nn.Module, Temperature]:
    """Stop `model`'s attention layers from scaling their queries, and return how we must scale them.

    Llama 4 scales a query by its place in the batch, which in a step is not its position. That first matters
    at position 8,191, where the proof at load cannot see it. So a name that is gone fails the load.
    """
    config = model.config.get_text_config(decoder=True)
    if config.model_type != "llama4_text" and not hasattr(config, "attn_temperature_tuning"):
        return {}
    modules = model.get_decoder().modules()
    layers = [module for module in modules if hasattr(module, "q_proj")]
    if not layers:
        raise LLAMA4_TEMPERATURE.failure("no attention layer has a `q_proj`")
    temperatures = {}
    for layer in layers:
        is_tuned, uses_rope, floor_scale, attn_scale = LLAMA4_TEMPERATURE.find(layer)
        if is_tuned and not uses_rope:
            layer.attn_temperature_tuning = False
            temperatures[layer] = Temperature(floor_scale, attn_scale)
    return temperatures
