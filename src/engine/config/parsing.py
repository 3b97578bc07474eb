"""Reads settings and parameters as people write them: numbers, booleans and JSON may come in strings."""

import contextlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Annotated, Any

import msgspec
import msgspec.inspect

from despina.errors import DespinaError, InvalidRequest, describe_bad_json

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
PositiveCount = Annotated[int, msgspec.Meta(ge=1, lt=2**62)]
Seed = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_MAX_PROBLEMS = 64  # in one error
_LONG_KEY = 8  # letters. In a shorter key, such as `top_a`, another letter makes another name
# What other APIs and libraries call the same thing.
_SYNONYMS = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "random_seed": "seed",
    "stop_sequences": "stop",
    "stop_strings": "stop",
}
_CONTAINERS = (msgspec.inspect.DictType, msgspec.inspect.ListType, msgspec.inspect.StructType)


def _is_deeper(value: Any, max_depth: int) -> bool:
    """Return whether the JSON containers in `value` nest deeper than `max_depth`."""
    level = [value]
    for _ in range(max_depth):
        next_level = []
        for container in level:
            children = container.values() if isinstance(container, dict) else container
            next_level += [child for child in children if isinstance(child, dict | list)]
        if not next_level:
            return False
        level = next_level
    return True


def read_parameters(data: bytes, name: str, max_bytes: int, max_depth: int) -> dict[str, Any]:
    """Parse `data`, the request input called `name`, as a JSON object of bounded size and depth."""
    if len(data) > max_bytes:
        raise InvalidRequest(
            f"`{name}` has {len(data)} bytes, over the limit of {max_bytes} (`max_parameter_bytes`)"
        )
    too_deep = f"`{name}` is nested deeper than the limit of {max_depth} (`max_parameter_depth`)"
    try:
        values = json.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"`{name}` is not valid UTF-8, at byte {error.start}") from error
    except RecursionError as error:
        raise InvalidRequest(too_deep) from error
    except ValueError as error:
        raise InvalidRequest(f"`{name}` is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise InvalidRequest(f"`{name}` must be a JSON object")
    if _is_deeper(values, max_depth):
        raise InvalidRequest(too_deep)
    return values


def field_types(struct: type[msgspec.Struct]) -> dict[str, Any]:
    """Return the annotation of each of `struct`'s fields, by name."""
    return {field.name: field.type for field in msgspec.structs.fields(struct)}


@cache
def _kinds(annotation: Any) -> frozenset[type]:
    """Return msgspec's class for each of the types that `annotation` allows."""
    info = msgspec.inspect.type_info(annotation)
    if isinstance(info, msgspec.inspect.UnionType):
        return frozenset(map(type, info.types))
    return frozenset([type(info)])


def _convert(value: Any, annotation: Any) -> Any:
    kinds = _kinds(annotation)
    is_container = not kinds.isdisjoint(_CONTAINERS)
    # Triton's request parameters are scalars, so a list or an object can only come as JSON text.
    if isinstance(value, str) and is_container:
        if msgspec.inspect.StrType not in kinds:
            return msgspec.json.decode(value, type=annotation, strict=False)
        if value.startswith('["'):  # where plain text is also allowed, only a list of strings is JSON
            with contextlib.suppress(msgspec.DecodeError):
                value = msgspec.json.decode(value, type=list[str])
    return msgspec.convert(value, annotation, strict=False)


def _without_one(text: str) -> set[str]:
    return {text[:index] + text[index + 1 :] for index in range(len(text))}


def _is_spelling_of(key: str, name: str) -> bool:
    """Return whether `key` is `name` with one slip. A key that only looks alike may do another job."""
    written = re.sub("[_-]", "", key.lower())
    meant = name.replace("_", "")
    if written == meant or written in _without_one(meant) or meant in _without_one(written):
        return True
    if _without_one(written).isdisjoint(_without_one(meant)):
        return False
    has_moved_letter = sorted(written) == sorted(meant)
    return has_moved_letter or len(meant) >= _LONG_KEY


def _unknown_key(key: str, known: Collection[str], lists_known: bool) -> str:
    problem = f"unknown key `{key:.100}`"
    meant = [name for name in known if name == _SYNONYMS.get(key) or _is_spelling_of(key[:100], name)]
    if len(meant) == 1:
        return f"{problem}; did you mean `{meant[0]}`?"
    if lists_known:
        return f"{problem}; known keys: {', '.join(known) or 'none'}"
    return problem


def parse_fields(
    values: Mapping[str, Any],
    types: Mapping[str, Any],
    source: str,
    error_type: type[DespinaError],
    problems: Sequence[str] = (),
) -> dict[str, Any]:
    """Check `values` and convert them to `types`. A null means the default, and is left out.

    One error names all the bad keys, after the `problems` that were found before.
    """
    parsed = {}
    problems = list(problems)
    for key, value in values.items():
        if len(problems) >= _MAX_PROBLEMS:
            break
        if key not in types:
            problems.append(_unknown_key(key, types, lists_known=not problems))
        elif value is not None:
            try:
                parsed[key] = _convert(value, types[key])
                if error_type is InvalidRequest:  # a setting may be a file name that is not UTF-8
                    msgspec.json.encode(parsed[key], enc_hook=str)  # raises on half a surrogate pair
            except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
                cause = describe_bad_json(error, value if isinstance(value, str) else b"")
                cause = re.sub(r" - at `\$(.*)`", rf" at `{key}\1`", cause)
                problems.append(f"`{key}` cannot be {value!r:.100}: {cause}")
    if problems:
        raise error_type(f"{source}: " + "\n".join(problems))
    return {key: value for key, value in parsed.items() if value is not None}
