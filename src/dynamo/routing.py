"""Tells Dynamo's routers which prefixes this worker has, and how full its KV pool is."""

import tempfile
from collections.abc import Sequence
from typing import Any

from dynamo.llm import KvEventPublisher, WorkerMetricsPublisher

from despina.dynamo.flags import Options
from despina.engine.config.kv_events import KVEventsConfig
from despina.engine.frontend.frontend import Frontend
from despina.engine.kv_cache.block_log import summarize_group
from despina.engine.kv_events.publisher import ZmqPublisher
from despina.engine.kv_events.wire import SALT_PREFIX
from despina.engine.request import AllBlocksCleared, BlockEvent, BlockStored, GroupSummary
from despina.engine.scheduler.limits import SchedulerLimits

# A router follows one chain of blocks. A recurrent state is saved too seldom to make one, and a window's
# early blocks are evicted first, so a kind is followed only if the model has none before it in this list.
_FOLLOWED_KINDS = ("full_attention", "mla_attention", "chunked_local_attention", "sliding_window", "unknown")


class FollowedGroup:
    """The KV group that stands for the whole cache, and the pool's size in that group's blocks."""

    def __init__(self, limits: SchedulerLimits) -> None:
        summaries = [summarize_group(index, group) for index, group in enumerate(limits.groups)]
        chains = [summary for summary in summaries if summary.kind in _FOLLOWED_KINDS]
        followed = min(chains, key=lambda summary: _FOLLOWED_KINDS.index(summary.kind))
        # Dynamo's reader drops the events of any other kind.
        self.summary = GroupSummary(followed.number, "full_attention", followed.block_size)
        alike = [summary for summary in chains if summary.kind == followed.kind]
        blocks_per_entry = sum(followed.block_size / summary.block_size for summary in alike)
        self.num_blocks = int(limits.num_blocks / blocks_per_entry)


class RouterFeed:
    """Publishes the events and the load.

    The events go through Dynamo's reader of vLLM's messages, on a private Unix socket. Only that way in takes
    blocks in host memory, and the loss of all blocks.
    """

    def __init__(self, frontend: Frontend, endpoint: Any, options: Options) -> None:
        self.group = FollowedGroup(frontend.core.limits)
        self._supervisor = frontend.supervisor
        self._endpoint = endpoint
        self._load = WorkerMetricsPublisher()
        self._num_used_blocks: int | None = None

        self._folder = tempfile.TemporaryDirectory(prefix="despina-")
        address = f"ipc://{self._folder.name}/events"
        config = KVEventsConfig(endpoint=address)
        self._publisher = ZmqPublisher(config, salt_key=lambda salt: SALT_PREFIX + salt)
        self._relay = KvEventPublisher(
            endpoint,
            kv_block_size=self.group.summary.block_size,
            enable_local_indexer=options.has_local_indexer,
            zmq_endpoint=address,
            kv_state_endpoint=options.runtime.kv_state_endpoint,
        )
        frontend.listen_to_blocks(self._publish)

    async def start(self) -> None:
        await self._load.create_endpoint(self._endpoint)

    def report_load(self) -> None:
        """Publish the blocks that requests hold, if that has changed."""
        num_used_blocks = round(self._supervisor.stats.kv_usage * self.group.num_blocks)
        if num_used_blocks != self._num_used_blocks:
            self._num_used_blocks = num_used_blocks
            self._load.publish(0, kv_used_blocks=num_used_blocks)

    def close(self) -> None:
        """Call this once the frontend is closed."""
        self._publisher.close()
        self._relay.shutdown()
        self._folder.cleanup()

    def _publish(self, events: Sequence[BlockEvent]) -> None:
        followed: list[BlockEvent] = []
        for event in events:
            if isinstance(event, AllBlocksCleared):
                followed.append(event)
            elif event.group.number == self.group.summary.number:
                followed.append(self._as_routed(event) if isinstance(event, BlockStored) else event)
        self._publisher.publish(followed)

    def _as_routed(self, block: BlockStored) -> BlockStored:
        """Return `block` with the tokens that the router has in its place. These also stand for its media."""
        routed_ids = block.routing_token_ids
        token_ids = [*routed_ids, *block.token_ids[len(routed_ids) :]]
        return block._replace(group=self.group.summary, token_ids=token_ids, media=())
