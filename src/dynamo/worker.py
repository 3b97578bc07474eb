"""A worker's life: it joins the fleet, serves until a signal comes or its engine is lost, and drains."""

import asyncio
import logging
import signal
from contextlib import suppress
from typing import Any

from dynamo.common.backend.health_check import build_health_check_payload, parse_health_check_payload_cli
from dynamo.common.utils.graceful_shutdown import get_grace_period_seconds
from dynamo.common.utils.runtime import create_runtime

from despina.dynamo.adapters import AdapterEndpoints
from despina.dynamo.disaggregation import role_for
from despina.dynamo.flags import Options
from despina.dynamo.generation import Generation
from despina.dynamo.metrics import open_metrics
from despina.dynamo.model_card import ModelCard
from despina.dynamo.routing import RouterFeed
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
        self._card = ModelCard(frontend, self._endpoint, options)
        self._feed = RouterFeed(frontend, self._endpoint, options)
        metrics = open_metrics(frontend, self._endpoint, options, self._card.names[0])
        self._role = role_for(options.mode, frontend.supervisor)
        self._generation = Generation(frontend, metrics, self._role)
        self._is_told_to_stop = False
        self._draining: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Serve and drain. Raise if the engine was lost for good, so that the worker is replaced."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, number)
        supervisor = self._frontend.supervisor
        try:
            serving = await self._join()
            while not (self._is_told_to_stop or supervisor.end_cause or serving.done()):
                self._feed.report_load()
                await asyncio.sleep(_TICK_SECONDS)
            loss = supervisor.end_cause
            if not serving.done():
                self._draining = asyncio.create_task(self._drain())
                with suppress(asyncio.CancelledError):
                    await self._draining
        finally:
            # Streams that are still open now get the error after which the front end migrates them.
            await asyncio.to_thread(self._frontend.close)
            self._feed.close()
            self._runtime.shutdown()
        await serving
        if loss:
            raise EngineUnavailable(f"the engine has stopped for good: {loss}")

    async def _join(self) -> asyncio.Future[Any]:
        """Register the model and serve its endpoints. The result is done once they have stopped."""
        options = self._options
        await self._feed.start()
        await self._card.register()
        endpoints = []
        if self._frontend.supervisor.load.settings.enable_lora:
            adapters = AdapterEndpoints(self._frontend.adapters, self._card)
            await adapters.register_first()
            for name, handler in adapters.handlers().items():
                endpoints.append(self._runtime.endpoint(options.path_of(name)).serve_endpoint(handler))

        probe = parse_health_check_payload_cli(options.runtime.health_check_payload)
        probe = probe or build_health_check_payload(bos_token_id=0)
        endpoints.append(self._endpoint.serve_endpoint(self._generation.generate, health_check_payload=probe))
        logger.info("Serving %s at %s", self._card.names[0], options.path_of(options.endpoint))
        return asyncio.gather(*endpoints)

    def _stop(self, number: int) -> None:
        """Start the drain. A Ctrl-C during it ends it at once."""
        self._is_told_to_stop = True
        if self._draining and number == signal.SIGINT:
            self._draining.cancel()

    async def _drain(self) -> None:
        """Leave the routers' lists, and wait for the open streams and for the readers of offered KV."""
        logger.info("Draining %d open requests", self._generation.num_open)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._options.shutdown_seconds):
                try:
                    await self._endpoint.unregister_endpoint_instance()
                except Exception as error:  # the open streams do not depend on discovery
                    logger.warning("The worker cannot leave Dynamo's list: %s", describe(error))
                await asyncio.sleep(get_grace_period_seconds())  # until all routers have heard of that
                while self._generation.num_open or not self._role.is_quiescent():
                    await asyncio.sleep(_TICK_SECONDS)


async def serve(supervisor: Supervisor, options: Options) -> None:
    """Finish the load that `supervisor` has begun, and run a worker to its end."""
    runtime = _connect(options)
    frontend = Frontend(supervisor, joins_tokens=True)
    try:
        prompts = frontend.input_processor.prompts
        if prompts.transcribes or not frontend.generates:
            raise LoadError(
                "a Dynamo worker serves only chats and completions; use `despina serve` for this model"
            )
        if prompts.limits.media:
            import torch  # a text model does without it

            torch.set_num_threads(1)  # for the media processors here; the engine core needs the CPUs
        freeze_gc()
        await Worker(runtime, frontend, options).run()
    finally:
        frontend.close()
