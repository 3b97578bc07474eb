"""One request must not harm another: grammars, decoders, many choices and clients that leave."""

import json
import re
import resource
import socket
import time
from contextlib import suppress

import psutil
import pytest
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests.support.cases import CASES, SQUARE
from tests.support.grammars import AMBIGUOUS, DEEP_GRAMMAR, DEEP_SCHEMA, doubling, slow_to_compile, words
from tests.support.media import file_of, picture
from tests.support.metrics import read_metrics
from tests.support.pdfs import nested_forms, slow_pdf
from tests.support.server import EVERY_OUTPUT, assert_responses_match, is_gone, running, text_of, wait_for
from tests.support.shared_servers import ROOMY_BATCH
from tests.support.web import Web

MODEL = "roomy"
ENDLESS = {"max_tokens": 90_000, "ignore_eos": True}


@pytest.fixture(scope="module", autouse=True)
def the_engine_outlives_it_all(server):
    (server.engine,) = server.engine_processes()
    yield
    assert read_metrics(server, MODEL)["despina:engine_restarts_total"] == 0
    assert not is_gone(server.engine)


def metric(server, name):
    return read_metrics(server, MODEL)[f"vllm:{name}"]


def fork_server_of(parent):
    (fork_server,) = running("despina.engine.system.fork_server", parent.children())
    return fork_server


def workers_of(parent):
    return {worker for worker in fork_server_of(parent).children() if not is_gone(worker)}


def busy_workers(parent, earlier):
    """The workers that have used some CPU time since `earlier`, which `cpu_times` gave."""
    return [
        worker for worker, seconds in cpu_times(parent).items() if seconds > earlier.get(worker, 0) + 0.15
    ]


def cpu_times(parent):
    times = {}
    for worker in workers_of(parent):
        with suppress(psutil.NoSuchProcess):
            times[worker] = worker.cpu_times().user
    return times


def structured(server, wanted, **sampling):
    sampling |= {"structured_outputs": wanted}
    return server.start(MODEL, text_input="the", sampling=sampling, exclude_input_in_output=True)


@pytest.fixture
def bystander(server, oracle):
    """A stream that runs through the test. It must go on, and a new request must be right."""
    call = server.start(MODEL, text_input="the", sampling=ENDLESS, stream=True, **EVERY_OUTPUT)
    call.next()
    yield call
    case = CASES["idefics3"][0]
    responses = server.ask_by("grpc", MODEL, case, max_tokens=8, ignore_eos=True)
    assert_responses_match(responses, oracle("idefics3").answer(case, 8))
    assert {response["finish_reason"] for response in [*call.so_far(), call.next()]} == {"None"}
    call.cancel()


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        (DEEP_SCHEMA, "cannot be compiled: it is nested too deeply"),
        (DEEP_GRAMMAR, "cannot be compiled: it is nested too deeply"),
        ({"json": '{"items":' * 9000 + "{}" + "}" * 9000}, "is not valid"),
        (slow_to_compile(0), r"cannot be compiled: it took over the limit of 2 s \(`max_grammar_seconds`\)"),
    ],
    ids=["references", "rules", "nested text", "slow"],
)
def test_a_grammar_that_is_too_much_is_refused_alone(server, bystander, wanted, message):
    other = structured(server, {"regex": "[a-z]{300}"}, max_tokens=400)
    with pytest.raises(InferenceServerException, match=message):
        structured(server, wanted).rest()
    assert re.fullmatch("[a-z]{300}", text_of(other.rest()))


def test_others_go_on_while_a_slow_grammar_computes_its_bitmasks(server):
    sampling = ENDLESS | {"structured_outputs": AMBIGUOUS}
    slow = server.start(MODEL, text_input="the", sampling=sampling, stream=True, **EVERY_OUTPUT)
    slow.next()
    other = server.start(MODEL, text_input="the", sampling=ENDLESS, stream=True, **EVERY_OUTPUT)
    other.next()
    num_slow = 0
    with pytest.raises(InferenceServerException, match=r"cannot be followed: .*max_grammar_seconds"):
        while True:
            num_slow += slow.next()["num_output_tokens"]
    num_other = sum(response["num_output_tokens"] for response in other.so_far())
    other.cancel()
    assert num_other > num_slow + 50  # in step with each other, they would be equal


