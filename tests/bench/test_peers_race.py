"""The race's plan and its turns, with servers that answer at set rates."""

from collections import Counter
from contextlib import closing, contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from benchmarks import peers_race, peers_servers
from benchmarks.peers_engines import HEAT_GIB, Engine, every_engine, heats
from benchmarks.peers_models import MODELS
from benchmarks.peers_race import Heat, Plan, Race
from benchmarks.peers_record import Record, Result, Results
from benchmarks.peers_rows import ROWS
from despina.bench.load import Run, Trace


@pytest.mark.parametrize("size", MODELS)
@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_each_peer_takes_turns_with_us_once_in_a_heat_that_fits(size, has_bfloat16):
    engines = every_engine(has_bfloat16, other_builds=["other"])
    planned = heats(engines, MODELS[size], has_bfloat16)
    counts = Counter(engine for heat in planned for engine in heat)
    assert set(counts) == set(engines)
    for heat in planned:
        assert sum(engine.gib(MODELS[size], has_bfloat16) for engine in heat) <= HEAT_GIB
        for peer in heat:
            if not peer.is_ours:
                assert counts[peer] == 1
                assert any(engine.is_held_to(peer) for engine in heat)


@pytest.mark.parametrize("size", ["135M", "1.7B"])
def test_no_long_prompt_is_sent_twice_to_an_engine_that_stays_loaded(size):
    jobs = []
    for heat in (1, 2):
        for row in ("prefill", "32-streams"):
            schedule = ROWS[row].schedule(MODELS[size], heat, is_thorough=False)
            jobs += schedule.warm_up + schedule.trial + [job for round_ in schedule.rounds for job in round_]
    beginnings = [tuple(job.text.split()[:8]) for job in jobs if len(job.text.split()) >= 8]
    assert len(set(beginnings)) == len(beginnings) > 60


def race(monkeypatch, rates, heat_names, *, extra_input=None, is_thorough=False):
    """Run prefills of 1.7B. Return the record, the engines' starts, and who got each prompt of 1,000."""
    starts = []
    turns = []

    @contextmanager
    def start(launch):
        starts.append(str(launch.engine))
        server = SimpleNamespace(
            start_seconds=1, pause=lambda: None, wait_until_idle=lambda: None, awake=nullcontext
        )
        yield str(launch.engine), server

    def send(name, jobs):
        length = len(jobs[0].text.split())
        if length == 1000:
            turns.append(name)
        input_tokens = length + (extra_input or {}).get(name, 0)
        seconds = length / rates[name]
        return Run([Trace(0, [seconds], [1], input_tokens)], 0, seconds, 0)

    monkeypatch.setattr(peers_servers, "start", start)
    monkeypatch.setattr(peers_race, "send", send)
    setup = SimpleNamespace(folder=None, has_fixed_slots=lambda _: False)
    plan = Plan(list(map(Engine.parse, rates)), ["prefill"], is_thorough=is_thorough, weighs=False)
    record = Record("A processor", 1, {})
    with closing(Race(setup, plan, "1.7B", record)) as running:
        for names in heat_names:
            running.run(Heat(["prefill"], list(map(Engine.parse, names))))
    return record, starts, turns


RATES = {"despina": 200, "vllm": 100, "openvino:F16": 75, "llama.cpp:F16": 60}


def test_a_clearly_slower_peer_leaves_after_its_trial(monkeypatch):
    heat_names = [["despina", "vllm", "openvino:F16"], ["despina", "llama.cpp:F16"]]
    record, starts, turns = race(monkeypatch, RATES, heat_names)
    assert starts == list(RATES)
    assert turns == ["despina", "vllm", "openvino:F16", "openvino:F16", "vllm", "despina"]
    assert record.by_size["1.7B"].ratio("prefill", Engine("despina")).value == pytest.approx(2)


def test_a_peer_in_a_later_heat_is_measured_before_it_is_judged():
    engines = [Engine("despina"), Engine("vllm"), Engine("llama.cpp", "F16")]
    results = Results(
        [Result("one-stream", "vllm", 1, rounds=[10]), Result("one-stream", "llama.cpp:F16", 2)]
    )
    assert not results.is_clearly_slower("one-stream", engines[2], engines)
    results.results[1].rounds.append(6)
    assert results.is_clearly_slower("one-stream", engines[2], engines)


def test_only_llama_cpps_own_f16_is_known_to_do_without_bfloat16():
    ours = Engine.parse("despina:float32")
    assert ours.is_held_to(Engine("llama.cpp", "F16"))
    assert not ours.is_held_to(Engine("other", "F16"))


def test_a_thorough_run_drops_no_peer(monkeypatch):
    _, _, turns = race(monkeypatch, RATES, [list(RATES)], is_thorough=True)
    assert Counter(turns) == dict.fromkeys(RATES, 2)


def test_the_best_peer_without_bfloat16_stays_however_fast_the_others_are(monkeypatch):
    rates = RATES | {"despina:float32": 90}
    _, _, turns = race(monkeypatch, rates, [list(rates)])
    assert turns.count("llama.cpp:F16") == 2


def test_an_engine_that_reads_another_prompt_gets_no_figure(monkeypatch):
    record, _, turns = race(monkeypatch, RATES, [["despina", "vllm"]], extra_input={"vllm": 64})
    assert record.errors == {"vllm on 1.7B": "it read 66 tokens where the first engine read 2"}
    assert turns == ["despina", "despina"]
    assert record.by_size["1.7B"].ratio("prefill", Engine("despina")) is None
