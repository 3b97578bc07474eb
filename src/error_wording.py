"""How an error is worded for Triton's clients, and how its kind is read back from those words.

A gRPC stream gives an error no status.
"""

import re

from despina.errors import DespinaError, EngineError, EngineUnavailable, InvalidRequest, Overloaded, describe

PREFIX = "Error generating stream: "
_KINDS: dict[str, type[DespinaError]] = {  # the first match counts
    r"Model is unavailable": EngineUnavailable,
    rf"{PREFIX}\d+ [^`]*\(`max_waiting_\w+`\); try again later": Overloaded,
    rf"{PREFIX}([\w ]+ failed: )?\w*(Error|Exception): ": EngineError,
    rf"{PREFIX}|LoRA ": InvalidRequest,
}


def wording_of(error: Exception) -> str:
    """Clients of the vLLM backend match on these words."""
    if isinstance(error, EngineUnavailable):
        return f"Model is unavailable due to unhealthy vLLM engine: {error}"
    if isinstance(error, InvalidRequest) and str(error).startswith("LoRA "):
        return str(error)
    return PREFIX + describe(error)


def kind_of(wording: str) -> type[DespinaError] | None:
    """None for words that are not ours."""
    return next((kind for words, kind in _KINDS.items() if re.match(words, wording)), None)
