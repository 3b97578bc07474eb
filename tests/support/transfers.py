"""Helps the tests that run NIXL. This file is also a program: a peer that offers a pool of known bytes."""

import socket
import sys
import time

import msgspec
import pytest
import torch

TIMEOUT = 120
POOL_SHAPE = (3, 8, 1 << 16)  # pieces, blocks, bytes


@pytest.fixture(autouse=True, scope="module")
def only_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run test_transfers.py instead"


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)
    return value


def known_bytes():
    return torch.randint(1, 256, POOL_SHAPE, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def _offer_until_the_input_ends():
    from despina.engine.config.nixl_options import NixlOptions
    from despina.engine.disaggregation.agent import PoolMemory
    from despina.engine.disaggregation.leases import Leases

    leases = Leases(PoolMemory(known_bytes()), NixlOptions())
    print(msgspec.json.encode(leases.peer).decode(), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _offer_until_the_input_ends()
