"""The copies between a GPU's pool and LMCache's bays, with streams that run late. A dict is the store."""

import itertools
import random

import torch

from despina.engine.kv_cache.copy_jobs import LoadFromLMCache, StoreToLMCache
from despina.engine.lmcache.options import LMCacheOptions
from despina.engine.lmcache.transfers import NUM_BAYS, Transfers
from despina.engine.runner.connector import OpenJobs
from despina.engine.runner.gpu_copier import GpuCopier
from tests.emulated.test_offload import pool  # noqa: F401
from tests.support.emulated_gpu.late_streams import late_streams


class DictStore:
    options = LMCacheOptions(blocking_timeout_secs=600)

    def __init__(self):
        self.entries = {}

    def write(self, keys, blocks):
        self.entries.update(zip(keys, blocks.copy(), strict=False))

    def read(self, key, block):
        block[:] = self.entries[key]

    def close(self):
        pass


def test_blocks_that_a_step_overwrites_at_once_come_back(pool, gpu):  # noqa: F811
    blocks = pool.block_bytes.transpose(0, 1)
    keys = [bytes([number]) for number in range(12)]
    for seed in range(6):
        rng = random.Random(seed)
        with late_streams(rng) as device:
            jobs = OpenJobs(num_ranks=1)
            jobs.connectors.append(Transfers(DictStore(), GpuCopier(pool, 4 * NUM_BAYS), blocks_per_bay=2))
            numbers = itertools.count()
            num_waits = gpu.stream.num_waits
            for first in range(0, len(keys), 2):
                blocks[0].fill_(10 * seed + first)
                blocks[1].fill_(10 * seed + first + 1)
                jobs.start([StoreToLMCache(next(numbers), keys[first : first + 2], [0, 1])])
                blocks[:2].fill_(255)
                finish(jobs, device, rng)

            targets = rng.sample(range(len(blocks)), len(keys))
            blocks.fill_(254)  # an earlier step, which the load must follow
            jobs.start([LoadFromLMCache(next(numbers), keys, targets)])
            finish(jobs, device, rng)
            found = [torch.empty_like(blocks[block]).copy_(blocks[block]) for block in targets]
            assert gpu.stream.num_waits == num_waits
            device.default.synchronize()
            jobs.close()
        assert [block.unique().tolist() for block in found] == [[10 * seed + key[0]] for key in keys]


def finish(jobs, device, rng):
    while jobs:
        assert all(jobs.take_ended(is_idle=True).values())
        device.run(rng.choice([1, 5, 50]), rng.sample(device.streams, 2))
