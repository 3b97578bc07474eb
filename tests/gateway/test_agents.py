"""What users of `vllm serve` do, against `despina serve MODEL` with SmolLM2: agents and scoring."""

import json
import subprocess
from contextlib import suppress
from importlib import metadata

import httpx
import openai
import pydantic
import pytest
import torch
from openai.types.responses import Response

from despina import Engine
from tests.engine.inputs.test_vllm_params import GUIDED, STRUCTURED
from tests.support.clients import run_client
from tests.support.harness import SMALL
from tests.support.real_models import SMOLLM2
from tests.support.server import DESPINA, Call, free_ports, wait_for
from tests.support.tool_models import tool, typed

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says `openai` of /v1/completions

WEATHER = tool("get_weather", ["city"], city=typed("string", enum=["Paris", "Rome"]))
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
RESULT = "It is sunny and 21 degrees in Paris."


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    (port, grpc_port), log = free_ports(2), tmp_path_factory.mktemp("agents") / "log"
    command = [DESPINA, "serve", SMOLLM2, "--port", port, "--grpc-port", grpc_port, "--dtype", "float32"]
    with log.open("w") as file, subprocess.Popen([*map(str, command)], stdout=file, stderr=file) as process:

        def is_healthy():
            assert process.poll() is None, log.read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/health").is_success

        try:
            wait_for(is_healthy)
            yield f"http://127.0.0.1:{port}", f"127.0.0.1:{grpc_port}"
        finally:
            process.terminate()
    assert process.returncode == 0 and "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def client(served):
    with openai.OpenAI(base_url=f"{served[0]}/v1", api_key="unused", max_retries=0) as client:
        yield client


def chat(client, streams, messages, **options):
    options = {"model": SMOLLM2, "messages": messages, "tools": [WEATHER], "max_tokens": 60} | options
    if not streams:
        return client.chat.completions.create(**options)
    with client.chat.completions.stream(**options) as stream:
        return stream.get_final_completion()


@pytest.mark.parametrize("streams", [False, True])
def test_a_whole_loop_with_openais_client(client, streams):
    (choice,) = chat(client, streams, QUESTION, tool_choice="required").choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"} and not choice.message.content
    messages = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    reply = chat(client, streams, messages, tool_choice="none")
    assert "21" in reply.choices[0].message.content and not reply.choices[0].message.tool_calls


def test_a_cut_off_call_has_the_start_of_its_arguments(client):
    whole = chat(client, False, QUESTION, tool_choice=WEATHER)
    limit = whole.usage.completion_tokens - 11  # before the arguments end
    (choice,) = chat(client, False, QUESTION, tool_choice=WEATHER, max_tokens=limit).choices
    (call,) = choice.message.tool_calls
    arguments = whole.choices[0].message.tool_calls[0].function.arguments
    assert (choice.finish_reason, choice.message.content) == ("length", None)
    assert arguments.startswith(call.function.arguments) and call.function.arguments != arguments


def test_tools_through_triton(served):
    parameters = {"tools": [WEATHER], "tool_choice": WEATHER, "n": 2, "seed": 0}
    inputs = {"messages": json.dumps(QUESTION), "sampling_parameters": json.dumps(parameters)}
    (reply,) = Call(served[1], "SmolLM2-135M-Instruct", inputs | {"return_finish_reason": True}).rest(
        whole=True
    )
    calls = [call for choice in reply["tool_calls"] for call in json.loads(choice)]
    assert reply["finish_reason"] == ["tool_calls"] * 2 and reply["text_output"] == reply["reasoning"] == [
        "",
        "",
    ]
    assert [call["function"]["name"] for call in calls] == ["get_weather"] * 2 and calls[0]["id"] != calls[1][
        "id"
    ]


def test_tools_through_the_library():
    with Engine(SMOLLM2, **SMALL) as engine:
        (call,) = engine.generate(messages=QUESTION, tools=[WEATHER], tool_choice="required").tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})


