import json

import pytest

from despina import LoadError
from despina.engine.config.settings import parse_settings, read_model_json


def test_quoted_values_are_read_as_meant():
    values = {"enforce_eager": "true", "enable_prefix_caching": "False", "max_model_len": "512", "seed": None}
    settings = parse_settings(
        {"model": "m", "gpu_memory_utilization": "0.5", "limit_mm_per_prompt": {"image": "2"}, **values}
    )
    assert (settings.enforce_eager, settings.enable_prefix_caching, settings.max_model_len) == (
        True,
        False,
        512,
    )
    assert (
        settings.gpu_memory_utilization,
        settings.media_limit("image"),
        settings.media_limit("audio"),
    ) == (0.5, 2, 64)


def test_harmless_vllm_keys_are_accepted_with_one_log_line(caplog):
    caplog.set_level("INFO", "despina")
    harmless = {
        "swap_space": 4,
        "trust_remote_code": True,
        "pipeline_parallel_size": "1",
    }
    assert parse_settings({"model": "m", **harmless}) == parse_settings({"model": "m"})
    assert caplog.messages == [f"These vLLM settings change nothing here: {', '.join(harmless)}"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": None}, "`model` is missing"),
        ({"max_modle_len": 5}, "unknown key `max_modle_len`; did you mean `max_model_len`"),
        ({"quantization": "gguf"}, "`quantization` cannot be 'gguf'"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "`kv_cache_dtype` cannot be 'fp8_e5m2'"),
        ({"pipeline_parallel_size": 2}, "`pipeline_parallel_size` cannot be 2; only 1"),
        ({"allowed_media_domains": ["https://localhost"]}, "`allowed_media_domains` cannot be"),
        ({"dtype": "int8"}, "`dtype` cannot be 'int8'"),
        ({"max_num_seqs": 0}, "`max_num_seqs` cannot be 0"),
        ({"enforce_eager": "maybe"}, "`enforce_eager` cannot be 'maybe'"),
    ],
)
def test_other_keys_and_values_are_named(values, message):
    with pytest.raises(LoadError, match=message):
        parse_settings({"model": "m", **values})


def test_a_relative_path_is_tried_beside_the_file_first(tmp_path):
    (tmp_path / "weights").mkdir()
    values = {"model": "weights", "tokenizer": "org/name", "chat_template": "{{ x }}" * 999}
    (tmp_path / "model.json").write_text(
        json.dumps(values, indent=1).replace("\n", "\r\n"), encoding="utf-8-sig"
    )
    assert read_model_json(tmp_path / "model.json") == values | {"model": str(tmp_path / "weights")}


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), ('{\n "a": 1 "b"}', "line 2 column 9"), ("[]", "a JSON object")],
)
def test_a_broken_file_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "model.json").write_text(content)
    with pytest.raises(LoadError, match=message) as raised:
        read_model_json(tmp_path / "model.json")
    assert "model.json" in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_model_json_as_windows_and_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "modèles 猫").mkdir()
    text = '{\n\t"model": "modèles 猫",\n\t"max_model_len": "512",\n\t"enforce_eager": "True"\n}\n\n'
    (tmp_path / "model.json").write_text(text, encoding, newline=newline)
    expected = {"model": str(tmp_path / "modèles 猫"), "max_model_len": 512, "enforce_eager": True}
    assert parse_settings(read_model_json(tmp_path / "model.json")) == parse_settings(expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\r\n"model": "modèles"}'.encode("cp1252"), "line 2 column 14; save it as UTF-8"),
        (rb'{"model": "C:\models"}', "escape: line 1 column 14"),
        (b"[" * 10**5, "not valid JSON"),
    ],
    ids=["code page", "backslash", "deep"],
)
def test_what_cannot_be_read_has_its_place_named(tmp_path, content, message):
    (tmp_path / "model.json").write_bytes(content)
    with pytest.raises(LoadError, match=f"model.json .*{message}"):
        read_model_json(tmp_path / "model.json")
