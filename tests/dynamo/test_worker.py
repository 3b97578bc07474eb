"""Tiny workers behind the real front end, with the library's `Engine` as the oracle."""

import base64
import json
import re
import signal
from contextlib import closing, suppress

import numpy as np
import openai
import psutil
import pytest
import torch
import transformers as hf
from prometheus_client.parser import text_string_to_metric_families

from despina import Engine
from tests.support.adapters import save_adapter
from tests.support.checkpoints import edited_copy, randomise, text_model
from tests.support.fleet import TIMEOUT, Fleet, Member
from tests.support.footage import video_of, video_part
from tests.support.media import picture, text_part, turn
from tests.support.tool_models import new_tokenizer, tool

CONTEXT = 8192
CHAT = [{"role": "user", "content": "Tell me a story."}]
TEXT_FLAGS = (
    "--served-model-name",
    "text",
    "alias",
    "--scheduling-policy=priority",
    "--tool-call-parser=hermes",
    "--reasoning-parser=qwen3",
    "--num-gpu-blocks-override=600",
    "--shutdown-timeout=0",
)
TEMPLATE_FLAG = "--chat-template={% for message in messages %}[{{ message.content }}]{% endfor %}"
SYSTEM_PORTS = (9100, 9101)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that has Qwen3's chat template, with the adapters `first` and `later` beside it."""
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    model, tokenizer = text_model(
        hf.LlamaConfig, lambda: new_tokenizer("qwen3"), max_position_embeddings=CONTEXT
    )
    randomise(model)
    model.generation_config.update(do_sample=True, temperature=0.6, top_k=20)
    model.save_pretrained(folder / "text")
    tokenizer.save_pretrained(folder / "text")
    for seed, name in enumerate(["first", "later"]):
        save_adapter(hf.AutoModelForCausalLM.from_pretrained(folder / "text"), folder / name, seed)
    return folder


@pytest.fixture(scope="module")
def vision_folder(tiny, folder):
    """Qwen2-VL, with the two parts of its published files from which the router counts an image's tokens."""
    source = tiny("qwen2_vl")
    image_id = json.loads((source / "config.json").read_text())["image_token_id"]
    copy = edited_copy(source, folder / "vision", "config.json", vision_token_id=image_id)
    options = json.loads((source / "processor_config.json").read_text())["image_processor"]
    options |= {"min_pixels": options["size"]["shortest_edge"], "max_pixels": options["size"]["longest_edge"]}
    (copy / "preprocessor_config.json").write_text(json.dumps(options))
    template = copy / "chat_template.jinja"
    video = "{% elif part['type'] == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    with_video = template.read_text().replace("{% else %}", video + "{% else %}")
    template.unlink()  # it may be a link to the source's
    template.write_text(with_video)
    return copy


@pytest.fixture(scope="module")
def engine(folder):
    with Engine(folder / "text", runtime_lora_dir=str(folder), num_gpu_blocks_override=600) as engine:
        for name in ("first", "later"):
            engine.load_lora_adapter(name, name)
        yield engine


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, folder, vision_folder, tiny):
    """Two workers of the model `text`, and one each with vision, only a window, and a recurrent state."""
    variables = {"DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": "0", "DYN_LORA_ENABLED": "true"}
    with Fleet(tmp_path_factory.mktemp("fleet"), **variables) as fleet:
        adapters = (f"--runtime-lora-dir={folder}", f"--lora-modules=first={folder}/first")
        fleet.text_workers = [
            fleet.start_worker(
                folder / "text",
                *TEXT_FLAGS,
                *adapters,
                DYN_SYSTEM_PORT=str(port),
                DYN_HEALTH_CHECK_ENABLED="true",
            )
            for port in SYSTEM_PORTS
        ]
        vision = fleet.start_worker(
            vision_folder, "--served-model-name=vision", "--num-gpu-blocks-override=99", "--namespace=vision"
        )
        fleet.window_worker = fleet.start_worker(
            tiny("mistral"),
            "--served-model-name=window",
            "--namespace=window",
            "--num-gpu-blocks-override=24",
            "--block-size=8",
            "--max-model-len=128",
            "--kv-offloading-size=0.01",
            TEMPLATE_FLAG,
        )
        fleet.hybrid_worker = fleet.start_worker(
            tiny("lfm2"),
            "--served-model-name=hybrid",
            "--namespace=hybrid",
            "--num-gpu-blocks-override=99",
            TEMPLATE_FLAG,
            DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS=str(2 * TIMEOUT),
        )
        fleet.wait_until_ready(*fleet.text_workers, vision, fleet.window_worker, fleet.hybrid_worker)
        names = {"text", "alias", "first", "vision", "window", "hybrid"}
        fleet.wait_for(lambda: names <= {*fleet.front_end.models()})
        for worker in fleet.text_workers:
            wait_until_served(fleet, worker)
        yield fleet


