"""A recipe's heads on the emulated GPU: their weights are on the device, in float32 beside a 16-bit model."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from despina.engine.request import Pooling, Prompt, Request
from tests.emulated.test_text_encoders import load
from tests.support.module_checkpoints import module_list, switches, write_files

pytestmark = pytest.mark.usefixtures("gpu", "short_loads")

TOKEN_IDS = [5, 80, 17, 33]
ANSWERS = ["a", "b"]


def pooled(core, request_id, pooling):
    core.scheduler.add(Request(request_id, Prompt(TOKEN_IDS), max_tokens=1, pooling=pooling))
    rows = []
    while core.scheduler.has_work:
        rows += core.step().rows
    ((*_, result),) = rows
    return result


def test_a_dense_module_and_tokens_logits_equal_transformers(tiny, oracle, tmp_path):
    files = {
        "modules.json": module_list("Transformer", "Pooling", "Dense"),
        "1_Pooling/config.json": switches("lasttoken"),
        "2_Dense/config.json": {"in_features": 48, "out_features": 8, "bias": False},
    }
    folder = write_files(shutil.copytree(tiny("llama"), tmp_path / "model"), files)
    weight = torch.linspace(-0.2, 0.2, 8 * 48).reshape(48, 8).T.contiguous()
    save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    with torch.no_grad():
        output = oracle("llama").model(torch.tensor([TOKEN_IDS]), output_hidden_states=True)
    vector = torch.tanh(output.hidden_states[-1][:, -1] @ weight.T)
    logits = output.logits[:, -1, AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(ANSWERS)]

    overrides = {"classifier_from_token": ANSWERS, "method": "no_post_processing"}
    core = load(folder, hf_overrides=overrides, enforce_eager=True, max_num_seqs=2)
    assert core.runner.model.device.type == "cuda"
    np.testing.assert_allclose(pooled(core, 0, Pooling("embed", is_activated=False)), vector, atol=0.05)
    np.testing.assert_allclose(pooled(core, 1, Pooling("classify", is_activated=False)), logits, atol=0.1)
