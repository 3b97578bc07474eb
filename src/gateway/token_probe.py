"""Asks a model's tokenizer whether token ids look like its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from despina.gateway.calls import CallGroup
from despina.gateway.errors import ApiError
from despina.gateway.models import query, query_one

SAMPLE_TOKENS = 256  # of each list, that are tokenised again
EDGE_TOKENS = 4  # that can change where a text was cut, as LangChain cuts long ones


class Frame(NamedTuple):
    """The special tokens that a model's tokenizer puts around a text."""

    before: list[int]
    after: list[int]

    def surrounds(self, token_ids: list[int]) -> bool:
        end = token_ids[len(token_ids) - len(self.after) :]
        return token_ids[: len(self.before)] == self.before and end == self.after

    def inside(self, token_ids: list[int]) -> list[int]:
        if not self.surrounds(token_ids):
            return token_ids
        return token_ids[len(self.before) : len(token_ids) - len(self.after)]


def survives(token_ids: list[int], again: list[int], edge: int) -> bool:
    """Return whether `token_ids` came out the same. In a long list, `edge` at each end may differ."""
    if token_ids == again:
        return True
    if not edge or len(token_ids) <= 3 * edge:
        return False
    middle = token_ids[edge:-edge]
    return any(again[start : start + len(middle)] == middle for start in range(3 * edge))


def is_most(samples: Sequence[list[int]], survived: Sequence[bool]) -> bool:
    """Return whether the samples that have `survived` hold half of the tokens, or more."""
    num_survived = sum(
        len(sample) for sample, has_survived in zip(samples, survived, strict=True) if has_survived
    )
    return 2 * num_survived >= sum(map(len, samples))


class TokenProbe:
    """The questions to one model."""

    def __init__(self, model: str, calls: CallGroup) -> None:
        self._model = model
        self._calls = calls

    async def frame(self) -> Frame:
        questions = [{"prompt": "a", "add_special_tokens": adds} for adds in (True, False)]
        whole, bare = [answer["tokens"] for answer in await query(self._calls, self._model, questions)]
        for start in range(len(whole)):
            end = start + len(bare)
            if whole[start:end] == bare:
                return Frame(whole[:start], whole[end:])
        return Frame([], [])

    async def most_survive(self, samples: list[list[int]], frame: Frame) -> bool:
        """Return whether the ids come out the same when their text is tokenised again."""
        starts = [frame.inside(sample)[:SAMPLE_TOKENS] for sample in samples]
        return is_most(starts, [await self._survives(token_ids) for token_ids in starts])

    async def _survives(self, token_ids: list[int]) -> bool:
        try:
            text = await self._ask({"tokens": token_ids})
        except ApiError as error:
            if error.status != 400:
                raise
            return False  # an id that it does not have
        again = await self._ask({**text, "add_special_tokens": False})
        return survives(token_ids, again["tokens"], EDGE_TOKENS)

    async def _ask(self, question: dict[str, Any]) -> Any:
        return await query_one(self._calls, self._model, question)
