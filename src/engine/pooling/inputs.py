"""Turns a request for vectors or scores into requests for the engine core, one for each input or page."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from despina.engine.config.recipe import Recipe
from despina.engine.inputs.cache_scope import SCOPE_PARAMS, scope_of
from despina.engine.inputs.input_processor import CHILD_BITS, ChildInput, room_after
from despina.engine.inputs.media_decoder import MediaReader
from despina.engine.inputs.prompt_builder import PromptBuilder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.family_summary import PromptFamily
from despina.engine.pooling.media import MediaInputs
from despina.engine.pooling.plan import Plan, Role, make_plan
from despina.engine.pooling.templates import PoolingTemplate
from despina.engine.pooling.texts import TextEncoder
from despina.engine.pooling.tokenized import MediaPair, Tokenized, TokenizedField, naming_input
from despina.engine.pooling.wire import EmbeddingRequest, Item, listed, read_embedding_request
from despina.engine.request import Prompt, Request
from despina.engine.scheduler.limits import Ready
from despina.errors import ContextOverflow, InvalidRequest

# The only sampling parameters that such a request has a use for.
POOLING_PARAMS = ("lora_name", "priority", "skip_reading_prefix_cache", *SCOPE_PARAMS)
MAX_RESULT_BYTES = 256 << 20  # of a remote request's vectors. As JSON, they still fit a gRPC message
_FLOAT_BYTES = 4


class PoolingCall(NamedTuple):
    """A request as the frontend gets it."""

    request: bytes | EmbeddingRequest  # JSON is parsed on a worker
    raw: RawInput  # its `images` are further inputs
    params: SamplingParams

    @property
    def is_remote(self) -> bool:
        """Whether a server's client has sent it. Only then are its results and its files limited in total."""
        return isinstance(self.request, bytes)


class Origin(NamedTuple):
    """What the children of one `ChildInput` were made from."""

    plan: Plan
    is_query: bool
    input_indices: list[int]
    min_rows: int  # that the whole request's results will have. Its images and pages may add more


class _Batch(NamedTuple):
    input_indices: list[int]
    prompts: list[Prompt]
    is_text: bool


class _RowBudget:
    """Counts the rows that a request will hold in memory, and refuses too many."""

    def __init__(self, plan: Plan, call: PoolingCall) -> None:
        self._plan = plan
        self._max_bytes = MAX_RESULT_BYTES if call.is_remote else math.inf
        self._num_bytes = 0

    def spend(self, num_inputs: int, num_tokens: int, is_query: bool) -> None:
        plan = self._plan
        if plan.comparison and not is_query:  # a document leaves only its score
            return
        num_rows = num_tokens if plan.has_row_per_token else num_inputs
        self._num_bytes += num_rows * plan.size * _FLOAT_BYTES
        if self._num_bytes > self._max_bytes:
            raise InvalidRequest(
                f"the results would take at least {self._num_bytes} bytes, over the limit of "
                f"{self._max_bytes} for one request; send fewer inputs at a time"
            )


