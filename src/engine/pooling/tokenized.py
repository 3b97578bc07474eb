"""Tokenises all of a request's texts in batches, and keeps their tokens in little memory."""

import mmap
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import Event
from typing import NamedTuple

from despina.engine.inputs.prompt_limits import PromptLimits
from despina.engine.pooling.lengths import too_long
from despina.engine.pooling.plan import Plan, Role
from despina.engine.pooling.texts import TextEncoder
from despina.engine.pooling.wire import Input, Item
from despina.errors import InvalidRequest

BATCH_SIZE = 64  # texts that are tokenised together, and that go to the engine core together
_TOKEN_BYTES = 4


class MediaPair(NamedTuple):
    """A query and a document that a model reads together, of which one or both have images."""

    query: Item
    document: Item


class TokenizedField:
    """A request's queries, or its other inputs, which leave it in their order once all have been added.

    The texts' tokens lie in a mapping of their own, whose pages go back to the system as the texts leave.
    So their vectors can take that memory, where malloc would keep it.
    """

    def __init__(self, role: Role, num_unpooled: int = 0) -> None:
        self.role = role
        self.num_unpooled = num_unpooled  # tokens at the start of each text
        self.entries: deque[int | Item | MediaPair] = deque()  # a text's is its number of tokens
        self.num_tokens = 0  # that have been added
        self._memory = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
        self._num_taken_bytes = 0

    def add_text(self, token_ids: list[int]) -> None:
        self.entries.append(len(token_ids))
        self.num_tokens += len(token_ids)
        num_bytes = self.num_tokens * _TOKEN_BYTES
        if num_bytes > len(self._memory):
            self._memory.resize(2 * num_bytes)
        self._memory.write(array("i", token_ids))

    def take_texts(self) -> list[list[int]]:
        """Remove a batch of the texts that come before the next item, and return their tokens."""
        texts: list[list[int]] = []
        while self.entries and len(texts) < BATCH_SIZE:
            length = self.entries[0]
            if not isinstance(length, int):
                break
            self.entries.popleft()
            start = self._num_taken_bytes
            self._num_taken_bytes += length * _TOKEN_BYTES
            texts.append(array("i", self._memory[start : self._num_taken_bytes]).tolist())
        num_free_pages = self._num_taken_bytes // mmap.PAGESIZE
        self._memory.madvise(mmap.MADV_DONTNEED, 0, num_free_pages * mmap.PAGESIZE)
        return texts


@contextmanager
def naming_input(role: Role, index: int) -> Iterator[None]:
    """Make a refusal that is raised in the block say which input it is about."""
    try:
        yield
    except InvalidRequest as error:
        raise type(error)(f"`{role.name}[{index}]`: {error}") from error


def _plain(given: Input) -> Input:
    """Return an item that holds only a text as that text."""
    if isinstance(given, Item) and given == Item(text=given.text):
        return given.text
    return given


def _as_item(given: str | Item) -> Item:
    return Item(text=given) if isinstance(given, str) else given


class Tokenized:
    """Tokenises the fields of one request."""

    def __init__(self, encoder: TextEncoder, limits: PromptLimits, plan: Plan, has_ended: Event) -> None:
        self._encoder = encoder
        self._limits = limits
        self._plan = plan
        self._has_ended = has_ended
        limits.check_bytes(plan.queries.prompt or "")

    def with_queries(self, queries: Sequence[Input], documents: Sequence[Input]) -> list[TokenizedField]:
        """Return the pairs as one field, or else the queries and then the documents."""
        plan = self._plan
        if len(queries) not in (1, len(documents)):
            raise InvalidRequest(
                f"`query` has {len(queries)} inputs; send one, or one for each of the {len(documents)} "
                "in `input`"
            )
        if not plan.joins_pairs:
            return [self.field(queries, plan.queries), self.field(documents, plan.inputs)]
        return [self._pairs(queries, documents)]

    def _pairs(self, queries: Sequence[Input], documents: Sequence[Input]) -> TokenizedField:
        plan = self._plan
        firsts = self._without_token_ids(queries, plan.queries)
        seconds = self._without_token_ids(documents, plan.inputs)
        if len(firsts) == 1:
            firsts *= len(seconds)
        field = TokenizedField(plan.inputs)
        for batch in self._batches(len(seconds)):
            pairs = list(zip(firsts[batch], seconds[batch], strict=True))
            text_pairs = [
                (one, other) for one, other in pairs if isinstance(one, str) and isinstance(other, str)
            ]
            encoded = self._encoder.pairs(text_pairs, plan)
            for query, document in pairs:
                with naming_input(field.role, len(field.entries)):
                    if isinstance(query, str) and isinstance(document, str):
                        field.add_text(self._checked(next(encoded), num_unpooled=0))
                    else:
                        field.entries.append(MediaPair(_as_item(query), _as_item(document)))
        return field

    def field(self, inputs: Sequence[Input], role: Role) -> TokenizedField:
        plan = self._plan
        field = TokenizedField(role, self._encoder.count_unpooled(role, plan))
        for batch in self._batches(len(inputs)):
            given = [_plain(entry) for entry in inputs[batch]]
            texts = [entry for entry in given if isinstance(entry, str)]
            self._check_texts(given, role, batch.start)
            encoded = self._encoder.texts(texts, role, plan)
            for entry in given:
                with naming_input(role, len(field.entries)):
                    if isinstance(entry, Item):
                        field.entries.append(entry)
                    elif isinstance(entry, str):
                        field.add_text(self._checked(next(encoded), field.num_unpooled))
                    else:
                        field.add_text(self._checked(self._sent_ids(entry, role), field.num_unpooled))
        return field

    def _batches(self, count: int) -> Iterator[slice]:
        for start in range(0, count, BATCH_SIZE):
            if self._has_ended.is_set():
                raise InvalidRequest("the request has ended")
            yield slice(start, start + BATCH_SIZE)

    def _sent_ids(self, token_ids: list[int], role: Role) -> list[int]:
        if role.prompt:
            raise InvalidRequest(
                f"token ids cannot follow the prompt {role.prompt!r:.100}; send text, or set `prompt` to "
                "an empty string"
            )
        return self._encoder.token_ids(token_ids, role, self._plan)

    def _without_token_ids(self, inputs: Sequence[Input], role: Role) -> list[str | Item]:
        entries = []
        for index, entry in enumerate(map(_plain, inputs)):
            if isinstance(entry, list):
                with naming_input(role, index):
                    raise InvalidRequest("this model joins a query and a document itself: send no token ids")
            entries.append(entry)
        self._check_texts(entries, role, first_index=0)
        return entries

    def _check_texts(self, inputs: Sequence[Input], role: Role, first_index: int) -> None:
        for index, entry in enumerate(inputs, first_index):
            with naming_input(role, index):
                if isinstance(entry, str):
                    self._limits.check_bytes(entry)

    def _checked(self, token_ids: list[int], num_unpooled: int) -> list[int]:
        if not token_ids:
            raise InvalidRequest("the prompt is empty: its text makes no token")
        if len(token_ids) <= num_unpooled:
            raise InvalidRequest(f"it has no token past its prompt's {num_unpooled}, which are not pooled")
        if len(token_ids) > self._plan.max_length:  # the family has added some
            raise too_long(len(token_ids), self._plan.length._replace(limit=self._plan.max_length))
        return token_ids
