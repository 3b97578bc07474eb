"""Several instances, models and loads, which would each cost a real server a load. Their figures are real."""

import asyncio
import time
from types import SimpleNamespace

import msgspec
import pytest

from despina import EngineError, Output
from despina.backend.metrics import Metrics
from despina.engine.config.settings import Settings
from despina.engine.executor.messages import Ended, Stats
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.scheduler.limits import Ready, SchedulerLimits
from despina.gateway import metric_pulls, metrics
from despina.gateway.errors import ApiError
from despina.gateway.metrics import MetricsPage
from despina.gateway.triton import ModelKind
from tests.support.metrics import Page


class Instance(Metrics):
    """An instance's metrics, with no engine behind them."""

    def __init__(self, name, context_length=100, **stats):
        self.supervisor = SimpleNamespace(stats=Stats(**stats), num_restarts=0)
        core = Ready(context_length, SchedulerLimits(64, 16, 8, 512))
        frontend = SimpleNamespace(supervisor=self.supervisor, core=core, media_seconds=0)
        super().__init__(SimpleNamespace(name=name, settings=Settings(model="m")), frontend)

    def start(self, **params):
        """Return a new request's callback, and the function that cancels it."""
        callbacks = []

        def submit(callback):
            callbacks.append(callback)
            return lambda: None

        cancel = self.requests.track(submit, SamplingParams(**params), lambda _: None)
        return callbacks[0], cancel

    def serve(self, num_tokens):
        callback, _ = self.start()
        callback(delta(num_tokens, "length"))


def delta(num_tokens, finish_reason, index=0):
    token_ids = [1] * num_tokens
    return Output(text="", token_ids=token_ids, finish_reason=finish_reason, num_input_tokens=3, index=index)


class Triton:
    """Each model is a list of instances, an error to answer with, or None if it never answers."""

    def __init__(self, **models):
        self.models = models
        self.asked = []
        self.page = MetricsPage(self)

    async def streaming_models(self):
        ours = ModelKind(True, "vllm", {"sampling_parameters", "tokenizer_request"}, 1)
        theirs = ours._replace(inputs={"text_input", "sampling_parameters"})
        return dict.fromkeys(self.models, ours) | {"vllm_backend": theirs}

    async def control(self, model, kind):
        self.asked.append(model)
        await asyncio.sleep(0)
        instances = self.models[model]
        if instances is None:
            await asyncio.Event().wait()
        if isinstance(instances, ApiError):
            raise instances
        return msgspec.to_builtins([instance and instance.snapshot() for instance in instances])

    async def scrape(self):
        response = await self.page.route().endpoint(None)
        return Page(response.body.decode())


@pytest.fixture(autouse=True)
def listed_at_each_scrape(monkeypatch):
    monkeypatch.setattr(metric_pulls, "_LISTING_SECONDS", -1)
    monkeypatch.setattr(metric_pulls, "_ANSWER_SECONDS", 1e6)  # however slow this machine is
    monkeypatch.setattr(metric_pulls, "_REST_SECONDS", 1e6)
    monkeypatch.setattr(metric_pulls, "_WAIT_SECONDS", 1e6)


def test_instances_are_added_up_and_models_are_apart():
    first = Instance("a", num_running=2, num_waiting=1, kv_usage=0.5)
    second = Instance("a", num_running=3, kv_usage=0.25)
    other = Instance("b")
    first.serve(5)
    second.serve(60)
    other.serve(1)
    page = asyncio.run(Triton(a=[first, second], b=[other], stats_disabled=[None]).scrape())
    assert {sample.labels["model_name"] for sample in page.samples} == {"a", "b"}
    assert page.value("vllm:num_requests_running", model_name="a") == 5
    assert page.value("vllm:num_requests_waiting", model_name="a") == 1
    assert page.value("vllm:kv_cache_usage_perc", model_name="a") == 0.375
    assert page.value("vllm:cache_config_info", model_name="a", num_gpu_blocks="128") == 1
    assert page.value("vllm:generation_tokens_total", model_name="a") == 65
    assert page.value("vllm:generation_tokens_total", model_name="b") == 1
    buckets = page.find("vllm:request_generation_tokens_bucket", model_name="a")
    assert [bucket.value for bucket in buckets] == [0, 0, 1, 1, 1, 1, 2, 2]


