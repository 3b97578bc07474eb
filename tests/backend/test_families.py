"""Families once through the real server, under a small token budget. Each costs a process start."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model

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


def as_a_trainer_saves(model, source, target):
    """A copy of a checkpoint with a value head, whose tied embeddings are stored only as its `lm_head`."""
    file = shutil.copytree(source, target) / "model.safetensors"
    save_model(model, file)
    save_file(load_file(file) | {"v_head.summary.bias": torch.ones(1)}, target / "edited")
    (target / "edited").replace(file)
    return target


@pytest.mark.parametrize("name", NAMES)
def test_the_server_gives_transformers_answers(server, tiny, oracle, name, tmp_path):
    folder = tiny(name)
    if name == "gemma":
        folder = as_a_trainer_saves(oracle(name).model, folder, tmp_path / "trained")

    def ask(case):
        return server.ask_by("grpc", name, case, max_tokens=12, ignore_eos=True)

    with (
        server.serving(name, folder, SMALL | {"max_num_batched_tokens": 13}),
        ThreadPoolExecutor(8) as pool,
    ):
        answers = list(pool.map(ask, CASES[name]))
    for case, responses in zip(CASES[name], answers, strict=True):
        assert_responses_match(responses, oracle(name).answer(case, 12))