class PoolingInputs:
    """Prepares one model's requests for vectors and scores. Any thread may use it."""

    def __init__(self, family: PromptFamily, recipe: Recipe, prompts: PromptBuilder) -> None:
        self.recipe = recipe
        self._prompts = prompts
        template = PoolingTemplate(family, recipe, prompts) if recipe.uses_chat_template else None
        self._texts = TextEncoder(family, recipe, prompts, template)
        self._media = MediaInputs(family, recipe, prompts, template)

    def max_length(self, core: Ready) -> int:
        """Return the most tokens that one input may have."""
        num_in_pool = core.limits.max_tokens() - 1  # that counts a last token, which needs no KV
        return min(core.context_length, num_in_pool, self.recipe.max_length or core.context_length)

    def plan(self, request: EmbeddingRequest, core: Ready) -> Plan:
        """Check all of `request` but its inputs."""
        if self._prompts.transcribes:
            raise InvalidRequest("this model transcribes speech, and makes no embeddings")
        if self.recipe.obstacle:
            raise InvalidRequest(f"this checkpoint {self.recipe.obstacle}")
        return make_plan(request, self.recipe, self.max_length(core), self._prompts.tokenizer.truncation_side)

    def process(self, parent_id: int, call: PoolingCall, core: Ready, adapter: int) -> Iterator[ChildInput]:
        """Yield the request's child inputs: first those of its queries, if they are embedded apart.

        All texts are tokenised before the first is yielded, so a bad one is refused before any work is done.
        """
        plan, fields, budget = self._prepare(call, core)
        ids = itertools.count(parent_id << CHILD_BITS)
        params = call.params
        new_request = partial(
            Request,
            max_tokens=1,
            adapter=adapter,
            parent_id=parent_id,
            scope=scope_of(params),
            reads_prefix_cache=not (plan.pooling.reads_all_tokens or params.skip_reading_prefix_cache),
            priority=params.priority,
        )
        files = self._media.new_reader(call.raw) if call.is_remote else None
        last = fields[-1]
        min_rows = last.num_tokens if plan.keeps_row_per_token else len(last.entries)
        for field in fields:
            is_query = field.role.is_query_field
            text_pooling = plan.pooling._replace(first_position=field.num_unpooled)
            for batch in self._batches(field, plan, call, core, files):
                if not batch.is_text:
                    budget.spend(1, len(batch.prompts[0].token_ids), is_query)
                pooling = text_pooling if batch.is_text else plan.pooling
                requests = [new_request(next(ids), prompt, pooling=pooling) for prompt in batch.prompts]
                yield ChildInput(requests, origin=Origin(plan, is_query, batch.input_indices, min_rows))

    def _prepare(self, call: PoolingCall, core: Ready) -> tuple[Plan, list[TokenizedField], _RowBudget]:
        request = call.request
        if isinstance(request, bytes):
            request = read_embedding_request(request, self._prompts.settings.max_text_bytes)
        plan = self.plan(request, core)
        if call.raw.images and plan.has_vllm_form:
            raise InvalidRequest("to send `image` beside a text or token ids, make `input` a list")
        inputs = listed(request.input, "input") + [Item(images=[image]) for image in call.raw.images]
        if not inputs or request.input == "":
            raise InvalidRequest("`embedding_request` has an empty `input`")
        if not plan.has_row_per_token:
            _RowBudget(plan, call).spend(len(inputs), 0, is_query=False)

        tokenized = Tokenized(self._texts, self._prompts.limits, plan, call.raw.has_ended)
        if request.query is None:
            fields = [tokenized.field(inputs, plan.inputs)]
        else:
            fields = tokenized.with_queries(listed(request.query, "query"), inputs)
        budget = _RowBudget(plan, call)
        for field in fields:
            num_texts = sum(isinstance(entry, int) for entry in field.entries)
            budget.spend(num_texts, field.num_tokens, is_query=field.role.is_query_field)
        return plan, fields, budget

    def _batches(
        self, field: TokenizedField, plan: Plan, call: PoolingCall, core: Ready, files: MediaReader | None
    ) -> Iterator[_Batch]:
        """Yield runs of texts, and each other input or page alone. Each leaves `field` as it is used."""
        entries = field.entries
        index = 0
        while entries:
            texts = field.take_texts()
            if texts:
                prompts = [self._prompts.of_tokens(token_ids) for token_ids in texts]
                for prompt in prompts:
                    if prompt.bidirectional_spans:
                        _check_room(prompt, core)
                yield _Batch(list(range(index, index + len(texts))), prompts, is_text=True)
                index += len(texts)
                continue
            entry = entries.popleft()
            assert not isinstance(entry, int)
            with naming_input(field.role, index):
                for prompt in self._media_prompts(entry, field.role, plan, call, files):
                    _check_room(prompt, core)
                    yield _Batch([index], [prompt], is_text=False)
            index += 1

    def _media_prompts(
        self, entry: Item | MediaPair, role: Role, plan: Plan, call: PoolingCall, files: MediaReader | None
    ) -> Iterator[Prompt]:
        """Yield the prompt of an input that is no plain text, or of each of its pages."""
        if not plan.add_special_tokens:
            raise InvalidRequest("`add_special_tokens` can be false only for a plain text")
        shared: dict[str, Any] = {
            "params": call.params,
            "context_length": plan.max_length,
            "raw": call.raw,
            "files": files or self._media.new_reader(call.raw),
        }
        if isinstance(entry, MediaPair):
            prompts = self._media.build_pair(*entry, prompt=plan.queries.prompt, **shared)
            role_limits = [plan.queries.max_tokens, role.max_tokens]
        else:
            prompts = self._media.build(entry, is_query=role.is_query, prompt=role.prompt, **shared)
            role_limits = [role.max_tokens]
        set_limits = [limit for limit in role_limits if limit]
        limit = min([plan.length.limit, *set_limits])
        for page, prompt in enumerate(prompts):
            if page and role.is_query_field:
                raise InvalidRequest("a query cannot be a PDF of several pages")
            if len(prompt.token_ids) > limit:
                raise ContextOverflow(
                    f"the prompt is too long: it has {len(prompt.token_ids)} tokens, and the request's limit "
                    f"is {limit}. Only a plain text can be truncated"
                )
            yield prompt


def _check_room(prompt: Prompt, core: Ready) -> None:
    """Refuse a prompt whose media or spans need more of the KV pool than there is."""
    room_after(prompt, core._replace(context_length=core.context_length + 1))
