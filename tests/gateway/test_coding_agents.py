"""Codex CLI, Anthropic's SDK and LiteLLM, as real programs, against a tiny model that is made to call."""

import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.gateway.test_reasoning import TOKENIZER
from tests.support.clients import CODEX, run_isolated_client
from tests.support.harness import SMALL
from tests.support.isolation import run_isolated
from tests.support.server import TIMEOUT
from tests.support.shared_servers import API_KEYS, save_reasoning_model

# Under this name, Codex offers `apply_patch` as a custom tool. Under any other, it offers a namespace.
KNOWN_TO_CODEX = "gpt-5.5"
CODEX_SETTINGS = """
model_provider = "despina"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", metrics_exporter = "none", trace_exporter = "none" }}

[model_providers.despina]
name = "Despina"
base_url = "http://127.0.0.1:{port}/v1"
env_key = "DESPINA_API_KEY"
request_max_retries = 0
stream_max_retries = 0
"""


def liking(*texts):
    """A bias with which the model writes the first of the tokens `texts` that it may."""
    return {TOKENIZER.encode(text)[0]: 100 - 10 * at for at, text in enumerate(texts)}


def without_thought(*texts):
    return {"logit_bias": liking("</think>", *texts)}


SAYS_DONE = {
    "structured_outputs": {"choice": ["Done"]},
    "logit_bias": liking("</think>", TOKENIZER.eos_token, "D"),
}


@pytest.fixture(scope="module")
def long_model(server, tiny, tmp_path_factory):
    """A model for Codex's prompt, of which nearly each byte is a token here."""
    checkpoint = save_reasoning_model(tmp_path_factory.mktemp("long"), tiny, context_length=65_536)
    settings = SMALL | {"num_gpu_blocks_override": 4096, "served_model_name": KNOWN_TO_CODEX}
    with server.serving("long", checkpoint, settings) as name:
        yield name


