import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from despina import Engine, InvalidRequest, LoadError
from tests.support.cases import CASES
from tests.support.checkpoints import edited_copy
from tests.support.harness import SMALL, Harness, embed
from tests.support.oracle import Case, Oracle, assert_output_matches
from tests.support.real_models import SMOLLM2


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "copy")


def edit_weights(folder, changes):
    weights = load_file(folder / "model.safetensors") | changes
    save_file(
        {name: weight.clone() for name, weight in weights.items() if weight is not None}, folder / "edited"
    )
    (folder / "edited").replace(folder / "model.safetensors")


def test_one_of_the_parity_checkpoints_is_sharded(tiny):
    assert len(Harness(tiny("llama3")).family.checkpoint.weight_files()) > 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model.layers.1.self_attn.k_proj.weight": None},
            "missing: decoder.layers.1.self_attn.k_proj.weight",
        ),
        ({"model.layers.0.mlp.up_proj.bias": torch.zeros(80)}, "left over: model.layers.0.mlp.up_proj.bias"),
        (
            {"model.norm.weight": torch.zeros(1)},
            r"model.norm.weight has the shape \[1\], but the config implies \[48\]",
        ),
    ],
)
def test_weights_that_do_not_match_the_config_fail_the_load(folder, changes, message):
    edit_weights(folder, changes)
    with pytest.raises(LoadError, match=message):
        Engine(folder, **SMALL)


def test_derived_tensors_are_skipped_and_a_stored_head_is_shared_only_if_equal(folder):
    embeddings = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].clone()
    edit_weights(
        folder, {"lm_head.weight": embeddings, "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    )
    assert Harness(folder).model.decoder.lm_head is None
    edit_weights(folder, {"lm_head.weight": -embeddings})
    model = Harness(folder).model
    torch.testing.assert_close(model.decoder.logits(torch.eye(48, device=model.device)).cpu(), -embeddings.T)


def test_missing_and_broken_files_are_named_and_dummy_weights_need_none(folder):
    (folder / "model.safetensors").write_bytes(b"cut off")
    with pytest.raises(LoadError, match=r"cannot read .*model\.safetensors"):
        Engine(folder, **SMALL)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(LoadError, match=r"cannot read .*pytorch_model\.bin: it is broken"):
        Engine(folder, **SMALL)
    (folder / "pytorch_model.bin").unlink()
    with pytest.raises(LoadError, match=r"lacks model\.safetensors, and also pytorch_model\.bin"):
        Engine(folder, **SMALL)
    with Engine(folder, load_format="dummy", **SMALL) as engine:
        assert -100 < engine.generate("the", logprobs=0).cumulative_logprob < 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"architectures": ["MambaForCausalLM"]},
            "MambaForCausalLM, is not supported by a family of ours.*Qwen3ForCausalLM",
        ),
        ({"hidden_act": "mish"}, "activation 'mish' is not supported"),
    ],
)
def test_what_we_cannot_compute_is_refused(tiny, tmp_path, changes, message):
    with pytest.raises(LoadError, match=message):
        Engine(edited_copy(tiny("llama"), tmp_path, "config.json", **changes), **SMALL, model_impl="despina")


def test_auto_runs_what_our_family_lacks_in_transformers_code(tiny, tmp_path):
    harness = Harness(folder := edited_copy(tiny("llama"), tmp_path, "config.json", hidden_act="mish"))
    harness.check(harness.new_core(), CASES["llama"], Oracle(folder), 4)
    with pytest.raises(
        LoadError, match=r"is MambaForCausalLM, and it is not supported.*has LlamaForCausalLM built in"
    ):
        Engine(folder, hf_overrides={"architectures": ["MambaForCausalLM"]})


def test_loading_holds_no_second_copy_and_shows_progress():
    program = f"""
import psutil, torch
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.models.registry import load_family
from despina.engine.ops.cpu.portable import PORTABLE_OPS
from despina.engine.models.native.loader import load_model
from despina.engine.config.settings import Settings
family = load_family(Checkpoint.open(Settings(model={SMOLLM2!r})))
before = psutil.Process().memory_info().rss
model = load_model(family, PORTABLE_OPS, torch.device("cpu"), torch.bfloat16)
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
print((peak - before) / sum(weight.nbytes for weight in model.parameters()))
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (
        0.9 < float(finished.stdout) < 1.4
    )  # the embeddings, a fifth of it all, are mapped while they are copied
    assert "Loading weights: 100%" in finished.stderr


def test_a_single_file_is_read_before_the_index_that_an_earlier_save_left(tiny, oracle, tmp_path):
    oracle("llama").model.save_pretrained(
        folder := shutil.copytree(tiny("llama"), tmp_path / "copy"), max_shard_size="50KB"
    )
    index = (folder / "model.safetensors.index.json").read_text()
    oracle("llama").model.save_pretrained(folder)
    (folder / "model.safetensors.index.json").write_text(index)  # transformers may have left it itself
    harness = Harness(folder)
    harness.check(harness.new_core(), CASES["llama"][:1], oracle("llama"), 4)


@pytest.mark.parametrize(
    "name", ["llama", "qwen3", "mistral", "gemma2", "opt", "idefics3", "qwen2_vl", "llava"]
)
def test_a_base_model_loads_and_generates_only_if_its_head_is_tied(name, tiny, oracle, tmp_path):
    model, case = oracle(name).model, Case("no picture at all")
    folder = shutil.copytree(
        tiny(name), tmp_path / "copy", ignore=shutil.ignore_patterns("model.safetensors*")
    )
    model.base_model.save_pretrained(folder)
    assert not any(key.startswith(("model.", "lm_head.")) for key in load_file(folder / "model.safetensors"))
    token_ids = oracle(name).answer(case, 4).prompt_ids
    with Engine(folder, **SMALL) as engine:
        state = model.base_model(torch.tensor([token_ids])).last_hidden_state[0, -1]
        torch.testing.assert_close(embed(engine, token_ids), state / state.norm(), atol=1e-5, rtol=1e-4)
        if model.lm_head.weight is model.get_input_embeddings().weight:
            output = engine.generate(case.text, max_tokens=4, logprobs=1, ignore_eos=True)
            assert_output_matches(output, oracle(name).answer(case, 4))
        else:
            with pytest.raises(InvalidRequest, match="saved without its `lm_head`"):
                engine.generate(case.text)
