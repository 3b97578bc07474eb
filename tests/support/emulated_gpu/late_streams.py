"""Streams whose work runs late, in a random order that keeps only to their events. They test copies.

Use it inside `emulated_gpu()`. Only `copy_`, `index_select`, `index_copy_` and `fill_` are queued.
"""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

_QUEUED = {"copy_", "index_select", "index_copy_", "fill_"}


class _Event:
    is_passed = False

    def query(self) -> bool:
        return self.is_passed


class _Work(NamedTuple):
    run: Callable[[], object] = lambda: None
    after: _Event | None = None


class _Stream:
    def __init__(self, device: "LateStreams") -> None:
        self.queue = deque[_Work]()
        self._device = device
        device.streams.append(self)

    @property
    def can_run(self) -> bool:
        return bool(self.queue) and (self.queue[0].after is None or self.queue[0].after.is_passed)

    def record_event(self) -> _Event:
        event = _Event()
        self.queue.append(_Work(partial(setattr, event, "is_passed", True)))
        return event

    def wait_event(self, event: _Event) -> None:
        self.queue.append(_Work(after=event))

    def wait_stream(self, other: "_Stream") -> None:
        self.wait_event(other.record_event())

    def synchronize(self) -> None:
        while self.queue:
            self._device.run(1, self._device.streams)


class LateStreams(TorchFunctionMode):
    """Queues work on the current stream. None of it runs before `run`."""

    def __init__(self, rng: random.Random) -> None:
        super().__init__()
        self.streams: list[_Stream] = []
        self.default = _Stream(self)
        self._current = self.default
        self._rng = rng

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(function, *args, **kwargs or {})
        if getattr(function, "__name__", "") not in _QUEUED:
            return call()
        self._current.queue.append(_Work(call))
        return (kwargs or {}).get("out", args[0])

    def run(self, count: int, streams: list[_Stream]) -> None:
        """Run up to `count` pieces of the work of these `streams`."""
        for _ in range(count):
            ready = [stream for stream in streams if stream.can_run]
            if not ready:
                return
            with torch._C.DisableTorchFunction():
                self._rng.choice(ready).queue.popleft().run()

    @contextmanager
    def use(self, stream: _Stream) -> Iterator[None]:
        previous = self._current
        self._current = stream
        yield
        self._current = previous


@contextmanager
def late_streams(rng: random.Random) -> Iterator[LateStreams]:
    device = LateStreams(rng)
    functions = {
        "Stream": partial(_Stream, device),
        "stream": device.use,
        "current_stream": lambda: device._current,
    }
    with patch.multiple(torch.cuda, **functions), device:
        yield device
