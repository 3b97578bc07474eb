"""The `openai` package against one real server with the shipped models, and a tiny PaliGemma."""

import asyncio
import html
import io
import json
import re
import shutil
import socket
import subprocess
import sys
from codecs import utf_8_decode
from contextlib import contextmanager

import av
import httpx
import jsonschema
import msgspec
import numpy as np
import openai
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from despina.bench.workload import Workload
from despina.gateway.logprobs import LogprobWriter, Offsets
from despina.gateway.transcriptions import subtitles
from tests.support.adapters import adapted_oracle
from tests.support.cases import CASES, SQUARE
from tests.support.clients import CL100K_BASE
from tests.support.harness import SMALL
from tests.support.media import CAT, ROOT, SPEECH, turn
from tests.support.metrics import parameter, read_metrics
from tests.support.oracle import Case
from tests.support.real_models import SMOLLM2, SMOLVLM
from tests.support.server import DESPINA, add_model, wait_for
from tests.support.sound import RATE, samples_of, spoken, wav_of
from tests.support.vllm_requests import VLLM_DEFAULTS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says `openai` of /v1/completions

PICTURE, TEXT = CASES["paligemma"][0], Case("no picture at all")
MESSAGES = [turn("user", SQUARE, PICTURE.text)]
TO_THE_LIMIT = {"ignore_eos": True}
LONG = {"model": "tiny", "prompt": "the", "n": 128, "max_tokens": 900}
HEARD = r"[Tt]he train to the city lea(?:d|ve)s at (?:7|seven) in the morning\."
# Valid requests cannot make the engine fail, so this model fails in the backend's words.
BROKEN_MODEL = """
import triton_python_backend_utils as pb_utils
from despina.backend import schema

class TritonPythonModel:
    auto_complete_config = staticmethod(schema.complete)

    def execute(self, requests):
        error = pb_utils.TritonError("Error generating stream: the encoder failed: RuntimeError: no memory")
        for request in requests:
            request.get_response_sender().send(
                pb_utils.InferenceResponse([], error), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            )
"""


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("doll")
    return folder, adapted_oracle(tiny("paligemma"), folder, 0)


@pytest.fixture(scope="module")
def served(server, tiny, adapter):
    repository = server.repository
    settings = SMALL | {"model": tiny("paligemma"), "enable_lora": True, "max_waiting_requests": 70}
    settings |= {"num_gpu_blocks_override": 512}
    add_model(repository, "tiny", settings, config=parameter("REPORT_CUSTOM_METRICS"))
    (repository / "tiny/1/multi_lora.json").write_text(json.dumps({"doll": str(adapter[0])}))
    add_model(repository, "broken", {}, "python", source=BROKEN_MODEL)
    for name in ("tiny", "broken"):
        server.client.load_model(name)
    yield server
    # After all the refusals and dropped connections, nothing holds a model or the server.
    server.client.close()
    server.process.terminate()
    assert server.process.wait(20) == 0 and "successfully unloaded 'tiny'" in server.log
    assert PICTURE.text not in server.log


@pytest.fixture(scope="module")
def client(served):
    options = {"max_retries": 0, "timeout": 120}
    with openai.OpenAI(base_url=served.openai_url, api_key="unused", **options) as client:
        yield client


def chat(client, messages=MESSAGES, model="tiny", **options):
    return client.chat.completions.create(model=model, messages=messages, **options)


def complete(client, prompt=TEXT.text, model="tiny", **options):
    return client.completions.create(model=model, prompt=prompt, **options)


def transcribe(client, file=SPEECH, model="whisper", **options):
    return client.audio.transcriptions.create(model=model, file=("speech.wav", file), **options)


def embed(client, input=TEXT.text, model="tiny", **options):
    return client.embeddings.create(model=model, input=input, **options)