@pytest.fixture(scope="module")
def client(fleet):
    http = fleet.front_end.http
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", http_client=http, max_retries=0)


def wait_until_served(fleet, worker, model="text"):
    body = {"model": model, "prompt": "a", "max_tokens": 1, "nvext": {"backend_instance_id": worker.id}}
    fleet.wait_for(lambda: fleet.front_end.http.post("/v1/completions", json=body).is_success)


def chat(client, model="text", messages=CHAT, nvext=None, **parameters):
    nvext = {"extra_fields": ["completion_token_ids", "timing", "worker_id"]} | (nvext or {})
    return client.chat.completions.create(
        model=model, messages=messages, extra_body=parameters | {"nvext": nvext}
    )


def tokens_of(reply):
    return reply.nvext["completion_token_ids"]


def metric(fleet, name, port=SYSTEM_PORTS[0], **labels):
    families = text_string_to_metric_families(fleet.client(port).get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    (value,) = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
    return value


# Sampling.


@pytest.mark.parametrize(
    "parameters",
    [
        {"temperature": 0},
        {"seed": 1},  # with the checkpoint's temperature and top_k
        {"seed": 2, "temperature": 1.5, "top_p": 0.8, "top_k": 50, "min_p": 0.02},
        {"temperature": 0, "presence_penalty": 1.5, "frequency_penalty": 0.5, "repetition_penalty": 1.25},
        {"temperature": 0, "allowed_token_ids": [70, 71, 72]},
    ],
)
def test_sampling_equals_the_engines(client, engine, parameters):
    expected = engine.generate(messages=CHAT, max_tokens=40, **parameters)
    reply = chat(client, max_tokens=40, **parameters)
    assert tokens_of(reply) == expected.token_ids
    assert reply.choices[0].finish_reason == expected.finish_reason
    assert reply.usage.prompt_tokens == expected.num_input_tokens
    assert reply.usage.completion_tokens == len(expected.token_ids)


def test_every_choice_runs_to_its_own_end(fleet, engine):
    allowed = {"allowed_token_ids": [70, 71, 72, 73], "stop_token_ids": [70], "temperature": 2, "top_k": 100}
    expected = [engine.generate("Once", seed=5 + index, max_tokens=9, **allowed) for index in range(4)]
    reply = fleet.front_end.post(
        "/v1/completions", model="alias", prompt="Once", n=4, seed=5, max_tokens=9, **allowed
    )
    assert len({len(output.token_ids) for output in expected}) > 1
    assert [(choice["text"], choice["finish_reason"]) for choice in reply["choices"]] == [
        (output.text, output.finish_reason) for output in expected
    ]


def test_stop_conditions(client, engine):
    greedy = {"temperature": 0, "max_tokens": 30}
    stop_id = engine.generate(messages=CHAT, **greedy).token_ids[3]
    for extra in ({}, {"min_tokens": 8}):
        expected = engine.generate(messages=CHAT, stop_token_ids=[stop_id], **greedy, **extra)
        assert tokens_of(chat(client, stop_token_ids=[stop_id], **greedy, **extra)) == expected.token_ids

    only_the_end = {"allowed_token_ids": [new_tokenizer("qwen3").eos_token_id], **greedy}
    assert chat(client, **only_the_end).usage.completion_tokens == 1
    assert chat(client, ignore_eos=True, **only_the_end).usage.completion_tokens == 30

    letters = {
        "allowed_token_ids": list(range(70, 80)),
        "seed": 1,
        "temperature": 2,
        "top_k": 100,
        "max_tokens": 30,
    }
    text = engine.generate(messages=CHAT, **letters).text
    reply = chat(client, stop=text[10:14], **letters)
    assert reply.choices[0].message.content == text[: text.index(text[10:14])]
    assert reply.usage.prompt_tokens_details.cached_tokens >= 0


def test_a_missing_max_tokens_is_the_rest_of_the_context(client):
    reply = chat(client, "window", ignore_eos=True)
    assert reply.usage.prompt_tokens < 24  # by the template of its flag
    assert reply.usage.total_tokens == 128
    assert reply.choices[0].finish_reason == "length"


def test_the_log_names_the_start_token_that_the_front_end_leaves_out(fleet, tiny):
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny("mistral"))
    reply = fleet.front_end.post("/v1/completions", model="window", prompt="Once", max_tokens=1)
    assert reply["usage"]["prompt_tokens"] == len(tokenizer.encode("Once")) - 1
    assert f"adds {tokenizer.bos_token} to a text" in fleet.window_worker.log
    assert "to a text" not in fleet.text_workers[0].log