@contextmanager
def steering_relay(server, steer):
    """Pass on Codex's requests, with what `steer` adds to make random weights act. Yield what passed."""
    exchanges = []

    class Relay(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            body = sent | steer(sent, is_first=not exchanges)
            headers = {"Authorization": self.headers["Authorization"]}
            reply = httpx.post(server.gateway_url + self.path, json=body, headers=headers, timeout=TIMEOUT)
            exchanges.append((sent, reply.text))
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(reply.content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield relay.server_port, exchanges
        finally:
            relay.shutdown()


def run_codex(server, model, folder, steer, script='"$@" "Do it."'):
    """Run a shell script, whose arguments start Codex, in `folder`/work. Return its events and exchanges."""
    for name in ("home", "tmp", "work"):
        (folder / name).mkdir()
    variables = {"CODEX_HOME": folder / "home", "HOME": folder / "home", "TMPDIR": folder / "tmp"}
    variables |= {"PATH": os.environ["PATH"], "DESPINA_API_KEY": API_KEYS[0]}
    options = ["--json", "--skip-git-repo-check", "--sandbox", "workspace-write", "--model", model]
    with steering_relay(server, steer) as (port, exchanges):
        (folder / "home/config.toml").write_text(CODEX_SETTINGS.format(port=port))
        command = ["sh", "-c", script, "sh", CODEX, "exec", *options]
        output = run_isolated(command, port, variables, folder / "work")
    return [json.loads(line) for line in output.splitlines()], exchanges


def codex_turn(server, model, folder, steer):
    """Run one turn. Return Codex's finished items, its last request and its usage."""
    events, exchanges = run_codex(server, model, folder, steer)
    assert events[-1]["type"] == "turn.completed" and len(exchanges) == 2, events
    items = {event["item"]["type"]: event["item"] for event in events if event["type"] == "item.completed"}
    assert items["agent_message"]["text"] == "Done"
    return items, exchanges[-1][0], events[-1]["usage"]


def test_codex_runs_a_command_and_sends_its_output(server, long_model, tmp_path):
    def steer(sent, is_first):
        (command,) = [tool for tool in sent["tools"] if tool.get("name") == "exec_command"]
        command["parameters"]["properties"] = {"cmd": {"type": "string", "const": "echo $((6 * 7))"}}
        choice = {"type": "function", "name": "exec_command"}
        return without_thought() | {"tool_choice": choice} if is_first else SAYS_DONE

    items, request, usage = codex_turn(server, long_model, tmp_path, steer)
    call, result = request["input"][-2:]
    assert {"function", "namespace", "web_search"} <= {tool["type"] for tool in request["tools"]}
    assert (call["name"], call["call_id"]) == ("exec_command", result["call_id"])
    assert result["output"].endswith("42\n") and items["command_execution"]["exit_code"] == 0
    assert usage["cached_input_tokens"] > 10_000


def test_codex_applies_a_patch_that_its_grammar_has_held(server, long_model, tmp_path):
    def steer(sent, is_first):
        forcing = {"tool_choice": {"type": "custom", "name": "apply_patch"}, "max_output_tokens": 300}
        return without_thought("\n", "E", "A", "*") | forcing if is_first else SAYS_DONE

    items, request, _ = codex_turn(server, KNOWN_TO_CODEX, tmp_path, steer)
    call, result = request["input"][-2:]
    assert (call["type"], result["type"]) == ("custom_tool_call", "custom_tool_call_output")
    assert call["input"].startswith("*** Begin Patch\n*** Add File: ")
    assert items["file_change"]["status"] == "completed" and len(list((tmp_path / "work").iterdir())) == 1


def test_codex_compacts_after_an_overflow(server, tmp_path):
    def steer(sent, is_first):
        """Codex's own prompt overflows `tiny`. The later requests are answered as if they were short."""
        return {} if is_first else SAYS_DONE | {"input": "Why?", "instructions": None, "tools": []}

    script = '"$@" "Do it."; "$@" resume --last "Go on."'
    events, exchanges = run_codex(server, "tiny", tmp_path, steer, script)
    failed, completed = [event for event in events if event["type"] in ("turn.failed", "turn.completed")]
    assert "ran out of room" in failed["error"]["message"] and completed["type"] == "turn.completed"
    _, (compaction, _), _ = exchanges
    assert "summary" in json.dumps(compaction["input"][-1])


ANTHROPIC = """
import json, sys
import anthropic, pydantic
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

url, key, calling, answering = sys.argv[1], sys.argv[2], *map(json.loads, sys.argv[3:])
client = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
schema = {"type": "object", "properties": {"city": {"enum": ["São Paulo"]}}, "required": ["city"]}
hosted = {"type": "web_search_20250305", "name": "web_search"}
common = {
    "model": "tiny",
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "tools": [{"name": "weather", "input_schema": schema}, hosted],
    "thinking": {"type": "enabled", "budget_tokens": 1024},
}

def whole(**options):
    reply = client.messages.with_raw_response.create(**options)
    Message.model_validate_json(reply.http_response.read(), strict=True, extra="forbid")
    return reply.parse()

def streamed(**options):
    with client.messages.with_streaming_response.create(stream=True, **options) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: "):
                EVENT.validate_json(line.removeprefix("data: "), strict=True, extra="forbid")
    with client.messages.stream(**options) as stream:
        return stream.get_final_message()

found = []
for create in (whole, streamed):
    messages = [{"role": "user", "content": "How is it there?"}]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    first = create(messages=messages, max_tokens=200, tool_choice=choice, extra_body=calling, **common)
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "Sunny"}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = create(messages=messages, max_tokens=200, extra_body=answering, **common)
    count = client.messages.count_tokens(messages=messages, **common).input_tokens
    found.append([first.to_dict(), second.to_dict(), count])

errors = []
for sender, text in ((client, "a" * 9000), (client.with_options(api_key="wrong"), "a")):
    try:
        sender.messages.create(model="tiny", max_tokens=1, messages=[{"role": "user", "content": text}])
    except anthropic.APIStatusError as error:
        body = ErrorResponse.model_validate(error.body, strict=True, extra="forbid")
        errors.append([type(error).__name__, body.error.type, body.error.message, error.request_id])
print(json.dumps([found, errors]))
"""


def test_anthropics_sdk_runs_a_tool_loop(server):
    calling = {"logit_bias": liking("Z", "</think>"), "repetition_penalty": 100}
    arguments = [server.gateway_url, API_KEYS[0], json.dumps(calling), json.dumps(SAYS_DONE)]
    loops, (overflow, wrong_key) = run_isolated_client(ANTHROPIC, server.openai_port, *arguments)
    assert len(loops) == 2
    for first, second, count in loops:
        thought, call = first["content"]
        assert thought["thinking"] == "Z" and thought["signature"]
        assert (first["stop_reason"], call["name"]) == ("tool_use", "weather")
        assert call["input"] == {"city": "São Paulo"}
        assert (second["stop_reason"], second["content"][0]["text"]) == ("end_turn", "Done")
        usage = second["usage"]
        assert usage["input_tokens"] + usage["cache_read_input_tokens"] == count
        assert usage["cache_read_input_tokens"] > usage["input_tokens"] > 0
    assert (
        overflow[:2] == ["BadRequestError", "invalid_request_error"] and "prompt is too long" in overflow[2]
    )
    assert wrong_key[:2] == ["AuthenticationError", "authentication_error"] and wrong_key[3]


LITELLM = """
import json, sys
import litellm

litellm.telemetry = False
url, key = sys.argv[1:]
cases = [("a", 1, False), ("a", -1, False), ("a" * 9000, 1, False), ("a" * 9000, 1, True)]
found = []
for provider, base in (("openai", f"{url}/v1"), ("hosted_vllm", f"{url}/v1"), ("anthropic", url)):
    for text, limit, streams in cases:
        options = {"messages": [{"role": "user", "content": text}], "max_tokens": limit, "stream": streams}
        try:
            list(litellm.completion(f"{provider}/tiny", api_base=base, api_key=key, **options))
            found.append(None)
        except Exception as error:
            found.append(type(error).__name__)
print(json.dumps(found))
"""


def test_litellm_knows_an_overflow_from_other_mistakes(server):
    arguments = [server.gateway_url, API_KEYS[0]]
    found = run_isolated_client(LITELLM, server.openai_port, *arguments, LITELLM_LOCAL_MODEL_COST_MAP="True")
    assert found == [None, "BadRequestError", "ContextWindowExceededError", "ContextWindowExceededError"] * 3
