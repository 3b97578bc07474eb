"""Each of vLLM's flags works or is refused, and a stored model.json opens whichever of them it has."""

import argparse
import json
import os
import shlex
import time
from pathlib import Path

import pytest

from despina.cli import serve
from despina.cli.serve_model import prepare_model
from despina.cli.triton_flags import settle_flags
from despina.engine.config.settings import parse_settings, read_model_json
from despina.engine.config.vllm_settings import UNMET_KEYS
from despina.errors import LoadError
from despina.gateway import launch
from despina.gateway.options import read_options
from tests.support.certificates import make_certificate, openssl


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in [name for name in os.environ if "API_KEY" in name or name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


def read(command):
    """The arguments and Triton's flags, as `despina serve` has them before it starts anything."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    serve.add_arguments(parser)
    arguments, words = parser.parse_known_args(shlex.split(command))
    if not arguments.model_repository:
        words = prepare_model(arguments, words)
    words = settle_flags(arguments, words)
    read_options(arguments)
    return arguments, words


def written(arguments):
    files = Path(arguments.model_repository[0]).rglob("*.*")
    return {path.name: path.read_text() for path in files}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("m --enable-sleep-mode", "--enable-sleep-mode is not supported as given: to free the GPU, unload"),
        ("m --numa-bind --enable-mfu-metrics", "(?s)--numa-bind .*--enable-mfu-metrics"),
        ("m --uds /run/a", "--uds .*: listen on --host"),
        ("m --middleware a.b", "--middleware .*: no outside code is run"),
        ("m --no-enable-tokenizer-info-endpoint", "it is always on"),
        ("m --config a.yaml", "give its keys as flags"),
        ("m --device tpu", "give auto, cpu or cuda"),
        ("m --otlp-traces-endpoint grpc://127.0.0.1:4317", "OTLP over HTTP, not gRPC"),
        ("m --otlp-traces-endpoint http://127.0.0.1:4317", "OTLP over HTTP, not gRPC"),
        ("m --otlp-traces-endpoint 127.0.0.1:4318", "OTLP over HTTP, not gRPC"),
        ("m --otlp-traces-endpoint http://127.0.0.1:4318 --trace-config mode=triton", "leave them out"),
        ("m --api-key a ''", "the API key is empty"),
        ("m --api-key a -Xsecret", "^a word is no flag, and may be a key; [^X]*$"),
        ("m --ssl-certfile a --ssl-ca-certs b", "--ssl-ca-certs needs --ssl-cert-reqs"),
        ("m --ssl-certfile a --ssl-cert-reqs 2", "--ssl-cert-reqs needs --ssl-ca-certs"),
        ("m --allow-credentials", "--allow-credentials needs --allowed-origins"),
        ("""m --allowed-origins '["app.example"]'""", "no browser sends 'app.example'"),
        ("--model-repository . --api-key a", "--api-key is the gateway's, and needs --openai-port"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(command, message):
    with pytest.raises(LoadError, match=message):
        read(command)


def test_neutral_flags_and_a_recipes_tuning_are_taken():
    neutral = "--no-enable-sleep-mode --enable-request-id-headers -asc 1 --disable-log-requests --device cpu"
    tuning = "-O3 -cc.cudagraph_mode=FULL --async-scheduling --stream-interval 20 --max-num-active-seqs 8"
    arguments, words = read(f"m {neutral} {tuning} --device-memory-utilization 0.5")
    files = written(arguments)
    settings = parse_settings(json.loads(files["model.json"]))
    assert (settings.stream_interval, settings.max_num_seqs, settings.gpu_memory_utilization) == (20, 8, 0.5)
    assert "KIND_CPU" in files["config.pbtxt"] and len(words) == len(read("m")[1])


def test_one_model_needs_no_auto_complete_unless_a_flag_of_tritons_decides_that():
    arguments, words = read("m")
    assert "--disable-auto-complete-config" in words and "text_input" in written(arguments)["config.pbtxt"]
    assert "--disable-auto-complete-config" not in read("m --strict-model-config=false")[1]


def test_a_stored_key_that_cannot_be_met_opens_and_says_what_to_do(caplog):
    assert parse_settings({"model": "m", **dict.fromkeys(UNMET_KEYS, "on")}) == parse_settings({"model": "m"})
    assert len(caplog.messages) == len(UNMET_KEYS)
    assert (
        "The setting `shutdown_timeout` has no effect: give it to `despina serve` as a flag"
        in caplog.messages
    )


def test_a_stored_value_that_the_first_release_took_opens_but_is_no_flag(tmp_path, caplog):
    bad = {"scheduling_policy": "FCFS", "log_level": "trace", "max_num_scheduled_tokens": 0}
    (tmp_path / "model.json").write_text(json.dumps({"model": "m", "stream_interval": 2, **bad}))
    stored = parse_settings(read_model_json(tmp_path / "model.json"))
    assert stored == parse_settings({"model": "m", "stream_interval": 2})
    for key, value in bad.items():
        assert f"`{key}` has no effect" in caplog.text
        with pytest.raises(LoadError, match="cannot be"):
            read(f"m --{key} {value}")


def test_keys_come_from_flags_or_else_variables_and_go_nowhere_else(monkeypatch):
    monkeypatch.setenv("DESPINA_API_KEY", "one key\n")
    monkeypatch.setenv("DESPINA_API_KEYS", "two three")
    assert read_options(read("m")[0]).api_keys == ["one key", "two", "three"]
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert read_options(read("m")[0]).api_keys == ["theirs"]
    assert read("m --api-key overridden --api_key=-dashed")[0].api_key == ["-dashed"]
    assert read("--openai-api-key one m")[0].api_key == ["one"]
    arguments, words = read("m --api-key secret1 secret2")
    options = read_options(arguments)
    assert options.api_keys == ["secret1", "secret2"]
    assert "secret" not in repr([words, written(arguments), options])


def test_a_flag_with_a_space_after_the_keys_is_no_key():
    arguments, _ = read("""m --api-key a 'b c' --limit-mm-per-prompt='{"image": 4}' --seed 1""")
    settings = parse_settings(json.loads(written(arguments)["model.json"]))
    assert (arguments.api_key, settings.limit_mm_per_prompt) == (["a", "b c"], {"image": 4})
    arguments, words = read("--model-repository . --openai-port 0 --api-key a '--log-file=my log'")
    assert (arguments.api_key, words) == (["a"], ["--log-file=my log"])


def test_the_collectors_address_and_ones_own_rate_reach_triton():
    _, words = read("--model-repository . --otlp-traces-endpoint http://127.0.0.1:4318 --trace-config rate=0")
    assert "--trace-config=opentelemetry,url=http://127.0.0.1:4318/v1/traces" in words
    assert [word for word in words if "rate=" in word] == ["rate=0"]


def test_a_bad_certificate_fails_before_anything_listens(tmp_path):
    good = make_certificate(tmp_path / "good")
    other = make_certificate(tmp_path / "other")
    expired = tmp_path / "expired.pem"
    openssl("x509", "-in", good.file, "-signkey", good.key_file, "-days", "0", "-out", expired)
    time.sleep(1)  # it is valid in the second in which it was made
    encrypted = tmp_path / "encrypted.pem"
    openssl("pkey", "-in", good.key_file, "-aes128", "-passout", "pass:word", "-out", encrypted)
    usable = f"--ssl-certfile {good.file} --ssl-keyfile {good.key_file}"
    for flags, message in [
        (f"--ssl-certfile {tmp_path}/absent", "--ssl-certfile .*No such file"),
        (f"--ssl-certfile {good.key_file}", "holds no certificate"),
        (f"--ssl-certfile {good.file}", "--ssl-keyfile"),
        (f"{usable} --ssl-keyfile {other.key_file}", "key values mismatch"),
        (f"{usable} --ssl-keyfile {encrypted}", "the key is encrypted"),
        (f"{usable} --ssl-certfile {expired}", "certificate has expired"),
        (f"{usable} --ssl-cert-reqs 2 --ssl-ca-certs {good.key_file}", "cannot use --ssl-ca-certs"),
        (f"{usable} --ssl-ciphers NONSENSE", "cannot use --ssl-ciphers"),
    ]:
        with pytest.raises(LoadError, match=message):
            launch.listen(read(f"m --port 0 {flags}")[0])
    launch.listen(read(f"m --port 0 {usable}")[0]).close()
