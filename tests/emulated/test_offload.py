"""The copies between the KV pool and host memory, on the emulated GPU."""

import itertools
import random
from contextlib import closing

import pytest
import torch

from despina.engine.kv_cache.copy_jobs import BlockAndSlot, LoadFromHost, StoreToHost
from despina.engine.kv_cache.pool import KVLayout, KVPool
from despina.engine.kv_cache.spec import AttentionLayer, AttentionSpec
from despina.engine.request import Prompt
from despina.engine.runner import gpu_copier
from despina.engine.runner.connector import OpenJobs
from despina.engine.runner.host_memory import HostMemory
from despina.engine.startup import host_tier
from despina.errors import LoadError
from tests.support.emulated_gpu.late_streams import late_streams
from tests.support.emulated_gpu.tensors import Runtime
from tests.support.emulated_loads import Loaded

NUM_BLOCKS = 24
NUM_SLOTS = 37


@pytest.fixture
def pool(gpu, monkeypatch):
    """A staging buffer holds two of its blocks."""
    layout = KVLayout(
        [AttentionLayer(AttentionSpec(num_heads=1, num_kv_heads=1, head_size=4))] * 2, block_size=2
    )
    monkeypatch.setattr(gpu_copier, "_BUFFER_BYTES", 2 * layout.bytes_per_block)
    monkeypatch.setattr(gpu_copier, "_NUM_URGENT_BUFFERS", 2)
    return KVPool(layout, NUM_BLOCKS, torch.device("cuda", 0))


class Traffic:
    """Random jobs and steps that keep to the scheduler's rules. Each block's content is one number."""

    def __init__(self, pool, rng):
        self.rng = rng
        self.blocks = pool.block_bytes.transpose(0, 1)
        self.jobs = OpenJobs(num_ranks=1)
        self.jobs.connectors.append(HostMemory(gpu_copier.GpuCopier(pool, NUM_SLOTS)))
        self.numbers = itertools.count()
        self.in_blocks = {}
        self.in_slots = {}
        self.loading = {}  # by job number: its blocks
        self.pinned = {}  # by job number: its slots
        self.reads = []  # what steps have found, and what they should have
        self.write(range(NUM_BLOCKS))

    def write(self, blocks):
        for block in blocks:
            self.in_blocks[block] = self.rng.randrange(255)
            self.blocks[block].fill_(self.in_blocks[block])

    def idle_blocks(self):
        return sorted(set(range(NUM_BLOCKS)).difference(*self.loading.values()))

    def some(self, items, most):
        return self.rng.sample(items, min(len(items), self.rng.randint(0, most)))

    def step(self):
        """Evict some blocks for the step and some for a load, perhaps of what has only just been stored."""
        blocks = self.some(self.idle_blocks(), 10)
        slots = self.some(sorted(set(range(NUM_SLOTS)).difference(*self.pinned.values())), 20)
        pairs = list(map(BlockAndSlot, blocks, slots))
        split = self.rng.randint(0, len(pairs))
        if self.rng.random() < 0.5:  # the load gets blocks that held nothing
            del pairs[split:]
        self.in_slots |= {slot: self.in_blocks[block] for block, slot in pairs}
        store = StoreToHost(next(self.numbers), urgent=pairs[:split], pairs=pairs[split:])
        targets = blocks[split:]
        sources = self.rng.choices(sorted(self.in_slots), k=len(targets)) if self.in_slots else []
        load = LoadFromHost(next(self.numbers), list(map(BlockAndSlot, targets, sources)))
        self.in_blocks |= {block: self.in_slots[slot] for block, slot in load.pairs}
        self.loading[load.number] = targets
        self.pinned |= {store.number: [slot for _, slot in pairs], load.number: sources}
        self.jobs.start([store, load])

        self.write(blocks[:split])
        for block in self.some(self.idle_blocks(), 6):
            found = torch.empty_like(self.blocks[block]).copy_(self.blocks[block])
            self.reads.append((found, self.in_blocks[block]))
        self.poll()

    def poll(self):
        for number in self.jobs.take_ended(is_idle=False):
            self.loading.pop(number, None)
            del self.pinned[number]


