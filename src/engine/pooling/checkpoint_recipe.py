"""Completes a family's recipe from the checkpoint's sentence-transformers files and from `pooler_config`."""

from dataclasses import replace
from typing import Any

from despina.engine.config.checkpoint import read_json
from despina.engine.config.modules import GENERATE_ALONE, Module, Obstacle, supported_modules
from despina.engine.config.pooler_config import parse_pooler_config
from despina.engine.config.recipe import Head, Recipe, Task, TokenLogits
from despina.engine.config.settings import Settings
from despina.engine.models.classifiers import PROCESS_REWARD_MODEL, architecture_of, head_from_tokens
from despina.engine.models.family import Family
from despina.engine.pooling.labels import SCORE_TASKS, with_labels
from despina.engine.pooling.module_recipe import read_model_file, recipe_of_modules
from despina.engine.pooling.overrides import with_overrides
from despina.errors import LoadError

_NO_LIMIT = 10**9  # a tokenizer without a limit is saved with one above this


def read_recipe(family: Family, settings: Settings) -> Recipe:
    """Return how `family`'s model pools. It reads no weights, so the frontend calls it too."""
    checkpoint = family.checkpoint
    if checkpoint.is_for_generation and not family.generates:
        raise LoadError(f"the settings ask to `generate`, but {checkpoint.name} gives only vectors or scores")
    modules: list[Module] = []
    try:
        modules = supported_modules(checkpoint.root)
        recipe = _checkpoint_recipe(family, modules)
    except Obstacle as obstacle:
        # A client can read such a reranker's score from the log-probabilities of one token.
        scores_by_logits = family.generates and any(module.name == "LogitScore" for module in modules)
        if checkpoint.is_for_generation or scores_by_logits:
            return Recipe(heads={}, obstacle=str(obstacle))
        remedy = f". {GENERATE_ALONE}" if family.generates else ""
        raise LoadError(f"{checkpoint.name} {obstacle}{remedy}") from obstacle
    _refuse_step_pooling(family, settings)
    recipe = _with_pair_template(recipe, settings)
    if not (modules or _gives_scores(recipe)) and _is_only_known_to_generate(family, settings):
        recipe = replace(recipe, compares_vectors=False)
    return with_overrides(recipe, settings)


def _checkpoint_recipe(family: Family, modules: list[Module]) -> Recipe:
    own = family.own_recipe()
    from_tokens = head_from_tokens(family.config)
    recipe = own
    saved_activation = None
    if modules:
        recipe = recipe_of_modules(family, own, modules)
        saved_activation = read_model_file(family.checkpoint).activation_fn
    if _gives_scores(own) and not _gives_scores(recipe):
        # A classifier has kept the files of the embedder that it was trained from. CrossEncoder ignores them.
        recipe, saved_activation = own, None
    if from_tokens:  # these keys mean a score as vLLM gives it, whatever the modules say
        heads: dict[Task, Head] = {"classify": from_tokens}
        if family.generates:
            heads |= {task: head for task, head in recipe.heads.items() if task not in heads}
        recipe = replace(recipe, heads=heads)
        saved_activation = None

    max_length = recipe.max_length
    if max_length is None and (modules or not family.generates):
        max_length = _tokenizer_limit(family)
    limits = [limit for limit in (max_length, own.max_length) if limit]
    recipe = replace(
        recipe,
        max_length=min(limits, default=None),
        sizes=_matryoshka_sizes(family.config) or recipe.sizes,
    )
    return with_labels(recipe, family.config, saved_activation)


def _is_only_known_to_generate(family: Family, settings: Settings) -> bool:
    """Return whether neither its architecture nor a setting makes it an embedder."""
    architecture = architecture_of(family.config)
    has_head = not architecture.endswith("Model") or architecture.endswith("LMHeadModel")
    asks_for_pooling = settings.runner == "pooling" or bool(settings.pooler_config)
    names_a_task = {settings.convert, settings.task} - {"auto", "none", "generate", "transcription"}
    return family.generates and has_head and not (asks_for_pooling or names_a_task)


def _gives_scores(recipe: Recipe) -> bool:
    return any(task in recipe.heads for task in SCORE_TASKS)


def _tokenizer_limit(family: Family) -> int | None:
    config = read_json(family.checkpoint.tokenizer_folder / "tokenizer_config.json") or {}
    limit = config.get("model_max_length")
    if isinstance(limit, int | float) and 0 < limit < _NO_LIMIT:
        return int(limit)
    return None


def _matryoshka_sizes(config: Any) -> tuple[int, ...]:
    sizes = getattr(config, "matryoshka_dimensions", None) or []
    if not isinstance(sizes, list) or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise LoadError(f"the config's `matryoshka_dimensions` must be a list of sizes, not {sizes!r:.100}")
    return tuple(sizes)


def _refuse_step_pooling(family: Family, settings: Settings) -> None:
    """Have the user of a process reward model agree to all tokens' rows, where vLLM gives only some."""
    config = parse_pooler_config(settings.pooler_config)
    takes_all_rows = "ALL" in (config.pooling_type, config.tok_pooling_type)
    if architecture_of(family.config) == PROCESS_REWARD_MODEL and not takes_all_rows:
        raise LoadError(
            f"{family.checkpoint.name} scores only the tokens that end a step, which is not supported. "
            'With `"pooler_config": {"pooling_type": "ALL"}` it gives a row for every token'
        )


def _with_pair_template(recipe: Recipe, settings: Settings) -> Recipe:
    """Put a classifier's pairs into a template if the settings give one, or if it answers with a token."""
    classifier = recipe.heads.get("classify")
    if classifier is None:
        return recipe
    answers_with_token = any(isinstance(step, TokenLogits) for step in classifier.steps)
    if answers_with_token and recipe.uses_chat_template:
        return replace(recipe, leaves_texts_bare=True)
    if (recipe.has_tokens_by_text or settings.chat_template) and not recipe.uses_chat_template:
        return replace(recipe, uses_chat_template=True, leaves_texts_bare=True)
    return recipe
