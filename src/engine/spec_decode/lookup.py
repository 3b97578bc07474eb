"""The proposers that need no model: n-grams, a request's predicted output, and a grammar's forced tokens."""

from collections.abc import Sequence as Tokens
from typing import NamedTuple

from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.proposer import Proposal, Proposer

# Tokens that a step indexes, in all and at least for each request. So long prompts take several steps.
_INDEXED_AT_ONCE = 1024
_ALWAYS_INDEXED = 8
_MAX_SIZES = 4  # of n-grams in an index


class _Match(NamedTuple):
    """A place in a text that has the same n-gram as the end of a sequence."""

    end: int  # the position after the n-gram
    size: int


def _indexed_sizes(min_size: int, max_size: int) -> list[int]:
    """Return a few sizes of n-grams, evenly spread, the largest first."""
    spread = max_size - min_size
    sizes = set()
    for step in range(_MAX_SIZES):
        sizes.add(min_size + step * spread // (_MAX_SIZES - 1))
    return sorted(sizes, reverse=True)


class _NgramIndex:
    """Finds where a sequence's last tokens occur in a `text`, which may grow, in constant time."""

    def __init__(self, text: Tokens[int], min_size: int, max_size: int, offset: int | None = None) -> None:
        self._text = text
        self._sizes = _indexed_sizes(min_size, max_size)
        self._ends: dict[int, int] = {}  # of each n-gram's latest occurrence, by its hash
        self._num_indexed = 0
        self._offset = offset  # from a position in the sequence to the one in the text that it last copied

    def find(self, tokens: list[int]) -> _Match | None:
        """Return the longest match of the end of `tokens` that has more text after it."""
        text = self._text
        # A copy goes on where it is, though the same n-gram may also occur elsewhere.
        copy_end = None
        if self._offset is not None:
            copy_end = len(tokens) + self._offset
        for size in self._sizes:
            tail = tuple(tokens[-size:])
            latest_end = self._ends.get(hash(tail))
            for end in (copy_end, latest_end):
                if end is None or not size <= end < len(text):
                    continue
                if tuple(text[end - size : end]) == tail:
                    self._offset = end - len(tokens)
                    return _Match(end, size)
        return None

    def index_more(self, budget: int) -> int:
        """Index further tokens, and return what is left of `budget`."""
        start = self._num_indexed
        stop = min(len(self._text), start + max(budget, _ALWAYS_INDEXED))
        for size in self._sizes:
            ends = range(max(size, start), stop)
            # Zipping shifted slices gives the n-grams with no Python loop over the tokens.
            columns = [self._text[ends.start - back : stop - back] for back in range(size, 0, -1)]
            hashes = map(hash, zip(*columns, strict=False))
            self._ends.update(zip(hashes, ends, strict=False))
        self._num_indexed = stop
        return budget - (stop - start)


class _IndexProposer(Proposer):
    """A proposer with an index for each request. The requests of a step share one budget for indexing."""

    def __init__(self) -> None:
        self._indexes: dict[int, _NgramIndex] = {}
        self._budget = _INDEXED_AT_ONCE

    def begin_step(self) -> None:
        self._budget = _INDEXED_AT_ONCE

    def free(self, req_index: int) -> None:
        self._indexes.pop(req_index, None)

    def _find(self, sequence: Sequence) -> _Match | None:
        index = self._indexes[sequence.req_index]
        self._budget = index.index_more(self._budget)
        return index.find(sequence.token_ids)


class NgramProposer(_IndexProposer):
    """Proposes what followed the last tokens where they stood earlier, in the prompt or the output."""

    needs_premise = True  # after any other tokens, no n-gram of the least size has matched

    def __init__(self, min_size: int, max_size: int) -> None:
        super().__init__()
        self._min_size = min_size
        self._max_size = max_size

    def propose(self, sequence: Sequence, limit: int) -> Proposal | None:
        tokens = sequence.token_ids
        if sequence.req_index not in self._indexes:
            index = _NgramIndex(tokens, self._min_size, self._max_size)
            self._indexes[sequence.req_index] = index
        found = self._find(sequence)
        if found is None:
            return None
        following = tokens[found.end : found.end + limit]
        repeated = following * limit  # a match near the end is a pattern that repeats
        prior = min(0.7, 0.14 * found.size)
        return Proposal(repeated[:limit], f"{found.size}-gram", prior)


class PredictionProposer(_IndexProposer):
    """Proposes from a request's `prediction`, and finds its place there again after an edit."""

    def propose(self, sequence: Sequence, limit: int) -> Proposal | None:
        prediction = sequence.request.prediction
        if not prediction:
            return None
        if sequence.req_index not in self._indexes:
            # At first, the output is expected to copy the prediction from its start.
            offset = -sequence.num_prompt_tokens
            index = _NgramIndex(prediction, min_size=1, max_size=4, offset=offset)
            self._indexes[sequence.req_index] = index
        found = self._find(sequence)
        if found is None:
            return None
        following = list(prediction[found.end : found.end + limit])
        prior = 0.4 + 0.1 * found.size
        return Proposal(following, f"predicted {found.size}-gram", prior)


class GrammarProposer(Proposer):
    """Proposes the tokens that a grammar forces. They come with its bitmasks, so no step waits for them."""

    def propose(self, sequence: Sequence, limit: int) -> Proposal | None:
        processors = sequence.request.logits_processors
        if not (processors and processors.matcher):
            return None
        matcher = processors.matcher
        matcher.wants_forced = True
        num_outputs = len(sequence.token_ids) - sequence.num_prompt_tokens
        forced = matcher.forced_after(num_outputs, sequence.token_ids[-1])
        if not forced:
            return None
        return Proposal(forced[:limit], "forced", prior=0.95)
