"""The errors that Despina raises on purpose."""


class DespinaError(Exception):
    """The base class of Despina's errors."""


class LoadError(DespinaError):
    """The model, its settings or the installation cannot be served."""


class InvalidRequest(DespinaError):
    """The request cannot be served as it was sent."""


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


def as_despina_error(error: BaseException) -> DespinaError:
    return error if isinstance(error, DespinaError) else EngineError(describe(error))
