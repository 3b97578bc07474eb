"""The responses that /v1/responses keeps in memory, each for the API key that made it."""

import secrets
from collections import defaultdict
from typing import Any, NamedTuple

import msgspec
from cachetools import TTLCache

from despina.gateway.errors import ApiError

_ENTRY_BYTES = 1024  # the memory that an entry takes besides its JSON


class Stored(NamedTuple):
    """A response, and the whole conversation up to its end. Both are JSON."""

    response: bytes
    items: bytes


class _StoredItem(NamedTuple):
    """An item of a response's output. It is found only as long as that response is."""

    response_id: str
    data: bytes


class _Identified(msgspec.Struct):
    id: str


class _Output(msgspec.Struct):
    output: list[_Identified]


_Entry = Stored | _StoredItem | None  # None holds the id of a response that is unfinished, or is deleted


def _size_of(entry: _Entry) -> int:
    return _ENTRY_BYTES + sum(map(len, entry or ()))


class ResponseStore:
    """Keeps responses until they are too old.

    When it is full, the key that holds most loses what it has used longest ago. So no key can push another
    below an equal share.
    """

    def __init__(self, most_bytes: int, seconds: float) -> None:
        self._most_bytes = most_bytes if seconds else 0
        self._seconds = seconds
        # By tenant, and then by id.
        self._entries: dict[str, TTLCache[str, _Entry]] = defaultdict(
            lambda: TTLCache(most_bytes, seconds, getsizeof=_size_of)
        )

    @property
    def is_on(self) -> bool:
        return self._most_bytes > 0

    def new_id(self, tenant: str, wanted_id: str, is_stored: bool) -> str:
        """Return an id that no other response has. A proxy may give several requests the same id."""
        response_id = wanted_id
        if response_id in self._entries[tenant]:
            response_id += f"-{secrets.token_hex(16)}"
        if is_stored:
            self._add(tenant, {response_id: None})
        return response_id

    def keep(self, tenant: str, response: dict[str, Any], earlier_items: list[msgspec.Raw]) -> bool:
        """Store `response`, and return whether it has fitted."""
        output = response["output"]
        stored = Stored(msgspec.json.encode(response), msgspec.json.encode([*earlier_items, *output]))
        entries: dict[str, _Entry] = {response["id"]: stored}
        for item in output:
            entries[item["id"]] = _StoredItem(response["id"], msgspec.json.encode(item))
        return self._add(tenant, entries)

    def _add(self, tenant: str, entries: dict[str, _Entry]) -> bool:
        size = sum(map(_size_of, entries.values()))
        # Another key gives up only what it holds beyond `size`.
        kept_by_others = sum(min(held.currsize, size) for key, held in self._entries.items() if key != tenant)
        if size + kept_by_others > self._most_bytes:
            return False
        self._entries[tenant].update(entries)
        while sum(held.currsize for held in self._entries.values()) > self._most_bytes:
            max(self._entries.values(), key=lambda held: held.currsize).popitem()
        return True

    def find(self, tenant: str, response_id: str) -> Stored | None:
        entry = self._entries[tenant].get(response_id)
        return entry if isinstance(entry, Stored) else None

    def find_item(self, tenant: str, item_id: str) -> msgspec.Raw | None:
        """Return an item from the output of a stored response."""
        entry = self._entries[tenant].get(item_id)
        if isinstance(entry, _StoredItem) and self.find(tenant, entry.response_id):
            return msgspec.Raw(entry.data)
        return None

    def delete(self, tenant: str, response_id: str) -> None:
        stored = self.find(tenant, response_id)
        if stored is None:
            return
        entries = self._entries[tenant]
        entries.pop(response_id, None)
        for item in msgspec.json.decode(stored.response, type=_Output).output:
            entries.pop(item.id, None)
        self._add(tenant, {response_id: None})

    def drop_old(self) -> None:
        """Free those that are too old. They cannot be found either way."""
        for entries in self._entries.values():
            entries.expire()

    def not_found(self, status: int, missing_id: str, param: str | None, code: str) -> ApiError:
        """Return the error for an id. It is the same whether or not another key has that id."""
        rule = "this server stores no responses"
        if self.is_on:
            rule = f"a response is kept for {self._seconds:g} s at most, for its API key, if `store` is true"
        return ApiError(status, f"{missing_id!r:.200} was not found: {rule}", param, code)