def test_the_requests_of_nvidias_front_end(served):
    defaults = {"frequency_penalty": 0, "logprobs": False, "n": 1, "best_of": 1, "top_p": 1}
    # `top_p` turns sampling on. The longest text of this schema has 32 blanks on each side of the 7.
    defaults["max_tokens"] = len("[7]") + 2 * 32
    for extra in ({"guided_decoding": GUIDED}, {"structured_outputs": STRUCTURED}):
        parameters = defaults | {
            key: json.dumps(one | {"json": '{"const": [7]}'}) for key, one in extra.items()
        }
        inputs = {
            "text_input": "Hi",
            "sampling_parameters": json.dumps(parameters),
            "exclude_input_in_output": True,
        }
        (reply,) = Call(served[1], "SmolLM2-135M-Instruct", inputs).rest()
        assert json.loads(reply["text_output"]) == [7]


AGENT = """
import json, sys
from typing import Literal
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.tools import Tool

class Report(BaseModel):
    sky: Literal["sunny", "rainy"]

def get_weather(city: Literal["Paris", "Rome"]) -> str:
    '''Get the weather in a city.'''
    asked.append(city)
    return "It is sunny."

async def only_once(context, definition):
    return None if asked else definition

found = []
for kind in (OpenAIChatModel, OpenAIResponsesModel):
    asked = []
    model = kind(sys.argv[2], provider=OpenAIProvider(base_url=sys.argv[1], api_key="unused"))
    tools = [Tool(get_weather, prepare=only_once)]
    agent = Agent(model, output_type=Report, tools=tools, model_settings={"max_tokens": 80})
    result = agent.run_sync("Use get_weather: what is the weather in Paris?")
    found.append([asked, result.output.sky])
print(json.dumps(found))
"""


def test_a_whole_loop_with_pydantic_ai(served):
    assert run_client(AGENT, f"{served[0]}/v1", SMOLLM2) == [[["Paris"], "sunny"]] * 2


@pytest.mark.parametrize("streams", [False, True])
def test_a_whole_loop_by_responses(client, streams):
    def respond(given, **options):
        options = {"model": SMOLLM2, "input": given, "max_output_tokens": 60} | options
        options["tools"] = [{"type": "function", **WEATHER["function"], "strict": False}]
        if not streams:
            return Response.model_validate_json(client.responses.with_raw_response.create(**options).text)
        with client.responses.stream(**options) as stream:
            numbers = [event.sequence_number for event in stream]
            assert numbers == list(range(len(numbers)))
            return stream.get_final_response()

    first = respond(QUESTION, tool_choice={"type": "function", "name": "get_weather"})
    (call,) = first.output
    assert (first.status, call.name, json.loads(call.arguments)) == (
        "completed",
        "get_weather",
        {"city": "Paris"},
    )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = respond([*QUESTION, call.to_dict(), result], tool_choice="none")
    assert "21" in second.output_text and second.usage.output_tokens > 5