def streamed_chat(client, messages=MESSAGES, model="tiny", **options):
    """As the package itself puts the chunks together."""
    options |= {"stream_options": {"include_usage": True}}
    with client.chat.completions.stream(model=model, messages=messages, **options) as stream:
        return stream.until_done().current_completion_snapshot


def answers(completion):
    return [
        (one.index, one.message.role, one.message.content, one.finish_reason) for one in completion.choices
    ]


def test_the_ready_streaming_models_are_listed(client):
    names = [model.id for model in client.models.list()]
    assert names == ["broken", "pipeline", "smollm2", "smolvlm", "tiny", "doll", "whisper"]
    assert client.models.retrieve("tiny").object == "model"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("smolvlm_http")


def test_a_chat_of_two_turns_about_a_photo_whole_and_streamed(client):
    messages = [turn("user", CAT, "What animal is this?")]
    for next_question, word in [("What colour are its eyes?", "cat"), ("", "green|yellow")]:
        whole = chat(client, messages, "smolvlm", max_tokens=40)
        streamed = streamed_chat(client, messages, "smolvlm", max_tokens=40)
        assert re.search(word, whole.choices[0].message.content.lower())
        assert answers(streamed) == answers(whole) and whole.choices[0].finish_reason == "stop"
        counts = [one.usage.to_dict() for one in (streamed, whole)]
        cached = [one.pop("prompt_tokens_details")["cached_tokens"] for one in counts]
        assert counts[0] == counts[1] and cached[0] == (whole.usage.prompt_tokens - 1) // 16 * 16 >= 64
        messages += [whole.choices[0].message.model_dump(), {"role": "user", "content": next_question}]


def test_the_sample(served):
    command = [sys.executable, ROOT / "samples/openai_client.py", served.openai_url]
    assert subprocess.check_output(command, text=True).strip() == "Cat."


def test_an_answer_about_a_photo_fits_its_schema(client):
    properties = {"animal": {"enum": ["dog", "cat", "bird"]}, "count": {"type": "integer", "maximum": 9}}
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    schema["additionalProperties"] = False
    shape = {"type": "json_schema", "json_schema": {"name": "photo", "strict": True, "schema": schema}}
    messages = [turn("user", CAT, "What animal is this?")]
    (choice,) = chat(client, messages, "smolvlm", response_format=shape, max_tokens=80).choices
    jsonschema.validate(answer := json.loads(choice.message.content), schema)
    assert (answer["animal"], choice.finish_reason) == ("cat", "stop")


def test_speech_is_transcribed_as_json_as_text_and_as_a_stream(client):
    whole = transcribe(client)
    assert re.fullmatch(HEARD, whole.text) and whole.usage.input_tokens == 3
    assert transcribe(client, response_format="text", language="en", temperature=0) == f"{whole.text}\n"
    *deltas, done = transcribe(client, stream=True, prompt="The train leaves.")
    assert "".join(event.delta for event in deltas) == done.text and re.fullmatch(HEARD, done.text)
    assert done.type == "transcript.text.done" and done.usage.input_tokens > 4
    assert transcribe(client, extra_body={"max_tokens": 2}).text.lower() == "the train"


@pytest.mark.parametrize("route", ["transcriptions", "translations"])
def test_speech_takes_vllms_fields_and_those_for_sharing(served, route):
    def post(**fields):
        form = VLLM_DEFAULTS[f"/v1/audio/{route}"] | {"model": "whisper", **fields}
        return httpx.post(
            f"{served.openai_url}/audio/{route}", data=form, files={"file": SPEECH}, timeout=120
        )

    sharing = {"cache_salt": "a", "user": "ann", "priority": 0, "skip_reading_prefix_cache": True}
    assert post(max_completion_tokens=2, **sharing).json()["usage"]["output_tokens"] == 2
    assert "`scheduling_policy`" in post(priority=1).text  # says the model, which serves them as they come
    assert "`to_language` is not supported" in post(to_language="de").text