def test_logprobs(client, engine):
    expected = engine.generate(messages=CHAT, seed=3, max_tokens=6, logprobs=3, prompt_logprobs=1)
    nvext = {"extra_fields": ["prompt_logprobs"]}
    reply = chat(client, seed=3, max_tokens=6, logprobs=True, top_logprobs=3, prompt_logprobs=1, nvext=nvext)
    entries = reply.choices[0].logprobs.content
    for entry, token_id, ranked in zip(entries, expected.token_ids, expected.logprobs, strict=True):
        assert entry.logprob == pytest.approx(ranked[token_id].logprob)
        likeliest = sorted((one.logprob for one in ranked.values() if one.rank <= 3), reverse=True)
        assert [one.logprob for one in entry.top_logprobs[:3]] == pytest.approx(likeliest)
    scores = reply.nvext["prompt_logprobs"]
    assert scores[0] is None
    for position, ranked in zip(scores[1:], expected.prompt_logprobs[1:], strict=True):
        sent = {int(token_id): entry["logprob"] for token_id, entry in position.items()}
        assert sent == pytest.approx({token_id: entry.logprob for token_id, entry in ranked.items()})


@pytest.mark.parametrize("n", [1, 2])
def test_a_completion_of_many_chunks_has_its_prompts_logprobs(fleet, engine, n):
    expected = engine.generate("Once upon", max_tokens=1, prompt_logprobs=0).prompt_logprobs
    asked = {"prompt_logprobs": 0, "nvext": {"extra_fields": ["prompt_logprobs"]}}
    reply = fleet.front_end.post(
        "/v1/completions", model="text", prompt="Once upon", n=n, max_tokens=200, ignore_eos=True, **asked
    )
    for position, ranked in zip(reply["nvext"]["prompt_logprobs"][1:], expected[1:], strict=True):
        ((token_id, entry),) = ranked.items()
        assert position[str(token_id)]["logprob"] == pytest.approx(entry.logprob)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"bad_words_token_ids": [[3]]}, "`extra_args.sampling_options.bad_words_token_ids`"),
        ({"guided_regex": "a", "guided_decoding_backend": "outlines"}, "`guided_decoding_backend`"),
        ({"guided_regex": "("}, "`structured_outputs` is not valid"),
        ({"nvext": {"extra_fields": ["routed_experts"]}}, "`routed_experts`"),
        ({"allowed_token_ids": [70] * 400_000}, "`max_parameter_bytes`"),
        ({"stop_token_ids": [9999]}, "outside the vocabulary"),
        ({"model": "window", "nvext": {"agent_hints": {"priority": 1}}}, "--scheduling-policy priority"),
        ({"model": "window", "messages": [{"role": "user", "content": "xy" * 200}]}, "too long"),
    ],
)
def test_a_refusal_names_its_cause(client, parameters, cause):
    with pytest.raises(openai.BadRequestError, match=re.escape(cause)):
        chat(client, max_tokens=1, **parameters)


