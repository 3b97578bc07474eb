"""The errors that Despina raises on purpose."""

import re

# JSON up to its first escape of a UTF-16 surrogate that has no partner.
_LONE_SURROGATE = re.compile(
    rb"(?:[^\\]++|\\ud[89ab]..\\ud[c-f]..|\\(?!ud[89a-f]).)*+(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE
)


class DespinaError(Exception):
    """The base class of Despina's errors."""


class LoadError(DespinaError):
    """The model, its settings or the installation cannot be served."""


class InvalidRequest(DespinaError):
    """The request cannot be served as it was sent."""


class ContextOverflow(InvalidRequest):
    """The prompt does not fit the context. Clients know this by the words "prompt is too long"."""


class UnknownLoRA(InvalidRequest):
    """The request names a LoRA adapter that is not served."""


class EngineError(DespinaError):
    """The engine failed while it served a valid request."""


class EngineUnavailable(EngineError):
    """The engine has stopped, and serves no request."""


class Overloaded(EngineError):
    """The waiting requests are at a limit. The same request may succeed later."""


def describe(error: BaseException) -> str:
    """Return the message of `error`, with its type unless it is ours: others often mean little without it."""
    return str(error) if isinstance(error, DespinaError) else f"{type(error).__name__}: {error}"


def describe_bad_json(error: Exception, data: bytes | memoryview | str = b"") -> str:
    """Return why `data` cannot be read or written as JSON. For half a surrogate pair, msgspec misleads."""
    if isinstance(error, UnicodeEncodeError):
        data = error.object[error.start].encode(errors="backslashreplace")
    if match := _LONE_SURROGATE.match(
        data.encode(errors="backslashreplace") if isinstance(data, str) else data
    ):
        return f"{match[1].decode()} is half of a surrogate pair, as from text that was cut inside an emoji"
    return str(error)


def as_despina_error(error: BaseException) -> DespinaError:
    """Return `error` if it is ours, and else an EngineError that describes it."""
    return error if isinstance(error, DespinaError) else EngineError(describe(error))