def test_timestamps_come_as_json_and_as_subtitles(client):
    file = wav_of(
        np.concatenate([samples_of(SPEECH), np.zeros(61 * RATE), samples_of(SPEECH), np.zeros(RATE)])
    )
    verbose = transcribe(client, file, response_format="verbose_json", timestamp_granularities=["segment"])
    openai.types.audio.TranscriptionVerbose.model_validate(verbose.to_dict())
    assert (verbose.language, verbose.duration) == ("english", pytest.approx(67.2, abs=0.01))
    assert "".join(one.text for one in verbose.segments).strip() == verbose.text
    assert [(one.id, round(one.start)) for one in verbose.segments] == [(0, 0), (1, 63)]
    for shape in ("srt", "vtt"):
        assert cues_in(transcribe(client, file, response_format=shape)) == [
            (pytest.approx(one.start), pytest.approx(one.end), one.text.strip()) for one in verbose.segments
        ]
    with pytest.raises(openai.BadRequestError, match="srt is not supported with `stream`"):
        transcribe(client, response_format="srt", stream=True)


def cues_in(subtitles):
    """As FFmpeg reads them."""
    with av.open(io.BytesIO(subtitles.encode())) as file:
        return [
            (
                float(one.pts * one.time_base),
                float((one.pts + one.duration) * one.time_base),
                bytes(one).decode(),
            )
            for one in file.demux()
            if one.size
        ]


def test_what_is_said_stays_text_in_subtitles():
    segments = [{"start": 3600.5, "end": 3661.25, "text": " a <b>\n\n2\n00:00:01,000 --> 00:00:02,000 & c"}]
    for is_vtt in (False, True):
        ((start, end, text),) = cues_in(subtitles(segments, is_vtt))
        assert (start, end) == (3600.5, 3661.25) and "<b>" not in text
        assert html.unescape(text).replace("\N{WORD JOINER}", "") == " ".join(segments[0]["text"].split())


def test_speech_is_translated(client):
    file = (
        "bonjour.wav",
        wav_of(spoken("Bonjour, comment allez-vous ? Je suis très content de vous voir.", "fr")),
    )
    text = client.audio.translations.create(model="whisper", file=file).text
    assert "how are you" in text.lower()
    verbose = client.audio.translations.create(model="whisper", file=file, response_format="verbose_json")
    assert (verbose.text, verbose.task, verbose.language) == (text, "translate", "english")


@pytest.mark.parametrize("ask", [chat, streamed_chat])
@pytest.mark.parametrize("lora_name", [None, "doll"])
def test_paligemma_reads_its_processors_prompt(client, oracle, adapter, ask, lora_name):
    expected = (adapter[1] if lora_name else oracle("paligemma")).answer(PICTURE, 12)
    extra = TO_THE_LIMIT | {"lora_name": lora_name}
    completion = ask(client, max_completion_tokens=12, logprobs=True, top_logprobs=3, extra_body=extra)
    (choice,), usage = completion.choices, completion.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(expected.prompt_ids), 12)
    assert (usage.total_tokens, choice.finish_reason) == (len(expected.prompt_ids) + 12, "length")
    steps = choice.logprobs.content
    top = torch.tensor([[entry.logprob for entry in step.top_logprobs] for step in steps])
    torch.testing.assert_close(top, expected.logprobs.topk(3).values, atol=1e-3, rtol=0)
    assert [step.logprob for step in steps] == [step.top_logprobs[0].logprob for step in steps]


