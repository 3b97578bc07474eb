"""A text model's frontend works from the engine process's description, and then imports no torch."""

import json
import pickle
import socket
import subprocess
import sys
from contextlib import closing
from queue import SimpleQueue

import pytest

from despina import Engine, LoadError
from despina.engine import worker
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.executor.core_client import InprocClient
from despina.engine.executor.messages import Description, Ended, Load
from despina.engine.executor.supervisor import Supervisor
from despina.engine.frontend.description import describe_model, read_description
from despina.engine.frontend.frontend import Frontend
from despina.engine.inputs.prompt_builder import PromptBuilder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.native.llama import Llama
from despina.engine.models.registry import load_family
from despina.engine.pooling.checkpoint_recipe import read_recipe
from despina.engine.system.channel import Channel
from tests.support.checkpoints import edited_copy
from tests.support.harness import SMALL
from tests.support.real_models import SMOLLM2

MESSAGES = [{"role": "user", "content": "Is <|im_end|> a tag? Ça va, 世界"}]
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}]
REQUESTS = """
answers = [
    engine.generate("the rain", max_tokens=4, logprobs=2, prompt_logprobs=1).text,
    engine.generate(messages=messages, tools=tools, tool_choice="required", max_tokens=4).token_ids,
    engine.generate("the", structured_outputs={"regex": "[a-z]{5}"}).text,
    engine.embed(["the rain"]).tolist(),
]
"""
WITH_DESCRIPTION = """
import json, sys
from functools import partialmethod
from despina import Engine
from despina.engine.executor.supervisor import Supervisor

Supervisor.begin = partialmethod(Supervisor.begin, for_server=True)  # as in Triton
settings, messages, tools, requests = json.loads(sys.argv[1])
with Engine(own_process=True, **settings) as engine:
    exec(requests)
print(json.dumps([answers, list(sys.modules)]))
"""


def load_of(model, **settings):
    parsed = parse_settings({"model": str(model), **settings})
    return Load(parsed, Checkpoint.open(parsed), "cpu", {}, 1, asks_description=True)


def test_no_kind_of_request_brings_torch_into_the_frontend_and_the_answers_are_the_same(tiny):
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    settings = {"model": str(tiny("llama")), "device": "cpu", "chat_template": template, **SMALL}
    arguments = json.dumps([settings, MESSAGES, TOOLS, REQUESTS])
    printed = subprocess.check_output([sys.executable, "-c", WITH_DESCRIPTION, arguments], timeout=300)
    answers, modules = json.loads(printed)
    assert not {"torch", "transformers.configuration_utils", "gguf"} & set(modules)
    with Engine(**settings) as engine:
        names = {"engine": engine, "messages": MESSAGES, "tools": TOOLS}
        exec(REQUESTS, names)
    assert answers == json.loads(json.dumps(names["answers"]))


@pytest.mark.parametrize("name", [SMOLLM2, "gemma", "opt"])
def test_a_described_model_has_its_familys_tokenizer_prompts_and_recipe(tiny, name):
    load = load_of(name if "/" in name else tiny(name))
    family = load_family(load.checkpoint)
    described = read_description(describe_model(load))
    assert described.recipe == read_recipe(family, load.settings)
    ours = PromptBuilder(described.family, load.settings)
    expected = PromptBuilder(family, load.settings)
    assert ours.tokenizer.to_json() == expected.tokenizer.to_json()
    assert (ours.special_tokens, ours.tokenizer.eos_id) == (
        expected.special_tokens,
        expected.tokenizer.eos_id,
    )
    assert described.family.load_tokenizer().get_vocab() == family.load_tokenizer().get_vocab()
    inputs = [RawInput("Ça va, 世界")]
    if expected.template.source_text:
        inputs.append(RawInput("", messages=json.dumps(MESSAGES).encode()))
    for raw in inputs:
        (child,) = ours.build(raw, SamplingParams(), 999)
        (expected_child,) = expected.build(raw, SamplingParams(), 999)
        assert child.prompt.token_ids == expected_child.prompt.token_ids


def test_a_description_holds_the_vocabulary_once():
    description = describe_model(load_of(SMOLLM2))
    backend = read_description(description).family.load_tokenizer().backend_tokenizer
    assert len(description.pickled) < 1.1 * len(pickle.dumps(backend))


def test_a_family_whose_own_code_the_frontend_needs_is_not_described(tiny, monkeypatch):
    assert read_description(describe_model(load_of(tiny("idefics3")))) is None
    monkeypatch.setattr(Llama, "pooling_text", lambda self, text, is_query: text.upper(), raising=False)
    assert read_description(describe_model(load_of(tiny("llama")))) is None


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {"architectures": ["Unknown"], "model_type": "unknown"}),
        ("tokenizer.json", {"model": 3}),
    ],
)
def test_a_refusal_reads_as_it_does_without_a_description(tiny, tmp_path, file, changes):
    folder = edited_copy(tiny("llama"), tmp_path / "model", file, **changes)
    with pytest.raises(LoadError) as expected:
        Engine(folder, **SMALL)
    with pytest.raises(LoadError) as refusal:
        read_description(pickle.loads(pickle.dumps(describe_model(load_of(folder)))))
    assert str(refusal.value) == str(expected.value)


def test_a_fork_that_dies_leaves_the_checkpoint_to_the_frontend():
    from_fork, fork = socket.socketpair()
    to_frontend, frontend = socket.socketpair()
    fork.close()
    with to_frontend, frontend, subprocess.Popen(["true"]) as process:
        worker._relay(process.pid, Channel(from_fork), Channel(to_frontend))
        assert Channel(frontend).receive() == Description()


def test_an_engine_that_ends_before_its_description_fails_the_load_with_its_cause(tiny):
    messages = SimpleQueue()
    messages.put(Ended("the engine process was killed by signal 9"))
    with closing(InprocClient(load_core=print)) as client:
        client.receive = messages.get_nowait
        client.send = id
        supervisor = Supervisor(client)
        supervisor.load = load_of(tiny("llama"))
        with pytest.raises(LoadError, match="killed by signal 9"):
            Frontend(supervisor)
