"""The limits on what waits, through the library."""

import threading
import time

import pytest

from despina import Engine, EngineError
from despina.engine.runner.model_runner import ModelRunner
from tests.support.cases import SQUARE
from tests.support.harness import SMALL
from tests.support.media import picture
from tests.support.server import wait_for


@pytest.fixture
def gate(monkeypatch):
    """No step runs until it is set."""
    gate, launch = threading.Event(), ModelRunner.launch
    monkeypatch.setattr(
        ModelRunner, "launch", lambda self, scheduled: gate.wait(60) and launch(self, scheduled)
    )
    return gate


def test_requests_past_the_limit_are_refused_until_others_start_or_leave(tiny, gate):
    with Engine(tiny("llama"), max_waiting_requests=3, **SMALL) as engine:
        streams = [engine.stream("the") for _ in range(3)]
        with pytest.raises(EngineError, match="3 requests are waiting"):
            engine.stream("the")
        streams.pop().cancel()
        streams.append(engine.stream("the"))
        gate.set()
        assert len({stream.result().text for stream in streams}) == 1 and len(engine._frontend.admission) == 0


def test_files_are_refused_and_pixels_are_made_in_turn(tiny, gate):
    files = [picture(96, 96, seed) for seed in range(12)]
    limit = sum(len(file) + len("Why?") for file in files)  # a text counts with its media
    with Engine(tiny("idefics3"), max_waiting_media_bytes=limit, **SMALL) as engine:
        streams, room = (
            [engine.stream("Why?", images=[file], max_tokens=1) for file in files],
            engine._frontend.admission,
        )
        with pytest.raises(EngineError, match="max_waiting_media_bytes"):
            engine.stream("Why?", images=[SQUARE])
        streams.append(engine.stream("Text still fits"))
        wait_for(lambda: room._num_pixel_bytes >= room._max_bytes)
        time.sleep(0.5)
        assert len(room._pixel_bytes) < len(files)
        gate.set()
        assert all(stream.result().finish_reason for stream in streams)
        assert (room._num_pixel_bytes, room._num_file_bytes) == (0, 0)
