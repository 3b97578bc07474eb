"""The gRPC calls that one HTTP request makes, and how they end when its client leaves."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

import grpc  # type: ignore[import-untyped]

from despina.engine.outputs.declarations import OUTPUTS
from despina.gateway import limits
from despina.gateway.deltas import Delta, read_deltas
from despina.gateway.errors import ApiError, from_triton
from despina.gateway.exchange import Exchange
from despina.gateway.places import Places
from despina.gateway.triton import Inputs, Triton, build_request, from_grpc
from despina.gateway.watchdog import Watchdog

_MAX_OPEN_CALLS = 64  # of one HTTP request
_ABORT_AGAIN_SECONDS = 0.5
# The inputs of every call.
_ALWAYS = {
    "exclude_input_in_output": True,
    OUTPUTS["finish_reason"].switch: True,
    OUTPUTS["num_input_tokens"].switch: True,
    OUTPUTS["num_output_tokens"].switch: True,
}
_DELTA_BYTES = 256  # the memory that a delta takes besides its texts
_EVENTS_IN_A_TURN = 1024


def _size_of(delta: Delta) -> int:
    num_json_bytes = len(delta.logprobs or b"") + len(delta.prompt_logprobs or b"")
    num_json_bytes += len(delta.input_token_ids or b"")
    return _DELTA_BYTES + delta.num_characters + num_json_bytes


class CallGroup:
    """The calls of one HTTP request, one for each prompt.

    Each is read to its end, however slow the HTTP client. One that is not wanted any more is aborted by a
    control message, so that the model itself ends it. `Triton` says why it is not cancelled.
    """

    def __init__(
        self, triton: Triton, exchange: Exchange | None = None, watchdog: Watchdog | None = None
    ) -> None:
        self.exchange = exchange or Exchange()
        # The context in which the calls of a list run. It keeps their adapter from changing between them.
        self.list_turn: Callable[[], contextlib.AbstractAsyncContextManager[None]] = contextlib.nullcontext
        self.places = Places()  # for errors, if the route has translated its request
        self._triton = triton
        self._watchdog = watchdog
        self._model = ""
        self._events: asyncio.Queue[Delta | Exception | None] = asyncio.Queue()  # None ends a call
        self._open: dict[str, Any] = {}  # by call id
        self._is_closed = False
        self._unread_bytes = 0  # of the deltas in `_events`

    async def infer(
        self, model: str, requests: Sequence[Inputs], first_index: int = 0
    ) -> AsyncIterator[Delta]:
        """Call `model` once for each of `requests`, and yield the deltas of all the calls as they come.

        Their prompts are numbered from `first_index`.
        """
        self._model = model
        waiting = enumerate(requests, first_index)
        num_open = len(requests)
        turn = self.list_turn if num_open > 1 else contextlib.nullcontext
        for _ in range(min(num_open, _MAX_OPEN_CALLS)):
            self._triton.run_in_background(self._call_sequentially(waiting, turn()))
        while num_open:
            event = await self._events.get()
            if event is None:
                num_open -= 1
            elif isinstance(event, Exception):
                self.exchange.error_status = event.status if isinstance(event, ApiError) else 500
                try:
                    raise event
                finally:
                    del event  # or it and this frame would hold each other, and so the request's files
            else:
                self._unread_bytes -= _size_of(event)
                self._count(event)
                yield event
                # `get` lets no other request run while events are waiting, so pause now and then.
                if (self._events.qsize() + 1) % _EVENTS_IN_A_TURN == 0:
                    await asyncio.sleep(0)

    def aside(self) -> "CallGroup":
        """Return a group for the gateway's own short calls, whose tokens and errors are not the client's."""
        exchange = Exchange(self.exchange.request_id, trace_headers=self.exchange.trace_headers)
        return CallGroup(self._triton, exchange, self._watchdog)

    def close(self) -> None:
        """Start no further call, and abort the open ones."""
        self.fail(ApiError(499, "the client has left"))

    def fail(self, error: ApiError) -> None:
        """Close, and let the reader of `infer` get `error`."""
        if self._is_closed:
            return
        self._is_closed = True
        self._events.put_nowait(error)
        if self._open:
            self._triton.run_in_background(self._abort())

    def _drop_unread(self) -> None:
        """End a stream whose client has fallen too far behind, and free what it has not read."""
        while not self._events.empty():
            self._events.get_nowait()
        self.fail(limits.UNREAD_BYTES.error())

    def _abandon(self, error: ApiError) -> None:
        """Give up on a model that has died. It sends no last response, so a cancellation can cross none."""
        self._is_closed = True
        self._events.put_nowait(error)
        self._cancel()

    def _cancel(self) -> None:
        for call in self._open.values():
            call.cancel()

    def _count(self, delta: Delta) -> None:
        if delta.num_input_tokens:  # otherwise the response is another choice's, or the tokenizer's
            self.exchange.usage.add(delta)
            if self.exchange.first_token_time is None:
                self.exchange.first_token_time = time.monotonic()

    async def _abort(self) -> None:
        """Ask until the calls have ended, since an abort can overtake the request that it names.

        A model that is unloading takes no message. Its calls then run to their end. A model that is not
        Despina's understands none, and only a cancellation can stop it.
        """
        while self._open:
            try:
                await self._triton.control(self._model, "abort", list(self._open))
            except ApiError as error:
                if error.status in (400, 500) and await self._is_foreign():
                    self._cancel()
            await asyncio.sleep(_ABORT_AGAIN_SECONDS)

    async def _is_foreign(self) -> bool:
        try:
            kind = await self._triton.kind_of(self._model)
        except ApiError:
            return False
        return not kind.is_despinas

    async def _call_sequentially(
        self, waiting: Iterator[tuple[int, Inputs]], turn: contextlib.AbstractAsyncContextManager[None]
    ) -> None:
        """Make one call after another. Several tasks run this, and share the iterator `waiting`."""
        try:
            async with turn:
                with self._watched():
                    for prompt_index, inputs in waiting:
                        if self._is_closed:
                            break
                        await self._call(prompt_index, inputs)
        except grpc.RpcError as error:
            self._events.put_nowait(from_grpc(error))
        except Exception as error:
            self._events.put_nowait(error)

    def _watched(self) -> contextlib.AbstractContextManager[None]:
        if self._watchdog is None:
            return contextlib.nullcontext()
        return self._watchdog.watching(self._model, self._abandon)

    async def _call(self, prompt_index: int, inputs: Inputs) -> None:
        request = build_request(self._model, {**_ALWAYS, **inputs})
        # A client chooses its request id. The random part keeps it from naming another's call.
        call_id = f"{self.exchange.request_id}-{secrets.token_hex(8)}"
        request.id = call_id
        call = self._triton.start_call(request, metadata=tuple(self.exchange.trace_headers.items()))
        del request  # which may hold large media
        self._open[call_id] = call
        try:
            refusal = await self._read(call, prompt_index)
        finally:
            del self._open[call_id]
        if refusal:
            raise await self._explained(from_triton(self.places.reword(refusal)))
        self._events.put_nowait(None)

    async def _read(self, call: Any, prompt_index: int) -> str | None:
        """Read `call` to its end, and return Triton's error message if it has one."""
        refusal = None
        is_complete = False
        while True:
            message = await call.read()
            if message is grpc.aio.EOF:
                break
            if message.error_message:
                refusal = message.error_message
                continue
            response = message.infer_response
            is_complete = response.parameters["triton_final_response"].bool_param
            if not self._is_closed:
                self._queue_deltas(response, prompt_index)
        if not (refusal or is_complete):
            raise ApiError(500, "Triton ended the stream before the output was complete")
        return refusal

    def _queue_deltas(self, response: Any, prompt_index: int) -> None:
        for delta in read_deltas(response, prompt_index):
            self._unread_bytes += _size_of(delta)
            self._events.put_nowait(delta)
        if self._unread_bytes > limits.UNREAD_BYTES.most:
            self._drop_unread()

    async def _explained(self, error: ApiError) -> ApiError:
        """Correct a 404 for a model that is loading, or whose server is stopping.

        Triton calls such a model unknown, but no client retries a 404.
        """
        if error.status != 404:
            return error
        try:
            states = await self._triton.model_states()
        except ApiError as unavailable:
            return unavailable
        if (self._model, "LOADING") in states:
            return ApiError(503, f"the model `{self._model}` is loading")
        return error
