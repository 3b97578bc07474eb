import pytest
import torch
import transformers as hf

from benchmarks import peers_hybrid, peers_report
from tests.support.published import PUBLISHED


def test_the_hybrid_has_the_shapes_of_the_published_language_model():
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(peers_hybrid.config()).model
    shapes = {f"model.language_model.{name}": weight.shape for name, weight in model.named_parameters()}
    listing = PUBLISHED["qwen3_5"].listing()
    assert shapes == {name: shape for name, shape in listing.items() if "language_model" in name}
    assert sum(peers_report.WEIGHTS["hybrid"]) == pytest.approx(model.num_parameters(), rel=1e-3)


def test_each_setting_is_held_to_the_best_of_its_peers(tmp_path):
    stream = {"despina": 10, "vllm": 4, "llama.cpp:F16": 8, "despina:int8": 16, "llama.cpp:Q8_0": 15}
    record = {
        "machine": "A processor: avx2",
        "bandwidth": 68.452e9,
        "rates": {"float32": 1e11, "bfloat16": 3.2212e11, "int8": 6e11},
        "figures": {"1.7B": {"one-stream": stream, "prefill": {"despina": 90, "vllm": 100}}},
    }
    lines = peers_report.tables(record).splitlines()
    assert "| despina over its peers (target 1.0) | 1.25 (without llama.cpp:BF16) | 0.90 (missed) |" in lines
    assert "| despina:int8 over its peers (target 1.1) | 1.07 (missed) |  |" in lines
    assert "| despina, share of the limit | 50% | 90% |" in lines
    peers_report.plot(record, tmp_path / "peers.png")
    assert (tmp_path / "peers.png").stat().st_size > 5000
