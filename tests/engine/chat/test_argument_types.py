"""The types of arguments that are written as bare text, and the cost of finding them."""

import json
import random

import pytest

from despina import InvalidRequest
from despina.engine.chat import reply_parser
from despina.engine.chat.reply_template import template_for
from despina.engine.chat.tools import Function
from despina.engine.schemas import argument_types
from despina.engine.schemas.argument_types import Allowance, ArgumentTypes
from despina.engine.schemas.reader import SchemaReader
from despina.engine.structured_output.final_check import FinalCheck
from despina.engine.tokenization.tokenizer import Tokenizer
from tests.support.grammars import doubling
from tests.support.tokenizers import byte_level

TOKENIZER = Tokenizer(byte_level())


def plan_for(schema):
    return reply_parser.ReplyPlan(template_for(None, "glm"), "", {"f": Function("f", parameters=schema)})


def read(plan, **texts):
    """The arguments of a call with `texts`, or None if it comes back as text."""
    tags = "".join(f"<arg_key>{key}</arg_key><arg_value>{text}</arg_value>" for key, text in texts.items())
    parts = reply_parser.ReplyParser(plan, TOKENIZER, True).feed(f"<tool_call>f\n{tags}</tool_call>", True)
    return json.loads(parts.tool_calls[0].arguments) if parts.tool_calls else None


def random_value(rng, depth):
    if depth and rng.random() < 0.4:
        return {rng.choice(["anyOf", "allOf"]): [random_value(rng, depth - 1) for _ in range(2)]}
    kinds = rng.sample(["string", "integer", "number", "null", "array"], 3)
    return rng.choice([{"type": kinds}, {"type": kinds[0]}, {"enum": ["a", 1]}, {"const": None}, True])


def random_object(rng, depth):
    schema = {"properties": {key: random_value(rng, 2) for key in rng.sample("abc", rng.randint(0, 2))}}
    if rng.random() < 0.3:
        schema["additionalProperties"] = random_value(rng, 1)
    if rng.random() < 0.3:
        schema["patternProperties"] = {"^[ax]": random_value(rng, 1)}
    if depth and rng.random() < 0.7:
        schema[rng.choice(["anyOf", "allOf"])] = [random_object(rng, depth - 1) for _ in range(2)]
    return schema


def test_the_types_are_those_of_the_multiplied_out_schema():
    rng = random.Random(0)
    for _ in range(150):
        schema = {"type": "object"} | random_object(rng, 2)
        reader = SchemaReader(schema)
        objects = reader.variants([schema])
        types = ArgumentTypes(schema, Allowance(60))
        for key in "abcxy":
            listing = [variant for variant in objects if key in variant.keys] or objects
            values = [value for variant in listing for value in reader.variants(variant.value_schemas(key))]
            if wanted := {value.kind.replace("integer", "number") for value in values}:
                assert types.kinds_of(key) == wanted, (schema, key)


@pytest.mark.parametrize("keyword", ["allOf", "anyOf", "oneOf"])
def test_a_reply_reads_no_schema_however_many_paths_it_has(keyword, monkeypatch):
    leaf = {"properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}
    plan = plan_for(doubling(keyword, 60, leaf))
    monkeypatch.delattr(argument_types.ArgumentTypes, "_look_up")
    assert read(plan, a="5", b="5", other="x") == {"a": 5, "b": "5", "other": "x"}


def test_the_final_check_follows_each_reference_once():
    check = FinalCheck(doubling("allOf", 60, {"type": "array", "uniqueItems": True}))
    assert check.find_fault(b"[1, 2]") == ""
    assert "breaks `uniqueItems`" in check.find_fault(b"[1, 1]")
    assert check.find_fault(b"[2, 1]") == ""


def test_a_key_gets_the_type_of_its_pattern_and_a_slow_pattern_fails_the_request():
    patterns = {"^n_": {"type": "integer"}, "^s_": {"type": "string"}, "^(a|a)+$": {"type": "null"}}
    plan = plan_for({"properties": {"listed": {"type": "integer"}}, "patternProperties": patterns})
    assert read(plan, n_1="5", s_1="5") == {"n_1": 5, "s_1": "5"}
    assert read(plan, listed="5") == {"listed": 5}
    with pytest.raises(InvalidRequest, match=r"`patternProperties` took over 0\.1 s"):
        read(plan, **{"a" * 60 + "b": "5"})


def test_tools_that_cost_too_much_are_refused(monkeypatch):
    with pytest.raises(InvalidRequest, match=r"the key pattern .* is too complex"):
        plan_for({"patternProperties": {"(a{1000}){1000}": True}})
    with pytest.raises(InvalidRequest, match="nested too deeply"):
        plan_for(doubling("allOf", 5000, {}))
    monkeypatch.setattr(reply_parser, "_READING_SECONDS", 0.02)
    with pytest.raises(InvalidRequest, match="`tools` are too complex"):
        plan_for({"anyOf": [{"required": [f"key{number}"]} for number in range(3000)]})
