"""Decides what a request for vectors or scores computes, from the request and the model's recipe."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from despina.engine.config.recipe import Recipe, Similarity, Task
from despina.engine.pooling.wire import EmbeddingRequest, PoolingParams, Side
from despina.engine.request import Pooling
from despina.errors import InvalidRequest

# The names under which a checkpoint may keep its prompt for each side of a search, in order of preference.
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_ABILITIES = {
    "embed": "embed an input (`embed`, /v1/embeddings)",
    "classify": "classify an input (`classify`, /classify)",
    "token_embed": "embed each token (`token_embed`, /pooling)",
    "token_classify": "classify each token (`token_classify`, /pooling)",
    "score": "score documents for a query (`score`, /v1/rerank)",
}

Comparison = Similarity | Literal["late_interaction"]


class Role(NamedTuple):
    """How the inputs of one field are written."""

    name: Literal["input", "query"]
    prompt: str | None  # goes before each
    is_query: bool
    max_tokens: int | None  # each is cut to this many, not counting special tokens

    @property
    def is_query_field(self) -> bool:
        """Whether these are the request's `query`. Its `input` may be written as queries too."""
        return self.name == "query"


class LengthRule(NamedTuple):
    """What happens to a long input."""

    limit: int  # in tokens, with the special ones
    truncates: bool  # if not, a longer input is refused
    side: Side  # from which tokens are dropped


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One request's work."""

    task: str  # as the client knows it, which may be `score`
    pooling: Pooling
    size: int  # of each row that the engine core returns
    has_row_per_token: bool
    joins_pairs: bool  # a query and a document go through the model together
    comparison: Comparison | None  # or apart, and then their vectors are compared in this way
    labels: tuple[str, ...]
    inputs: Role
    queries: Role
    length: LengthRule
    max_length: int  # the model's own limit, which also covers what a family adds after truncation
    add_special_tokens: bool
    has_vllm_form: bool

    @property
    def keeps_row_per_token(self) -> bool:
        """Whether the client gets each token's row, and not a score that is made of them."""
        return self.has_row_per_token and not self.comparison

    @property
    def result_size(self) -> int:
        """The size of each row that the client gets."""
        return 1 if self.comparison else self.size


def _scoring_task(recipe: Recipe) -> Task | None:
    """Return the task by which the model scores a document for a query, if it can."""
    classifier = recipe.heads.get("classify")
    if classifier:
        return "classify" if classifier.size == 1 else None
    if not recipe.compares_vectors:
        return None
    if "embed" in recipe.heads:
        return "embed"
    return "token_embed" if "token_embed" in recipe.heads else None


def tasks_of(recipe: Recipe) -> list[str]:
    """List the tasks that a request may name."""
    tasks: list[str] = list(recipe.heads)
    if _scoring_task(recipe):
        tasks.append("score")
    return tasks


def abilities_of(recipe: Recipe) -> str:
    """Say what the model can do, for an error that goes on from "It can"."""
    abilities = [_ABILITIES[task] for task in tasks_of(recipe)]
    if len(abilities) < 2:
        return "".join(abilities)
    return f"{', '.join(abilities[:-1])} and {abilities[-1]}"


def _choose_task(request: EmbeddingRequest, recipe: Recipe) -> tuple[str, Task]:
    """Return the client's name for the task, and the task of the head that computes it."""
    has_query = request.query is not None
    name = request.task
    if name is None:
        name = "score" if has_query else next(iter(recipe.heads))
    if request.has_vllm_form:
        name = "embed"
    if name == "score" and not recipe.compares_vectors:
        raise InvalidRequest(
            "nothing in this checkpoint says that it can score documents. If it is a yes-or-no reranker, "
            "load it with `classifier_from_token` in `hf_overrides`; to compare its vectors, "
            "with `convert` embed"
        )
    if name not in tasks_of(recipe):
        raise InvalidRequest(f"this model does not have the task `{name}`. It can {abilities_of(recipe)}")
    if name != "score":
        if has_query and name != "classify":
            raise InvalidRequest(f"the task `{name}` takes no `query`")
        return name, name
    if not has_query:
        raise InvalidRequest("the task `score` needs a `query`")
    scoring_task = _scoring_task(recipe)
    assert scoring_task
    return name, scoring_task


