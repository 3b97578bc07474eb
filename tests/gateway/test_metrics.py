"""`/metrics` on the API's port, through a real Triton whose own metrics are off."""

import json
import re
import signal
import socket
from contextlib import contextmanager

import httpx
import pytest

from tests.support.adapters import adapted_oracle
from tests.support.harness import SMALL
from tests.support.media import ROOT
from tests.support.metrics import parameter, scrape
from tests.support.server import Server, add_model, free_ports, wait_for

NAME = 'org/the "served" name'
KEY = {"Authorization": "Bearer secret"}
ENDLESS = {"max_tokens": 990, "ignore_eos": True}
# What the three dashboards under examples/observability in vLLM 0.36 query.
IN_VLLMS_DASHBOARDS = [
    *(
        f"vllm:{name}_seconds_{part}"
        for name in (
            "e2e_request_latency",
            "inter_token_latency",
            "request_time_per_output_token",
            "time_to_first_token",
        )
        for part in ("bucket", "count", "sum")
    ),
    "vllm:generation_tokens_total",
    "vllm:iteration_tokens_total_count",
    "vllm:kv_cache_usage_perc",
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:prompt_tokens_total",
    "vllm:request_decode_time_seconds_sum",
    "vllm:request_generation_tokens_bucket",
    "vllm:request_max_num_generation_tokens_sum",
    "vllm:request_prefill_time_seconds_sum",
    "vllm:request_prompt_tokens_bucket",
    "vllm:request_queue_time_seconds_sum",
    "vllm:request_success_total",
]


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    repository = tmp_path_factory.mktemp("metrics")
    adapter = tmp_path_factory.mktemp("doll")
    adapted_oracle(tiny("llama"), adapter, 0)
    settings = SMALL | {"model": tiny("llama"), "served_model_name": [NAME, "alias"], "max_model_len": 1000}
    settings |= {"enable_lora": True, "max_loras": 1, "kv_offloading_size": 0.1}
    add_model(repository, "tiny", settings, config=parameter("REPORT_CUSTOM_METRICS"))
    (repository / "tiny/1/multi_lora.json").write_text(json.dumps({"doll": str(adapter)}))
    (port,) = free_ports(1)
    with Server(
        repository, f"--openai-port={port}", "--openai-api-key=secret", "--allow-metrics=false"
    ) as server:
        server.port = port
        server.url = f"http://127.0.0.1:{port}"
        wait_for(lambda: httpx.get(f"{server.url}/v1/models", headers=KEY).is_success)
        yield server
        assert "Traceback" not in server.log


def post(server, route="completions", **body):
    return httpx.post(f"{server.url}/v1/{route}", json={"model": "alias", **body}, headers=KEY, timeout=120)


@contextmanager
def open_request(server, **body):
    """A long request, whose client leaves at the end."""
    data = json.dumps({"model": "alias", "prompt": [5, 6, 7], **ENDLESS, **body})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}Authorization: {KEY['Authorization']}\r\n\r\n{data}".encode())
        yield


def page_when(server, condition):
    """The first page that meets `condition`. On a busy machine, a scrape may not wait for the model."""
    pages = []

    def is_met():
        pages[:] = [scrape(server.port)]
        return pages[0].find("vllm:num_requests_running") and condition(pages[0])

    wait_for(is_met)
    return pages[0]


def is_idle(page):
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    return all(page.value(f"vllm:{name}") == 0 for name in gauges)


def growth_since(before, after):
    return lambda name, **labels: after.total(name, **labels) - before.total(name, **labels)


def growth_after_requests(server, before, num_requests):
    def has_counted_them(page):
        return growth_since(before, page)("vllm:request_params_n_count") >= num_requests

    return growth_since(before, page_when(server, has_counted_them))


def test_what_vllms_dashboards_query_is_there_before_any_request(served):
    page = page_when(served, is_idle)
    for name in IN_VLLMS_DASHBOARDS:
        samples = page.find(name)
        assert samples, name
        assert samples == page.find(name, model_name=NAME, engine="0")
    reasons = {sample.labels["finished_reason"] for sample in page.find("vllm:request_success_total")}
    assert reasons == {"stop", "length", "repetition", "abort", "error"}

    def edges(name):
        return " ".join(sample.labels["le"] for sample in page.find(f"vllm:{name}_bucket"))

    assert edges("request_prompt_tokens") == "1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0 500.0 1000.0 +Inf"
    assert edges("e2e_request_latency_seconds").startswith("0.3 0.5 0.8 1.0 1.5 2.0 2.5 5.0")
    assert edges("time_to_first_token_seconds").endswith("10.0 20.0 40.0 80.0 160.0 640.0 2560.0 +Inf")
    assert page.value("vllm:cache_config_info", block_size="16", num_gpu_blocks="256") == 1