def test_counters_go_on_through_a_reload_a_lost_answer_and_an_unload():
    old = Instance("a", num_running=1)
    new = Instance("a", context_length=1000, num_running=2)
    triton = Triton()
    stages = [[old], [new, old], ApiError(503, "busy"), [old, new], [new]]

    async def pages():
        for stage in stages:
            triton.models["a"] = stage
            for instance in stage if isinstance(stage, list) else []:
                instance.serve(10)
            yield await triton.scrape()
        triton.models.clear()
        yield await triton.scrape()

    async def collect():
        return [page async for page in pages()]

    seen = asyncio.run(collect())
    assert [page.value("vllm:generation_tokens_total") for page in seen] == [10, 30, 30, 50, 60, 60]
    assert [page.value("vllm:request_generation_tokens_count") for page in seen] == [1, 3, 3, 5, 6, 6]
    running = [[sample.value for sample in page.find("vllm:num_requests_running")] for page in seen]
    assert running == [[1], [3], [], [3], [2], []]
    assert seen[-1].value("vllm:request_generation_tokens_bucket", le="1000.0") == 6


def test_scrapes_share_a_pull_and_pass_over_models_that_have_no_answer(monkeypatch):
    monkeypatch.setattr(metric_pulls, "_WAIT_SECONDS", 1.0)
    foreign = ApiError(400, "not served by Despina")
    triton = Triton(a=[Instance("a")], dead=None, foreign=foreign, stats_disabled=[None])

    async def scrape_in_two_rounds():
        pages = await asyncio.gather(*(triton.scrape() for _ in range(5)))
        assert sorted(triton.asked) == ["a", "dead", "foreign", "stats_disabled"]
        return [*pages, await triton.scrape()]

    for page in asyncio.run(asyncio.wait_for(scrape_in_two_rounds(), 120)):
        assert page.value("vllm:num_requests_running") == 0
    assert sorted(triton.asked) == ["a", "a", "dead", "foreign", "stats_disabled"]


def test_scrapes_in_a_row_wait_for_their_pull_so_that_they_cannot_flood_a_model():
    instance = Instance("a")
    triton = Triton(a=[instance])

    async def scrape_in_a_row():
        for count in range(1, 21):
            instance.serve(1)
            assert (await triton.scrape()).value("vllm:generation_tokens_total") == count

    started = time.monotonic()
    asyncio.run(scrape_in_a_row())
    num_allowed = 1 + (time.monotonic() - started) / 0.04  # a slow machine only allows more
    assert len(triton.asked) <= num_allowed + 1


def test_a_router_that_polls_gets_fresh_counters_and_histograms_once_a_second(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(metrics, "time", SimpleNamespace(monotonic=lambda: clock.now))
    instance = Instance("a")
    triton = Triton(a=[instance])

    async def serve_and_scrape():
        instance.serve(1)
        page = await triton.scrape()
        return page.value("vllm:generation_tokens_total"), page.value("vllm:request_generation_tokens_sum")

    async def poll():
        in_a_row = [await serve_and_scrape() for _ in range(12)]
        clock.now += 1
        return [*in_a_row[-3:], await serve_and_scrape()]

    assert asyncio.run(poll()) == [(10, 10), (11, 10), (12, 10), (13, 13)]


def test_a_restarted_engine_adds_to_the_counts_of_those_before():
    instance = Instance("a")
    counts = []
    for message in (Stats(num_preemptions=5), Ended("killed"), Ended("again"), Stats(num_preemptions=2)):
        instance.supervisor.on_message(message)
        counts.append(instance.counters()["vllm:num_preemptions_total"])
    assert counts == [5, 5, 5, 7]


def test_each_choice_ends_once():
    instance = Instance("a")
    callback, cancel = instance.start(n=3)
    callback(delta(2, "tool_calls"))
    assert instance.gauges()["vllm:num_requests_waiting"] == 2
    cancel()
    callback(delta(1, "length", index=1))  # it was on its way
    callback(EngineError("late"))
    cancel()
    assert instance.requests.finished == {"stop": 1, "length": 0, "repetition": 0, "abort": 2, "error": 0}
    assert not instance.requests.open_records


def test_a_model_that_stops_answering_loses_its_gauges_and_is_asked_again(monkeypatch):
    triton = Triton(a=[Instance("a")])

    async def scrape_until(has_gauges):
        while bool((await triton.scrape()).find("vllm:num_requests_running")) != has_gauges:
            await asyncio.sleep(0.01)

    async def fail_and_recover():
        await scrape_until(has_gauges=True)
        monkeypatch.setattr(metric_pulls, "_ANSWER_SECONDS", 0.2)
        triton.models["a"] = None
        await scrape_until(has_gauges=False)
        triton.models["a"] = [Instance("a")]
        await scrape_until(has_gauges=True)

    asyncio.run(asyncio.wait_for(fail_and_recover(), 120))
