"""One rank's blocks in LMCache's back ends. Only this file imports LMCache, and any of its calls may hang.

An entry is a block's bytes and a digest of them and its key. LMCache does not notice a file that is short,
torn or gone: it returns whatever its buffer held before.
"""

import asyncio
import dataclasses
import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.storage_backend import CreateStorageBackends
from lmcache.utils import CacheEngineKey

from despina.engine.lmcache.options import LMCacheOptions
from despina.errors import LoadError

_DIGEST_BYTES = hashlib.sha256().digest_size
_POLL_SECONDS = 0.0005


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """A full memory tier warns of this for each block, and then evicts another to make room."""
    return not record.getMessage().startswith("Failed to allocate memory block")


logging.getLogger("lmcache.v1.memory_management").addFilter(_is_worth_logging)


def lmcache_defaults() -> Mapping[str, Any]:
    """Return the default of each of LMCache's settings."""
    return {field.name: field.default for field in dataclasses.fields(LMCacheEngineConfig)}


def _digest(name: CacheEngineKey, block: np.ndarray) -> bytes:
    digest = hashlib.sha256(name.to_string().encode())
    digest.update(block.data)
    return digest.digest()


def _bytes_of(entry: Any) -> np.ndarray:
    return np.frombuffer(entry.byte_array, dtype=np.uint8)


class Store:
    """Blocks are arrays of `block_bytes` bytes, and are known by their keys in the prefix cache."""

    def __init__(
        self, options: LMCacheOptions, fingerprint: str, rank: int, num_ranks: int, block_bytes: int
    ) -> None:
        self.options = options
        self._block_bytes = block_bytes
        self._shape = torch.Size([1, 1, 1, block_bytes + _DIGEST_BYTES])
        self._metadata = LMCacheMetadata(
            model_name=fingerprint,
            world_size=num_ranks,
            local_world_size=num_ranks,
            worker_id=rank,
            local_worker_id=rank,
            kv_dtype=torch.uint8,
            kv_shape=(1, *self._shape),
            role="worker",
            chunk_size=1,
        )
        config = LMCacheEngineConfig.from_defaults(chunk_size=1, **msgspec.structs.asdict(options))
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run_loop, name="lmcache-loop", daemon=True).start()
        try:
            backends = CreateStorageBackends(config, self._metadata, self._loop)
        except Exception as error:
            self._loop.call_soon_threadsafe(self._loop.stop)
            raise LoadError(f"LMCache cannot open its stores: {error}") from error
        self._memory = backends.pop("LocalCPUBackend")  # without `local_cpu`, it is only the others' buffer
        self._outer = list(backends.values())
        self._disk_errors: dict[Any, OSError] = {}  # by tier, of the write under way
        disk = backends.get("LocalDiskBackend")
        if disk is not None:
            disk.async_save_bytes_to_disk = partial(self._save_to_disk, disk, disk.async_save_bytes_to_disk)
        self._tiers = [self._memory, *self._outer] if options.local_cpu else self._outer
        if options.remote_url and backends["RemoteBackend"].connection is None:
            self.close()
            raise LoadError(
                "LMCache cannot open `remote_url`, and has logged why. "
                "A folder is written fs://localhost:0/PATH, and Redis needs the package `redis`"
            )

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    def _name(self, key: bytes) -> CacheEngineKey:
        metadata = self._metadata
        number = int.from_bytes(hashlib.sha256(key).digest())
        return CacheEngineKey(
            metadata.model_name, metadata.world_size, metadata.worker_id, number, torch.uint8
        )

    def has(self, key: bytes) -> bool:
        name = self._name(key)
        return any(tier.contains(name) for tier in self._tiers)

    def read(self, key: bytes, block: np.ndarray) -> None:
        """Fill `block` from the nearest tier that has it whole, or raise. Call this on one thread only."""
        name = self._name(key)
        for tier in self._tiers:
            entry = tier.get_blocking(name)
            if entry is None:
                continue
            try:
                content, digest = np.split(_bytes_of(entry), [self._block_bytes])
                if digest.tobytes() == _digest(name, content):
                    block[:] = content
                    self._note_use(name, entry)
                    return
                tier.remove(name)  # so that it is stored anew
            finally:
                entry.ref_count_down()
        raise LookupError("a block is missing or damaged")

    def _note_use(self, name: CacheEngineKey, entry: Any) -> None:
        """Keep `entry` in host memory. LMCache's policy counts a use only of what a lookup has pinned."""
        if not self.options.local_cpu:
            return
        self._memory.submit_put_task(name, entry)
        if self._memory.contains(name, pin=True):
            self._memory.touch_cache()
            self._memory.unpin(name)

    def write(self, keys: list[bytes], blocks: np.ndarray) -> None:
        """Put the first of `blocks` into every tier. If a tier fails, give the others the rest, and raise."""
        errors: dict[Any, BaseException] = {}  # by tier
        for key, block in zip(keys, blocks, strict=False):
            tiers = [tier for tier in self._tiers if tier not in errors]
            if tiers:
                errors |= self._write_block(self._name(key), block, tiers)
        if errors:
            raise next(iter(errors.values()))

    def _write_block(
        self, name: CacheEngineKey, block: np.ndarray, tiers: list[Any]
    ) -> dict[Any, BaseException]:
        """Wait for the `tiers`, so that a slow one does not fill the buffer. Return their errors."""
        entry = self._memory.allocate(self._shape, torch.uint8, busy_loop=False)
        if entry is None:
            raise MemoryError("`max_local_cpu_size` is taken up by writes that have not ended")
        try:
            content, digest = np.split(_bytes_of(entry), [self._block_bytes])
            content[:] = block
            digest.data[:] = _digest(name, block)
            futures = {tier: tier.submit_put_task(name, entry) for tier in tiers}
        finally:
            entry.ref_count_down()
        deadline = time.monotonic() + self.options.blocking_timeout_secs
        while any(tier.exists_in_put_tasks(name) for tier in self._outer):  # the disk has no future
            if time.monotonic() > deadline:
                raise TimeoutError("a write has taken over `blocking_timeout_secs`")
            time.sleep(_POLL_SECONDS)
        errors: dict[Any, BaseException] = dict(self._disk_errors)
        self._disk_errors.clear()
        for tier, future in futures.items():
            if future and future.exception():
                errors[tier] = future.exception()
        return errors

    def _save_to_disk(
        self, disk: Any, save: Callable[..., None], key: CacheEngineKey, memory_obj: Any, **options: Any
    ) -> None:
        """Undo a write that fails. LMCache would keep its memory for ever, and in the end have none left."""
        try:
            save(key, memory_obj, **options)
        except OSError as error:
            self._disk_errors[disk] = error
            with suppress(OSError):
                os.remove(disk._key_to_path(key))  # a full disk leaves a part of the file
            with disk.disk_lock:
                disk.current_cache_size -= memory_obj.get_physical_size()
                disk.cache_policy.update_on_force_evict(key)
            memory_obj.ref_count_down()
            disk.disk_worker.remove_put_task(key)

    def close(self) -> None:
        """No other call may be running."""
        for backend in self._outer:
            backend.close()
        self._memory.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
