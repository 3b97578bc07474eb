"""Dynamo's own reader of vLLM's ZMQ events, and its index, follow our publisher.

This file is also the program that runs in the network namespace.
"""

import asyncio
import hashlib
import os
import subprocess
import sys
from contextlib import closing

from despina.engine.config.kv_events import KVEventsConfig
from despina.engine.kv_events.publisher import ZmqPublisher
from despina.engine.request import AllBlocksCleared, BlockEvicted, BlockStored, GroupSummary

FULL = GroupSummary(0, "full_attention", 4)
WINDOW = GroupSummary(1, "sliding_window", 4, window=8)
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "OTEL_EXPORT_ENABLED": "0", "HF_HUB_OFFLINE": "1"}


def test_dynamos_index_follows_the_events(tiny, tmp_path_factory):
    from tests.support.isolation import Namespace

    folder = tmp_path_factory.mktemp("zmq")
    environment = os.environ | NO_TELEMETRY | {"DYN_FILE_KV": str(folder), "DYN_TCP_RPC_HOST": "127.0.0.1"}
    with closing(Namespace()) as namespace:
        command = [sys.executable, "-I", __file__, f"ipc://{folder}/events", tiny("llama")]
        program = namespace.start(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output, _ = program.communicate()
    assert program.returncode == 0, output.decode()[-4000:]


def chain(name, token_ids, group=FULL, **fields):
    blocks, parent_key = [], None
    for start in range(0, len(token_ids), 4):
        key = b"%s %d" % (name, start)
        blocks.append(BlockStored(key, parent_key, group, token_ids=token_ids[start : start + 4], **fields))
        parent_key = key
    return blocks


async def no_answer(_request):
    yield {}


async def follow(endpoint, model):
    from dynamo.runtime import DistributedRuntime

    from dynamo import llm

    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    worker = runtime.endpoint("test.worker.generate")
    publisher = ZmqPublisher(KVEventsConfig(enable_kv_cache_events=True, endpoint=endpoint))
    relay = llm.KvEventPublisher(worker, kv_block_size=4, zmq_endpoint=endpoint, enable_local_indexer=True)
    serving = asyncio.ensure_future(worker.serve_endpoint(no_answer))
    kinds = (llm.ModelInput.Tokens, llm.ModelType.Completions)
    await llm.register_model(
        *kinds, worker, model, kv_cache_block_size=4, worker_type=llm.WorkerType.Aggregated
    )
    router = llm.KvRouter(worker, 4, llm.KvRouterConfig())

    async def overlap(token_ids, tier="device_blocks", **owner):
        found = await router.get_overlap_scores(token_ids, **owner)
        return sum(row[tier] for row in found["workers"])

    async def until(token_ids, num_blocks, repeated=(), **options):
        async with asyncio.timeout(120):
            while await overlap(token_ids, **options) != num_blocks:
                publisher.publish(repeated)
                await asyncio.sleep(0.05)

    # Dynamo's own event plane drops what comes before its index has joined.
    await until([9] * 4, 1, repeated=chain(b"probe", [9] * 4))

    plain, adapted, salted, windowed = [list(range(first, first + 12)) for first in (10, 30, 50, 70)]
    publisher.publish(chain(b"adapted", adapted, lora_name="pet"))
    publisher.publish(chain(b"salted", salted, cache_salt="a secret"))
    publisher.publish(chain(b"windowed", windowed, WINDOW))
    publisher.publish(chain(b"plain", plain))
    await until(plain, 3)
    assert await overlap(adapted, lora_name="pet") == 3
    assert await overlap(salted, cache_namespace=hashlib.sha256(b"a secret").hexdigest()) == 3
    assert [await overlap(token_ids) for token_ids in (adapted, salted, windowed)] == [0, 0, 0]

    publisher.publish([BlockEvicted(b"plain 8", FULL)])
    await until(plain, 2)
    # The host gets a prefix's tail before its head.
    *on_device, last = chain(b"plain", plain, medium="host")
    publisher.publish([last])
    for block in reversed(on_device):
        publisher.publish([block, BlockEvicted(block.key, FULL)])
    await until(plain, 0)
    await until(plain, 3, tier="host_pinned_blocks")
    publisher.publish([AllBlocksCleared()])
    await until(plain, 0, tier="host_pinned_blocks")
    serving.cancel()
    relay.shutdown()
    publisher.close()


if __name__ == "__main__":
    asyncio.run(follow(*sys.argv[1:]))
