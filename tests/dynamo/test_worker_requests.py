"""Dynamo's requests in the shapes that are hard to get from its front end, on a real engine."""

import asyncio
import base64
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import transformers as hf
from dynamo._core import Context
from dynamo.llm.exceptions import EngineShutdown, InvalidArgument
from tokenizers import Tokenizer

from despina import Engine
from despina.dynamo.disaggregation import Role
from despina.dynamo.generation import Generation
from despina.dynamo.prompt_files import prompt_folder
from despina.dynamo.requests import read_request
from despina.dynamo.routing import FollowedGroup
from despina.errors import LoadError
from tests.support.fleet import WORKER
from tests.support.media import picture
from tests.support.sound import wav_of
from tests.support.web import Web

PROMPT = list(range(40, 75))
SMALL = {"num_gpu_blocks_override": 99, "served_model_name": "m"}


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny("llama"), scheduling_policy="priority", **SMALL) as engine:
        yield engine


def chunks_of(engine, request):
    async def collect():
        generation = Generation(engine._frontend, metrics=None, role=Role())
        return [chunk async for chunk in generation.generate(request, Context())]

    return asyncio.run(collect())


def tokens_in(chunks):
    return [token_id for chunk in chunks for token_id in chunk["token_ids"]]


def migrated(request, chunks):
    """Return `request` as the front end sends it again after `chunks`."""
    output = tokens_in(chunks)
    conditions = dict(request["stop_conditions"])
    for name in conditions.keys() & {"min_tokens", "max_tokens"}:
        conditions[name] = max(0, conditions[name] - len(output))
    return request | {
        "token_ids": request["token_ids"] + output,
        "stop_conditions": conditions,
        "migration_link": chunks[0]["worker_trace_link"],
    }


def assert_resumes_anywhere(engine, request):
    whole = chunks_of(engine, request)
    assert len(whole) > 8
    for cut in (1, 4, len(whole) - 1):
        rest = chunks_of(engine, migrated(request, whole[:cut]))
        assert tokens_in(rest) == tokens_in(whole[cut:])
        assert rest[-1]["finish_reason"] == whole[-1]["finish_reason"]
        assert rest[-1]["completion_usage"]["prompt_tokens"] == whole[-1]["completion_usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("sampling", "conditions"),
    [
        ({"seed": 1, "temperature": 2.0}, {"max_tokens": 30}),
        ({"temperature": 0.0, "presence_penalty": -2.0, "frequency_penalty": 1.0}, {"max_tokens": 30}),
        ({"temperature": 0.0}, {"min_tokens": 9, "stop_token_ids": list(range(20, 260))}),
        ({"temperature": 0.0, "guided_decoding": {"regex": "a[0-9]{9}b"}}, {}),
    ],
)
def test_a_migrated_request_goes_on_as_if_undisturbed(engine, sampling, conditions):
    request = {"token_ids": PROMPT, "sampling_options": sampling, "stop_conditions": conditions}
    assert_resumes_anywhere(engine, request | {"eos_token_ids": sorted(end_ids(engine))})


def end_ids(engine):
    return engine._frontend.input_processor.defaults.end_token_ids


def test_a_request_migrates_with_a_draft_model_and_a_default_length(tiny):
    settings = {
        "speculative_config": {"model": str(tiny("llama3")), "num_speculative_tokens": 2},
        "override_generation_config": {"max_new_tokens": 30},
    }
    request = {
        "token_ids": PROMPT,
        "sampling_options": {"seed": 1, "temperature": 2.0},
        "stop_conditions": {"ignore_eos": True},
    }
    with Engine(tiny("llama"), **SMALL, **settings) as engine:
        assert_resumes_anywhere(engine, request)


def test_images_follow_the_media_policy_and_migrate(tiny):
    def request_for(url):
        return {
            "token_ids": [1, 2, 3],
            "multi_modal_data": {"image_url": [{"Url": url}]},
            "extra_args": {"formatted_prompt": "<s>User:<image>What?<end_of_utterance>Assistant:"},
            "stop_conditions": {"max_tokens": 12, "ignore_eos": True},
        }

    image = picture(64, 48)
    with (
        Web(image) as web,
        Engine(tiny("idefics3"), allowed_media_domains=["127.0.0.1"], **SMALL) as engine,
    ):
        request = request_for(f"{web.url}/file")
        expected = engine.generate("What?", images=[image], max_tokens=12, ignore_eos=True)
        assert tokens_in(chunks_of(engine, request)) == expected.token_ids
        assert_resumes_anywhere(engine, request)
        with pytest.raises(InvalidArgument, match="allowed_media_domains"):
            chunks_of(engine, request_for(f"{web.url}/file".replace("127.0.0.1", "localhost")))


def test_audio(tiny):
    clip = wav_of(0.5 * np.sin(np.arange(16_000) / 7))
    text = "<|im_start|>user\n<|audio_bos|><|AUDIO|><|audio_eos|>What?<|im_end|>"
    request = {
        "token_ids": [1, 2, 3],
        "multi_modal_data": {
            "audio_url": [{"Url": f"data:audio/wav;base64,{base64.b64encode(clip).decode()}"}]
        },
        "extra_args": {"formatted_prompt": text},
        "sampling_options": {"temperature": 0.0},
        "stop_conditions": {"max_tokens": 12, "ignore_eos": True},
    }
    with Engine(tiny("qwen2_audio"), **SMALL) as engine:
        expected = engine.generate(text, audio=[clip], temperature=0, max_tokens=12, ignore_eos=True)
        assert tokens_in(chunks_of(engine, request)) == expected.token_ids


