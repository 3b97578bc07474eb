"""One open question: feeds its parts to the step loop, and gives their tokens out in order."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from despina.engine.executor.messages import Abort, ToCore
from despina.engine.frontend.admission import AdmissionController
from despina.engine.frontend.output import Output
from despina.engine.inputs.prompt import ChildPrompt, Parts
from despina.engine.scheduler.request import NewToken, Request
from despina.errors import DespinaError, EngineError, describe

logger = logging.getLogger(__name__)

# The windows of a long recording share batches, but only so many are decoded and held at a time.
_MAX_OPEN_PARTS = 8
_PART_BITS = 24

# Called on the engine's threads, so it must be quick. An error, or a piece with a finish reason, is the last.
OutputCallback = Callable[[Output | DespinaError], None]


def answer_id_of(request_id: int) -> int:
    return request_id >> _PART_BITS


def _no_parts() -> Parts:
    yield from ()


class Writer(Protocol):
    def add(self, tokens: list[NewToken], prompt_ids: list[int], is_last_part: bool) -> Output:
        """One piece from tokens of one part. Those after the answer's end are dropped."""


class Wiring(NamedTuple):
    """What an answer needs of the front."""

    send: Callable[[ToCore], None]
    run_on_worker: Callable[[Callable[[], None]], object]
    forget: Callable[[int], object]
    room: AdmissionController
    holds_pixels: bool
    joins_tokens: bool


@dataclass
class _OpenPart:
    prompt_ids: list[int]
    tokens: list[NewToken]  # not yet given out


class Answer:
    """Any thread may call it. One lock keeps the pieces in order, with nothing after the end."""

    def __init__(
        self,
        answer_id: int,
        parts: Parts,
        make_request: Callable[[int, ChildPrompt], Request],
        writer: Writer,
        callback: OutputCallback,
        wiring: Wiring,
        lock: AbstractContextManager[object],
    ) -> None:
        self._id, self._parts, self._make_request = answer_id, parts, make_request
        self._writer, self._listener, self._wiring = writer, callback, wiring
        self._lock = lock
        self._next_request_id = answer_id << _PART_BITS
        self._open: dict[int, _OpenPart] = {}  # oldest first
        self._probe_id: int | None = None
        self._is_feeding = self._has_all_parts = self.is_over = False

    def start(self) -> None:
        with self._lock:
            if not (self._is_feeding or self._has_all_parts or self.is_over):
                self._is_feeding = True
                self._wiring.run_on_worker(self._feed)

    def take(self, request_id: int, tokens: list[NewToken]) -> None:
        with self._lock:
            if self.is_over:
                return
            self._wiring.room.release_pixels(request_id)
            if request_id == self._probe_id:
                self._probe_id = None
                self._wiring.run_on_worker(lambda: self._feed(tokens[0].token_id))
            else:
                self._open[request_id].tokens += tokens
                self._give_out()

    def end(self, error: Exception | None = None) -> None:
        """Stop whatever still runs. With no error, the listener hears nothing more."""
        with self._lock:
            if self.is_over:
                return
            self.is_over = True
            self._parts = _no_parts()  # the files go now, though a worker's queue may still refer to us
            self._wiring.forget(self._id)
            for request_id in [*self._open, *([] if self._probe_id is None else [self._probe_id])]:
                self._wiring.room.release_pixels(request_id)
                self._wiring.send(Abort(request_id))
            if error is not None:
                if not isinstance(error, DespinaError):
                    logger.error("A request failed", exc_info=error)
                self._listener(error if isinstance(error, DespinaError) else EngineError(describe(error)))

    def _feed(self, probed: int | None = None) -> None:
        """On a worker. Building a part is the slow work, so it is done outside the lock."""
        try:
            if self._wiring.holds_pixels and not self.is_over:
                self._wiring.room.await_room_for_pixels()
            while not self.is_over:
                part = next(self._parts) if probed is None else self._parts.send(probed)
                probed, request = None, self._make_request(self._next_request_id, part)
                self._next_request_id += 1
                if not self._submit(request, part.is_probe):
                    return
        except StopIteration:
            with self._lock:
                self._has_all_parts = True
                self._give_out()
        except Exception as error:
            self.end(error)

    def _submit(self, request: Request, is_probe: bool) -> bool:
        """Returns whether to go on feeding."""
        with self._lock:
            if self.is_over:
                return False
            if media := request.prompt.all_media:
                self._wiring.room.hold_pixels(request.id, sum(item.num_bytes for item in media))
            self._wiring.send(request)
            if is_probe:
                self._probe_id = request.id
                return False  # its token resumes the feeding
            self._open[request.id] = _OpenPart(request.prompt.token_ids, [])
            self._is_feeding = len(self._open) < _MAX_OPEN_PARTS
            self._give_out()
            return self._is_feeding

    def _give_out(self) -> None:
        try:
            while not self.is_over and self._open:
                request_id, part = next(iter(self._open.items()))
                count, is_only_part = len(part.tokens), len(self._open) == 1
                if count and part.tokens[-1].finish_reason and is_only_part and not self._has_all_parts:
                    count -= 1  # whether the last also ends the answer is not known yet
                if not count:
                    return
                tokens = part.tokens[: count if self._wiring.joins_tokens else 1]
                del part.tokens[: len(tokens)]
                delta = self._writer.add(tokens, part.prompt_ids, is_last_part=is_only_part)
                if ends_part := tokens[-1].finish_reason is not None:
                    del self._open[request_id]
                if delta.finish_reason:
                    self.end()
                elif ends_part:
                    self.start()
                self._listener(delta)
        except Exception as error:
            self.end(error)