def test_a_model_that_would_report_to_tritons_port_says_that_it_cannot(served):
    assert "No metrics are reported" in served.log


def test_known_requests_give_known_values(served):
    before = page_when(served, is_idle)
    prompt = list(range(10, 50))
    first = post(served, prompt=prompt, max_tokens=7, ignore_eos=True, n=2)
    every_token = list(range(250))
    second = post(served, prompt=prompt, max_tokens=30, allowed_token_ids=[60], stop_token_ids=every_token)
    assert first.json()["usage"]["completion_tokens"] == 14
    assert second.json()["usage"]["completion_tokens"] == 1
    grown = growth_after_requests(served, before, 2)

    num_computed = 40 + 2 * 8  # the second choice and the second request find two blocks in the cache
    expected = {
        "prompt_tokens_total": 120,
        "generation_tokens_total": 15,
        "prefix_cache_queries_total": 120,
        "prefix_cache_hits_total": 64,
        "time_to_first_token_seconds_count": 3,
        "inter_token_latency_seconds_count": 12,
        "request_prompt_tokens_sum": 120,
        "request_prefill_kv_computed_tokens_sum": num_computed,
        "request_generation_tokens_sum": 15,
        "request_max_num_generation_tokens_sum": 8,
        "request_params_max_tokens_sum": 44,
        "request_params_n_sum": 3,
        "request_params_n_count": 2,
        "iteration_tokens_total_sum": num_computed + 15,
    }
    assert {name: grown(f"vllm:{name}") for name in expected} == expected
    assert 8 <= grown("vllm:iteration_tokens_total_count") <= 15
    assert grown("vllm:request_success_total", finished_reason="length") == 2
    assert grown("vllm:request_success_total", finished_reason="stop") == 1
    assert grown("vllm:request_success_total") == 3
    buckets = [
        grown("vllm:request_generation_tokens_bucket", le=edge) for edge in ("1.0", "5.0", "10.0", "+Inf")
    ]
    assert buckets == [1, 1, 3, 3]

    phases = ("queue", "prefill", "decode", "inference")
    assert [grown(f"vllm:request_{phase}_time_seconds_count") for phase in phases] == [3] * 4
    queue, prefill, decode, inference = (grown(f"vllm:request_{phase}_time_seconds_sum") for phase in phases)
    to_first_token = grown("vllm:time_to_first_token_seconds_sum")
    assert queue > 0 and prefill > 0 and queue + prefill < to_first_token
    assert prefill + decode == pytest.approx(inference)
    assert to_first_token + decode == pytest.approx(grown("vllm:e2e_request_latency_seconds_sum"))
    assert grown("vllm:inter_token_latency_seconds_sum") == pytest.approx(decode)
    assert grown("vllm:request_time_per_output_token_seconds_sum") == pytest.approx(decode / 6)


def test_an_embedding_is_a_request_with_no_output_tokens(served):
    before = page_when(served, is_idle)
    assert post(served, "embeddings", input=[[5, 6, 7]]).is_success
    grown = growth_after_requests(served, before, 1)
    assert grown("vllm:prompt_tokens_total") == 3
    assert grown("vllm:generation_tokens_total") == 0
    assert grown("vllm:request_success_total", finished_reason="stop") == 1


@pytest.mark.parametrize("field", ["user", "cache_salt"])
def test_a_right_guess_at_anothers_prompt_moves_no_count_that_a_wrong_one_does_not(served, field):
    def counts_of(prompt, sender):
        before = page_when(served, is_idle)
        assert post(served, prompt=prompt, max_tokens=1, **{field: sender}).is_success
        grown = growth_after_requests(served, before, 1)
        names = ("prefix_cache_hits_total", "prefix_cache_queries_total", "iteration_tokens_total_sum")
        return [grown(f"vllm:{name}") for name in names]

    secret = list(range(100, 140))
    assert counts_of(secret, "owner") == [0, 40, 41]
    assert counts_of(secret, "guesser") == counts_of(secret[::-1], "guesser") == [0, 40, 41]
    assert counts_of(secret, "owner") == [32, 40, 9]


