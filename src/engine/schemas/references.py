"""Finds the target of each `$ref` within one schema. Nothing is ever fetched."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

_MAX_ADDRESS_LENGTH = 2048  # each reference under an `$id` copies it


class References:
    """The names that the parts of one schema have, and the address that each `$ref` is relative to."""

    def __init__(self, root: Any) -> None:
        self._named: dict[str, Any] = {"": root}  # by the address that an `$id` or an `$anchor` gives
        self._bases: dict[int, str] = {}  # by the id of a schema that has a `$ref`
        is_draft_4 = "draft-04" in str(root.get("$schema"))
        self._id_keyword = "id" if is_draft_4 else "$id"
        waiting = [(root, "")]
        while waiting:
            part, base = waiting.pop()
            children = part
            if isinstance(part, dict):
                base = self._register(part, base)
                children = part.values()
            for child in children:
                if isinstance(child, dict | list):
                    waiting.append((child, base))

    def _register(self, schema: dict[str, Any], base: str) -> str:
        """Note the names of `schema`, and return the base of the references in it."""
        name = schema.get(self._id_keyword)
        if isinstance(name, str):
            address = _address(base, name).removesuffix("#")
            if len(address) > _MAX_ADDRESS_LENGTH:
                raise ValueError(f"an `{self._id_keyword}` has over {_MAX_ADDRESS_LENGTH} characters")
            self._named.setdefault(address, schema)
            base = urldefrag(address).url
        anchor = schema.get("$anchor")
        if isinstance(anchor, str):
            self._named.setdefault(f"{base}#{anchor}", schema)
        if "$ref" in schema:
            self._bases[id(schema)] = base
        return base

    def target(self, schema: dict[str, Any]) -> Any:
        """Return what the `$ref` of `schema` points to."""
        reference = str(schema["$ref"])
        address = _address(self._bases[id(schema)], reference)
        document, _, fragment = address.partition("#")
        is_anchor = fragment and not fragment.startswith("/")
        try:
            if is_anchor:
                return self._named[address]
            return _follow_pointer(self._named[document], unquote(fragment))
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"the reference {reference:.100} leads nowhere") from error


def _address(base: str, reference: str) -> str:
    if reference.startswith("#"):
        # `urljoin` would drop a base whose scheme it does not know, such as a URN.
        return base + reference
    return urljoin(base, reference)


def _follow_pointer(document: Any, pointer: str) -> Any:
    """Return the part of `document` that a JSON pointer, such as /$defs/Name, leads to."""
    target = document
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target[int(key) if isinstance(target, list) else key]
    return target
