"""Builds the KV connectors that the settings ask for. Every rank does this, right after it has its runner."""

from functools import cache

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.scheduler.connector import SchedulerConnector


def open_connectors(
    checkpoint: Checkpoint, settings: Settings, runner: ModelRunner, num_instances: int = 1
) -> list[SchedulerConnector]:
    """Give `runner` its halves of the connectors, and return the scheduler's, which only rank 0 uses.

    Host memory comes first: it is the nearest, and its stores must start before any load overwrites a block.
    """

    @cache
    def fingerprint() -> str:
        """Hash the weights, which two connectors may both need, only once."""
        from despina.engine.disaggregation.fingerprint import fingerprint_of

        return fingerprint_of(checkpoint, settings, runner)

    connectors: list[SchedulerConnector] = []
    if settings.connectors.host_bytes:
        from despina.engine.startup.host_tier import open_host_tier

        connectors += open_host_tier(settings, runner, num_instances)
    nixl = settings.connectors.nixl
    if nixl:
        from despina.engine.startup.peer_connector import open_peer_connector

        connectors.append(open_peer_connector(nixl, fingerprint, runner))
    lmcache = settings.connectors.lmcache
    if lmcache:
        from despina.engine.startup.lmcache_connector import open_lmcache_connector

        connectors += open_lmcache_connector(lmcache, fingerprint, settings, runner, num_instances)
    return connectors
