"""`despina plan` refuses what the load refuses, as far as that needs no weights, and nothing else."""

import shutil

import pytest

from despina import Engine, LoadError
from tests.cli.test_plan import plan
from tests.support.harness import SMALL
from tests.support.sweep_media_models import save_media_model
from tests.support.sweep_models import save_tiny_model


def without_weights(folder, target):
    return shutil.copytree(folder, target / "no weights", ignore=shutil.ignore_patterns("*.safetensors"))


def assert_both_refuse(folder, cause, tmp_path, monkeypatch, capsys):
    with pytest.raises(LoadError, match=cause):
        Engine(folder, **SMALL)
    with pytest.raises(SystemExit, match=cause):
        plan(monkeypatch, capsys, without_weights(folder, tmp_path))


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("bloom", "does not call transformers' attention interface"),
        ("doge", "makes an attention mask of its own"),
        ("moshi", "leaves its `sliding_window` to transformers' cache"),
        ("jamba", "in a kind of recurrent layer that we lack"),
    ],
)
def test_a_language_model_that_cannot_be_paged(model_type, cause, tmp_path, monkeypatch, capsys):
    folder = save_tiny_model(model_type, tmp_path / "whole")
    assert_both_refuse(folder, cause, tmp_path, monkeypatch, capsys)


def test_a_model_with_nothing_to_shard(tmp_path, monkeypatch, capsys):
    folder = save_tiny_model("gpt2", tmp_path)
    with pytest.raises(SystemExit, match="its `tp_plan` has no layer that we can shard"):
        plan(monkeypatch, capsys, folder, "--ranks=2")


def test_images_that_reach_the_language_model_in_a_way_that_we_lack(tmp_path, monkeypatch, capsys):
    folder = save_media_model("ernie4_5_vl_moe", tmp_path / "whole")
    assert_both_refuse(folder, "through `moe_mm_token_type_ids` too", tmp_path, monkeypatch, capsys)


def test_a_chat_template_that_drops_images(tiny, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(tiny("glm4v"), tmp_path / "whole")
    (folder / "chat_template.jinja").write_text("{{ messages[0]['content'][-1]['text'] }}")
    assert_both_refuse(folder, "the chat template writes no", tmp_path, monkeypatch, capsys)


@pytest.mark.parametrize(
    ("name", "items"),
    [("glm4v", ["image"]), ("voxtral", ["clip"]), ("qwen3_omni_moe", ["image", "clip"])],
)
def test_a_model_that_loads_is_planned_with_each_kind_of_item(
    name, items, tiny, tmp_path, monkeypatch, capsys
):
    printed = plan(monkeypatch, capsys, without_weights(tiny(name), tmp_path))
    sized = [line for line in printed.splitlines() if line.startswith("Largest") and line.endswith("tokens")]
    assert [line.split()[1].rstrip(":") for line in sized] == items


def test_a_folder_without_its_vocabulary_is_still_planned(tiny, tmp_path, monkeypatch, capsys):
    folder = without_weights(tiny("llava"), tmp_path)
    (folder / "tokenizer.json").unlink()
    assert "Requests of 2,048 tokens that fit" in plan(monkeypatch, capsys, folder)
