"""Families once through the real server, under a small token budget. Each costs a process start."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cases import CASES
from tests.support.harness import SMALL
from tests.support.server import assert_responses_match

NAMES = [
    "paligemma",
    "paligemma2",
    "llava",
    "pixtral",
    "pixtral_mistral",
    "fuyu",
    "mllama",
    "gemma",
    "gemma2",
    "persimmon",
    "qwen2_audio",
    "qwen2_5_vl",
]


@pytest.mark.parametrize("name", NAMES)
def test_the_server_gives_transformers_answers(server, tiny, oracle, name):
    def ask(case):
        return server.ask_by("grpc", name, case, max_tokens=12, ignore_eos=True)

    with (
        server.serving(name, tiny(name), SMALL | {"max_num_batched_tokens": 13}),
        ThreadPoolExecutor(8) as pool,
    ):
        answers = list(pool.map(ask, CASES[name]))
    for case, responses in zip(CASES[name], answers, strict=True):
        assert_responses_match(responses, oracle(name).answer(case, 12))