def test_a_biased_token_is_not_among_the_likeliest(client, oracle):
    z = oracle("paligemma").tokenizer.convert_tokens_to_ids("z")
    (choice,) = chat(client, max_tokens=3, logit_bias={z: 100}, logprobs=True, top_logprobs=1).choices
    first, wanted = choice.logprobs.content[0], oracle("paligemma").answer(PICTURE, 12).logprobs[0]
    assert (choice.message.content, first.token, first.bytes) == ("zzz", "z", [ord("z")])
    logprobs = [first.logprob, *(entry.logprob for entry in first.top_logprobs)]
    assert logprobs == pytest.approx([wanted[z].item(), wanted.max().item()], abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
def test_a_text_completion_has_its_own_shape_of_logprobs(client, oracle, stream):
    expected = oracle("paligemma").answer(TEXT, 16)
    reply = complete(client, logprobs=2, stream=stream, extra_body=TO_THE_LIMIT)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    tokens, chosen, top, offsets = (
        [item for choice in choices for item in getattr(choice.logprobs, name)]
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    )
    assert chosen == pytest.approx(expected.logprobs.max(-1).values.tolist(), abs=1e-3)
    assert [step[token] for step, token in zip(top, tokens, strict=True)] == chosen
    assert max(map(len, top)) == 2 and choices[-1].finish_reason == "length"
    data = [
        bytes.fromhex(one[6:].replace("\\x", "")) if one.startswith("bytes:") else one.encode()
        for one in tokens
    ]
    texts = [utf_8_decode(b"".join(data[:count]), "replace", False)[0] for count in range(16)]
    assert offsets == [len(TEXT.text + text) for text in texts]


@pytest.mark.parametrize("stream", [False, True])
def test_the_tokens_of_one_character_have_its_bytes(client, stream):
    options = {"extra_body": {"structured_outputs": {"choice": ["🦒!"]}}, "stream": stream}
    reply = chat(client, logprobs=True, top_logprobs=2, **options)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    steps = [step for choice in choices for step in choice.logprobs.content]
    assert [step.bytes for step in steps[:5]] == [[240], [159], [166], [146], [33]]
    assert steps[0].token == "bytes:\\xf0" and all(one.bytes for step in steps for one in step.top_logprobs)
    reply = complete(client, "a", logprobs=0, **options)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert [at for choice in choices for at in choice.logprobs.text_offset] == [1, 1, 1, 1, 2, 3]


def test_what_openais_specification_allows_is_served(client):
    greedy = complete(client, temperature=0).choices
    assert complete(client, top_p=0, temperature=2).choices == greedy
    assert complete(client, temperature=0, stop=[""]).choices == greedy


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat/completions", {"messages": [{"role": "user", "content": "a \ud83d"}]}),
        ("completions", {"prompt": "🦒\\ud83d \ud83d b"}),
        ("completions", {"prompt": "a", "stop": ["\ud83d"]}),
        ("completions", {"prompt": "a", "bad_words": ["\ud83d"]}),
        ("completions", {"prompt": "a", "structured_outputs": {"json": '{"const": "\\ud83d"}'}}),
        ("embeddings", {"input": "\ud83d"}),
    ],
)
def test_half_a_surrogate_pair_is_named(served, route, body):
    reply = httpx.post(f"{served.openai_url}/{route}", content=json.dumps({"model": "tiny", **body}))
    assert (
        reply.status_code == 400 and "\\ud83d is half of a surrogate pair" in reply.json()["error"]["message"]
    )


def test_minus_infinity_and_half_a_character_become_json():
    entries = {
        7: {"logprob": float("-inf"), "rank": 9, "decoded_token": "\N{REPLACEMENT CHARACTER}", "bytes": [240]}
    }
    backend_json = json.dumps([entries]).encode()
    (step,) = msgspec.json.decode(asyncio.run(LogprobWriter().of_chat(backend_json, 0))["content"])
    assert (step["logprob"], step["bytes"], step["top_logprobs"]) == (-9999, [240], [])
    logprobs = asyncio.run(LogprobWriter().of_text(backend_json, Offsets(0))).as_json()
    assert msgspec.json.decode(logprobs["token_logprobs"]) == [-9999]