# Grammars and parsers.

NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}, "temperature": 0, "max_tokens": 200}
SCHEMA = {"properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("json", SCHEMA),
        ("regex", "[a-f]{9}"),
        ("choice", ["yes", "no"]),
        ("grammar", 'root ::= "a" [0-9] "b"'),
    ],
)
def test_guided_decoding(client, engine, kind, value):
    expected = engine.generate(messages=CHAT, structured_outputs={kind: value}, **NO_THOUGHT)
    reply = chat(client, **{f"guided_{kind}": value}, **NO_THOUGHT)
    assert reply.choices[0].message.content == expected.text
    assert reply.choices[0].finish_reason == "stop"


def test_a_required_call_follows_its_structural_tag(client):
    tools = [tool("pick", ["colour"], colour={"enum": ["red", "blue"]})]
    tools[0]["function"]["parameters"]["additionalProperties"] = False
    reply = chat(client, tools=tools, tool_choice="required", parallel_tool_calls=False, **NO_THOUGHT)
    (call,) = reply.choices[0].message.tool_calls
    assert call.function.name == "pick"
    assert json.loads(call.function.arguments) in ({"colour": "red"}, {"colour": "blue"})


def test_a_thought_comes_before_the_grammar_and_keeps_to_its_budget(client, engine):
    options = {"chat_template_kwargs": {"enable_thinking": True}, "temperature": 0, "max_tokens": 20}
    num_thoughts = 0
    for digit in range(10):  # the model finds a thought likelier than some of these
        schema = {"const": digit}
        expected = engine.generate(
            messages=CHAT,
            structured_outputs={"json": schema},
            separate_reasoning=True,
            thinking_token_budget=3,
            **options,
        )
        form = {"type": "json_schema", "json_schema": {"name": "digit", "schema": schema}}
        reply = chat(client, response_format=form, nvext={"max_thinking_tokens": 3}, **options)
        assert tokens_of(reply) == expected.token_ids
        assert reply.choices[0].message.content.strip() == str(digit)
        num_thoughts += bool(getattr(reply.choices[0].message, "reasoning_content", None))
    assert num_thoughts > 0


# Routing.


def expected_hits(fleet, client, **request):
    """Repeat a request until the router expects a hit. Return that share of the prompt, and the reply."""

    def reply_with_hit():
        reply = chat(client, max_tokens=1, **request)
        return reply if reply.nvext["timing"].get("kv_hit_rate") else None

    reply = fleet.wait_for(reply_with_hit)
    return reply.nvext["timing"]["kv_hit_rate"], reply


def assert_only_repeats_hit(fleet, client, variants, **shared):
    """Each of `variants` must be new to the router and to the worker, and then known to both."""
    for variant in variants:
        first = chat(client, max_tokens=1, **shared, **variant)
        assert not first.nvext["timing"].get("kv_hit_rate"), variant
        assert first.usage.prompt_tokens_details.cached_tokens == 0
        hit_rate, again = expected_hits(fleet, client, **shared, **variant)
        assert hit_rate > 0.7, variant
        assert again.usage.prompt_tokens_details.cached_tokens > 0.7 * again.usage.prompt_tokens


def test_the_router_tells_salts_and_adapters_apart(fleet, client):
    messages = [{"role": "system", "content": "One prompt for every tenant. " * 6}, *CHAT]
    variants = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"model": "first"}]
    variants.append({"model": "first", "cache_salt": "a"})
    assert_only_repeats_hit(fleet, client, variants, messages=messages)


def test_the_router_follows_a_window_and_host_memory(fleet, client):
    chats = [{"messages": [{"role": "user", "content": f"{number} and so on." * 8}]} for number in range(4)]
    assert_only_repeats_hit(fleet, client, chats, model="window")
    # The pool holds two of them.
    reply = chat(client, "window", max_tokens=1, **chats[0])
    assert reply.nvext["timing"]["kv_hit_rate"] > 0
    assert reply.usage.prompt_tokens_details.cached_tokens > 0


