"""The grammar of a JSON schema allows what the jsonschema library finds valid, and nothing else."""

import itertools
import json
import random
import re
from fractions import Fraction
from typing import Annotated, Literal
from unittest import mock

import jsonschema
import msgspec
import pydantic
import pytest

from despina import InvalidRequest
from despina.engine.structured_output.worker import GrammarService
from tests.support.schemas import FORMATS, NUMBERS, SchemaMaker, mutated, spellings
from tests.support.tokenizers import byte_level

TOKENIZER = byte_level(adds_bos=False)
SERVICE = GrammarService(TOKENIZER.backend_tokenizer.to_str(), [TOKENIZER.eos_token_id])
INTEGER = {"type": "integer"}


def grammar(schema, **options):
    """Return a function that says whether a whole text is allowed."""
    wanted = {"json": schema} if schema is not None else {"json_object": True}
    with mock.patch("resource.setrlimit"), mock.patch("sys.setrecursionlimit"):  # they would stay with pytest
        SERVICE.compile(msgspec.json.encode(wanted | options), False)
    initial = SERVICE._initial

    def allows(text):
        matcher, end = initial.deep_copy(), TOKENIZER.eos_token_id
        matcher.consume_tokens(TOKENIZER.backend_tokenizer.encode(text).ids)
        return bool(int.from_bytes(matcher.compute_bitmask(), "little") >> end & 1) and not matcher.is_error()

    return allows


def judge(schema):
    return jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker(FORMATS)).is_valid


@pytest.mark.parametrize("seed", range(3))
def test_every_valid_text_passes_and_no_invalid_one(seed):
    rng, num_valid, num_invalid = random.Random(seed), 0, 0
    for _ in range(20):
        schema, make = SchemaMaker(rng).root()
        allows, is_valid = grammar(schema), judge(schema)
        for value in filter(is_valid, (make() for _ in range(5))):
            num_valid += 1
            for text in spellings(value):
                assert allows(text), (schema, text)
            for wrong in itertools.filterfalse(is_valid, (mutated(rng, value) for _ in range(4))):
                num_invalid += 1
                assert not allows(text := rng.choice(spellings(wrong))), (schema, text)
    assert num_valid > 70 and num_invalid > 70


