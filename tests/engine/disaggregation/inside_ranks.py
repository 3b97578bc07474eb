"""One rank's halves of the connector, against real NIXL agents. test_transfers.py runs these."""

import sys
import threading
from contextlib import ExitStack, closing, suppress
from subprocess import PIPE

import msgspec
import psutil
import pytest
import torch

from despina.engine.config.nixl_options import NixlOptions
from despina.engine.disaggregation import connections
from despina.engine.disaggregation import reader as reader_module
from despina.engine.disaggregation.agent import PoolMemory
from despina.engine.disaggregation.lease_words import NUM_WORDS
from despina.engine.disaggregation.leases import Leases
from despina.engine.disaggregation.reader import Reader
from despina.engine.kv_cache.copy_jobs import HoldLease, ReadFromPeer, ReleaseLease
from despina.engine.kv_cache.pool import KVLayout, KVPool
from despina.engine.kv_cache.spec import AttentionLayer, AttentionSpec
from despina.engine.kv_offer import Peer
from despina.engine.runner.connector import JobState
from tests.support import transfers
from tests.support.transfers import POOL_SHAPE, known_bytes, only_loopback, wait_for  # noqa: F401

PATIENT = {"kv_lease_duration": 600, "kv_read_timeout": 600}


@pytest.fixture
def opened():
    """Opens `Leases` or a `Reader` on a tensor, and closes it after the test."""
    with ExitStack() as stack:

        def open_half(kind, block_bytes, **options):
            half = kind(PoolMemory(block_bytes), NixlOptions(**PATIENT | options))
            return stack.enter_context(closing(half))

        yield open_half


def empty_pool():
    return torch.zeros(POOL_SHAPE, dtype=torch.uint8)


def start_read(reader, peer, peer_blocks=(1,), blocks=(0,), lease=0):
    return reader.start(ReadFromPeer(0, [peer], lease, list(peer_blocks), list(blocks)))


def read(*arguments, **options):
    return wait_for(start_read(*arguments, **options))


@pytest.mark.parametrize("transport", ["all", "tcp"])
def test_blocks_move_between_pools_that_lie_by_planes(transport, opened, monkeypatch):
    monkeypatch.setenv("UCX_TLS", transport)
    layout = KVLayout([AttentionLayer(AttentionSpec(2, 2, 8))] * 3, 4, torch.float32)
    layout.is_scratch = True  # which lays a CPU's pool out as a GPU's
    source, target = (KVPool(layout, num_blocks, torch.device("cpu")) for num_blocks in (7, 11))
    assert len(source.block_bytes) == 6
    source.cells.normal_()
    target.cells.zero_()
    peer = opened(Leases, source.block_bytes).peer

    assert read(opened(Reader, target.block_bytes), peer, [6, 0, 1, 3], [2, 9, 10, 0]) == JobState.SUCCEEDED
    expected = torch.zeros(6, 12, 64)
    expected[:, [2, 9, 10, 0]] = source.cells.view(6, 8, 64)[:, [6, 0, 1, 3]]
    assert torch.equal(target.cells.view(6, 12, 64), expected)


def before_the_next_blocks(monkeypatch, action):
    """Have `action` run once, after a read has found that its lease holds."""
    ranges_at = PoolMemory.ranges_at

    def act_first(*arguments):
        monkeypatch.setattr(PoolMemory, "ranges_at", ranges_at)
        action()
        return ranges_at(*arguments)

    monkeypatch.setattr(PoolMemory, "ranges_at", act_first)


def test_a_lease_that_ends_during_its_read_gives_nothing(opened, monkeypatch):
    leases = opened(Leases, known_bytes(), kv_lease_duration=1e-9)
    before_the_next_blocks(monkeypatch, leases.start(HoldLease(0, lease=5)))
    target = empty_pool()
    reader = opened(Reader, target)
    assert read(reader, leases.peer, lease=5) == JobState.FAILED
    assert target.any()
    assert read(reader, leases.peer, lease=5 + NUM_WORDS) == JobState.SUCCEEDED


def test_a_second_release_spares_the_next_lease_of_that_word(opened):
    leases = opened(Leases, known_bytes())
    reader = opened(Reader, empty_pool())
    for lease in (5, 5, 6):
        reader.start(ReleaseLease(0, [leases.peer], lease))
    assert wait_for(leases.start(HoldLease(0, 6))) == JobState.SUCCEEDED
    assert leases.start(HoldLease(1, 5))() == JobState.SUCCEEDED
    assert leases.start(HoldLease(2, 5 + NUM_WORDS))() == JobState.RUNNING


