import msgspec
import pytest
import torch
import transformers as hf

from benchmarks import peers_hybrid, peers_report
from benchmarks.peers_models import MODELS
from benchmarks.peers_record import Record, Result, Results
from tests.support.published import PUBLISHED


def test_the_hybrid_has_the_shapes_of_the_published_language_model():
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(peers_hybrid.config()).model
    shapes = {f"model.language_model.{name}": weight.shape for name, weight in model.named_parameters()}
    listing = PUBLISHED["qwen3_5"].listing()
    assert shapes == {name: shape for name, shape in listing.items() if "language_model" in name}
    weights = MODELS["hybrid"].layer_weights + MODELS["hybrid"].head_weights
    assert weights == pytest.approx(model.num_parameters(), rel=1e-3)


def record_of(*results):
    return Record(
        machine="A processor: avx2",
        bandwidth=68.452e9,
        rates={"float32": 1e11, "bfloat16": 3.2212e11, "int8": 6e11},
        by_size={"1.7B": Results(list(results))},
    )


def report_of(row, figures):
    record = record_of(*(Result(row, engine, heat=1, rounds=[figure]) for engine, figure in figures.items()))
    return peers_report.tables(record).splitlines()


def test_each_setting_is_held_to_the_best_of_its_peers():
    in_16_bits = {"despina": 10, "despina:float32": 8.2, "vllm": 9, "llama.cpp:F16": 8, "other:BF16": 4}
    in_8_bits = {"despina:int8": 20, "despina:Q8_0": 15, "llama.cpp:Q8_0": 12, "openvino:Q8_0": 16}
    lines = report_of("one-stream", in_16_bits | in_8_bits)
    assert "| despina | 1.05 | 1.11 (vllm) |" in lines
    assert "| despina:float32 | 1.05 | 1.02 missed (llama.cpp:F16) |" in lines
    assert "| despina:int8 | 1.3 | 1.25 missed (openvino:Q8_0) |" in lines
    assert "| despina:Q8_0 | 1.0 | 1.25 (llama.cpp:Q8_0) |" in lines
    assert "| despina | 50% |  |  |" in lines


def test_quantised_forms_are_held_to_vllm_for_images():
    assert "| despina:int4 | 1.3 | 1.20 missed (vllm) |" in report_of(
        "new-image", {"despina:int4": 3, "vllm": 2.5}
    )


def test_the_start_of_int4_is_held_to_the_default():
    lines = report_of("start", {"despina": 10, "despina:int4": 14})
    assert "int4 starts in 1.40 times the default's time (target 1.3, missed)." in lines


def test_a_ratio_comes_from_the_heat_in_which_the_two_took_turns(tmp_path):
    record = record_of(
        Result("prefill", "despina", heat=1, rounds=[200]),
        Result("prefill", "vllm", heat=1, rounds=[100]),
        Result("prefill", "despina", heat=2, rounds=[100]),  # the machine has become slower
        Result("prefill", "llama.cpp:BF16", heat=2, rounds=[80]),
        Result("prefill", "despina:Q4_0", heat=3, rounds=[400], trial=300),
        Result("prefill", "llama.cpp:Q4_0", heat=3, trial=100),
    )
    saved = msgspec.json.decode(msgspec.json.encode(record), type=Record)
    lines = peers_report.tables(saved).splitlines()
    assert "| despina | 1.05 | 1.25 (llama.cpp:BF16) |" in lines
    assert "| despina:Q4_0 | 1.0 | 3.00 (llama.cpp:Q4_0, in trials) |" in lines
    assert "| llama.cpp:Q4_0 | (100 in its trial) |" in lines
    peers_report.plot(saved, tmp_path / "peers.png")
    assert (tmp_path / "peers.png").stat().st_size > 5000
