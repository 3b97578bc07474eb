import shutil
import sys

import pytest
import transformers as hf

from despina.cli.main import main
from tests.support.media import ROOT


def plan(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["despina", "plan", *map(str, arguments)])
    main()
    return capsys.readouterr().out


@pytest.fixture(scope="module")
def vision_90b(tmp_path_factory):
    """Only its config."""
    text = {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 100,
        "num_attention_heads": 64,
    }
    config = hf.MllamaConfig(
        architectures=["MllamaForConditionalGeneration"],
        vision_config={"image_size": 560},
        text_config=text | {"cross_attention_layers": list(range(3, 100, 5))},
    )
    config.save_pretrained(folder := tmp_path_factory.mktemp("90b"))
    return folder


def test_the_config_is_enough(vision_90b, monkeypatch, capsys):
    printed = plan(monkeypatch, capsys, vision_90b, "--ranks=2")
    # 88.6 billion weights of two bytes; K and V of 80 layers, 4 of the 8 heads, 128 numbers.
    assert "Weights: 165.0 GiB" in printed and "KV for each token: 160 KiB" in printed
    assert "does not fit" in printed and "Largest image: not known" in printed
    with pytest.raises(SystemExit, match="does not divide the model's 64 heads"):
        plan(monkeypatch, capsys, vision_90b, "--ranks=3")


@pytest.mark.parametrize("ranks", [4, 8])
def test_the_manual_has_the_plan_for_90b(ranks, vision_90b, tiny, tmp_path, monkeypatch, capsys):
    processor = hf.AutoProcessor.from_pretrained(tiny("mllama"))
    processor.image_processor = type(processor.image_processor)(size={"height": 560, "width": 560})
    processor.save_pretrained(tmp_path)
    shutil.copy(vision_90b / "config.json", tmp_path)
    printed = plan(monkeypatch, capsys, tmp_path, f"--ranks={ranks}")
    assert "6,404 cross-attention keys" in printed
    assert printed in (ROOT / "docs/scaling.md").read_text()


def test_a_real_checkpoints_largest_image(monkeypatch, capsys):
    printed = plan(monkeypatch, capsys, "HuggingFaceTB/SmolVLM-256M-Instruct", "--gpu-memory=4")
    assert "Weights: 0.5 GiB" in printed and "KV for each token: 22.5 KiB" in printed
    assert "Largest image: 1,127 tokens" in printed


def test_it_says_which_way_a_model_runs(tmp_path, monkeypatch, capsys):
    printed = plan(monkeypatch, capsys, "openai-community/gpt2", "--tokens=1000")
    assert "Runs in transformers' code" in printed and "Weights: 0.2 GiB" in printed
    assert "KV for each token: 36 KiB" in printed
    hf.GptOssConfig(architectures=["GptOssForCausalLM"]).save_pretrained(tmp_path)
    assert "36 KiB on each rank, and 36 KiB more" in plan(monkeypatch, capsys, tmp_path)
    hf.MambaConfig(architectures=["MambaForCausalLM"]).save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="cannot run on a paged KV cache"):
        plan(monkeypatch, capsys, tmp_path)


def test_it_gives_a_recurrent_state_and_its_saving_interval(tmp_path, monkeypatch, capsys):
    hf.Qwen3NextConfig(architectures=["Qwen3NextForCausalLM"]).save_pretrained(tmp_path)  # the 80B size
    printed = plan(monkeypatch, capsys, tmp_path)
    # 36 layers, each of 2.1 MiB in a block of 96 tokens' KV.
    assert "KV for each token: 24 KiB" in printed
    assert "Recurrent state: 81.0 MiB, saved every 864 tokens, and within 96 of a turn's end" in printed


def test_it_counts_quantised_weights_and_kv(tmp_path, monkeypatch, capsys):
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    hf.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(tmp_path)
    printed = plan(monkeypatch, capsys, tmp_path, "--quantization=fp8", "--kv-cache-dtype=fp8")
    # Llama 3.1 8B: 7.5 billion weights of one byte, and 0.53 billion embeddings of two.
    assert "Weights: 8.0 GiB" in printed and "KV for each token: 64 KiB" in printed
    config = hf.GptOssConfig(
        architectures=["GptOssForCausalLM"], quantization_config={"quant_method": "mxfp4"}
    )
    config.save_pretrained(tmp_path)
    assert 60 < float(plan(monkeypatch, capsys, tmp_path).partition("Weights: ")[2].split()[0]) < 65