def test_the_router_follows_a_model_with_a_recurrent_state(fleet, client):
    chats = [{"messages": [{"role": "user", "content": f"{number} and so on." * 20}]} for number in range(2)]
    assert_only_repeats_hit(fleet, client, chats, model="hybrid")


def test_responses_keep_tenants_apart(client):
    def num_cached(**tenant):
        text = "One question for every tenant. " * 4
        reply = client.responses.create(model="hybrid", input=text, max_output_tokens=16, **tenant)
        return reply.usage.input_tokens_details.cached_tokens

    for tenant in (
        {},
        {"extra_headers": {"x-tenant-id": "a"}},
        {"extra_body": {"nvext": {"cache_salt": "b"}}},
    ):
        assert num_cached(**tenant) == 0
        assert num_cached(**tenant) > 0


def with_image(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it? " * 8}]
    return [{"role": "user", "content": parts}]


def data_url(seed):
    return "data:image/png;base64," + base64.b64encode(picture(64, 48, seed)).decode()


def test_images_and_video(fleet, client, vision_folder):
    chats = [{"messages": with_image(data_url(seed))} for seed in range(2)]
    assert_only_repeats_hit(fleet, client, chats, model="vision")
    video = video_of([np.full((32, 48, 3), 20 * index, np.uint8) for index in range(10)])
    chats.append({"messages": [turn("user", text_part("What is"), video_part(video), text_part("here?"))]})
    greedy = {"temperature": 0, "max_tokens": 12}
    with Engine(vision_folder, num_gpu_blocks_override=99) as engine:
        expected = [engine.generate(**request, **greedy) for request in chats]
    assert expected[0].token_ids != expected[1].token_ids
    for request, output in zip(chats, expected, strict=True):
        reply = chat(client, "vision", **request, **greedy)
        assert tokens_of(reply) == output.token_ids
        assert reply.usage.prompt_tokens == output.num_input_tokens


# Adapters.


def test_adapters_come_and_go(fleet, client, engine, folder):
    greedy = {"temperature": 0, "max_tokens": 12}
    system = fleet.client(SYSTEM_PORTS[0])
    outside = system.post(
        "/v1/loras", json={"lora_name": "later", "source": {"uri": f"file://{folder.parent}"}}
    )
    assert "outside `runtime_lora_dir`" in outside.text
    for _ in range(2):
        loaded = system.post(
            "/v1/loras", json={"lora_name": "later", "source": {"uri": f"file://{folder}/later"}}
        )
        assert loaded.json()["status"] == "success"
    assert system.get("/v1/loras").json()["count"] == 2
    wait_until_served(fleet, fleet.text_workers[0], "later")

    answers = {name: tokens_of(chat(client, name, **greedy)) for name in ("text", "first", "later")}
    assert len(set(map(tuple, answers.values()))) == 3
    for name in ("first", "later"):
        assert answers[name] == engine.generate(messages=CHAT, lora_name=name, **greedy).token_ids

    assert system.delete("/v1/loras/later").json()["status"] == "success"
    fleet.wait_for(lambda: "later" not in fleet.front_end.models())
    assert {"text", "first"} <= set(fleet.front_end.models())


# Operation. These come last, since they disturb the workers.


def long_stream(fleet, worker=None, **parameters):
    nvext = {"extra_fields": ["completion_token_ids", "worker_id"]}
    if worker:
        nvext["backend_instance_id"] = worker.id
    options = {"ignore_eos": True, "stream_options": {"include_usage": True}, "nvext": nvext}
    return fleet.front_end.stream(
        "/v1/chat/completions", model="text", messages=CHAT, **options, **parameters
    )


def test_a_client_that_leaves_frees_the_engine(fleet):
    aborts = {"name": "vllm:request_success_total", "finished_reason": "abort"}
    num_aborts = metric(fleet, **aborts)
    stream = long_stream(fleet, fleet.text_workers[0])
    next(stream)
    stream.close()
    fleet.wait_for(lambda: metric(fleet, **aborts) == num_aborts + 1)
    fleet.wait_for(lambda: metric(fleet, "vllm:kv_cache_usage_perc") == 0)


def test_the_health_check_passes(fleet):
    fleet.wait_for(lambda: fleet.client(SYSTEM_PORTS[1]).get("/health").is_success)


def test_a_second_ctrl_c_cuts_the_drain_short(fleet):
    worker = fleet.hybrid_worker
    worker.is_meant_to_run = False
    worker.process.send_signal(signal.SIGINT)
    fleet.wait_for(lambda: "Draining" in worker.log)
    worker.process.send_signal(signal.SIGINT)
    assert worker.process.wait(TIMEOUT / 2) == 0


def disturbed_answer(fleet, engine, disturb):
    """Call `disturb` with the worker of an open stream. The answer must not change. Return that worker."""
    parameters = {"seed": 4, "temperature": 1, "frequency_penalty": 0.5, "max_tokens": 4000}
    expected = engine.generate(messages=CHAT, ignore_eos=True, **parameters)
    stream = long_stream(fleet, **parameters)
    chunks = [next(stream)]
    while "worker_id" not in chunks[-1].get("nvext", {}):
        chunks.append(next(stream))
    worker_id = chunks[-1]["nvext"]["worker_id"]["decode_worker_id"]
    (worker,) = [worker for worker in fleet.text_workers if worker.id == worker_id]
    (other,) = [other for other in fleet.text_workers if other is not worker]
    disturb(worker)
    chunks += stream

    extensions = [chunk.get("nvext", {}) for chunk in chunks]
    assert [
        token for one in extensions for token in one.get("completion_token_ids", [])
    ] == expected.token_ids
    assert chunks[-1]["usage"]["prompt_tokens"] == expected.num_input_tokens
    assert chunks[-1]["id"].removeprefix("chatcmpl-") in other.log
    return worker


def kill_engine(worker):
    for child in psutil.Process(worker.process.pid).children():
        with suppress(psutil.NoSuchProcess):
            child.kill()


def test_an_answer_outlives_its_engine_whose_blocks_the_router_forgets(fleet, client, engine):
    def request_for(worker):
        messages = [{"role": "system", "content": f"{worker.id} loses this in a restart. " * 4}, *CHAT]
        return {"messages": messages, "nvext": {"backend_instance_id": worker.id}}

    for worker in fleet.text_workers:
        expected_hits(fleet, client, **request_for(worker), cache_salt="restart")
    worker = disturbed_answer(fleet, engine, kill_engine)
    wait_until_served(fleet, worker)
    reply = chat(client, max_tokens=1, **request_for(worker), cache_salt="restart")
    assert not reply.nvext["timing"].get("kv_hit_rate")


def test_an_answer_that_outlasts_the_drain_moves_on(fleet, engine):
    worker = disturbed_answer(fleet, engine, Member.terminate)
    assert worker.process.wait(TIMEOUT) == 0


def test_another_router_hears_of_the_load(fleet):
    front_end = fleet.add_front_end("--router-mode=kv", "--active-decode-blocks-threshold=0.01")

    def ask():
        return front_end.http.post("/v1/completions", json={"model": "text", "prompt": "a", "max_tokens": 1})

    def is_turned_away_during_a_stream():
        with closing(long_stream(fleet)) as stream:
            return any(ask().status_code in (503, 529) for _ in stream)

    fleet.wait_for(lambda: "text" in front_end.models() and ask().is_success)
    fleet.wait_for(is_turned_away_during_a_stream)
    fleet.wait_for(lambda: ask().is_success)


def test_a_worker_ends_when_its_engine_is_lost_for_good(fleet):
    (worker,) = [worker for worker in fleet.text_workers if worker.is_meant_to_run]
    worker.is_meant_to_run = False

    def has_ended():
        with suppress(psutil.NoSuchProcess):
            kill_engine(worker)
        return worker.process.poll() is not None

    fleet.wait_for(has_ended)
    assert worker.process.returncode == 1
    assert "despina: the engine has stopped for good" in worker.log
