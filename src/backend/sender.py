"""The one thread that touches Triton's response senders. Each request gets exactly one FINAL."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from queue import Empty, SimpleQueue
from typing import Any

import triton_python_backend_utils as pb_utils

from despina.backend.responses import cancelled_response, data_response, error_response
from despina.backend.shared_memory import SharedMemory
from despina.engine.outputs.elements import ReplyFormat, encode_large_parts
from despina.engine.outputs.joining import join_outputs, nothing_new
from despina.engine.outputs.output import Output

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1  # for cancellations; each poll is a round trip to the server
_POLLS_AT_ONCE = 256  # so that a long queue does not hold up the running streams
_COPIES_FOR_PROXY = 3  # the proxy's own shared memory holds a response as it comes and as it leaves
_NO_TOKENS = Output(text="", token_ids=[], finish_reason=None, num_input_tokens=0)


def _nothing() -> None:
    pass


@dataclass(eq=False)
class Reply:
    """The responses to one Triton request: how they are to look, and what is still to be sent."""

    triton_sender: Any  # None after FINAL: it must not be touched again, and a live one blocks unloading
    is_for_proxy: bool = False  # `bls.py` says what that changes, and why
    wants_error_kind: bool = False
    call_id: str = ""  # by which the gateway may abort it
    format: ReplyFormat = field(default_factory=ReplyFormat)
    stop_work: Callable[[], None] = _nothing
    deltas: list[Output] = field(default_factory=list)  # not yet sent
    error: Exception | None = None
    choices: list[Output] = field(default_factory=lambda: [_NO_TOKENS])  # as of the last response
    num_finished: int = 0
    is_aborted: bool = False

    def expect(self, num_choices: int) -> None:
        self.choices = [_NO_TOKENS] * num_choices

    def take_deltas(self) -> list[Output]:
        """Pop the unsent deltas, joined per choice. A choice with none repeats its state, with no tokens."""
        by_choice: list[list[Output]] = [[] for _ in self.choices]
        for delta in self.deltas:
            by_choice[delta.index].append(delta)
        self.deltas = []
        for index, deltas in enumerate(by_choice):
            if deltas:
                self.choices[index] = join_outputs(deltas)
            else:
                self.choices[index] = nothing_new(self.choices[index])
        return self.choices


class _Abort:
    """The event that ends a reply as cancelled."""


_Event = Output | Exception | _Abort | None


class Sender:
    """Sends what other threads queue, and asks Triton on a timer which requests have been cancelled."""

    def __init__(self) -> None:
        self._events: SimpleQueue[tuple[Reply, _Event] | None] = SimpleQueue()
        self._open: set[Reply] = set()
        self._by_call_id: dict[str, Reply] = {}
        self._shared_memory = SharedMemory()
        self._thread = threading.Thread(target=self._run, name="despina-sender", daemon=True)
        self._thread.start()

    @property
    def has_open_replies(self) -> bool:
        return bool(self._open)

    def put(self, reply: Reply, event: Output | Exception | None = None) -> None:
        """Queue `event` for `reply`, from any thread. With no event, only watch `reply` for cancellation."""
        if isinstance(event, Output):
            event = encode_large_parts(event, reply.format)
        self._events.put((reply, event))

    def allow_abort(self, reply: Reply, call_id: str) -> None:
        """Let `abort` find `reply`. Call this before any event is queued for it."""
        reply.call_id = call_id
        self._by_call_id[call_id] = reply

    def abort(self, call_ids: list[str]) -> None:
        """End those of `call_ids` that are open here, from any thread."""
        for call_id in call_ids:
            reply = self._by_call_id.get(call_id)
            if reply:
                self._events.put((reply, _Abort()))

    def close(self) -> None:
        """Send what is already queued, then stop the thread."""
        self._events.put(None)
        self._thread.join()

    def _run(self) -> None:
        next_poll = 0.0
        is_closing = False
        unpolled: list[Reply] = []  # those that this round of polls has yet to reach
        while not is_closing:
            if unpolled:
                timeout: float | None = 0
            elif self._open:
                timeout = _POLL_SECONDS
            else:
                timeout = None
            touched, is_closing = self._collect(timeout)
            for reply in touched:
                self._guarded(self._flush, reply)

            if not unpolled and time.monotonic() >= next_poll:
                unpolled = list(self._open)
            if unpolled:
                polled = unpolled[:_POLLS_AT_ONCE]
                unpolled = unpolled[_POLLS_AT_ONCE:]
                for reply in self._open.intersection(polled):
                    self._guarded(self._check_cancelled, reply)
                next_poll = time.monotonic() + _POLL_SECONDS

    def _collect(self, timeout: float | None) -> tuple[list[Reply], bool]:
        """Drain the event queue, and return the replies that had events and whether to close."""
        try:
            events = [self._events.get(timeout=timeout)]
        except Empty:
            return [], False
        # All at once, so that when we fall behind, a request's deltas leave as one response.
        events += [self._events.get() for _ in range(self._events.qsize())]
        touched: dict[Reply, None] = {}
        for reply, event in filter(None, events):
            if reply.triton_sender is None:
                reply.stop_work()  # it may have been cancelled before this was set
                continue
            self._open.add(reply)
            touched[reply] = None
            if isinstance(event, Output):
                reply.deltas.append(event)
                if event.finish_reason is not None:
                    reply.num_finished += 1
            elif isinstance(event, _Abort):
                reply.is_aborted = True
            elif event is not None:
                reply.error = event
        return list(touched), None in events

    def _flush(self, reply: Reply) -> None:
        if reply.is_aborted:
            self._cancel(reply)
            return
        is_finished = reply.num_finished == len(reply.choices)
        if is_finished or (reply.deltas and reply.format.stream):
            choices = reply.take_deltas()
            self._check_room(choices[0], reply)
            response = data_response(choices, reply.format)
            self._send(reply, response, is_final=is_finished)
            if reply.is_for_proxy:  # all the rest goes in one response
                reply.format = replace(reply.format, stream=False)
        if reply.error and not is_finished:
            self._fail(reply, reply.error)

    def _check_room(self, output: Output, reply: Reply) -> None:
        pooled = output.pooled
        if pooled:
            num_bytes = pooled.num_bytes + len(output.pooled_json or b"")
            self._shared_memory.check_room(num_bytes * (_COPIES_FOR_PROXY if reply.is_for_proxy else 1))

    def _fail(self, reply: Reply, error: Exception) -> None:
        response = error_response(error, as_text=reply.is_for_proxy, with_kind=reply.wants_error_kind)
        self._send(reply, response, is_final=True)

    def _cancel(self, reply: Reply) -> None:
        response = cancelled_response(as_text=reply.is_for_proxy)
        self._send(reply, response, is_final=True)

    def _check_cancelled(self, reply: Reply) -> None:
        if reply.triton_sender.is_cancelled():
            self._cancel(reply)

    def _send(self, reply: Reply, response: Any, is_final: bool) -> None:
        triton_sender = reply.triton_sender
        flags = 0
        if is_final:
            flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            reply.triton_sender = None
            reply.error = None  # an error's traceback holds the Triton request
            self._open.discard(reply)
            self._by_call_id.pop(reply.call_id, None)
            reply.stop_work()
            reply.stop_work = _nothing  # it refers back to the reply
        triton_sender.send(response, flags=flags)

    def _guarded(self, action: Callable[[Reply], None], reply: Reply) -> None:
        """Run `action` on `reply`. An error, such as full shared memory, fails `reply` but not the thread."""
        try:
            action(reply)
        except Exception as error:
            logger.exception("Sending a response failed")
            if reply.triton_sender is not None:
                with contextlib.suppress(Exception):
                    self._fail(reply, error)