def test_a_small_grammar_passes_large_ones_and_each_is_compiled_once(server):
    choices = [words(50_000, seed) for seed in range(3)]
    slow = [structured(server, slow_to_compile(seed)) for seed in range(1, 4)]
    wait_for(lambda: metric(server, "num_requests_waiting") >= 3, 30)
    large = [structured(server, {"choice": one}) for one in choices]
    wait_for(lambda: metric(server, "num_requests_waiting") >= 6, 30)
    assert text_of(structured(server, {"choice": ["yes", "no"]}).rest()) in ("yes", "no")
    assert all(call.is_drained for call in slow)  # they have had no response yet
    for call in slow:
        call.cancel()
    assert all(text_of(call.rest()) in one for call, one in zip(large, choices, strict=True))
    wait_for(lambda: metric(server, "num_requests_waiting") < 0.5, 30)
    time.sleep(1)
    before = workers_of(server.engine)
    for call in [structured(server, {"choice": ["left", "right"]}, n=3) for _ in range(4)]:
        call.rest(whole=True)
    structured(server, {"choice": choices[0]}).rest()
    wait_for(lambda: workers_of(server.engine) - before, 30)  # the spare that replaces the one taken
    time.sleep(0.3)
    assert len(workers_of(server.engine) - before) == 1


def test_a_killed_grammar_process_is_replaced(server):
    wanted = {"regex": "[0-9]{5}"}
    first = text_of(structured(server, wanted).rest())
    lost = server.engine.children(recursive=True)
    for process in lost:
        with suppress(psutil.NoSuchProcess):  # a worker ends with its fork server
            process.kill()
    wait_for(lambda: all(map(is_gone, lost)), 10)
    assert text_of(structured(server, wanted).rest()) == first


def test_one_token_does_not_wait_for_another_requests_choices(server):
    many = server.start(MODEL, text_input="the", sampling=ENDLESS | {"n": 128}, stream=True)
    wait_for(lambda: metric(server, "num_requests_running") == ROOMY_BATCH, 30)
    assert server.ask(MODEL, text_input="the rain", sampling={"max_tokens": 1})
    many.cancel()


def test_a_decoder_that_crashes_fails_its_request_alone(server, bystander):
    server.ask(MODEL, text_input="Why?", image=[SQUARE])
    stub = server.engine.parent()
    files = [file_of(Image.new("RGB", (4000, 4000), (shade, 0, 0)), "JPEG") for shade in range(0, 240, 10)]
    call = server.start(MODEL, text_input="Why?", image=files)
    while call.is_drained:
        for worker in workers_of(stub):
            with suppress(psutil.NoSuchProcess):
                if worker.status() == psutil.STATUS_RUNNING:
                    worker.kill()
        time.sleep(0.01)
    with pytest.raises(InferenceServerException, match=r"image \d+: .*its decoder crashed"):
        call.rest()


def test_a_small_pdf_that_needs_gigabytes_is_refused_and_its_memory_returned(server, bystander):
    stub = server.engine.parent()
    server.ask(MODEL, text_input="Why?", image=[SQUARE])
    for process in (fork_server_of(stub), *workers_of(stub)):  # in case the limit does not work
        cap = process.memory_info().vms + (2 << 30)
        process.rlimit(resource.RLIMIT_AS, (cap, cap))
    with pytest.raises(InferenceServerException, match=r"image 0: .*memory over .*`max_decode_bytes`"):
        server.ask(MODEL, text_input="Why?", image=[nested_forms(7)])
    assert all(worker.memory_info().rss < 128 << 20 for worker in workers_of(stub))
    assert server.ask(MODEL, text_input="Why?", image=[nested_forms(2)])


def test_slow_pdfs_stop_when_their_clients_leave(server):
    stub = server.engine.parent()
    earlier = cpu_times(stub)
    calls = [server.start(MODEL, text_input="Why?", image=[slow_pdf(5000)]) for _ in range(10)]
    wait_for(lambda: len(busy_workers(stub, earlier)) >= 2, 60)
    busy = busy_workers(stub, earlier)
    for call in calls:  # those in the queue too
        call.cancel()
    wait_for(lambda: all(map(is_gone, busy)), 30)
    assert server.ask(MODEL, text_input="Why?", image=[picture(40, 40, seed=29)])
    wait_for(lambda: not busy_workers(stub, earlier), 30)


def test_a_request_outlives_another_with_the_same_file(server):
    stub = server.engine.parent()
    earlier = cpu_times(stub)
    request = {"text_input": "Why?", "image": [slow_pdf(12)]}
    leaving = server.start(MODEL, **request)
    wait_for(lambda: busy_workers(stub, earlier), 60)
    staying = server.start(MODEL, **request)
    wait_for(lambda: len(busy_workers(stub, earlier)) == 2 or not leaving.is_drained, 60)
    leaving.cancel()
    assert staying.rest()


