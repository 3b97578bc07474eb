"""Serves the endpoint `generate`: passes Dynamo's requests to the engine, and streams its tokens back."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any

from dynamo.llm import HttpError
from dynamo.llm.exceptions import EngineShutdown, InvalidArgument, Unknown

from despina.backend.metrics import Metrics
from despina.dynamo.chunks import Chunk, ChunkWriter
from despina.dynamo.disaggregation import Role
from despina.dynamo.requests import read_request
from despina.engine.frontend.frontend import Frontend
from despina.engine.outputs.output import Output
from despina.errors import DespinaError, EngineUnavailable, InvalidRequest, Overloaded, describe

logger = logging.getLogger(__name__)

_Event = Output | DespinaError | None  # None says that the client has gone


def _as_dynamo_error(error: Exception) -> Exception:
    """Return the error from which the front end knows what to do. It migrates after `EngineShutdown`."""
    if isinstance(error, InvalidRequest):
        return InvalidArgument(str(error))
    if isinstance(error, EngineUnavailable):
        return EngineShutdown(str(error))
    if isinstance(error, Overloaded):
        return HttpError(503, str(error))
    logger.error("A request failed", exc_info=error)
    return Unknown(describe(error))


class _Courier:
    """Carries events from the engine's output thread to the event loop, which it wakes once for many."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: deque[tuple[asyncio.Queue[_Event], _Event]] = deque()
        self._is_awaited = False

    def post(self, queue: asyncio.Queue[_Event], event: _Event) -> None:
        self._events.append((queue, event))
        if not self._is_awaited:
            self._is_awaited = True
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_awaited = False  # first, so that an event is either taken below or wakes the loop again
        while self._events:
            queue, event = self._events.popleft()
            queue.put_nowait(event)


class Generation:
    """Owns the open streams. Its methods run on the event loop."""

    def __init__(self, frontend: Frontend, metrics: Metrics | None, role: Role) -> None:
        self.num_open = 0
        self._metrics = metrics
        self._role = role
        self._frontend = frontend
        self._courier = _Courier()

    async def generate(self, request: Mapping[str, Any], context: Any) -> AsyncIterator[Chunk]:
        """Yield the chunks that answer `request`. Dynamo passes `context` by this name."""
        self.num_open += 1
        try:
            async with aclosing(self._serve(request, context)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except Exception as error:
            raise _as_dynamo_error(error) from None
        finally:
            self.num_open -= 1

    async def _serve(self, request: Mapping[str, Any], context: Any) -> AsyncGenerator[Chunk, None]:
        if self._frontend.supervisor.is_restarting:
            raise EngineUnavailable("the engine is restarting")
        raw_input, params = read_request(request, self._frontend)
        raw_input, params = self._role.prepare(request, raw_input, params)
        writer = ChunkWriter(request, params, context, self._frontend.input_processor.prompts.tokenizer)
        events: asyncio.Queue[_Event] = asyncio.Queue()
        submit = partial(self._frontend.submit, raw_input, params, request_id=context.id())
        if self._metrics:
            submit = partial(self._metrics.requests.track, submit, params)
        cancel = submit(partial(self._courier.post, events))

        def abort(_: object) -> None:
            cancel()
            events.put_nowait(None)

        # It is also called once the stream has ended, however that came about.
        stopped = context.async_killed_or_stopped()
        stopped.add_done_callback(abort)
        try:
            while writer.num_unfinished:
                event = await events.get()
                if event is None:
                    return
                if isinstance(event, DespinaError):
                    raise event
                if event.prompt_logprobs:  # there may be millions, which would hold up all streams
                    chunk = await asyncio.to_thread(writer.write, event)
                else:
                    chunk = writer.write(event)
                yield self._role.complete(request, event, chunk)
        finally:
            stopped.cancel()