def test_refusals_count_by_status_and_no_label_holds_a_clients_text(served):
    before = page_when(served, is_idle)
    assert post(served, prompt=[5] * 3000).status_code == 400
    assert post(served, prompt="a", lora_name="invented").is_client_error
    assert post(served, prompt="a", model="invented").status_code == 404
    assert httpx.post(f"{served.url}/v1/completions").status_code == 401
    assert httpx.get(f"{served.url}/v1/models/invented", headers=KEY).status_code == 404
    assert httpx.request("PURGE", f"{served.url}/invented", headers=KEY).status_code == 404
    assert httpx.get(f"{served.url}/health").is_success
    after = page_when(served, lambda page: growth_since(before, page)("despina:refusals_total") >= 2)
    grown = growth_since(before, after)
    assert grown("http_requests_total") == grown("http_requests_total", status="4xx") == 6
    assert grown("http_requests_total", handler="/v1/completions", method="POST", code="401") == 1
    assert grown("http_requests_total", handler="/v1/models/{name}", code="404") == 1
    assert grown("http_requests_total", handler="none", method="other") == 1
    assert grown("despina:refusals_total") == 2
    assert grown("vllm:request_success_total") == 0
    assert "invented" not in str(after.samples)


def test_our_dashboard_queries_only_what_is_served(served):
    before = page_when(served, is_idle)
    assert post(served, prompt="a", max_tokens=1).is_success
    page = page_when(served, lambda page: growth_since(before, page)("vllm:request_success_total"))
    dashboard = json.loads((ROOT / "samples/grafana_dashboard.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(targets) > 20
    for target in targets:
        selectors = re.findall(r"([\w:]+)\{(.*?)\}", target["expr"])
        groupings = re.findall(r"by \((.*?)\)", target["expr"])
        assert selectors, target
        for name, matchers in selectors:
            used = re.findall(r"(\w+)[=!]", matchers) + re.findall(r"\w+", " ".join(groupings))
            used += re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])
            assert page.find(name), name
            assert set(used) <= page.find(name)[0].labels.keys(), target


def test_gauges_follow_the_load_and_a_client_that_leaves_is_an_abort(served):
    before = page_when(served, is_idle)
    with open_request(served, model="doll", n=100):
        busy = page_when(served, lambda page: page.value("vllm:num_requests_running") == 8)
        assert 80 < busy.value("vllm:num_requests_waiting") <= 92
        assert 0 < busy.value("vllm:kv_cache_usage_perc") <= 1
        adapters = {"max_lora": "1", "running_lora_adapters": "doll", "waiting_lora_adapters": ""}
        page_when(served, lambda page: page.find("vllm:lora_requests_info", **adapters))
    after = page_when(served, is_idle)
    grown = growth_since(before, after)
    assert grown("vllm:request_success_total") == 100
    assert grown("vllm:request_success_total", finished_reason="abort") > 80
    unused = after.value("vllm:lora_requests_info", running_lora_adapters="", waiting_lora_adapters="")
    assert unused > busy.value("vllm:lora_requests_info")


def test_a_prompt_from_host_memory_is_counted(served):
    for token_id in range(30, 40):  # they outgrow the pool
        post(served, prompt=[token_id] * 490, max_tokens=1)
    before = page_when(served, is_idle)
    again = post(served, prompt=[30] * 490, max_tokens=1)
    assert again.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 480
    hits = "vllm:external_prefix_cache_hits_total"
    after = page_when(served, lambda page: page.value(hits) == before.value(hits) + 480)
    grown = growth_since(before, after)
    assert grown("vllm:external_prefix_cache_queries_total") >= 490
    assert after.value("vllm:kv_offload_store_bytes_total") > grown("vllm:kv_offload_load_bytes_total") > 0


def test_counters_outlive_an_engine_whose_requests_are_errors(served):
    # Eight prompts of 31 blocks each fit the pool, and soon outgrow it.
    prompts = [[token_id] * 490 for token_id in range(10, 26)]
    with open_request(served, prompt=prompts, max_tokens=500):
        before = page_when(served, lambda page: page.value("vllm:num_preemptions_total") > 0)
        (engine,) = served.engine_processes()
        engine.kill()
        page_when(served, lambda page: page.value("despina:engine_restarts_total") == 1)
    assert post(served, prompt="a", max_tokens=1).is_success
    grown = growth_since(before, page_when(served, is_idle))
    assert grown("vllm:request_success_total", finished_reason="error") > 0
    for family in before.families:
        for sample in family.samples:
            assert family.type == "gauge" or grown(sample.name, **sample.labels) >= 0, sample


def test_it_answers_during_a_drain(served):
    """Last, since it stops the server."""
    page_when(served, is_idle)
    with open_request(served, n=100):
        page_when(served, lambda page: page.value("vllm:num_requests_running") > 0)
        served.process.send_signal(signal.SIGTERM)
        wait_for(lambda: httpx.get(f"{served.url}/health").status_code == 503)
        assert post(served, prompt="a").status_code == 503
        made = scrape(served.port).value("vllm:generation_tokens_total")
        page = page_when(served, lambda page: page.value("vllm:generation_tokens_total") > made)
        assert page.value("http_requests_total", handler="/v1/completions", status="5xx", code="503") >= 1
    assert served.process.wait(120) == 0