def test_choices_are_the_samples_of_consecutive_seeds(client):
    options = {"max_tokens": 30, "stop": ["e", "a", "t", "i"]}
    alone = [chat(client, seed=7 + index, **options) for index in range(4)]
    assert len({one.usage.completion_tokens for one in alone}) > 1  # so a stream's choices end apart
    for ask in (chat, streamed_chat):
        together = ask(client, n=4, seed=7, **options)
        assert answers(together) == [(index, *answers(one)[0][1:]) for index, one in enumerate(alone)]
        assert together.usage.prompt_tokens == alone[0].usage.prompt_tokens
        assert together.usage.completion_tokens == sum(one.usage.completion_tokens for one in alone)


@pytest.mark.parametrize("stream", [False, True])
def test_several_prompts_are_answered_in_order_and_echoed(client, stream):
    prompts, options = ["the rain", "a"], {"n": 2, "seed": 1, "max_tokens": 5}
    alone = [(one, complete(client, one, **options)) for one in prompts]
    reply = complete(
        client, prompts, echo=True, stream=stream, stream_options={"include_usage": True}, **options
    )
    chunks, texts = list(reply) if stream else [reply], [""] * 4
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] += choice.text
    assert texts == [prompt + choice.text for prompt, one in alone for choice in one.choices]
    assert chunks[-1].usage.total_tokens == sum(one.usage.total_tokens for _, one in alone)


def test_sampling_options_reach_the_model(client, oracle):
    z, q = oracle("paligemma").tokenizer.convert_tokens_to_ids(["z", "q"])

    def answer(**options):
        (choice,) = complete(client, max_tokens=9, logit_bias={z: 100}, **options).choices
        return choice.text, choice.finish_reason

    assert answer(stop="zzz") == ("", "stop")
    assert answer(stop='["z"]') == ("z" * 9, "length")
    assert answer(extra_body={"allowed_token_ids": [q]}) == ("q" * 9, "length")
    looping = {"repetition_detection": {"max_pattern_size": 1, "min_count": 3}}
    assert answer(extra_body=looping) == ("zzz", "repetition")

    def logprobs(extra=(), **options):
        reply = complete(client, max_tokens=80, logprobs=0, extra_body=TO_THE_LIMIT | dict(extra), **options)
        return reply.choices[0].logprobs.token_logprobs

    greedy = pytest.approx(logprobs(), abs=1e-3)
    assert logprobs({"top_k": 1}, temperature=2, seed=0) == greedy
    for options in ({"temperature": 2, "seed": 0}, {"presence_penalty": 2}, {"frequency_penalty": 2}):
        assert logprobs(**options) != greedy
    assert (
        chat(client, response_format={"type": "json_object"}, max_tokens=3).choices[0].message.content[0]
        == "{"
    )


def test_a_stream_counts_as_it_goes_and_ends_with_done(served):
    body = {"model": "tiny", "messages": MESSAGES, "max_tokens": 40, "stream": True, **TO_THE_LIMIT}

    def chunks(**options):
        reply = httpx.post(f"{served.openai_url}/chat/completions", json=body | {"stream_options": options})
        *events, done, rest = reply.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "") and "text/event-stream" in reply.headers["content-type"]
        return [json.loads(event.removeprefix("data: ")) for event in events]

    *plain, last = chunks()
    assert {(one["id"], one["object"], one["usage"]) for one in plain} == {
        (last["id"], "chat.completion.chunk", None)
    }
    assert {one["choices"][0]["finish_reason"] for one in plain} == {None}
    *counted, total = chunks(include_usage=True, continuous_usage_stats=True)
    counts = [one["usage"]["completion_tokens"] for one in counted]
    assert counts == sorted(set(counts)) and counts[0] < counts[-1] == 40
    assert (total["choices"], total["usage"]) == ([], counted[-1]["usage"])


