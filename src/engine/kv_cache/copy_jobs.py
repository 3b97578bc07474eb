"""The jobs that move KV blocks to and from the pool. They are plain data, and go to every rank with a step.

A step's jobs start in their order, after all earlier steps and before this one. They may outlast many steps.
"""

from typing import NamedTuple

import msgspec

from despina.engine.kv_offer import Peer


class BlockAndSlot(NamedTuple):
    """A block of the pool, and the slot of host memory that it goes to or comes from."""

    block: int
    slot: int


class StoreToHost(msgspec.Struct, tag=True):
    """Copy blocks to host memory, before they are overwritten."""

    number: int
    urgent: list[BlockAndSlot]  # the step, or any later job, may overwrite these blocks
    pairs: list[BlockAndSlot]  # only a later `LoadFromHost` overwrites these, so no step waits for them


class LoadFromHost(msgspec.Struct, tag=True):
    """Copy slots of host memory to blocks, which nothing reads until the job has ended."""

    number: int
    pairs: list[BlockAndSlot]


class HoldLease(msgspec.Struct, tag=True):
    """Let another engine read offered blocks, until it releases the `lease` or its time is up."""

    number: int
    lease: int


class ReadFromPeer(msgspec.Struct, tag=True):
    """Copy another engine's `peer_blocks` to `blocks`, which nothing reads until the job has ended."""

    number: int
    peers: list[Peer]
    lease: int
    peer_blocks: list[int]
    blocks: list[int]


class ReleaseLease(msgspec.Struct, tag=True):
    """Tell another engine that its offer is needed no longer."""

    number: int
    peers: list[Peer]
    lease: int


class AwaitLookup(msgspec.Struct, tag=True):
    """End when rank 0 has asked LMCache for a prefix."""

    number: int


class StoreToLMCache(msgspec.Struct, tag=True):
    """Give `blocks` to LMCache. They are copied before the step, so nothing holds them."""

    number: int
    keys: list[bytes]
    blocks: list[int]


class LoadFromLMCache(msgspec.Struct, tag=True):
    """Copy LMCache's entries to `blocks`, which nothing reads until the job has ended."""

    number: int
    keys: list[bytes]
    blocks: list[int]


_HostJob = StoreToHost | LoadFromHost
_PeerJob = HoldLease | ReadFromPeer | ReleaseLease
_LMCacheJob = AwaitLookup | StoreToLMCache | LoadFromLMCache
CopyJob = _HostJob | _PeerJob | _LMCacheJob
