"""Error messages for Triton's clients, and the tag that tells the gateway an error's kind.

A gRPC stream gives an error no status. So the gateway's calls get the kind as a tag at the end of the
message. Other clients get the messages of the vLLM backend, whose openings they match on.
"""

from despina.errors import (
    ContextOverflow,
    DespinaError,
    EngineError,
    EngineUnavailable,
    InvalidRequest,
    Overloaded,
    UnknownLoRA,
    describe,
)

PREFIX = "Error generating stream: "
_OPENINGS = {EngineUnavailable: "Model is unavailable due to unhealthy vLLM engine: ", UnknownLoRA: ""}
# Each comes before the kind that it is a case of.
_KINDS: list[type[DespinaError]] = [
    ContextOverflow,
    InvalidRequest,
    Overloaded,
    EngineUnavailable,
    EngineError,
]
_TAGS = {kind: f" [{kind.__name__}]" for kind in _KINDS}


def kind_of(error: Exception) -> type[DespinaError]:
    """Return the kind that decides the status of `error`. An unexpected error counts as the engine's."""
    for kind in _KINDS:
        if isinstance(error, kind):
            return kind
    return EngineError


def with_kind_tag(error: Exception) -> str:
    """Describe `error`, and append the tag that `split_kind` reads."""
    return describe(error) + _TAGS[kind_of(error)]


def message_of(error: Exception, with_kind: bool) -> str:
    """Return the message that a client gets for `error`, with the opening words of the vLLM backend."""
    text = with_kind_tag(error) if with_kind else describe(error)
    for kind, opening in _OPENINGS.items():
        if isinstance(error, kind):
            return opening + text
    return PREFIX + text


def split_kind(message: str) -> tuple[str, type[DespinaError] | None]:
    """Split `message` into its text and its tagged kind, which is None for Triton's own messages."""
    for kind, tag in _TAGS.items():
        if message.endswith(tag):
            return message.removesuffix(tag), kind
    return message, None