DEEP = json.loads('{"a":' * 70 + "1" + "}" * 70)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt_embeds": "AAAA"}, "`prompt_embeds`"),
        ({"encoder_result": {"a": 1}, "kv_hint": {"a": 1}}, "`encoder_result`, `kv_hint`"),
        ({"bootstrap_info": {"bootstrap_room": 1}}, "`bootstrap_info`"),
        ({"media_io_kwargs": {"video": {"fps": 1}}}, "`media_io_kwargs`"),
        ({"from_a_later_version": 0}, "`from_a_later_version`"),
        ({"sampling_options": {"use_beam_search": True}}, "`sampling_options.use_beam_search`"),
        ({"sampling_options": {"best_of": 2}}, "`best_of`"),
        ({"sampling_options": {"length_penalty": 2.0}}, "`length_penalty`"),
        ({"extra_args": {"nvext": {"metadata_upload": {"url": "a"}}}}, "`extra_args.nvext.metadata_upload`"),
        ({"multi_modal_data": {"image_url": [{"Url": "a"}]}}, "`extra_args.formatted_prompt`"),
        (
            {"multi_modal_data": {"image_url": [{"Decoded": {}}]}, "extra_args": {"formatted_prompt": "a"}},
            "Decoded",
        ),
        ({"migration_link": {"trace_id": "a", "span_id": "b"}}, "`migration_link`"),
        ({"sampling_options": {"guided_decoding": {"json": DEEP}}}, "`max_parameter_depth`"),
        ({"sampling_options": {"guided_decoding": {"structural_tag": DEEP}}}, "`max_parameter_depth`"),
        ({"model": "another"}, "LoRA"),
        (
            {"sampling_options": {"guided_decoding": {"regex": "a"}}, "require_reasoning": True},
            "`reasoning_parser`",
        ),
    ],
)
def test_a_field_that_is_not_honoured_is_named(engine, fields, cause):
    with pytest.raises(InvalidArgument, match=re.escape(cause)):
        chunks_of(engine, {"token_ids": PROMPT, **fields})


def test_empty_fields_ask_for_nothing_and_a_high_priority_goes_first(engine):
    request = {"token_ids": PROMPT, "later": None, "other": [], "flag": False, "routing": {"priority": 3}}
    _, params = read_request(request, engine._frontend)
    assert params.priority == -3


def test_an_end_token_that_the_front_end_would_print_is_left_out(engine):
    (end_id,) = end_ids(engine)
    request = {"token_ids": PROMPT, "extra_args": {"sampling_options": {"allowed_token_ids": [end_id]}}}
    assert tokens_in(chunks_of(engine, request)) == []
    assert tokens_in(chunks_of(engine, request | {"eos_token_ids": [end_id]})) == [end_id]


def test_a_closed_engine_has_its_requests_migrated(tiny):
    engine = Engine(tiny("llama"), **SMALL)
    engine.close()
    with pytest.raises(EngineShutdown):
        chunks_of(engine, {"token_ids": PROMPT})


@pytest.mark.parametrize("name", ["qwen2", "qwen3_next"])
def test_the_router_follows_full_attention_in_a_mixed_model(tiny, name):
    with Engine(tiny(name), **SMALL) as engine:
        limits = engine._frontend.core.limits
    summary = FollowedGroup(limits).summary
    assert len(limits.groups) > 1
    assert type(limits.groups[summary.number].kind).__name__ == "FullAttention"
    assert summary.block_size == limits.groups[summary.number].block_tokens


def test_the_front_end_gets_a_tokenizer_file_that_the_checkpoint_lacks(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert not (tiny("opt") / "tokenizer.json").exists()
    with Engine(tiny("opt"), **SMALL) as engine:
        folder = prompt_folder(engine._frontend)
    text = "the theme, déjà vu"
    expected = hf.AutoTokenizer.from_pretrained(tiny("opt")).encode(text)
    assert Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids == expected


def test_a_checkpoint_that_the_front_end_cannot_read_is_refused(tiny):
    with Engine(tiny("pixtral_mistral"), **SMALL) as engine, pytest.raises(LoadError, match=r"config\.json"):
        prompt_folder(engine._frontend)


# The command fails on these before it opens any socket.


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--port=8000"], "--http-port"),
        (["--connector", "lmcache"], "--connector"),
        (["--tool-call-parser=granite"], "--dyn-tool-call-parser"),
        (['--default-chat-template-kwargs={"a": 1}'], "default_chat_template_kwargs"),
        (["--no-such-flag"], "--no-such-flag"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_named(flags, cause):
    ended = subprocess.run([*WORKER, "/no/such/model", *flags], capture_output=True, text=True)
    assert ended.returncode != 0
    assert cause in ended.stderr
    assert "Traceback" not in ended.stderr


def test_a_missing_dynamo_is_one_line_with_the_cure():
    program = "import sys; sys.modules['dynamo'] = None; from despina.cli.main import main; main()"
    ended = subprocess.run([sys.executable, "-c", program, "dynamo", "model"], capture_output=True, text=True)
    (line,) = ended.stderr.splitlines()
    assert "pip install --no-deps ai-dynamo" in line