def _choose_size(wanted: int | None, task: Task, recipe: Recipe) -> int:
    full_size = recipe.heads[task].size
    is_vector = task in ("embed", "token_embed")
    if wanted is None:
        if task == "embed" and recipe.default_size:
            return min(recipe.default_size, full_size)
        return full_size
    if not is_vector:
        raise InvalidRequest("`dimensions` is for vectors, and this request asks for scores")
    if wanted > full_size:
        raise InvalidRequest(f"`dimensions` is {wanted}, but this model's vectors have {full_size}")
    if recipe.sizes and wanted not in (*recipe.sizes, full_size):
        sizes = ", ".join(map(str, recipe.sizes))
        raise InvalidRequest(f"`dimensions` is {wanted}, but this model was trained only for {sizes}")
    return wanted


def _prompt_named(name: str | None, recipe: Recipe) -> str | None:
    """Return the checkpoint's prompt. Every model takes `query` and `document`, even with no such prompt."""
    if name is None:
        return recipe.prompts.get(recipe.default_prompt_name or "")
    names = dict.fromkeys([*recipe.prompts, *_PROMPT_NAMES])
    if name not in names:
        listed = ", ".join(names)
        raise InvalidRequest(f"`prompt_name` is {name!r:.100}, but this model's prompts are: {listed}")
    for known_name in _PROMPT_NAMES.get(name, (name,)):
        if recipe.prompts.get(known_name):
            return recipe.prompts[known_name]
    return None


def _chosen_prompt(request: EmbeddingRequest, recipe: Recipe, default_name: str | None) -> str | None:
    if request.prompt is None:
        return _prompt_named(request.prompt_name or default_name, recipe)
    if request.prompt_name not in (None, *_PROMPT_NAMES):
        raise InvalidRequest("give only one of `prompt` and `prompt_name`")
    return request.prompt


def _roles(request: EmbeddingRequest, recipe: Recipe, joins_pairs: bool) -> tuple[Role, Role]:
    """Return the roles of the inputs and of the queries. With a query, the request's prompt is its own."""
    if request.query is None:
        for name in ("max_tokens_per_query", "max_tokens_per_doc"):
            if getattr(request, name):
                raise InvalidRequest(f"`{name}` needs a `query`; use `truncate_prompt_tokens`")
        prompt = _chosen_prompt(request, recipe, default_name=None)
        if recipe.leaves_texts_bare and request.prompt is None and request.prompt_name is None:
            prompt = None  # a reranker's default prompt is its instruction for pairs
        inputs = Role("input", prompt, is_query=request.prompt_name == "query", max_tokens=None)
        return inputs, inputs
    query_prompt = _chosen_prompt(request, recipe, default_name=None if joins_pairs else "query")
    document_prompt = None if joins_pairs else _prompt_named("document", recipe)
    documents = Role("input", document_prompt, is_query=False, max_tokens=request.max_tokens_per_doc)
    queries = Role("query", query_prompt, is_query=True, max_tokens=request.max_tokens_per_query)
    return documents, queries


def _length_rule(request: EmbeddingRequest, max_length: int, default_side: Side) -> LengthRule:
    wanted = request.truncate_prompt_tokens
    side = request.truncation_side or default_side
    if wanted is None or wanted == -1:
        return LengthRule(max_length, truncates=wanted is not None, side=side)
    if not 0 < wanted <= max_length:
        raise InvalidRequest(
            f"`truncate_prompt_tokens` is {wanted}, but this model takes from 1 to {max_length} tokens; "
            "-1 stands for the most"
        )
    return LengthRule(wanted, truncates=True, side=side)


def make_plan(request: EmbeddingRequest, recipe: Recipe, max_length: int, default_side: Side) -> Plan:
    """Check `request` against `recipe`. `max_length` is the most tokens that one input may have."""
    name, task = _choose_task(request, recipe)
    head = recipe.heads[task]
    params = request.pooling_params or PoolingParams()
    size = _choose_size(params.size, task, recipe)
    is_activated = head.is_activated if params.use_activation is None else params.use_activation
    joins_pairs = request.query is not None and task == "classify"
    comparison: Comparison | None = None
    if name == "score" and not joins_pairs:
        comparison = recipe.similarity if task == "embed" else "late_interaction"
    inputs, queries = _roles(request, recipe, joins_pairs)
    return Plan(
        task=name,
        pooling=Pooling(task, size, is_activated, reads_all_tokens=head.modes != ("last",)),
        size=size,
        has_row_per_token=not head.modes,
        joins_pairs=joins_pairs,
        comparison=comparison,
        labels=recipe.labels if name.endswith("classify") else (),
        inputs=inputs,
        queries=queries,
        length=_length_rule(request, max_length, default_side),
        max_length=max_length,
        add_special_tokens=request.add_special_tokens,
        has_vllm_form=request.has_vllm_form,
    )
