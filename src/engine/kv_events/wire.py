"""Writes block events as vLLM's MessagePack, which llm-d and Dynamo read."""

import hashlib
import time
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from despina.engine.request import AllBlocksCleared, BlockEvent, BlockEvicted, BlockStored

SaltKey = Callable[[str], str]  # turns a request's `cache_salt` into what is published for it

# Dynamo ignores a salt without this, and so merges the tenants. To llm-d any text will do.
SALT_PREFIX = "dynamo-cache-salt:"
_MEDIUMS = {"device": "GPU", "host": "CPU"}  # routers know the fastest tier as "GPU", even on a CPU


class _Stored(msgspec.Struct, tag="BlockStored", omit_defaults=True):
    """Blocks that follow each other in one request."""

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None
    medium: str
    lora_name: str | None
    extra_keys: list[list[Any] | None]  # for each block
    group_idx: int
    kv_cache_spec_kind: str
    kv_cache_spec_sliding_window: int | None = None


class _Removed(msgspec.Struct, tag="BlockRemoved"):
    block_hashes: list[int]
    medium: str
    group_idx: int


class _Cleared(msgspec.Struct, tag="AllBlocksCleared"):
    pass


def block_number(key: bytes) -> int:
    """Return the unsigned 64 bits by which routers know the block with this `key`."""
    return int.from_bytes(hashlib.sha256(key).digest()[:8])


def salt_digest(salt: str) -> str:
    """Hide `salt`, since whoever knows it shares its tenant's cache."""
    return SALT_PREFIX + hashlib.sha256(salt.encode()).hexdigest()


def is_for_routers(event: BlockEvent) -> bool:
    """Return whether `event` is published. A private block is not, and a state's first block is enough."""
    if isinstance(event, AllBlocksCleared):
        return True
    return event.part == 0 and not event.is_private


def _extra_keys(block: BlockStored, salt_key: SaltKey) -> list[Any] | None:
    """Return what sets `block` apart from others with the same tokens, parent and adapter.

    vLLM repeats the adapter's name here, but llm-d takes that for a media item and then finds no request.
    """
    keys: list[Any] = [(hashlib.sha256(item.key).hexdigest(), item.offset) for item in block.media]
    if block.cache_salt and block.parent_key is None:
        keys.append(salt_key(block.cache_salt))
    return keys or None


def _continues(event: BlockEvent, previous: BlockEvent) -> bool:
    """Return whether one of vLLM's events can hold both `previous` and `event`."""
    if isinstance(event, BlockStored) and isinstance(previous, BlockStored):
        return event.parent_key == previous.key and event.medium == previous.medium
    if isinstance(event, BlockEvicted) and isinstance(previous, BlockEvicted):
        return event.group == previous.group and event.medium == previous.medium
    return False


def _runs(events: Iterable[BlockEvent]) -> list[list[BlockEvent]]:
    runs: list[list[BlockEvent]] = []
    for event in events:
        if runs and _continues(event, previous=runs[-1][-1]):
            runs[-1].append(event)
        else:
            runs.append([event])
    return runs


def _join(run: list[Any], salt_key: SaltKey) -> _Stored | _Removed | _Cleared:
    first: BlockEvent = run[0]
    if isinstance(first, AllBlocksCleared):
        return _Cleared()
    numbers = [block_number(block.key) for block in run]
    medium = _MEDIUMS[first.medium]
    if isinstance(first, BlockEvicted):
        return _Removed(numbers, medium, first.group.number)
    return _Stored(
        block_hashes=numbers,
        parent_block_hash=block_number(first.parent_key) if first.parent_key else None,
        token_ids=[token_id for block in run for token_id in block.token_ids],
        block_size=first.group.block_size,
        lora_id=None,
        medium=medium,
        lora_name=first.lora_name,
        extra_keys=[_extra_keys(block, salt_key) for block in run],
        group_idx=first.group.number,
        kv_cache_spec_kind=first.group.kind,
        kv_cache_spec_sliding_window=first.group.window,
    )


def encode_batch(events: Iterable[BlockEvent], rank: int, salt_key: SaltKey = salt_digest) -> bytes:
    """Return the payload of one message. `rank` is what vLLM calls the data-parallel rank."""
    joined = [_join(run, salt_key) for run in _runs(events)]
    return msgspec.msgpack.encode((time.time(), joined, rank))