def test_in_any_order_of_the_streams_each_step_finds_its_blocks(pool, gpu):
    for seed in range(12):
        rng = random.Random(seed)
        with late_streams(rng) as device:
            traffic = Traffic(pool, rng)
            num_waits = gpu.stream.num_waits
            for _ in range(40):
                traffic.step()
                device.run(rng.choice([5, 50, 500]), rng.sample(device.streams, rng.randint(2, 4)))
            assert gpu.stream.num_waits == num_waits
            device.default.synchronize()
            traffic.jobs.close()
        assert len(traffic.reads) > 20
        for found, expected in traffic.reads:
            assert found.unique().tolist() == [expected]


def test_no_step_waits_for_a_load_or_for_the_stores_that_make_room_for_it(pool):
    pairs = [BlockAndSlot(block, block) for block in range(NUM_BLOCKS)]
    with late_streams(random.Random(0)) as device:
        memory = HostMemory(gpu_copier.GpuCopier(pool, NUM_SLOTS))
        memory.start(StoreToHost(0, urgent=[], pairs=pairs[4:]))
        memory.start(LoadFromHost(1, pairs[4:]))
        memory.advance()
        memory.start(StoreToHost(2, urgent=pairs[:4], pairs=[]))
        device.run(1000, [device.default])
        assert not device.default.queue
        memory.close()


def test_exactly_the_slots_are_pinned_until_the_close(pool):
    with closing(gpu_copier.GpuCopier(pool, NUM_SLOTS)):
        assert [len(pinned) for pinned in Runtime.registered.values()] == [NUM_SLOTS * 64]
    assert not Runtime.registered


def test_memory_that_cannot_be_pinned_is_refused(pool, monkeypatch):
    monkeypatch.setattr(Runtime, "cudaHostRegister", lambda *_: 2)
    with pytest.raises(LoadError, match=r"could not be pinned.*`kv_offloading_size`"):
        gpu_copier.GpuCopier(pool, NUM_SLOTS)


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError


@pytest.mark.usefixtures("short_loads")
@pytest.mark.parametrize(
    ("owner", "name", "refusal", "cause"),
    [
        (Runtime, "cudaHostRegister", lambda *_: 2, "could not be pinned"),
        (gpu_copier, "_Lane", run_out_of_memory, "no room to stage"),
    ],
)
def test_a_model_opens_without_the_memory_to_offload(
    owner, name, refusal, cause, gpu, tiny, monkeypatch, caplog
):
    monkeypatch.setattr(owner, name, refusal)
    core = Loaded(gpu, tiny("llama"), enable_prefix_caching=True, kv_offloading_size=0.01).core
    assert not (core.scheduler.loads.connectors or core.runner.copy_jobs.connectors)
    assert cause in caplog.text


def test_a_rank_unpins_its_slots_if_another_has_none(pool, monkeypatch):
    monkeypatch.setattr(host_tier, "all_reduce_min", lambda _: 0)
    with pytest.raises(LoadError, match="another rank"):
        host_tier.open_copier(pool, NUM_SLOTS, num_ranks=2)
    assert not Runtime.registered


@pytest.mark.usefixtures("short_loads")
@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
def test_a_prefix_from_the_host_gives_the_bits_of_one_from_the_pool(name, gpu, tiny):
    """The first model's blocks lie in planes, and the second's in one piece."""
    settings = {"enable_prefix_caching": True, "kv_offloading_size": 0.01, "max_model_len": 128}
    loaded = Loaded(gpu, tiny(name), num_gpu_blocks_override=10, **settings)
    counts = loaded.core.scheduler.counts
    first, *others = [Prompt(list(range(start, start + 66))) for start in range(5, 9)]
    with closing(loaded.core.runner.copy_jobs):
        loaded.serve([first])
        from_the_pool = loaded.serve([first])
        assert counts.num_cached_tokens and not counts.num_external_hits
        for prompt in others:
            loaded.serve([prompt])
        assert loaded.serve([first]) == from_the_pool
    assert counts.num_external_hits == counts.num_cached_tokens / 2


@pytest.mark.usefixtures("short_loads")
def test_the_pool_leaves_room_for_the_staging_buffers(gpu, tiny, monkeypatch):
    monkeypatch.setattr(gpu_copier, "_BUFFER_BYTES", 1 << 20)
    settings = {"enable_prefix_caching": True, "gpu_memory_utilization": 0.105}
    plain = Loaded(gpu, tiny("llama"), **settings).core.runner
    offloading = Loaded(gpu, tiny("llama"), kv_offloading_size=0.01, **settings).core.runner
    offloading.copy_jobs.close()
    assert plain.pool.cells.nbytes - offloading.pool.cells.nbytes == pytest.approx(10 << 20, rel=0.02)