def test_embeddings_are_the_last_hidden_state(client, oracle):
    inputs = oracle("paligemma").inputs(TEXT)
    state = oracle("paligemma").model(**inputs, output_hidden_states=True).hidden_states[-1][0, -1]
    whole, short = (pytest.approx(F.normalize(part, dim=0).tolist(), abs=1e-4) for part in (state, state[:8]))
    many = embed(client, [*map(str, range(99)), TEXT.text])  # more than may wait at once; in base64
    assert [one.index for one in many.data] == list(range(100))
    assert many.data[99].embedding == whole and many.data[0].embedding != whole
    (alone,) = embed(client, encoding_format="float").data
    assert alone.embedding == whole
    assert embed(client, dimensions=8).data[0].embedding == short
    assert embed(client, extra_body={"lora_name": "doll"}).data[0].embedding != whole


def test_token_ids_are_embedded_as_their_text_is(client):
    token_ids = hf.AutoTokenizer.from_pretrained(SMOLVLM)(TEXT.text).input_ids
    (of_text,) = embed(client, model="smolvlm").data
    for given, count in [(token_ids, 1), ([token_ids[::-1], token_ids], 2)]:
        reply = embed(client, given, "smolvlm", extra_body={"add_special_tokens": False})
        likeness = [torch.tensor(one.embedding) @ torch.tensor(of_text.embedding) for one in reply.data]
        assert [bool(one > 0.999) for one in likeness] == [False] * (count - 1) + [True]
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == torch.tensor(given).numel()


def test_a_decoder_refuses_ids_that_may_be_its_own_or_openais(served, client):
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM2)
    # Each tokenizer would also give the other's ids for these texts, from some nonsense.
    doubtful = [tokenizer("where is the train station").input_ids, [2940, 374, 279, 5542, 8216]]
    doubtful.append(
        [1820, 279, 279, 279, 279]
    )  # OpenAI's "the the the the the", which the model finds likely
    for has_vocabulary, words in [(False, "TIKTOKEN_CACHE_DIR"), (True, "may be of this model's")]:
        if has_vocabulary:
            shutil.copy(CL100K_BASE, served.repository)  # which is also this server's cache for tiktoken
        for token_ids in doubtful:
            with pytest.raises(openai.BadRequestError, match=f"{words}.*add_special_tokens: false"):
                embed(client, [token_ids], "smollm2")

    text = "The river runs past the old mill, and on to the sea, where 12 boats wait for the tide."
    (of_ids,) = embed(client, [tokenizer(text).input_ids], "smollm2").data
    assert of_ids.embedding == pytest.approx(embed(client, text, "smollm2").data[0].embedding, abs=1e-4)
    with pytest.raises(openai.BadRequestError, match="not as this model's tokenizer gives"):
        embed(client, [[151_000, 152_000]], "smollm2")


def test_a_response_sees_an_image_as_a_chat_does(client):
    image = {"type": "input_image", "image_url": MESSAGES[0]["content"][0]["image_url"]["url"]}
    given = [{"role": "user", "content": [image, {"type": "input_text", "text": PICTURE.text}]}]
    response = client.responses.create(model="tiny", input=given, max_output_tokens=6)
    expected = chat(client, max_tokens=6)
    assert response.output_text == expected.choices[0].message.content
    assert response.usage.input_tokens == expected.usage.prompt_tokens


def test_options_that_ask_for_nothing_are_accepted(client):
    neutral = {"tools": [], "tool_choice": "none", "modalities": ["text"], "store": False, "audio": None}
    neutral |= {"user": "ann", "metadata": {"a": "b"}, "response_format": {"type": "text"}, "logprobs": False}
    assert answers(chat(client, max_tokens=4, **neutral)) == answers(chat(client, max_tokens=4))
    assert complete(client, best_of=1, suffix="", echo=False, stop="").choices == complete(client).choices


TOOL = {"type": "function", "function": {"name": "look"}}


