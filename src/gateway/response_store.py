"""The responses that /v1/responses keeps in memory, each for the API key that made it."""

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


def _size_of(entry: Stored | _StoredItem) -> int:
    return _ENTRY_BYTES + sum(map(len, entry))


class ResponseStore:
    """Keeps responses until they are too old. When it is full, those that were used longest ago go first."""

    def __init__(self, most_bytes: int, seconds: float) -> None:
        self._most_bytes = most_bytes if seconds else 0
        self._seconds = seconds
        # By tenant and id.
        self._entries: TTLCache[tuple[str, str], Stored | _StoredItem] = TTLCache(
            most_bytes, seconds, getsizeof=_size_of
        )

    @property
    def is_on(self) -> bool:
        return self._most_bytes > 0

    def keep(self, tenant: str, response: dict[str, Any], earlier_items: list[msgspec.Raw]) -> bool:
        """Store `response`, and return whether it has fitted."""
        output = response["output"]
        stored = Stored(msgspec.json.encode(response), msgspec.json.encode([*earlier_items, *output]))
        entries: dict[str, Stored | _StoredItem] = {response["id"]: stored}
        for item in output:
            entries[item["id"]] = _StoredItem(response["id"], msgspec.json.encode(item))
        if sum(map(_size_of, entries.values())) > self._most_bytes:
            return False
        for entry_id, entry in entries.items():
            self._entries[tenant, entry_id] = entry
        return True

    def find(self, tenant: str, response_id: str) -> Stored | None:
        entry = self._entries.get((tenant, response_id))
        return entry if isinstance(entry, Stored) else None

    def find_item(self, tenant: str, item_id: str) -> msgspec.Raw | None:
        """Return an item from the output of a stored response."""
        entry = self._entries.get((tenant, item_id))
        if isinstance(entry, _StoredItem) and self.find(tenant, entry.response_id):
            return msgspec.Raw(entry.data)
        return None

    def delete(self, tenant: str, response_id: str) -> None:
        stored = self.find(tenant, response_id)
        if stored is None:
            return
        item_ids = [item.id for item in msgspec.json.decode(stored.response, type=_Output).output]
        for entry_id in (response_id, *item_ids):
            self._entries.pop((tenant, entry_id), None)

    def drop_old(self) -> None:
        """Free those that are too old. They cannot be found either way."""
        self._entries.expire()

    def not_found(self, status: int, missing_id: str, param: str | None, code: str) -> ApiError:
        """Return the error for an id. It is the same whether or not another key has that id."""
        rule = "this server stores no responses"
        if self.is_on:
            rule = f"a response is kept for {self._seconds:g} s at most, for its API key, if `store` is true"
        return ApiError(status, f"{missing_id!r:.200} was not found: {rule}", param, code)