@pytest.mark.parametrize("kind", ["number", "integer"])
@pytest.mark.parametrize("keyword", ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"])
def test_a_bound_cuts_the_numbers_at_its_value(kind, keyword):
    values = [one for one in NUMBERS if kind == "number" or isinstance(one, int)]
    for bound in NUMBERS:
        allows, is_valid = grammar(schema := {"type": kind, keyword: bound}), judge(schema)
        assert [one for one in values if allows(json.dumps(one)) != is_valid(one)] == [], schema


@pytest.mark.parametrize("step", [1, 2, 3, 10, 15, 50, 125, 1000, 0.5, 0.25, 0.01, 0.002, 2.5, 1e-07])
def test_multiples(step):
    """Fractions are the judge, since the library divides floats."""
    values = [
        *range(-30, 130),
        250,
        1000,
        3000,
        0.07,
        0.004,
        0.005,
        1.001,
        *(at / 8 for at in range(-9, 100)),
    ]
    values += [-0.0, 1e16, 2.5e16, 1e-07, 1e-08, 1.5e-06, 1.5e-07] * (step not in (3, 15))
    for limits in ({}, {"exclusiveMinimum": -20, "maximum": 1000}):
        allows, is_within = grammar({"type": "number", "multipleOf": step} | limits), judge(limits)
        valid = [one for one in values if Fraction(str(one)) % Fraction(str(step)) == 0 and is_within(one)]
        assert [one for one in values if allows(json.dumps(one))] == valid


def test_any_object_may_have_any_string():
    allows = grammar(None)
    assert allows(r'{"\u0041\/": "Z\u00fcrich \u00FC \ud83d\uDE00 \b\f", "": [-0.0, 1E+16, 1e-07]}')
    for wrong in (r"\ud83d", r"\ude00\ud83d", r"\u00f", r"\x41", r"\'", "\n"):
        assert not allows(f'{{"a": "{wrong}"}}')


def person(required=()):
    properties = {"name": {"type": "string"}, "age": INTEGER, "größe": INTEGER, "id": INTEGER}
    return {"type": "object", "properties": properties, "required": list(required)}


@pytest.mark.parametrize("required", [(), ("id",), ("id", "name")])
@pytest.mark.parametrize(
    ("nest", "wrap"),
    [
        (lambda schema: schema, "%s"),
        (lambda schema: {"items": {"anyOf": [schema, INTEGER]}}, "[1, %s]"),
        (lambda schema: {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": schema}}, '{"a": %s}'),
        (lambda schema: {"allOf": [{"type": "object"}, schema]}, "%s"),
    ],
    ids=["root", "anyOf in an array", "$ref", "allOf"],
)
def test_only_the_required_keys_have_an_order(nest, wrap, required):
    allows, members = grammar(nest(person(required))), {"name": "Ann", "age": 31, "größe": 2, "id": 3}
    for order in itertools.permutations(members):
        is_in_order = len(required) < 2 or order.index("name") < order.index("id")
        assert allows(wrap % json.dumps({key: members[key] for key in order})) == is_in_order
    assert allows(wrap % '{"name": "Ann", "id": 3, "other": 1, "age": 31}')
    for further in ('"age": 2', '"id": 3', r'"\u0061ge": 2', '"größe": "x"', r'"gr\u00F6\u00dfe": "x"'):
        assert not allows(wrap % f'{{"age": 31, "name": "Ann", "id": 3, {further}}}')


def test_a_required_key_cannot_be_misspelt_to_come_early():
    assert not grammar(person(["name", "age"]))('{"age ": 31, "name": "Ann", "age": 31}')


@pytest.mark.parametrize("is_open", [False, True])
def test_a_wide_object_has_each_key_once_in_any_order(is_open):
    keys = [f"key{at}" for at in range(150)]
    schema = {"properties": dict.fromkeys(keys, INTEGER), "additionalProperties": is_open}
    allows = grammar(schema | {"required": ["key7"]})
    assert allows(json.dumps(dict.fromkeys(random.Random(0).sample(keys, len(keys)), 1)))
    for key in keys[::7]:
        assert not allows(f'{{"{key}": 1, "key7": 1, "{key}": 1}}')
        assert not allows(f'{{"key7": 1, "{key}": "1"}}')


A, B = ({"properties": {"kind": {"const": kind}}, "required": ["kind"], "type": "object"} for kind in "ab")
ENFORCED = [
    ({"patternProperties": {"[a-z.:-]{1,255}": INTEGER}}, {"ab-c": 1, "1": ""}, {"1a": ""}),
    ({"pattern": "a{2,3}bc+"}, "aaaabccx", "abcc"),
    ({"maxItems": 2**53 - 1, "minItems": 1.0}, [1], []),
    ({"propertyNames": {"enum": ["ü", "b"]}}, {"b": 1, "ü": 2}, {"c": 1}),
    ({"propertyNames": {"pattern": "^ü", "maxLength": 2}}, {"üb": 1}, {"übe": 1}),
    ({"properties": {"a": True, "b": True}, "minProperties": 2}, {"b": 1, "c": 2}, {"b": 1}),
    ({"properties": {"a": True, "b": True}, "maxProperties": 1}, {"b": 1}, {"b": 1, "a": 2}),
    ({"patternProperties": {"a": INTEGER, "b": {"minimum": 5}}}, {"ab": 5, "a": 1}, {"ab": 1}),
    ({"properties": {"a": {"not": {}}}}, {"b": 1}, {"a": 1}),
    ({"oneOf": [A, B, INTEGER]}, {"kind": "b"}, {"kind": "c"}),
    (
        {"items": {"anyOf": [{"multipleOf": 0.5, "maximum": 2}, {"const": 2.25}]}},
        [-1.5, 2.0, 2.25, {}],
        [1.25],
    ),
    (
        {"items": {"anyOf": [{"type": "number", "multipleOf": 3}, {"enum": [1, 1.5]}]}},
        [6.0, 9, 1.0, 1.5],
        [2],
    ),
    ({"type": "integer", "multipleOf": 3, "allOf": [{"multipleOf": 2}]}, 12, 9),
    ({"type": "string", "enum": ["a", "bb", 1], "minLength": 2}, "bb", "a"),
    (
        {"$id": "https://a.example/b", "items": {"$ref": "c"}, "$defs": {"c": INTEGER | {"$id": "c"}}},
        [1],
        [""],
    ),
    ({"items": {"$ref": "#c"}, "$defs": {"c": INTEGER | {"$anchor": "c"}}}, [1], [""]),
    ({"uniqueItems": False, "if": INTEGER, "type": "array"}, [1, 1], 1),
    ({"format": "date"}, "2000-02-29", "1900-02-29"),
]
UNENFORCED = [
    ("uniqueItems", {"uniqueItems": True}, [1, 2], [1, 1]),
    ("uniqueItems", {"uniqueItems": True}, [1, True, [], {}], [{"a": [1], "b": 1}, {"b": 1.0, "a": [1]}]),
    ("contains", {"contains": INTEGER}, ["a", 1], ["a"]),
    ("unevaluatedItems", {"prefixItems": [True], "unevaluatedItems": False}, [1], [1, 2]),
    ("unevaluatedProperties", A | {"unevaluatedProperties": False}, {"kind": "a"}, {"kind": "a", "b": 1}),
    ("dependentRequired", {"dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
    ("dependentSchemas", {"dependentSchemas": {"a": A}}, {"b": 1}, {"a": 1}),
    ("not", {"not": {"const": "a"}}, "b", "a"),
    ("not", {"not": {"const": 1}}, 12, 1),
    ("if", {"if": {"type": "array"}, "then": {"minItems": 1}}, [1], []),
    ("oneOf", {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"a": 1}, {"a": 1, "b": 1}),
    ("oneOf", {"oneOf": [{"format": "date"}, {"format": "ipv4"}, {"const": "::1"}]}, "10.0.0.1", 1),
    ("pattern", {"format": "word", "pattern": "(?<!a)b"}, "cb", "ab"),
]


def test_a_long_enum_in_chinese():
    rng = random.Random(0)
    names = ["".join(chr(rng.randrange(0x4E00, 0x9FFF)) for _ in range(6)) for _ in range(5000)]
    allows = grammar({"enum": names})
    assert all(map(allows, spellings(names[7]))) and not allows(json.dumps(names[7][1:]))


def test_a_discriminator_with_a_default_is_required():
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"] = "cat"

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"] = "dog"

    pets = pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")])
    with pytest.raises(pydantic.ValidationError):
        pets.validate_json("{}")
    allows = grammar(pets.json_schema(), strict=True)
    assert allows('{"kind": "dog"}') and not allows("{}")


def test_a_null_keyword_is_not_set():
    unset = dict.fromkeys(["enum", "format", "items", "required", "anyOf", "oneOf", "additionalProperties"])
    allows = grammar(unset | {"properties": {"a": unset | INTEGER, "b": {"const": None}}}, strict=True)
    assert allows('{"a": 1, "b": null, "c": []}') and not allows('{"a": ""}') and not allows('{"b": 1}')


def test_draft_4_names_a_schema_by_id():
    draft = {"$schema": "http://json-schema.org/draft-04/schema#"}
    allows = grammar(draft | {"items": {"$ref": "#a"}, "definitions": {"b": INTEGER | {"id": "#a"}}})
    assert allows("[1]") and not allows('[""]')


@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED)
def test_keywords_that_a_strict_schema_may_have(schema, good, bad):
    allows, is_valid = grammar(schema, strict=True), judge(schema)
    assert is_valid(good) and all(map(allows, spellings(good)))
    assert not is_valid(bad) and not any(map(allows, spellings(bad)))


@pytest.mark.parametrize(("keyword", "schema", "good", "bad"), UNENFORCED)
def test_any_other_keyword_is_refused_if_strict_and_else_checked_at_the_end(keyword, schema, good, bad):
    with pytest.raises(InvalidRequest, match=f"`{keyword}`.* cannot be enforced"):
        grammar({"properties": {"a": {"items": schema}}}, strict=True)
    allows, is_valid = grammar(schema), judge(schema)
    assert is_valid(good) and allows(json.dumps(good))
    assert not is_valid(bad) and not allows(json.dumps(bad))


@pytest.mark.parametrize(
    ("keywords", "good", "bad"),
    [
        ({"pattern": r"^\p{L}+\P{L}$"}, "Zürich東𠮷1", "Zür1ch1"),
        ({"pattern": r"^\u{1F600}\ud83d\ude00[\w-.]$"}, "😀😀-", "😀😀,"),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|(?=[\d.]{1,4}0*$)\d{0,2}\.\d?0*$)"}, "-1.5", "+."),
        ({"format": "date-time"}, "2024-01-31T23:59:60.5+01:00", "2024-04-31T00:00:00Z"),
        ({"format": "duration"}, "P1Y2MT3H", "PT"),
        ({"format": "duration"}, "P1Y35DT1H30S", "PT30S1H"),
        ({"pattern": r"(?i)^\U0001F600[ä1]$"}, "😀Ä", "😀A"),
        ({"format": "email"}, "o'neil+x@mail.example", "a..b@c"),
        ({"format": "hostname"}, "a-b.example", "-a.example"),
        ({"format": "uri"}, "https://me@[::1]:80/a%20b/?c=d&e#f", "https://a b"),
        ({"format": "uri"}, "urn:isbn:1", "/a"),
    ],
)
def test_patterns_and_formats_that_the_library_cannot_judge(keywords, good, bad):
    allows = grammar({"type": "string"} | keywords, strict=True)
    assert all(map(allows, spellings(good))) and not any(map(allows, spellings(bad)))


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        ({}, '{ "age" :\n1 , "a": [ ] }', '{"age":' + " " * 33 + "1}"),
        ({"disable_any_whitespace": True}, '{"age":1,"a":[1,2]}', '{"age": 1}'),
        ({"whitespace_pattern": " ?"}, '{"age": 1, "a": { }}', '{"a": {  }}'),
        ({"disable_additional_properties": True}, '{"id": 1, "age": 1}', '{"a": 1}'),
    ],
)
def test_options(options, good, bad):
    allows = grammar(person(), **options)
    assert allows(good) and not allows(bad)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "string", "minLength": "3"}, "`minLength` cannot be '3'"),
        ({"type": "string", "pattern": "(a"}, "brackets do not match"),
        ({"type": "string", "pattern": r"(a)\1"}, r"\1 is not supported"),
        ({"$ref": "other.json"}, "other.json leads nowhere"),
        ({"$ref": "#"}, "leads back to itself"),
        ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "allows no value"),
        (A | {"maxProperties": 0}, "allows no value"),
        (A | {"required": ["id"], "additionalProperties": False}, "no value for its required key `id`"),
        ({"type": "string", "pattern": "a{3,2}"}, "{3,2} runs backwards"),
        ({"format": "iri"}, "`format` with the value iri cannot be enforced"),
    ],
)
def test_mistakes_are_named(schema, message):
    with pytest.raises(InvalidRequest, match=re.escape(message)):
        grammar(schema, strict=True)
