"""The proposers that need no model: n-grams, a request's predicted output, and a grammar's forced tokens."""

import sys
from collections.abc import Sequence as Tokens
from typing import NamedTuple

from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.proposer import Proposal, Proposer

_MAX_SIZES = 4  # of the n-grams that are looked for
_NUM_CHARACTERS = sys.maxunicode + 1


class _Match(NamedTuple):
    """A place in a text that has the same n-gram as the end of a sequence."""

    end: int  # the position after the n-gram
    size: int


def _searched_sizes(min_size: int, max_size: int) -> list[int]:
    """Return a few sizes of n-grams, evenly spread, the smallest first."""
    spread = max_size - min_size
    sizes = set()
    for step in range(_MAX_SIZES):
        sizes.add(min_size + step * spread // (_MAX_SIZES - 1))
    return sorted(sizes)


def _as_characters(token_ids: Tokens[int]) -> str:
    return "".join([chr(token_id % _NUM_CHARACTERS) for token_id in token_ids])


class _NgramSearch:
    """Finds where a sequence's last tokens occur in a `text`, which may grow.

    It keeps the text as a string with a character for each token. One scan of that takes about a nanosecond
    for each, which is far less than attention does. An index would take longer to build, and more memory.
    """

    def __init__(self, text: Tokens[int], min_size: int, max_size: int, offset: int | None = None) -> None:
        self._text = text
        self._characters = ""
        self._sizes = _searched_sizes(min_size, max_size)
        self._offset = offset  # from a position in the sequence to the one in the text that it last copied

    def find(self, tokens: list[int]) -> _Match | None:
        """Return the longest match of the end of `tokens` that has more text after it."""
        self._characters += _as_characters(self._text[len(self._characters) :])
        characters = self._characters
        tail = _as_characters(tokens[-self._sizes[-1] :])
        # A longer n-gram ends with the shorter one, so its search goes on from where that was found.
        end = len(characters) - 1
        size = 0
        for longer in self._sizes:
            start = characters.rfind(tail[-longer:], 0, end)
            if start < 0 or longer > len(tail):
                break
            size = longer
            end = start + size
        if not size:
            return None

        # A copy goes on where it is, though the same n-gram may also occur later.
        if self._offset is not None:
            copy_end = len(tokens) + self._offset
            if copy_end < end and characters.endswith(tail[-size:], 0, copy_end):
                end = copy_end
        self._offset = end - len(tokens)
        return _Match(end, size)


class _SearchProposer(Proposer):
    """A proposer with a text to search for each request."""

    def __init__(self) -> None:
        self._searches: dict[int, _NgramSearch] = {}

    def free(self, req_index: int) -> None:
        self._searches.pop(req_index, None)


class NgramProposer(_SearchProposer):
    """Proposes what followed the last tokens where they stood earlier, in the prompt or the output."""

    needs_premise = True  # after any other tokens, no n-gram of the least size has matched

    def __init__(self, min_size: int, max_size: int) -> None:
        super().__init__()
        self._min_size = min_size
        self._max_size = max_size

    def propose(self, sequence: Sequence, limit: int) -> Proposal | None:
        tokens = sequence.token_ids
        if sequence.req_index not in self._searches:
            search = _NgramSearch(tokens, self._min_size, self._max_size)
            self._searches[sequence.req_index] = search
        found = self._searches[sequence.req_index].find(sequence.token_ids)
        if found is None:
            return None
        following = tokens[found.end : found.end + limit]
        repeated = following * limit  # a match near the end is a pattern that repeats
        prior = min(0.7, 0.14 * found.size)
        return Proposal(repeated[:limit], f"{found.size}-gram", prior)


class PredictionProposer(_SearchProposer):
    """Proposes from a request's `prediction`, and finds its place there again after an edit."""

    def propose(self, sequence: Sequence, limit: int) -> Proposal | None:
        prediction = sequence.request.prediction
        if not prediction:
            return None
        if sequence.req_index not in self._searches:
            # At first, the output is expected to copy the prediction from its start.
            offset = -sequence.num_prompt_tokens
            search = _NgramSearch(prediction, min_size=1, max_size=4, offset=offset)
            self._searches[sequence.req_index] = search
        found = self._searches[sequence.req_index].find(sequence.token_ids)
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
