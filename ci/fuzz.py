"""Fuzzes Despina's own parsers. Each must give a result or its own error, whatever the bytes.

    python ci/fuzz.py payload parameters model_json messages --seconds 600

With atheris installed it is guided by coverage, and writes a failing input to crash-*. Without, it mutates
the same seeds at random, and prints one.
"""

import argparse
import base64
import contextlib
import importlib.util
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from despina.engine.chat import message_reader
from despina.engine.chat import messages as chat_messages
from despina.engine.config import parsing, settings, vllm_settings
from despina.engine.inputs import sampling_params
from despina.errors import InvalidRequest, LoadError
from despina.multimodal import payload

SCRATCH = tempfile.TemporaryDirectory()
SMALL = settings.parse_settings({"model": "m", "max_text_bytes": 1000, "limit_mm_per_prompt": {"image": 2}})


def fuzz_payload(data):
    for spelling in (data, data.decode(errors="surrogateescape")):
        with contextlib.suppress(InvalidRequest):
            assert 0 < len(payload.file_bytes(spelling, 1000)) <= 1000
    if data:
        for text in (
            base64.encodebytes(data),
            b"data:;base64," + base64.urlsafe_b64encode(data).rstrip(b"="),
        ):
            assert payload.file_bytes(text) == data


def fuzz_parameters(data):
    with contextlib.suppress(InvalidRequest):
        params = sampling_params.parse_sampling_params(parsing.read_parameters(data, "parameters", 4000, 64))
        assert all(params.stop_strings) and 0 <= (params.temperature or 0) < float("inf")


def fuzz_model_json(data):
    (path := Path(SCRATCH.name) / "model.json").write_bytes(data)
    with contextlib.suppress(LoadError):
        assert settings.parse_settings(settings.read_model_json(path)).model


def fuzz_messages(data):
    with contextlib.suppress(InvalidRequest):
        turns = message_reader.read_messages(data, SMALL, 100)
        assert {turn.role for turn in turns} <= {"system", "user", "assistant", "tool"}
        assert len("".join(chat_messages.texts_in(turns)).encode()) <= SMALL.max_text_bytes


def each_key_with_each_value(keys, **base):
    values = [1, "0.5", "true", None, ["a"], "[1]", {"image": 1}, '{"max_pattern_size": 2, "min_count": 2}']
    return [json.dumps(base | {key: value}).encode() for key in keys for value in values]


PARTS = [
    {"type": "text", "text": "é"},
    {"type": "image_url", "image_url": {"url": "data:;base64,AA=="}},
    {"type": "input_audio", "input_audio": {"data": "AA==", "format": "wav"}},
]
CHAT = [{"role": "user", "content": PARTS}, {"role": "assistant", "content": "a", "tool_calls": []}]
SETTINGS = [*settings.Settings.__struct_fields__, *vllm_settings.FIXED_KEYS, *vllm_settings.TRANSLATED_KEYS]
TARGETS = {
    "payload": (
        fuzz_payload,
        [b"data:image/png;base64,AAEC\r\nAw==", b"file:///a.png", b"\x89PNG\0", b"_-8"],
    ),
    "parameters": (
        fuzz_parameters,
        each_key_with_each_value(sampling_params.SamplingParams.__struct_fields__),
    ),
    "model_json": (fuzz_model_json, each_key_with_each_value(SETTINGS, model="m")),
    "messages": (fuzz_messages, [json.dumps(CHAT).encode()]),
}
WORDS = [
    b"\\ud800",
    b"\\u0000",
    b"1e999",
    b"NaN",
    b"-",
    b"9" * 30,
    b"null",
    b"[",
    b"{}",
    b'"',
    b"\xef\xbb\xbf",
]


def run_guided(target, seeds, seconds):
    import atheris

    # Not on import: the sampling parameters bring in torch, which would take minutes to instrument.
    for module in (payload, parsing, settings, message_reader, chat_messages):
        for function in vars(module).values():
            if getattr(function, "__module__", None) == module.__name__ and hasattr(function, "__code__"):
                atheris.instrument_func(function)
    (corpus := Path(SCRATCH.name) / "corpus").mkdir()
    for index, seed in enumerate(seeds):
        (corpus / str(index)).write_bytes(seed)
    (words := Path(SCRATCH.name) / "words").write_text(
        "".join('"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in WORDS)
    )
    flags = [
        f"-max_total_time={seconds}",
        f"-dict={words}",
        "-timeout=10",
        "-verbosity=0",
        "-print_final_stats=1",
    ]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], target)
    atheris.Fuzz()


def run_blind(target, seeds, seconds):
    deadline, count = time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        data, count = bytearray(random.choice(seeds)), count + 1
        for _ in range(random.randint(1, 4)):
            at = random.randint(0, len(data))
            pieces = [b"", random.randbytes(1), random.choice(WORDS), random.choice(seeds)[at : at + 20]]
            data[at : at + random.randint(0, 3)] = random.choice(pieces)
        try:
            target(bytes(data))
        except Exception as error:
            error.add_note(f"The input: {bytes(data)!r}")
            raise
    print(f"{count} inputs, no fault")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    arguments = parser.parse_args()
    for name in arguments.targets:
        if not importlib.util.find_spec("atheris"):
            run_blind(*TARGETS[name], arguments.seconds)
        elif len(arguments.targets) == 1:
            run_guided(*TARGETS[name], arguments.seconds)
        else:  # libFuzzer ends its process
            subprocess.run([sys.executable, __file__, name, f"--seconds={arguments.seconds}"], check=True)


if __name__ == "__main__":
    main()
