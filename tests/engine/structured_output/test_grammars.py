"""Grammars through the engine: schemas as tools write them, choices, and bitmasks that come late."""

import enum
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from despina import Engine, InvalidRequest
from despina.engine.runner.sampling import processors
from despina.engine.structured_output import compiler
from tests.support.grammars import words
from tests.support.harness import SMALL

ZOD = json.loads(
    pathlib.Path(__file__).with_name("zod_schemas.json").read_text()
)  # from zod 4.6's toJSONSchema


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


PYDANTIC = {
    "path": pathlib.Path,
    "set": set[int],
    "keys": dict[enum.StrEnum("Key", ["a", "b"]), int],
    "secret": pydantic.SecretStr,
    "union": Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
}
SCHEMAS = ZOD | {
    name: pydantic.create_model("M", v=(kind, ...)).model_json_schema() for name, kind in PYDANTIC.items()
}


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny("llama"), **SMALL) as engine:
        yield engine


def generate(engine, seed=0, max_tokens=400, **wanted):
    return engine.generate("the", structured_outputs=wanted, seed=seed, max_tokens=max_tokens)


@pytest.mark.parametrize("name", SCHEMAS)
def test_schemas_from_pydantic_and_zod_compile(engine, name):
    assert generate(engine, json=SCHEMAS[name], disable_any_whitespace=True, max_tokens=12).text.startswith(
        '{"v":'
    )


def test_what_can_be_enforced_of_such_schemas_is(engine):
    versioned = pydantic.TypeAdapter(pydantic.UUID4).json_schema()
    for seed in range(4):
        assert uuid.UUID(json.loads(generate(engine, seed, json=versioned).text)).version == 4
        for name in ("ulid", "uuid4", "du"):
            jsonschema.validate(json.loads(generate(engine, seed, json=ZOD[name]).text), ZOD[name])


def test_a_decimal_as_pydantic_2_12_writes_it(engine):
    schema = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
    assert re.fullmatch(r'"[+-]?[0-9.]+"?', generate(engine, json=schema, max_tokens=5).text)


def test_a_look_behind_is_refused(engine):
    with pytest.raises(InvalidRequest, match="look-around"):
        generate(engine, json={"type": "string", "pattern": "^.{8}(?<=[0-9])$"})


def test_an_output_that_breaks_a_keyword_which_no_grammar_enforces_is_an_error(engine):
    ones = {"type": "array", "items": {"const": 1}, "uniqueItems": True}
    assert json.loads(generate(engine, json=ones | {"minItems": 1, "maxItems": 1}).text) == [1]
    with pytest.raises(InvalidRequest, match="the output breaks `uniqueItems`"):
        generate(engine, json=ones | {"minItems": 2, "maxItems": 2})


def test_data_inside_a_schema_is_not_rewritten(engine):
    data = {"type": "object", "properties": {}, "format": "uuid4"}
    assert json.loads(generate(engine, json={"const": data}, disable_additional_properties=True).text) == data


@pytest.mark.parametrize(
    "choices", [["a", "ab", "abc"], ["", "é\n"], [""], ['"\\', "🦒\x7f", "/*"], words(5000)], ids=range(5)
)
def test_each_output_is_one_of_the_choices(engine, choices):
    outputs = [generate(engine, seed, choice=choices) for seed in range(6)]
    assert all(output.text in choices and output.finish_reason == "stop" for output in outputs)


def test_with_ignore_eos_the_output_ends_only_where_the_grammar_must(engine, oracle):
    options = {"ignore_eos": True, "logit_bias": {oracle("llama").tokenizer.eos_token_id: 100}}
    output = engine.generate("the", structured_outputs={"regex": "z{1,4}"}, **options)
    assert (output.text, output.finish_reason) == ("zzzz", "stop")


@pytest.fixture(scope="module")
def any_engine(request, tiny):
    with Engine(tiny(request.param), **SMALL) as engine:
        yield engine


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("any_engine", ["llama", "qwen3_next"], indirect=True)
def test_late_bitmasks_change_no_token(any_engine, monkeypatch, overlaps):
    engine = any_engine

    def run_all():
        options = {"max_tokens": 40, "logprobs": 0, "repetition_penalty": 1.3}
        wanted = [{"regex": "[a-z ]{70}"}, None, {"regex": "[a-z ]{70}"}, {"regex": "[0-9]{20}"}]
        streams = [
            engine.stream("the", structured_outputs=one, seed=n, **options) for n, one in enumerate(wanted)
        ]
        return [
            (one.token_ids, pytest.approx(one.cumulative_logprob, abs=1e-2))
            for one in (s.result() for s in streams)
        ]

    expected, rng, compute, num_late = run_all(), random.Random(0), processors.compute_bitmasks, []

    def compute_some(outputs, has_other_work):
        some = {matcher: ids for matcher, ids in outputs.items() if rng.random() < 0.6}
        num_late.append(len(outputs) - len(some))
        compute(some, has_other_work)

    monkeypatch.setattr(processors, "start_bitmasks", lambda _: None)
    monkeypatch.setattr(processors, "compute_bitmasks", compute_some)
    monkeypatch.setattr(engine._frontend.supervisor._client._server.core, "overlaps", overlaps)
    assert [(ids, logprob.expected) for ids, logprob in run_all()] == expected and sum(num_late) > 20


def test_more_grammars_than_processes_take_turns(tiny, monkeypatch):
    monkeypatch.setattr(compiler, "_NUM_RECENT", 1)
    with Engine(tiny("llama"), **SMALL | {"max_num_seqs": 2}) as engine:
        patterns = [f"[a-z]{{{count}}}" for count in range(1, 30)] + ["("] * 9
        streams = [engine.stream("the", structured_outputs={"regex": one}, max_tokens=40) for one in patterns]
        for stream in streams[:29:3]:
            stream.cancel()
        for index in set(range(29)) - set(range(0, 29, 3)):
            assert re.fullmatch(patterns[index], streams[index].result().text)
        for stream in streams[29:]:
            with pytest.raises(InvalidRequest, match="unclosed group"):
                stream.result()
        assert generate(engine, regex="ok").text == "ok"


def test_a_grammar_that_needs_too_much_memory_is_refused(tiny):
    with Engine(tiny("llama"), **SMALL, max_grammar_bytes=16 << 20) as engine:
        with pytest.raises(InvalidRequest, match=r"limit of 16777216 bytes \(`max_grammar_bytes`\)"):
            generate(
                engine,
                grammar="start: a{0,900}\na: /[a-z]{1,9}/ | " + " | ".join(map(json.dumps, words(30_000))),
            )
        assert generate(engine, regex="ok").text == "ok"