@pytest.mark.parametrize(
    ("ask", "name", "value"),
    [
        (chat, "functions", [TOOL["function"]]),
        (complete, "max_tokens", 0),
        (chat, "modalities", ["text", "audio"]),
        (chat, "audio", {"voice": "alloy", "format": "wav"}),
        (chat, "top_logprobs", 2),
        (chat, "max_completion_tokens", 0),
        (chat, "response_format", {"type": "json_schema"}),
        (chat, "stream_options", {"include_all": True}),
        (complete, "suffix", "end"),
        (complete, "best_of", 3),
        (complete, "prompt", [1, "a"]),
        (complete, "prompt", [-1]),
        (complete, "prompt", []),
        (complete, "prompt", ["a"] * 2049),
        (embed, "input", ["a"] * 2049),
        (embed, "encoding_format", "hex"),
        (transcribe, "response_format", "diarized_json"),
        (transcribe, "timestamp_granularities", ["word"]),
        (transcribe, "include", ["logprobs"]),
    ],
)
def test_a_bad_or_lacking_option_is_refused_by_name(client, ask, name, value):
    with pytest.raises(openai.BadRequestError, match=f"`{name}`") as refusal:
        ask(client, **{name: value})
    assert (refusal.value.param, refusal.value.type) == (name, "invalid_request_error")


BOTH_STRUCTURES = {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}


@pytest.mark.parametrize(
    ("ask", "options", "status", "words"),
    [
        (chat, {"temperature": -1}, 400, "`temperature` cannot be -1"),
        (chat, {"extra_body": {"top_kk": 1}, "stream": True}, 400, "did you mean `top_k`"),
        (chat, {"extra_body": {"lora_name": "cow"}}, 400, "^LoRA cow is not supported"),
        (chat, {"extra_body": BOTH_STRUCTURES}, 400, "not both"),
        (chat, {"messages": [turn("user", b"no picture")], "stream": True}, 400, "^image 0 .*not an image"),
        (chat, {"messages": [{"role": "tool", "content": "7"}]}, 400, "answers no open call"),
        (chat, {"model": "smolvlm_http", "temperature": -1}, 400, "cannot be -1: [^[]*$"),
        (chat, {"model": "gpt"}, 404, "gpt"),
        (chat, {"model": "gpt", "stream": True}, 404, "gpt"),
        (chat, {"model": "broken", "stream": True}, 500, "RuntimeError: no memory"),
        (complete, {"prompt": "z" * 5000}, 400, "max_model_len"),
        (complete, {"echo": True, "logprobs": 1}, 400, "does not predict its prompt"),
        (complete, {"prompt": [10**6]}, 400, "outside the vocabulary"),
        (complete, {"extra_body": {"tools": [TOOL]}}, 400, "`tools` is not supported"),
        (chat, {"tools": [TOOL, TOOL]}, 400, r"`tools\[1\]`"),
        (embed, {"input": ["a", "", "b"], "model": "smollm2"}, 400, r"`input\[1\]`: the prompt is empty"),
        (embed, {"input": []}, 400, "empty `input`"),
        (embed, {"extra_body": {"top_k": 1}}, 400, "`top_k` is not supported"),
        (transcribe, {"file": b"\0" * 99, "stream": True}, 400, "audio 0"),
        (transcribe, {"language": "elvish"}, 400, "`language` cannot be"),
        (transcribe, {"extra_body": {"n": 2}}, 400, "`n` is not supported"),
        (transcribe, {"model": "tiny"}, 400, "takes no `audio`"),
    ],
)
def test_a_failure_has_its_status_even_for_a_stream(client, ask, options, status, words):
    with pytest.raises(openai.APIStatusError) as failure:
        ask(client, **options)
    assert failure.value.status_code == status and re.search(words, failure.value.body["message"])


FORM = {"content-type": "multipart/form-data; boundary=b"}


