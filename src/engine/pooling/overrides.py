"""Applies the settings `pooler_config`, `convert` and `task` to the recipe that a checkpoint describes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from despina.engine.config.pooler_config import PoolerConfig, parse_pooler_config
from despina.engine.config.recipe import Calibrate, Head, Mode, Normalize, Recipe, Task
from despina.engine.config.settings import Settings
from despina.engine.pooling.labels import SCORE_TASKS
from despina.errors import LoadError

_VECTOR_TASKS: tuple[Task, ...] = ("embed", "token_embed")
_POOLED_TASKS: tuple[Task, ...] = ("embed", "classify")
_TOKEN_TASKS: tuple[Task, ...] = ("token_embed", "token_classify")
_MODES: dict[str | None, Mode] = {"CLS": "cls", "LAST": "last", "MEAN": "mean"}
# The heads that can serve each value of `convert` and `task`, in order of preference.
_WANTED_TASKS: dict[str, tuple[Task, ...]] = {
    "embed": _VECTOR_TASKS,
    "embedding": _VECTOR_TASKS,
    "classify": SCORE_TASKS,
    "reward": SCORE_TASKS,
    "score": ("classify", *_VECTOR_TASKS),
}
_MAKE_CLASSIFIER = (
    ". A language model classifies if `hf_overrides` has `classifier_from_token` and `method`, "
    "or names a classifier under `architectures`"
)


def _present(recipe: Recipe, tasks: Sequence[Task], setting: str) -> list[Task]:
    """Return those of `tasks` that the model has. Without any, `setting` cannot be honoured."""
    present = [task for task in tasks if task in recipe.heads]
    if not present:
        hint = _MAKE_CLASSIFIER if tasks == SCORE_TASKS else ""
        raise LoadError(
            f"settings: {setting} needs the task {' or '.join(tasks)}, "
            f"but this model has only {' and '.join(recipe.heads)}{hint}"
        )
    return present


def _preferring(recipe: Recipe, tasks: Sequence[Task], setting: str) -> Recipe:
    """Make one of `tasks` the default."""
    task, *_ = _present(recipe, tasks, setting)
    return replace(recipe, heads={task: recipe.heads[task], **recipe.heads})


def _changed(recipe: Recipe, tasks: Sequence[Task], change: Callable[[Head], Head]) -> Recipe:
    heads = {task: change(head) if task in tasks else head for task, head in recipe.heads.items()}
    return replace(recipe, heads=heads)


def _with_mode(head: Head, mode: Mode) -> Head:
    num_modes = len(head.modes)
    if num_modes > 1 and head.steps:
        raise LoadError(
            f"settings: `pooler_config` cannot set one pooling type, since the checkpoint's next module "
            f"reads {' and '.join(head.modes)} side by side"
        )
    return replace(head, modes=(mode,), size=head.size // num_modes)


def _activated(head: Head, is_on: bool) -> Head:
    steps = head.steps
    if steps[-1:] == (Normalize(),) and head.activation == "normalize":  # it came before `truncate_dim`
        steps = steps[:-1]
    return replace(head, steps=steps, is_activated=is_on)


def _with_tasks(recipe: Recipe, settings: Settings, config: PoolerConfig) -> Recipe:
    for key, value in (("convert", settings.convert), ("task", settings.task)):
        if value in _WANTED_TASKS:
            recipe = _preferring(recipe, _WANTED_TASKS[value], f"`{key}` {value}")
        if value == "reward":  # a reward is a logit
            recipe = _changed(recipe, SCORE_TASKS, partial(_activated, is_on=False))
    if config.pooling_type == "ALL":
        recipe = _preferring(recipe, _TOKEN_TASKS, "`pooler_config.pooling_type` ALL")
    if config.task:
        tasks = _WANTED_TASKS["score"] if config.task == "score" else (config.task,)
        recipe = _preferring(recipe, tasks, f"`pooler_config.task` {config.task}")
    return recipe


def _with_pooling_type(recipe: Recipe, config: PoolerConfig) -> Recipe:
    name = config.seq_pooling_type or config.pooling_type
    if name not in _MODES:
        return recipe
    tasks = _present(recipe, _POOLED_TASKS, f"the pooling type {name} in `pooler_config`")
    return _changed(recipe, tasks, partial(_with_mode, mode=_MODES[name]))


def _with_activations(recipe: Recipe, config: PoolerConfig) -> Recipe:
    switches = {
        "use_activation": _VECTOR_TASKS + SCORE_TASKS,
        "normalize": _VECTOR_TASKS,
        "activation": SCORE_TASKS,
        "softmax": SCORE_TASKS,
    }
    for key, tasks in switches.items():
        is_on = getattr(config, key)
        if is_on:
            _present(recipe, tasks, f"`pooler_config.{key}`")
        if is_on is not None:
            recipe = _changed(recipe, tasks, partial(_activated, is_on=is_on))
    return recipe


def _calibrated(recipe: Recipe, config: PoolerConfig) -> Recipe:
    step = Calibrate(mean=config.logit_mean or config.logit_bias or 0.0, sigma=config.logit_sigma or 1.0)
    if step == Calibrate(mean=0.0, sigma=1.0):
        return recipe
    tasks = _present(recipe, SCORE_TASKS, "`logit_mean` or `logit_sigma` in `pooler_config`")
    return _changed(recipe, tasks, lambda head: replace(head, steps=(*head.steps, step)))


def _with_size(recipe: Recipe, size: int | None) -> Recipe:
    if size is None:
        return recipe
    setting = "`pooler_config.dimensions`"
    _present(recipe, ["embed"], setting)
    head = recipe.heads["embed"]
    if size > head.size:
        raise LoadError(f"settings: {setting} is {size}, but this model's vectors have {head.size}")
    if recipe.sizes and size not in (*recipe.sizes, head.size):
        sizes = ", ".join(map(str, recipe.sizes))
        raise LoadError(f"settings: {setting} is {size}, but this model was trained only for {sizes}")
    return replace(recipe, default_size=size)


def with_overrides(recipe: Recipe, settings: Settings) -> Recipe:
    """Return `recipe` as the settings change it. Refuse a setting that the model has no head for."""
    config = parse_pooler_config(settings.pooler_config)
    recipe = _with_tasks(recipe, settings, config)
    recipe = _with_pooling_type(recipe, config)
    recipe = _with_activations(recipe, config)
    recipe = _calibrated(recipe, config)
    recipe = _with_size(recipe, config.dimensions)
    return replace(recipe, max_length=config.max_embed_len or recipe.max_length)
