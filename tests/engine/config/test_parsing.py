"""Seeded properties of the parameter parser."""

import json
import random

import msgspec
import pytest

from despina import InvalidRequest
from despina.engine.config.parsing import read_parameters
from despina.engine.inputs.sampling_params import SamplingParams, parse_sampling_params

KEYS = SamplingParams.__struct_fields__
ATOMS = [None, True, False, 0, 1, -1, 2**63, 10**400, 0.5, 1e-30, float("nan"), float("inf")]
ATOMS += ["", "1", "nan", "-inf", "false", "null", "[", '["a"]', "{}", '{"a": 1}', "\ud800", "é", "[" * 5000]


def parse(values):
    return parse_sampling_params(read_parameters(json.dumps(values).encode(), "parameters", 1 << 20, 64))


def any_value(rng, depth=2):
    kind = rng.randrange(4) if depth else 2
    items = [any_value(rng, depth - 1) for _ in range(rng.randrange(3))] if kind < 2 else []
    keys = rng.sample(["1", "a", "json", "regex", "choice", "min_count", "max_pattern_size"], len(items))
    return items if kind == 0 else dict(zip(keys, items, strict=True)) if kind == 1 else rng.choice(ATOMS)


def test_any_value_is_read_or_refused_by_its_key():
    rng, num_read = random.Random(0), 0
    for _ in range(5000):
        key = rng.choice(KEYS)
        try:
            value = getattr(parse({key: any_value(rng)}), key)
        except InvalidRequest as error:
            assert f"`{key}`" in str(error)
        else:
            num_read += 1
            assert not isinstance(value, float) or abs(value) < float("inf")
    assert 200 < num_read < 2500


def test_a_quoted_value_means_the_same():
    rng = random.Random(1)
    for _ in range(500):
        values = {
            "temperature": rng.choice([0, 1e-30, rng.random() * 2]),
            "top_k": rng.randint(-1, 99),
            "seed": rng.randint(-(2**63), 2**63 - 1),
            "presence_penalty": rng.uniform(-2, 2),
            "ignore_eos": rng.random() < 0.5,
            "stop": [rng.choice(["a", '"', "東", "null"]) for _ in range(rng.randint(1, 3))],
            "stop_token_ids": rng.sample(range(99), rng.randrange(3)),
        }
        expected = msgspec.structs.replace(SamplingParams(), **values)
        assert parse(values) == parse({key: json.dumps(value) for key, value in values.items()}) == expected


def test_depth_and_size_are_exact():
    data = b'{"a":' * 32 + b"[" * 32 + b'"[[["' + b"]" * 32 + b"}" * 32
    assert read_parameters(data, "p", len(data), 64) == json.loads(data)
    with pytest.raises(InvalidRequest, match="deeper than the limit of 63"):
        read_parameters(data, "p", len(data), 63)
    with pytest.raises(InvalidRequest, match=f"has {len(data)} bytes, over the limit of {len(data) - 1}"):
        read_parameters(data, "p", len(data) - 1, 64)
