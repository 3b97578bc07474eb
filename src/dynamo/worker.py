"""A worker's life: it joins the fleet, serves until a signal comes or its engine is lost, and drains."""

import asyncio
import logging
import signal
from contextlib import suppress
from typing import Any

from dynamo.common.utils.graceful_shutdown import get_grace_period_seconds
from dynamo.common.utils.runtime import create_runtime

from despina.dynamo.flags import Options
from despina.dynamo.generation import Generation
from despina.dynamo.model_card import ModelCard
from despina.engine.executor.supervisor import Supervisor
from despina.engine.frontend.frontend import Frontend
from despina.engine.system.lifetime import freeze_gc
from despina.errors import EngineUnavailable, LoadError, describe

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.05


def _connect(options: Options) -> Any:
    flags = options.runtime
    try:
        runtime, _ = create_runtime(
            flags.discovery_backend,
            flags.request_plane,
            flags.event_plane,
            response_plane=flags.response_plane,
        )
    except Exception as error:
        raise LoadError(
            f"cannot join Dynamo with --discovery-backend {flags.discovery_backend}: {describe(error)}"
        ) from error
    return runtime


class Worker:
    """One engine in the fleet."""

    def __init__(self, runtime: Any, frontend: Frontend, options: Options) -> None:
        self._runtime = runtime
        self._frontend = frontend
        self._options = options
        self._endpoint = runtime.endpoint(options.path_of(options.endpoint))
        self._card = ModelCard(frontend, options, self._endpoint)
        self._generation = Generation(frontend)
        self._is_told_to_stop = False

    async def run(self) -> None:
        """Serve and drain. Raise if the engine was lost for good, so that the worker is replaced."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop)
        supervisor = self._frontend.supervisor
        serving = asyncio.ensure_future(self._endpoint.serve_endpoint(self._generation.generate))
        await self._card.register()
        logger.info("Serving %s at %s", self._card.names[0], self._options.path_of(self._options.endpoint))

        while not (self._is_told_to_stop or supervisor.end_cause or serving.done()):
            await asyncio.sleep(_TICK_SECONDS)
        loss = supervisor.end_cause
        if not serving.done():
            await self._drain()
        # Streams that are still open now get the error after which the front end migrates them.
        await asyncio.to_thread(self._frontend.close)
        self._runtime.shutdown()
        await serving
        if loss:
            raise EngineUnavailable(f"the engine has stopped for good: {loss}")

    def _stop(self) -> None:
        self._is_told_to_stop = True

    async def _drain(self) -> None:
        """Leave the routers' lists, and wait for the open streams."""
        logger.info("Draining %d open requests", self._generation.num_open)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._options.shutdown_seconds):
                await self._endpoint.unregister_endpoint_instance()
                await asyncio.sleep(get_grace_period_seconds())  # until all routers have heard of that
                while self._generation.num_open:
                    await asyncio.sleep(_TICK_SECONDS)


async def serve(supervisor: Supervisor, options: Options) -> None:
    """Finish the load that `supervisor` has begun, and run a worker to its end."""
    runtime = _connect(options)
    frontend = Frontend(supervisor, joins_tokens=True)
    freeze_gc()
    try:
        await Worker(runtime, frontend, options).run()
    finally:
        frontend.close()
