"""An engine's offer of a prompt's KV blocks to another engine. It travels as JSON."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from despina.errors import InvalidRequest

_Number = Annotated[int, Meta(ge=0, lt=2**62)]


class Peer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How to reach one rank's part of an engine's blocks."""

    metadata: Annotated[bytes, Meta(min_length=1, max_length=1 << 20)]  # of its NIXL agent
    device_index: Annotated[int, Meta(ge=0, lt=1 << 16)]
    pool_address: _Number
    piece_stride: _Number  # in bytes, from one piece of a block to the next
    words_address: _Number  # of the words that say which leases hold; see disaggregation/leases.py
    stamp: _Number


class KVOffer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Blocks that are kept under a lease, until their reader releases it or its time is up."""

    fingerprint: Annotated[str, Meta(max_length=64)]  # of all that the blocks' bytes depend on, but the keys
    lease: _Number
    blocks: dict[bytes, _Number]  # by their keys in the prefix cache
    num_pool_blocks: _Number
    peers: Annotated[list[Peer], Meta(min_length=1, max_length=1024)]  # by rank

    def __post_init__(self) -> None:
        if any(block >= self.num_pool_blocks for block in self.blocks.values()):
            raise ValueError("it names a block outside its pool")

    def to_json_data(self) -> dict[str, Any]:
        data: dict[str, Any] = msgspec.to_builtins(self, str_keys=True)
        return data


def parse_offer(data: Mapping[str, Any]) -> KVOffer:
    """Check what `KVOffer.to_json_data` has made, perhaps on another machine."""
    try:
        return msgspec.convert(data, KVOffer, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"the prefill worker's offer of KV is not valid: {error!s:.300}") from error