def test_responses_with_a_schema_a_limit_and_mistakes(client):
    class Capital(pydantic.BaseModel):
        city: str

    options = {"model": SMOLLM2, "input": "What is the capital of France?", "instructions": "Answer in JSON."}
    assert client.responses.parse(text_format=Capital, **options).output_parsed.city == "Paris"
    cut = client.responses.create(max_output_tokens=2, **options)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert cut.usage.input_tokens_details.cached_tokens >= 16
    for mistake, words in [
        ({"previous_response_id": "resp_1"}, "'resp_1' was not found"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "forces 'web_search'"),
        ({"input": [{"type": "compaction"}]}, r"`input\[0\]`: the type `compaction`"),
        ({"temperature": -1, "stream": True}, "`temperature` cannot be"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            client.responses.create(**options | mistake)


def test_echo_scores_a_prompt_also_when_it_is_cached(client, oracle):
    model, tokenizer = oracle(SMOLLM2).model, oracle(SMOLLM2).tokenizer
    token_ids = tokenizer.encode(text := "The cat 猫 sat on the mat, and then it sat on the hat. " * 2)
    with torch.no_grad():
        logprobs = model(torch.tensor([token_ids])).logits[0].log_softmax(dim=-1)
    expected = logprobs[range(len(token_ids) - 1), token_ids[1:]].tolist()
    usages = [client.completions.create(model=SMOLLM2, prompt=text, max_tokens=1).usage for _ in range(2)]
    assert [one.prompt_tokens_details.cached_tokens for one in usages] == [0, (len(token_ids) - 1) // 16 * 16]
    options = {"model": SMOLLM2, "echo": True, "logprobs": 1}
    reply = client.completions.create(prompt=[text, token_ids], max_tokens=0, n=2, **options)
    assert reply.usage.completion_tokens == 0 and len(reply.choices) == 4
    for choice in reply.choices:
        first, *scores = choice.logprobs.token_logprobs
        assert (choice.text, first, choice.logprobs.tokens[0]) == (text, None, "The")
        assert scores == pytest.approx(expected, abs=1e-3) and choice.logprobs.text_offset[:3] == [0, 3, 7]
    chunks = client.completions.create(prompt=token_ids, max_tokens=2, stream=True, **options)
    assert sum(len(chunk.choices[0].logprobs.tokens) for chunk in chunks) == len(token_ids) + 2
    (choice,) = client.completions.create(
        model=SMOLLM2, prompt=text, extra_body={"prompt_logprobs": 0}
    ).choices
    scores = [
        step[str(id_)]["logprob"] for step, id_ in zip(choice.prompt_logprobs[1:], token_ids[1:], strict=True)
    ]
    assert scores == pytest.approx(expected, abs=1e-3)


QUIZ = [
    ("The capital of France is", ["Paris", "Rome", "a large fish"]),
    ("Water freezes at", ["zero degrees", "noon", "100 °C"]),
    ("Seven times six is", ["42", "13", "76"]),
    ("The largest moon of Neptune is", ["Triton", "Titan", "Despina"]),
    ("A group of crows is a", ["murder", "flock", "school"]),
]
EVALUATE = """
import json, sys
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

url, name, file = sys.argv[1:]
task = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": {"data_files": file}, "test_split": "train"}
task |= {"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_choice": "choices"}
task |= {"doc_to_target": 0, "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
found = []
for kind, arguments in (
    ("local-completions", {"model": name, "base_url": url}),
    ("hf", {"pretrained": name, "dtype": "float32", "device": "cpu"}),
):
    run = simple_evaluate(kind, arguments, [dict(task)], task_manager=TaskManager(include_defaults=False))
    scores = [float(one[0]) for sample in run["samples"]["quiz"] for one in sample["filtered_resps"]]
    found.append([run["results"]["quiz"]["acc,none"], run["results"]["quiz"]["acc_norm,none"], *scores])
print(json.dumps(found))
"""


def test_lm_evaluation_harness_gets_the_scores_of_its_own_back_end(served, tmp_path):
    rows = (json.dumps({"question": question, "choices": choices}) for question, choices in QUIZ)
    (file := tmp_path / "quiz.jsonl").write_text("\n".join(rows))
    variables = {"HF_DATASETS_CACHE": str(tmp_path), "HF_DATASETS_OFFLINE": "1"}
    ours, theirs = run_client(EVALUATE, f"{served[0]}/v1/completions", SMOLLM2, file, **variables)
    assert len(ours) == 17 and ours == pytest.approx(theirs, abs=5e-4)


def test_the_tokenizer_and_the_servers_other_routes(served, client, oracle):
    tokenizer, text = oracle(SMOLLM2).tokenizer, "Héllo<|im_end|> 猫"
    with httpx.Client(base_url=served[0]) as http:
        reply = http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
        assert (reply["tokens"], reply["token_strs"]) == (tokenizer.encode(text), tokenizer.tokenize(text))
        assert http.post("/detokenize", json={"model": SMOLLM2, "tokens": reply["tokens"]}).json() == {
            "prompt": text
        }
        expected = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
        assert http.post("/tokenize", json={"messages": QUESTION}).json()["tokens"] == expected
        info = http.get("/tokenizer_info").json()
        assert (info["eos_token"], info["chat_template"]) == (tokenizer.eos_token, tokenizer.chat_template)
        assert http.get("/version").json() == {"version": metadata.version("despina")}
        for route, body in (
            ("/detokenize", {"tokens": [10**9]}),
            ("/tokenize", {"prompt": 5}),
            ("/tokenize", {}),
        ):
            assert http.post(route, json=body).status_code == 400
    assert client.models.list().data[0].id == client.models.retrieve(SMOLLM2).id == SMOLLM2
