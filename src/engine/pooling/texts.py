"""Tokenises the texts and the pairs of texts that a request wants vectors or scores for."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

from despina.engine.config.recipe import Recipe
from despina.engine.inputs.prompt_builder import PromptBuilder
from despina.engine.models.family_summary import PromptFamily
from despina.engine.pooling.lengths import keep, room_for_text, share_room, text_of_tokens, useful_part
from despina.engine.pooling.plan import Plan, Role
from despina.engine.pooling.templates import PoolingTemplate
from despina.engine.tokenization.tokenizer import PairFrame

_NO_FRAME = PairFrame([], [], [], num_first_type=0)


class TextEncoder:
    """Turns texts into token ids, with the model's special tokens and within the plan's limit.

    Its methods yield one result at a time, so that the caller knows which input a refusal is about.
    """

    def __init__(
        self, family: PromptFamily, recipe: Recipe, prompts: PromptBuilder, template: PoolingTemplate | None
    ) -> None:
        self._family = family
        self._recipe = recipe
        self._tokenizer = prompts.tokenizer.lowering_case() if recipe.lowers_case else prompts.tokenizer
        self._template = template
        self._limits = prompts.limits
        self._second_type_offset = 0
        if family.num_segments > 1 and self._tokenizer.has_token_types:
            self._second_type_offset = family.vocab_size
        self._num_before, self._num_after = self._count_special_tokens()

    def _count_special_tokens(self) -> tuple[int, int]:
        """Count the tokens that are added before a text, and after it."""
        bare = self._tokenizer.encode("a", add_special_tokens=False)
        (whole,) = self._tokenize(["a"], add_special_tokens=True)
        for start in range(len(whole)):
            if whole[start : start + len(bare)] == bare:
                return start, len(whole) - start - len(bare)
        return 0, 0

    def _tokenize(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        if add_special_tokens and self._family.generates:  # as for its other prompts
            return [self._family.tokenize(text, self._tokenizer) for text in texts]
        return self._tokenizer.encode_many(texts, add_special_tokens)

    def _written(self, text: str, role: Role, plan: Plan) -> str:
        """Return `text` as the tokenizer gets it, where there is no chat template."""
        text = useful_part((role.prompt or "") + text, self._tokenizer, plan.length)
        return self._family.pooling_text(text, role.is_query)

    def count_unpooled(self, role: Role, plan: Plan) -> int:
        """Count the tokens at the start of each text that the checkpoint leaves out of the pooling."""
        if self._recipe.pools_prompt or plan.has_row_per_token or not role.prompt:
            return 0
        (token_ids,) = self._tokenize([self._written("", role, plan)], plan.add_special_tokens)
        ends_in_special = bool(token_ids) and token_ids[-1] in self._tokenizer.special_ids
        return len(token_ids) - ends_in_special

    def texts(self, texts: Sequence[str], role: Role, plan: Plan) -> Iterator[list[int]]:
        if self._template and not self._recipe.leaves_texts_bare:
            for text in texts:
                yield self._templated_text(self._template, text, role, plan)
            return
        written = [self._written(text, role, plan) for text in texts]
        for token_ids in self._tokenize(written, plan.add_special_tokens):
            if plan.add_special_tokens:
                yield self._fitted(token_ids, role, plan, self._num_before, self._num_after)
            else:
                yield self._fitted(token_ids, role, plan)

    def token_ids(self, token_ids: list[int], role: Role, plan: Plan) -> list[int]:
        """Fit the ids that a client has sent. Truncation spares the special tokens at their ends."""
        special_ids = self._tokenizer.special_ids
        start = token_ids[: self._num_before]
        end = token_ids[len(start) :][::-1][: self._num_after]
        num_before = len(start) if special_ids.issuperset(start) else 0
        num_after = len(end) if special_ids.issuperset(end) else 0
        return self._fitted(token_ids, role, plan, num_before, num_after)

    def _fitted(
        self, token_ids: list[int], role: Role, plan: Plan, num_before: int = 0, num_after: int = 0
    ) -> list[int]:
        rule = plan.length
        if len(token_ids) > min(rule.limit, role.max_tokens or rule.limit):
            end = len(token_ids) - num_after
            own = keep(token_ids[num_before:end], role.max_tokens, rule.side)
            room = room_for_text(len(own), num_before + num_after, rule)
            token_ids = token_ids[:num_before] + keep(own, room, rule.side) + token_ids[end:]
        return self._finished(token_ids)

    def _finished(self, token_ids: list[int]) -> list[int]:
        self._limits.check_token_ids(token_ids)  # a tokenizer may have more than its model
        return self._family.pooling_tokens(token_ids)

    def pairs(self, pairs: Sequence[tuple[str, str]], plan: Plan) -> Iterator[list[int]]:
        """Join each query with its document, for a cross-encoder."""
        if self._template:
            for query, document in pairs:
                yield self._templated_pair(self._template, query, document, plan)
            return
        distinct_queries = list(dict.fromkeys(query for query, _ in pairs))
        query_ids = dict(zip(distinct_queries, self._bare(distinct_queries, plan.queries, plan), strict=True))
        documents = self._bare([document for _, document in pairs], plan.inputs, plan)
        for (query, _), document_ids in zip(pairs, documents, strict=True):
            yield self._joined(query_ids[query], document_ids, plan)

    def _bare(self, texts: Sequence[str], role: Role, plan: Plan) -> list[list[int]]:
        written = [self._written(text, role, plan) for text in texts]
        encoded = self._tokenizer.encode_many(written, add_special_tokens=False)
        return [keep(token_ids, role.max_tokens, plan.length.side) for token_ids in encoded]

    def _joined(self, first: list[int], second: list[int], plan: Plan) -> list[int]:
        rule = plan.length
        frame = self._tokenizer.pair_frame if plan.add_special_tokens else _NO_FRAME
        room = room_for_text(len(first) + len(second), frame.num_tokens, rule)
        num_first, num_second = share_room(len(first), len(second), room)
        first = keep(first, num_first, rule.side)
        second = keep(second, num_second, rule.side)
        token_ids = self._finished(frame.before + first + frame.between + second + frame.after)
        offset = self._second_type_offset
        if offset:
            boundary = len(first) + frame.num_first_type
            token_ids[boundary:] = [token_id + offset for token_id in token_ids[boundary:]]
        return token_ids

    # With a chat template, truncation shortens the user's texts, so that the template's end stays.

    def _templated_text(self, template: PoolingTemplate, text: str, role: Role, plan: Plan) -> list[int]:
        text = self._capped(text, role, plan)
        return self._rendered(lambda first, _: template.text(first, role.prompt), text, "", plan)

    def _templated_pair(self, template: PoolingTemplate, query: str, document: str, plan: Plan) -> list[int]:
        query = self._capped(query, plan.queries, plan)
        document = self._capped(document, plan.inputs, plan)
        prompt = plan.queries.prompt
        return self._rendered(
            lambda first, second: template.pair(first, second, prompt), query, document, plan
        )

    def _capped(self, text: str, role: Role, plan: Plan) -> str:
        text = useful_part(text, self._tokenizer, plan.length)
        if role.max_tokens:
            return text_of_tokens(text, self._tokenizer, role.max_tokens, plan.length.side)
        return text

    def _template_tokens(self, text: str, plan: Plan) -> list[int]:
        """Tokenise a rendered template. A media model's processor adds the tokenizer's special tokens too."""
        if plan.add_special_tokens and self._family.media_family:
            return self._family.tokenize(text, self._tokenizer)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _rendered(self, render: Callable[[str, str], str], first: str, second: str, plan: Plan) -> list[int]:
        rule = plan.length
        token_ids = self._template_tokens(render(first, second), plan)
        if len(token_ids) <= rule.limit:
            return self._finished(token_ids)
        num_fixed = len(self._template_tokens(render("", ""), plan))
        room = room_for_text(len(token_ids) - num_fixed, num_fixed, rule)
        lengths = [len(self._tokenizer.token_offsets(text)) for text in (first, second)]

        def cut_to(count: int) -> list[int]:
            num_first, num_second = share_room(lengths[0], lengths[1], count)
            kept_first = text_of_tokens(first, self._tokenizer, num_first, rule.side)
            kept_second = text_of_tokens(second, self._tokenizer, num_second, rule.side)
            return self._template_tokens(render(kept_first, kept_second), plan)

        token_ids = cut_to(room)
        if len(token_ids) > rule.limit:  # the spelling of a special token counts as one, and becomes several
            num_fitting = bisect_right(range(1, room), rule.limit, key=lambda count: len(cut_to(count)))
            token_ids = cut_to(num_fitting)
        return self._finished(token_ids)
