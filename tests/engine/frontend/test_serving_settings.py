"""vLLM's settings for how requests are let in, streamed and logged."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from despina import Engine
from despina.engine.chat.messages import ChatMessage
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.frontend.prompt_builders import prompt_builder
from despina.engine.models.registry import load_family
from despina.engine.scheduler.scheduler import Scheduler
from despina.errors import Overloaded
from tests.support.harness import SMALL
from tests.support.server import wait_for

GREEDY = {"max_tokens": 12, "ignore_eos": True, "temperature": 0}


@pytest.fixture
def new_engine(tiny):
    return lambda **settings: closing(Engine(tiny("llama"), device="cpu", **SMALL, **settings))


@contextmanager
def held_steps(monkeypatch):
    """No step runs until the end of the block."""
    may_go_on = threading.Event()
    schedule = Scheduler.schedule

    def held(*arguments):
        may_go_on.wait(120)
        return schedule(*arguments)

    monkeypatch.setattr(Scheduler, "schedule", held)
    try:
        yield
    finally:
        may_go_on.set()


@pytest.mark.parametrize(
    ("limit", "value", "first"),
    [
        ("max_num_queued_reqs", 1, {"prompt_token_ids": [5]}),
        ("max_num_queued_tokens", 8, {"prompt_token_ids": [5] * 8}),
    ],
)
def test_a_queue_limit_refuses_until_there_is_room(new_engine, monkeypatch, limit, value, first):
    with new_engine(**{limit: value}) as engine:
        with held_steps(monkeypatch):
            admitted = engine.stream(**first, **GREEDY)
            wait_for(lambda: engine._frontend.output_processor._queue_limits._sizes)
            with pytest.raises(Overloaded, match=limit):
                engine.generate("the", **GREEDY)
        assert admitted.result().finish_reason == "length"
        assert engine.generate(**first, **GREEDY).finish_reason == "length"


def test_all_inputs_of_a_list_count_as_queued_tokens(new_engine, monkeypatch):
    with new_engine(max_num_queued_tokens=8) as engine, ThreadPoolExecutor(1) as thread:
        with held_steps(monkeypatch):
            admitted = thread.submit(engine.embed, [[5, 6]] * 4)
            wait_for(lambda: engine._frontend.output_processor._queue_limits._sizes)
            with pytest.raises(Overloaded, match="8 prompt tokens are waiting"):
                engine.embed([[5]])
        assert len(admitted.result()) == 4


def test_a_stream_interval_joins_tokens_and_changes_no_answer(new_engine):
    with new_engine() as engine:
        whole = engine.generate("the rain", **GREEDY)
        stop = whole.text[len(whole.text) // 2 :][:3]
        stopped = engine.generate("the rain", stop=stop, **GREEDY)
    with new_engine(stream_interval=5) as engine:
        deltas = list(engine.stream("the rain", **GREEDY))
        assert "".join(delta.text for delta in deltas) == whole.text
        assert all(len(delta.token_ids) >= 5 for delta in deltas[1:-1]) and len(deltas) <= 4
        output = engine.generate("the rain", stop=stop, **GREEDY)
        assert (output.text, output.token_ids) == (stopped.text, stopped.token_ids)


@pytest.mark.parametrize(("level", "is_logged"), [("info", True), ("WARNING", False)])
def test_requests_are_logged_without_content_at_the_chosen_level(new_engine, caplog, level, is_logged):
    caplog.set_level(logging.DEBUG, "despina")  # which also restores the level afterwards
    with new_engine(enable_log_requests=True, log_level=level) as engine:
        engine.generate("secret", max_tokens=2, stop="secret", cache_salt="secret")
    assert ("max_tokens=2, stop, cache_salt" in caplog.text) == is_logged
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("form", "content", "expected"),
    [("openai", "a", "list"), ("string", ["a"], "string"), ("auto", "a", "string")],
)
def test_the_content_format_chooses_what_a_template_gets(tiny, form, content, expected):
    template = (
        "{% for m in messages %}{% if m.content is string %}string {{ m.content }}"
        "{% else %}list{% for part in m.content %} {{ part.text }}{% endfor %}{% endif %}{% endfor %}"
    )
    settings = parse_settings(
        {"model": str(tiny("llama")), "chat_template": template, "chat_template_content_format": form}
    )
    builder = prompt_builder(load_family(Checkpoint.open(settings)), settings)
    assert builder.template.render([ChatMessage("user", content)]) == f"{expected} a"