def test_a_wrong_offer_fails_alone(opened):
    peer = opened(Leases, known_bytes()).peer
    reader = opened(Reader, empty_pool())
    changes = [
        {"metadata": b"not NIXL's"},
        {"metadata": peer.metadata[:100]},
        {"pool_address": 4096},
        {"piece_stride": 2**61},
        {"words_address": peer.pool_address},
        {"stamp": peer.stamp + 1},
    ]
    good = start_read(reader, peer, blocks=[1])
    wrong = [start_read(reader, msgspec.structs.replace(peer, **change)) for change in changes]
    wrong.append(start_read(reader, peer, peer_blocks=[1000]))
    assert {wait_for(poll) for poll in wrong} == {JobState.FAILED}
    assert wait_for(good) == JobState.SUCCEEDED


@pytest.fixture
def other_process(monkeypatch):
    """A process that offers `known_bytes`, and its `Peer`."""
    monkeypatch.setenv("UCX_TLS", "tcp")  # on one machine, a read would otherwise not need the peer to run
    command = [sys.executable, "-P", transfers.__file__]
    with psutil.Popen(command, stdin=PIPE, stdout=PIPE) as process:
        yield process, msgspec.json.decode(process.stdout.readline(), type=Peer)
        with suppress(psutil.NoSuchProcess):
            process.kill()


def hang(process):
    process.suspend()
    wait_for(lambda: process.status() == psutil.STATUS_STOPPED)


def test_a_peer_that_hangs_holds_up_no_other_and_never_writes_late(
    other_process, opened, monkeypatch, caplog
):
    process, peer = other_process
    target = empty_pool()
    reader = opened(Reader, target)
    healthy = opened(Leases, known_bytes()).peer
    patient = reader._options

    def hang_and_run_out_of_time():
        hang(process)
        reader._options = NixlOptions(kv_read_timeout=0.1)

    # It hangs before the read, and is used again once it is back.
    hang(process)
    waiting = start_read(reader, peer, [2], [2])
    assert read(reader, healthy, [3], [3]) == JobState.SUCCEEDED
    hang_and_run_out_of_time()
    assert read(reader, peer) == JobState.FAILED
    reader._options = patient
    process.resume()
    assert wait_for(waiting) == JobState.SUCCEEDED

    # It hangs while its blocks are being read.
    before_the_next_blocks(monkeypatch, hang_and_run_out_of_time)
    assert read(reader, peer) == JobState.FAILED
    reader._options = patient
    process.resume()
    read(reader, peer, [7], [7])  # this one's end, good or bad, comes after all that the peer had to send
    assert read(reader, healthy, [4], [4]) == JobState.SUCCEEDED
    assert torch.equal(target[:, 2:5], known_bytes()[:, 2:5])
    assert not target[:, 0].any()
    assert caplog.text.count("kv_read_timeout") == 2


def test_a_peer_that_dies_in_a_read_fails_only_its_own_reads(other_process, opened, monkeypatch):
    process, peer = other_process
    target = empty_pool()
    reader = opened(Reader, target)
    healthy = opened(Leases, known_bytes()).peer
    monkeypatch.setattr(reader_module, "_PART_BYTES", 1)
    assert read(reader, peer) == JobState.SUCCEEDED

    has_hung = threading.Event()

    def hang_and_tell():
        hang(process)
        has_hung.set()

    before_the_next_blocks(monkeypatch, hang_and_tell)
    doomed = start_read(reader, peer)
    wait_for(has_hung.is_set)
    others = [start_read(reader, healthy, range(1, 8), range(1, 8)) for _ in range(20)]
    process.kill()
    assert wait_for(doomed) == JobState.FAILED
    assert {wait_for(poll) for poll in others} == {JobState.SUCCEEDED}
    assert torch.equal(target[:, 1:], known_bytes()[:, 1:])
    process.wait()
    assert read(reader, peer) == JobState.FAILED
    assert reader.num_peers <= 1


def test_peers_do_not_pile_up(opened, monkeypatch):
    monkeypatch.setattr(connections, "MAX_IDLE_PEERS", 2)
    peers = [opened(Leases, known_bytes()).peer for _ in range(4)]
    for options, num_kept in [({}, 2), ({"engine_ttl": 1e-9}, 0)]:
        reader = opened(Reader, empty_pool(), **options)
        for peer in peers * 2:
            assert read(reader, peer) == JobState.SUCCEEDED
        wait_for(lambda reader=reader, num_kept=num_kept: reader.num_peers == num_kept)
