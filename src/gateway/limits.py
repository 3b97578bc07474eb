"""How large a request and its reply may be, so that none holds up the event loop or fills the memory."""

import asyncio
from typing import NamedTuple

from despina.gateway.errors import ApiError

_STEPS_IN_A_TURN = 2048  # a step is a few microseconds of work


class Limit(NamedTuple):
    """The most of something that one request may have, and the advice for one that has more."""

    name: str
    most: int
    advice: str

    def check(self, count: int, param: str | None = None) -> None:
        """Refuse the request if `count` is too high. `param` is the field that has made it so."""
        if count > self.most:
            raise self.error(param)

    def error(self, param: str | None = None) -> ApiError:
        subject = f"`{param}`" if param else "the request"
        message = f"{subject} is over the limit of {self.most} {self.name}; {self.advice}"
        return ApiError(400, message, param, "request_too_large")


_SPLIT = "split it into several requests"
_SHORTEN = "shorten it"

FIELDS = Limit("fields", 256, "leave out those that the route does not take")
NAME_BYTES = Limit("bytes in a name", 4096, _SHORTEN)
BODY_VALUES = Limit("JSON values in a body", 20_000_000, _SPLIT)  # 2,048 inputs of 8,192 token ids fit
BODY_ITEMS = Limit("JSON strings, lists and objects in a body", 500_000, _SPLIT)
PROMPTS = Limit("prompts or inputs", 2048, _SPLIT)
TOKEN_IDS = Limit("token ids", 1 << 22, _SPLIT)  # that are held as Python's integers at one time
SHARED_PARAMETER_BYTES = Limit("bytes of parameters for several prompts", 2 << 20, "send each prompt alone")
TEMPLATE_OPTION_BYTES = Limit("bytes, counted once for each conversation", 128 << 20, _SPLIT)
RESPONSE_ITEMS = Limit("items or tools", 32_768, _SHORTEN)
REFERRED_BYTES = Limit("bytes of items that are given by reference", 128 << 20, _SHORTEN)
TOOL_BYTES = Limit("bytes of tools", 4 << 20, "send fewer tools")
TOKENS_TO_DECODE = Limit("tokens to detokenize", 1 << 20, _SPLIT)
DECODED_BYTES = Limit("bytes of text that OpenAI's token ids stand for", 128 << 20, _SPLIT)
LOGPROBS = Limit(
    "log-probabilities in a reply", 1 << 21, "ask for fewer of them, or for fewer choices or prompts"
)
REPLY_BYTES = Limit("bytes in a reply", 256 << 20, "ask for fewer choices, prompts or inputs")
UNREAD_BYTES = Limit("bytes of a reply that wait to be read", 256 << 20, "read the stream as it comes")


class Budget:
    """A running total under a limit."""

    def __init__(self, limit: Limit) -> None:
        self._limit = limit
        self._total = 0

    def spend(self, count: int) -> None:
        self._total += count
        self._limit.check(self._total)


class BodyCounter:
    """Counts what JSON holds while it arrives, without parsing it.

    Parsing takes time and memory for each value, so the number of bytes says little: 16 MiB of `{},` are
    over five million objects.
    """

    def __init__(self) -> None:
        self._values = Budget(BODY_VALUES)
        self._items = Budget(BODY_ITEMS)
        self._is_in_string = False
        self._open_escape = b""  # a backslash that ended the last piece

    def add(self, piece: bytes) -> None:
        pieces = self._without_escaped_quotes(piece).split(b'"')
        # The pieces lie outside and inside of strings by turns.
        first_outside = int(self._is_in_string)
        outside = b"".join(pieces[first_outside::2])
        num_quotes = len(pieces) - 1
        num_opened_strings = (num_quotes + 1 - first_outside) // 2
        if num_quotes % 2:
            self._is_in_string = not self._is_in_string
        self._items.spend(num_opened_strings + outside.count(b"{") + outside.count(b"["))
        self._values.spend(outside.count(b","))

    def _without_escaped_quotes(self, piece: bytes) -> bytes:
        piece = self._open_escape + piece
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if piece.endswith(b"\\") else b""
        return piece


class Pacer:
    """Lets other requests run between the parts of one request's long work."""

    def __init__(self) -> None:
        self._num_steps = 0

    async def after(self, num_steps: int) -> None:
        self._num_steps += num_steps
        if self._num_steps >= _STEPS_IN_A_TURN:
            self._num_steps = 0
            await asyncio.sleep(0)