def test_a_compilation_stops_when_its_client_leaves(server):
    earlier = cpu_times(server.engine)
    call = structured(server, slow_to_compile(9))
    wait_for(lambda: busy_workers(server.engine, earlier), 60)
    (worker,) = busy_workers(server.engine, earlier)
    call.cancel()
    seconds = 0
    with suppress(psutil.NoSuchProcess):
        while not is_gone(worker):
            seconds = worker.cpu_times().user
            time.sleep(0.02)
    assert seconds < 1.3  # of the 2 that it is allowed


@pytest.mark.parametrize("keyword", ["allOf", "anyOf"])
def test_a_tool_whose_references_double_at_each_level_is_called(server, bystander, keyword):
    value = {"anyOf": [{"const": 7}, {"const": 8}]}
    schema = doubling(keyword, 40, value, lambda top: {"properties": {"a": top}, "required": ["a"]})
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    sampling = {"tools": tools, "tool_choice": tools[0], "n": 16, "max_tokens": 200, "temperature": 1}
    messages = json.dumps([{"role": "user", "content": "Go"}])
    (response,) = server.start(MODEL, messages=messages, sampling=sampling).rest(whole=True)
    calls = [json.loads(choice) for choice in response["tool_calls"]]
    assert len(calls) == 16
    assert all(json.loads(call["function"]["arguments"]) in ({"a": 7}, {"a": 8}) for (call,) in calls)


def test_a_call_whose_key_is_too_slow_to_match_fails_its_request_alone(server, bystander):
    patterns = {"^a{60}b$": {"const": 7}, "^(a|a)+$": False}
    schema = {"patternProperties": patterns, "additionalProperties": False, "minProperties": 1}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema | {"maxProperties": 1}}}]
    sampling = {"tools": tools, "tool_choice": tools[0], "max_tokens": 300}
    with pytest.raises(InferenceServerException, match="`patternProperties` took over"):
        server.ask(MODEL, messages=json.dumps([{"role": "user", "content": "Go"}]), sampling=sampling)


def test_a_cancelled_request_reads_no_further_item(server):
    with Web(SQUARE) as web:
        call = server.start(MODEL, text_input="Why?", image=[f"{web.url}/slow?0.3"] * 24)
        wait_for(lambda: web.num_connections, 30)
        call.cancel()
        wait_for(lambda: metric(server, "num_requests_waiting") < 0.5, 30)
        count = web.num_connections
        time.sleep(1)
        assert web.num_connections == count < 24


@pytest.mark.parametrize(("route", "stops"), [("generate_stream", True), ("generate", False)])
def test_triton_reports_a_dropped_http_connection_only_for_a_stream(server, route, stops):
    """docs/limits.md says so. If a later Triton also stops `generate`, this test and that page can change."""
    wait_for(lambda: metric(server, "num_requests_running") < 0.5, 30)
    time.sleep(0.3)
    count, before = 3000, read_metrics(server, MODEL)["vllm:generation_tokens_total"]
    body = json.dumps({"text_input": "the", "max_tokens": count, "ignore_eos": True, "stream": stops})
    with socket.create_connection(("127.0.0.1", server.ports[0])) as connection:
        head = f"POST /v2/models/{MODEL}/{route} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_for(lambda: read_metrics(server, MODEL)["vllm:generation_tokens_total"] > before, 30)
    time.sleep(0.6)
    wait_for(lambda: metric(server, "num_requests_running") < 0.5, 60)
    assert (read_metrics(server, MODEL)["vllm:generation_tokens_total"] - before < count) == stops


def test_ordinary_parameters_are_not_misread(server, oracle):
    def ask(**sampling):
        (response,) = server.ask(MODEL, text_input="the", sampling=sampling, **EVERY_OUTPUT)
        return response["text_output"], response["finish_reason"], response["num_output_tokens"]

    special = oracle("idefics3").tokenizer.convert_tokens_to_ids("<global-img>")
    assert ask(stop=["<global-img>"], logit_bias={special: 100}) == ("the", "stop", 1)
    assert ask(structured_outputs={"choice": ["z"]}, ignore_eos=True) == ("thez", "stop", 2)
    assert ask(top_p=0, temperature=5) == ask(stop=[""]) == ask()
    for inputs in (
        {"messages": json.dumps([{"role": "user", "content": "\ud83d"}])},
        {"embedding_request": '{"input": "\\ud83d"}'},
        {"text_input": "a", "sampling": {"stop": "\ud83d"}},
    ):
        with pytest.raises(InferenceServerException, match=r"\\ud83d is half of a surrogate pair"):
            server.ask(MODEL, **inputs)
