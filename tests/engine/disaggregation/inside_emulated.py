"""The connector on the emulated GPU, with real NIXL agents. test_transfers.py runs these.

That device's memory is the host's, so NIXL is told so, and none of its own code for GPUs runs.
"""

import random
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from despina import LoadError
from despina.engine.disaggregation import agent
from despina.engine.disaggregation.leases import Leases
from despina.engine.disaggregation.reader import Reader
from despina.engine.runner.connector import JobState
from tests.emulated.conftest import gpu, short_loads  # noqa: F401
from tests.engine.disaggregation.inside_engines import bits_of, finish, nixl, text_request, with_offer
from tests.engine.disaggregation.inside_ranks import empty_pool, opened, read, start_read  # noqa: F401
from tests.support.emulated_gpu.late_streams import late_streams
from tests.support.emulated_loads import Loaded
from tests.support.transfers import known_bytes, only_loopback, wait_for  # noqa: F401

pytestmark = pytest.mark.usefixtures("gpu", "short_loads")
SETTINGS = {"enable_prefix_caching": True, "max_model_len": 128, "num_gpu_blocks_override": 10}


@pytest.fixture
def vram_is_dram(monkeypatch):
    monkeypatch.setattr(agent.Ranges, "memory_type", agent.nixl.DRAM_SEG)


@pytest.mark.usefixtures("vram_is_dram")
def test_a_read_follows_the_steps_that_were_queued_before_it(opened):  # noqa: F811
    peer = opened(Leases, known_bytes().cuda()).peer
    target = empty_pool().cuda()
    reader = opened(Reader, target)
    with late_streams(random.Random(0)) as device:
        unhindered = start_read(reader, peer, [2], [2])
        target[:, 0].fill_(0)  # a step that still uses the block
        behind_the_step = start_read(reader, peer, [1], [0])
        device.run(1, device.streams)  # only the first read's event
        assert wait_for(unhindered) == JobState.SUCCEEDED
    for _ in range(3):  # time for the other to go wrong
        assert read(reader, peer, [3], [3]) == JobState.SUCCEEDED
    assert behind_the_step() == JobState.RUNNING
    device.default.synchronize()
    assert wait_for(behind_the_step) == JobState.SUCCEEDED
    assert torch.equal(target[:, 0].cpu(), known_bytes()[:, 1])


@pytest.mark.usefixtures("vram_is_dram")
def test_a_prefix_from_a_peer_gives_the_bits_of_one_from_the_pool(gpu, tiny):  # noqa: F811
    producer = Loaded(gpu, tiny("llama"), kv_transfer_config=nixl(), **SETTINGS).core
    larger = SETTINGS | {"num_gpu_blocks_override": 13}  # so its planes lie further apart
    consumer = Loaded(gpu, tiny("llama"), kv_transfer_config=nixl(), **larger).core
    request = replace(text_request(0, 66), max_tokens=2)
    with closing(producer.runner.copy_jobs), closing(consumer.runner.copy_jobs):
        offered = with_offer(producer, request)
        gpu.stream.synchronize()  # the two engines share the emulator's one stream
        num_waits = gpu.stream.num_waits
        from_the_peer = finish(consumer, [offered])[0]
        assert gpu.stream.num_waits == num_waits
        from_the_pool = finish(producer, [replace(request, id=1)])[1]
    assert bits_of(from_the_peer) == bits_of(from_the_pool)
    assert consumer.scheduler.counts.num_external_hits == 64


def test_a_pool_that_nixl_cannot_use_fails_the_load(gpu, tiny, monkeypatch):  # noqa: F811
    with pytest.raises(LoadError, match="cannot register the KV pool with UCX"):
        Loaded(gpu, tiny("llama"), kv_transfer_config=nixl(), **SETTINGS)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64, expandable_segments:True")
    with pytest.raises(LoadError, match="remove `expandable_segments`"):
        Loaded(gpu, tiny("llama"), kv_transfer_config=nixl(), **SETTINGS)
