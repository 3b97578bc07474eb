import json

import pytest

from despina import LoadError
from despina.engine.config.settings import Settings, parse_settings, read_model_json
from despina.engine.config.vllm_settings import FIXED_KEYS, IGNORED_KEYS, TRANSLATED_KEYS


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
        ({"quantization": "bitsandbytes"}, "`quantization` cannot be 'bitsandbytes'"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "`kv_cache_dtype` cannot be 'fp8_e5m2'"),
        ({"pipeline_parallel_size": 2}, "`pipeline_parallel_size` cannot be 2: use `tensor_parallel_size`"),
        ({"allowed_media_domains": ["https://localhost"]}, "`allowed_media_domains` cannot be"),
        ({"dtype": "int8"}, "`dtype` cannot be 'int8'"),
        ({"max_num_seqs": 0}, "`max_num_seqs` cannot be 0"),
        ({"enforce_eager": "maybe"}, "`enforce_eager` cannot be 'maybe'"),
    ],
)
def test_other_keys_and_values_are_named(values, message):
    with pytest.raises(LoadError, match=message):
        parse_settings({"model": "m", **values})


def test_vllms_older_and_newer_spellings_are_honoured():
    theirs = {
        "max_model_len": -1,
        "max_num_batched_tokens": "2K",
        "kv_cache_memory_bytes": "1.5g",
        "rope_scaling": '{"rope_type": "linear", "factor": 2}',
        "rope_theta": 1e6,
        "hf_overrides": {"vocab_size": 9},
        "language_model_only": "true",
        "speculative_model": "[ngram]",
        "num_speculative_tokens": 5,
        "ngram_prompt_lookup_max": 3,
        "max_logprobs": 100,
        "tokenizer_mode": "slow",
    }
    ours = {
        "max_num_batched_tokens": 2048,
        "kv_cache_memory_bytes": 1_500_000_000,
        "hf_overrides": {
            "vocab_size": 9,
            "rope_scaling": {"rope_type": "linear", "factor": 2},
            "rope_theta": 1e6,
        },
        "limit_mm_per_prompt": {"image": 0, "audio": 0},
        "speculative_config": {"model": "[ngram]", "num_speculative_tokens": 5, "prompt_lookup_max": 3},
    }
    assert parse_settings({"model": "m", **theirs}) == parse_settings({"model": "m", **ours})
    limits = {"image": {"count": 3, "width": 512}}
    assert parse_settings({"model": "m", "limit_mm_per_prompt": limits}).media_limit("image") == 3


def test_neutral_values_change_nothing():
    neutral = {"disable_sliding_window": "false", "num_scheduler_steps": 8, "async_scheduling": True}
    neutral |= {"attention_backend": "FLASHINFER", "lora_dtype": "auto", "language_model_only": False}
    neutral |= {"structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": False}}
    for values in (neutral, dict.fromkeys([*FIXED_KEYS, *IGNORED_KEYS, *TRANSLATED_KEYS])):
        assert parse_settings({"model": "m", **values}) == parse_settings({"model": "m"})
    assert len(keys := [*FIXED_KEYS, *IGNORED_KEYS, *TRANSLATED_KEYS, *Settings.__struct_fields__]) == len(
        set(keys)
    )


def test_one_load_names_all_bad_keys_and_no_secret():
    bad = {"hf_token": "hf_secret", "disable_sliding_window": True, "max_num_seqs": 0, "dtyp": "half"}
    with pytest.raises(LoadError) as raised:
        parse_settings({"model": "m", **bad})
    assert all(f"`{key}`" in str(raised.value) for key in bad) and "hf_secret" not in str(raised.value)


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
