"""The proposers that need no model: n-grams, a request's predicted output, and a grammar's forced tokens."""

from collections.abc import Sequence as Tokens

from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.proposer import Proposal, Proposer

# Tokens that a step indexes, in all and at least for each request. So long prompts take several steps.
_INDEXED_AT_ONCE = 1024
_ALWAYS_INDEXED = 8
_MAX_SIZES = 4  # of n-grams in an index


class _NgramIndex:
    """Finds where a sequence's last tokens occur in a `text`, which may grow, in constant time."""

    def __init__(self, text: Tokens[int], min_size: int, max_size: int, offset: int | None = None) -> None:
        steps = (step * (max_size - min_size) // (_MAX_SIZES - 1) for step in range(_MAX_SIZES))
        self._text = text
        self._sizes = sorted({min_size + step for step in steps}, reverse=True)
        self._ends: dict[int, int] = {}  # of each n-gram's latest occurrence, by its hash
        self._num_indexed = 0
        self._offset = offset  # from a position in the sequence to the one in the text that it last copied

    def find(self, tokens: list[int]) -> tuple[int, int] | None:
        """Return the position in the text after the longest match of the end of `tokens`, and its size."""
        for size in self._sizes:
            # A copy goes on where it is, though the same n-gram may also occur elsewhere.
            followed = None if self._offset is None else len(tokens) + self._offset
            for end in (followed, self._ends.get(hash(tail := tuple(tokens[-size:])))):
                if end and size <= end < len(self._text) and tuple(self._text[end - size : end]) == tail:
                    self._offset = end - len(tokens)
                    return end, size
        return None

    def index_more(self, budget: int) -> int:
        """Index further tokens, and return what is left of `budget`."""
        stop = min(len(self._text), self._num_indexed + max(budget, _ALWAYS_INDEXED))
        budget -= stop - self._num_indexed
        for size in self._sizes:
            ends = range(max(size, self._num_indexed), stop)
            columns = (self._text[ends.start - back : stop - back] for back in range(size, 0, -1))
            self._ends.update(zip(map(hash, zip(*columns, strict=False)), ends, strict=False))
        self._num_indexed = stop
        return budget


class _IndexProposer(Proposer):
    def __init__(self) -> None:
        self._indexes: dict[int, _NgramIndex] = {}
        self._budget = _INDEXED_AT_ONCE

    def begin_step(self) -> None:
        self._budget = _INDEXED_AT_ONCE

    def free(self, req_index: int) -> None:
        self._indexes.pop(req_index, None)

    def _find(self, index: _NgramIndex, tokens: list[int]) -> tuple[int, int] | None:
        self._budget = index.index_more(self._budget)
        return index.find(tokens)


class NgramProposer(_IndexProposer):
    """Proposes what followed the last tokens where they stood earlier, in the prompt or the output."""

    needs_premise = True  # after any other tokens, no n-gram of the least size has matched

    def __init__(self, min_size: int, max_size: int) -> None:
        super().__init__()
        self._sizes = min_size, max_size

    def propose(self, sequence: Sequence, limit: int) -> Proposal | None:
        tokens = sequence.token_ids
        if (index := self._indexes.get(sequence.req_index)) is None:
            index = self._indexes[sequence.req_index] = _NgramIndex(tokens, *self._sizes)
        if (found := self._find(index, tokens)) is None:
            return None
        start, size = found
        following = tokens[start : start + limit] * limit  # a match near the end is a pattern that repeats
        return Proposal(following[:limit], f"{size}-gram", min(0.7, 0.14 * size))


class PredictionProposer(_IndexProposer):
    """Proposes from a request's `prediction`, and finds its place there again after an edit."""

    def propose(self, sequence: Sequence, limit: int) -> Proposal | None:
        if not (text := sequence.request.prediction):
            return None
        if (index := self._indexes.get(sequence.req_index)) is None:
            index = self._indexes[sequence.req_index] = _NgramIndex(text, 1, 4, -sequence.num_prompt_tokens)
        if (found := self._find(index, sequence.token_ids)) is None:
            return None
        start, size = found
        return Proposal(list(text[start : start + limit]), f"predicted {size}-gram", 0.4 + 0.1 * size)


class GrammarProposer(Proposer):
    """Proposes the tokens that a grammar forces. They come with its bitmasks, so no step waits for them."""

    def propose(self, sequence: Sequence, limit: int) -> Proposal | None:
        processors = sequence.request.logits_processors
        if not (matcher := processors and processors.matcher):
            return None
        matcher.wants_forced = True
        forced = matcher.forced_after(
            len(sequence.token_ids) - sequence.num_prompt_tokens, sequence.token_ids[-1]
        )
        return Proposal(forced[:limit], "forced", 0.95) if forced else None
