"""One choice of a language model's transcript. Each window is decoded once, and their texts are joined."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from despina.engine.outputs.output import Output
from despina.engine.outputs.request_state import RequestState
from despina.engine.outputs.writer import OutputWriter
from despina.engine.request import NewToken, PromptResult, RankedToken, Request

# No space is needed after one, or in Thai, Chinese and Japanese.
_NEEDS_NO_SPACE = re.compile(r"[\s\u0e00-\u0e7f\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")


class WindowMarks(NamedTuple):
    """The tokens that frame the text in a window's output."""

    end_id: int
    header_end_id: int | None  # if the model writes something ahead of the text, such as its language


@dataclass
class _Window:
    prompt_ids: list[int]
    marks: WindowMarks
    is_in_header: bool
    tokens: list[NewToken] = field(default_factory=list)  # not yet delivered
    has_begun: bool = False  # some have been delivered

    def add(self, token: NewToken) -> None:
        """Take the next token. An output in which the header never ends is all text."""
        if self.is_in_header and token.token_id == self.marks.header_end_id:
            self.is_in_header = False
            self.tokens = []
            if token.finish_reason:  # for which the output needs a token
                self.tokens.append(_certain(token, self.marks.end_id))
            return
        self.tokens.append(token)
        if token.finish_reason:
            self.is_in_header = False


class PlainTranscript:
    """The windows of one choice. It starts their child requests by `send`."""

    def __init__(self, writer: OutputWriter, send: Callable[[Request], None]) -> None:
        self.children: dict[int, _Window] = {}  # the running ones, by request id
        self.has_all_windows = False
        self._writer = writer
        self._send = send
        self._windows: deque[_Window] = deque()  # not yet delivered, in order
        self._last_character = " "  # of the text so far

    @property
    def num_open(self) -> int:
        return len(self._windows)

    def add_window(self, request: Request, marks: WindowMarks) -> None:
        window = _Window(request.prompt.token_ids, marks, is_in_header=marks.header_end_id is not None)
        self._windows.append(window)
        self.children[request.id] = window
        self._send(request)

    def add_prompt(self, result: PromptResult) -> None:
        self._writer.note_start(result)

    def add_tokens(self, request_id: int, tokens: list[NewToken]) -> None:
        for token in tokens:
            self.children[request_id].add(token)
        if tokens[-1].finish_reason:
            del self.children[request_id]

    def take_deltas(self, joins_tokens: bool) -> list[Output]:
        """Return the deltas of the tokens that are next in order, up to a finish reason."""
        deltas: list[Output] = []
        while self._windows:
            window = self._windows[0]
            is_last = len(self._windows) == 1
            tokens = self._take_tokens(window, may_be_last=is_last and not self.has_all_windows)
            if not tokens:
                break
            if tokens[-1].finish_reason:
                self._windows.popleft()
            state = RequestState(self._writer, window.prompt_ids, tokens)
            for delta in state.take_deltas(joins_tokens, is_last_child=is_last):
                self._last_character = delta.text[-1:] or self._last_character
                deltas.append(delta)
            if deltas[-1].finish_reason:
                break
        return deltas

    def _take_tokens(self, window: _Window, may_be_last: bool) -> list[NewToken]:
        """Return the window's tokens that are ready. Its first come after a space, if they need one."""
        if window.is_in_header or not window.tokens:
            return []
        count = len(window.tokens)
        if may_be_last and window.tokens[-1].finish_reason:
            count -= 1  # whether that token also ends the transcript is not known yet
        tokens = window.tokens[:count]
        del window.tokens[:count]
        if tokens and not window.has_begun:
            window.has_begun = True
            tokens[:0] = self._space_before(tokens[0], window.marks)
        return tokens

    def _space_before(self, first: NewToken, marks: WindowMarks) -> list[NewToken]:
        tokenizer = self._writer.tokenizer
        starts_with_space = tokenizer.token_text(first.token_id)[:1].isspace()
        is_empty = first.finish_reason == "stop" or first.token_id == marks.end_id
        if is_empty or starts_with_space or _NEEDS_NO_SPACE.match(self._last_character):
            return []
        space_id = tokenizer.encode(" ", add_special_tokens=False)[-1]
        return [_certain(first._replace(finish_reason=None), space_id)]


def _certain(like: NewToken, token_id: int) -> NewToken:
    """Make a token that the model has not chosen, to stand beside `like` or in its place."""
    logprobs = [RankedToken(token_id, logprob=0.0, rank=1)] if like.logprobs else None
    return like._replace(token_id=token_id, logprobs=logprobs)