@pytest.mark.parametrize(
    ("route", "sent", "status", "words"),
    [
        ("POST chat/completions", {"content": b"{"}, 400, "must be a JSON object"),
        ("POST chat/completions", {"content": b'{"\xff": 1}'}, 400, "must be a JSON object"),
        ("POST chat/completions", {"content": b'{"a":' + b"[" * 99999}, 400, "must be a JSON object"),
        ("POST chat/completions", {"json": {"model": "tiny"}}, 400, "`messages` is required"),
        ("POST completions", {"json": {"prompt": "a", "model": 7}}, 400, "`model` is not valid"),
        ("POST audio/transcriptions", {"json": {}}, 400, "multipart/form-data"),
        ("POST audio/transcriptions", {"content": b"nonsense", "headers": FORM}, 400, "form|multipart"),
        ("POST audio/transcriptions", {"files": {"model": (None, "whisper")}}, 400, "`file` is required"),
        ("POST batches", {}, 404, "POST /v1/batches"),
        ("GET embeddings", {}, 405, "GET /v1/embeddings"),
    ],
)
def test_a_malformed_request_gets_openais_error_shape(served, route, sent, status, words):
    method, path = route.split()
    reply = httpx.request(method, f"{served.openai_url}/{path}", **sent)
    error = reply.json()["error"]
    assert reply.status_code == status and re.search(words, error["message"])
    assert error.keys() == {"message", "type", "param", "code"}


def num_requests(server, state):
    return read_metrics(server, "tiny")[f"vllm:num_requests_{state}"]


@contextmanager
def connection_to_drop(server, body):
    data = json.dumps(body | TO_THE_LIMIT)
    with socket.create_connection(("127.0.0.1", server.openai_port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall((head + data).encode())
        yield


def wait_until_idle(server):
    wait_for(lambda: num_requests(server, "running") == num_requests(server, "waiting") == 0, 30)


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_cancels_the_request(served, stream):
    wait_until_idle(served)
    before = read_metrics(served, "tiny")["vllm:generation_tokens_total"]
    with connection_to_drop(served, LONG | {"stream": stream}):
        wait_for(lambda: num_requests(served, "running") > 0, 30)
    wait_until_idle(served)
    assert 0 < read_metrics(served, "tiny")["vllm:generation_tokens_total"] - before < 128 * 900 / 2


def test_overload_is_a_rate_limit(served, client):
    with connection_to_drop(served, LONG):
        wait_for(lambda: num_requests(served, "waiting") > 100, 30)
        with connection_to_drop(served, LONG | {"prompt": ["a"] * 64, "n": 1}):
            wait_for(lambda: num_requests(served, "waiting") > 128, 30)
            with pytest.raises(openai.RateLimitError, match="max_waiting_requests"):
                complete(client, ["b"] * 64, max_tokens=900, stream=True)
    wait_until_idle(served)


@pytest.mark.parametrize("media", [[], ["--media=image", "--image-size=40x30"]])
def test_despina_bench_counts_every_token(served, tmp_path, media):
    flags = ["--url", served.openai_url, "--model=tiny", "--json", tmp_path / "run.json", "--requests=6"]
    flags += ["--input-tokens=2-4", "--output-tokens=5-20", "--concurrency=3", *media]
    subprocess.run([DESPINA, "bench", *flags], check=True, timeout=60)
    figures = json.loads((tmp_path / "run.json").read_text())
    setup = {name: figures["setup"][name] for name in Workload.__dataclass_fields__}
    wanted = sum(job.max_tokens for job in Workload(**setup).jobs(7)[1:])
    assert (figures["failed"], figures["output_tokens"]) == (0, wanted)


def test_an_engine_that_dies_ends_the_stream_with_an_error(served, client):
    """Last, so that no test waits for the restart."""
    stream = client.completions.create(**LONG, stream=True, extra_body=TO_THE_LIMIT)
    next(stream)
    (engine,) = [one for one in served.engine_processes() if "/tiny/" in " ".join(one.parent().cmdline())]
    engine.kill()
    with pytest.raises(openai.APIError, match="unhealthy") as failure:
        list(stream)
    assert failure.value.type == "server_error"
