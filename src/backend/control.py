"""Control messages: what the gateway asks of all of a model's instances, such as to abort a request.

A message travels as a request parameter, so it needs no input in config.pbtxt. The answer is the text of one
response: a JSON list with an entry for each instance.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from despina.backend.siblings import Siblings
from despina.engine.outputs.output import OutputCallback, answer_output
from despina.errors import EngineError, InvalidRequest, as_despina_error
from despina.wire_errors import split_kind, with_kind_tag
from despina.wire_parameters import CONTROL_PARAMETER

Handler = Callable[[Any], Any]


class _Message(msgspec.Struct):
    kind: str
    body: Any = None


class _Answer(msgspec.Struct):
    value: Any = None
    error: str | None = None  # ends in the tag of its kind


class Controls:
    """Runs each kind of message's handler on every instance. A handler may block, and may raise."""

    def __init__(self, model: str, handlers: Mapping[str, Handler]) -> None:
        self._handlers = handlers
        self._siblings = Siblings(model, self._answer)

    def submit(self, message: bytes, callback: OutputCallback) -> None:
        """Return at once. A thread for each message keeps a slow one from holding up an abort."""
        thread = threading.Thread(target=self._gather, args=[message, callback], daemon=True)
        thread.start()

    def close(self) -> None:
        self._siblings.close()

    def _gather(self, message: bytes, callback: OutputCallback) -> None:
        try:
            values = [_value_of(answer) for answer in self._siblings.ask_all(message)]
        except Exception as error:
            callback(as_despina_error(error))
        else:
            callback(answer_output(values))

    def _answer(self, data: bytes) -> bytes:
        try:
            return msgspec.json.encode(_Answer(value=self._handle(data)))
        except Exception as error:
            printable = with_kind_tag(error).encode(errors="backslashreplace").decode()
            return msgspec.json.encode(_Answer(error=printable))

    def _handle(self, data: bytes) -> Any:
        try:
            message = msgspec.json.decode(data, type=_Message)
        except msgspec.DecodeError as error:
            raise InvalidRequest(f"`{CONTROL_PARAMETER}` is not valid: {error}") from error
        if message.kind not in self._handlers:
            raise InvalidRequest(f"there is no control message `{message.kind:.100}`")
        return self._handlers[message.kind](message.body)


def _value_of(data: bytes) -> Any:
    """Return the value in an instance's answer, or raise the error that its handler raised."""
    answer = msgspec.json.decode(data, type=_Answer)
    if answer.error is None:
        return answer.value
    text, kind = split_kind(answer.error)
    error_type = kind or EngineError
    raise error_type(text)
