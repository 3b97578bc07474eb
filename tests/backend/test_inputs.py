"""Input as users send it, through the real server, on one tiny vision model."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests.support.cases import SQUARE, WIDE
from tests.support.media import file_of, image_part, picture, png_header, turn
from tests.support.oracle import Case
from tests.support.server import EVERY_OUTPUT, assert_responses_match, text_of
from tests.support.web import Web

MODEL = "tiny"
EIGHT = {"max_tokens": 8, "ignore_eos": True, "logprobs": 5}
PRIVATE = "Zanzibar"  # in every bad request, and so in no log
ASKED = Case("Why?", (SQUARE,), is_bare=True)


@pytest.fixture(scope="module")
def web():
    with Web(SQUARE) as web:
        yield web


def start(server, sampling=EIGHT, **inputs):
    return server.start(MODEL, sampling=sampling, exclude_input_in_output=True, **inputs, **EVERY_OUTPUT)


def chat(*parts):
    return {"messages": json.dumps([turn("user", *parts)])}


def test_messages_match_transformers_on_each_route_and_are_not_echoed(server, oracle, web):
    expected = oracle("idefics3").answer(ASKED, 8)
    for image in (SQUARE, image_part(f"{web.url}/redirect?/file")):
        assert_responses_match(
            server.ask(MODEL, stream=True, sampling=EIGHT, **chat(image, "Why?"), **EVERY_OUTPUT), expected
        )
    status, responses = server.post(MODEL, "generate", {**chat(SQUARE, "Why?"), "parameters": EIGHT})
    assert (status, text_of(responses)) == (200, expected.text)


def test_a_slow_url_does_not_hold_up_the_next_request(server, oracle):
    with Web(SQUARE) as web:
        slow = start(server, **chat(image_part(f"{web.url}/slow?600"), "Why?"))
        assert_responses_match(
            start(server, **chat(SQUARE, "Why?")).rest(), oracle("idefics3").answer(ASKED, 8)
        )
        web.closed.set()
        assert_responses_match(slow.rest(), oracle("idefics3").answer(ASKED, 8))


def test_an_untidy_file_gives_the_clean_files_answer(server, oracle):
    pixels = np.array(Image.open(io.BytesIO(WIDE)))
    exif = Image.Exif()
    exif[0x0112] = 6
    alpha = np.where(np.arange(120) < 60, 255, 0).astype(np.uint8)[None, :, None].repeat(50, 0)
    pairs = [
        (file_of(Image.fromarray(np.rot90(pixels)), exif=exif), pixels),
        (file_of(Image.fromarray(np.dstack([pixels, alpha]))), np.where(alpha, pixels, 255)),
        (file_of(Image.fromarray(pixels[..., 0].astype(np.uint16) * 257)), pixels[..., 0]),
    ]
    for untidy, clean in pairs:
        expected = oracle("idefics3").answer(Case("Why?", (file_of(Image.fromarray(clean)),), True), 8)
        assert_responses_match(start(server, text_input="Why?", image=[untidy]).rest(), expected)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (1100, 5), (4000, 3000)])
def test_any_shape_gets_transformers_answer(server, oracle, size):
    case = Case("Why?", (picture(*size),), is_bare=True)
    assert_responses_match(server.ask_by("grpc", MODEL, case, **EIGHT), oracle("idefics3").answer(case, 8))


def test_similar_images_are_never_confused_at_once_or_in_turn(server, oracle):
    def paletted(size, seed):
        image = Image.frombytes("P", size, bytes(index // 150 for index in range(2400)))
        image.putpalette(np.random.default_rng(seed).bytes(48))
        return file_of(image)

    touched = Image.open(io.BytesIO(SQUARE))
    touched.paste("black", (40, 40, 56, 56))
    images = [SQUARE, file_of(touched), paletted((60, 40), 0), paletted((40, 60), 0), paletted((60, 40), 1)]
    cases = [Case("Same?", (image,), is_bare=True) for image in images]
    cases.append(Case("Same?", (SQUARE,), is_bare=True, options={"size": {"longest_edge": 48}}))
    expected = [oracle("idefics3").answer(case, 8) for case in cases]
    for index, one in enumerate(expected):
        assert all((one.logprobs - other.logprobs).abs().max() > 0.01 for other in expected[:index])
    calls = [
        start(server, EIGHT | case.sampling, text_input=case.text, image=[*case.images]) for case in cases
    ]
    for call, answer in zip(calls, expected, strict=True):
        assert_responses_match(call.rest(), answer)
    for case, answer in zip(cases, expected, strict=True):
        assert_responses_match(server.ask_by("grpc", MODEL, case, **EIGHT), answer)


def test_a_tiny_temperature_is_greedy_and_a_seed_repeats_in_company(server, oracle):
    cold = server.ask_by("grpc", MODEL, ASKED, temperature=1e-30, **EIGHT)
    assert_responses_match(cold, oracle("idefics3").answer(ASKED, 8))
    alone = [text_of(start(server, EIGHT | {"seed": seed}, text_input="the").rest()) for seed in range(3)]
    calls = [start(server, EIGHT | {"seed": seed}, text_input="the", stream=True) for seed in range(3)]
    assert [text_of(call.rest()) for call in calls] == alone and len(set(alone)) == 3


REFUSALS = [
    ({"image": [SQUARE, SQUARE[:-60]]}, "image 1: the image cannot be decoded"),
    ({"image": [SQUARE, b""]}, "image 1: the file is empty"),
    ({"image": [f"{PRIVATE}!"]}, "image 0: this is text, but not base64"),
    ({"image": [base64.b64encode(PRIVATE.encode())]}, "image 0: this is not an image"),
    ({"image": [f"<svg>{PRIVATE}</svg>"]}, "image 0: .* looks like SVG"),
    ({"image": [f"/photos/{PRIVATE}.jpg"]}, "image 0: .* a path; send the file's content"),
    ({"text_input": f"{PRIVATE}<image>", "image": [SQUARE] * 2}, "1 <image> placeholders, but `image` has 2"),
    ({"text_input": f"{PRIVATE}<image>"}, "1 <image> placeholders, but `image` has 0"),
    ({"text_input": PRIVATE * 200}, "has 1601 tokens.*holds 961"),
    ({"text_input": PRIVATE * 125}, "has 1001 tokens.*KV pool.*holds 961"),  # the model itself has room
    ({"text_input": ""}, "the prompt is empty"),
    ({"text_input": f"{PRIVATE}<stray>"}, r"holds token (\d+), outside the vocabulary of \1"),
    ({"text_input": PRIVATE.encode() + b"\xff"}, "`text_input` is not valid UTF-8, at byte 8"),
    ({"sampling": {"stop_token_ids": [9999]}}, "9999, outside the vocabulary"),
    ({"sampling": {"top_p": 1.5}}, "`top_p` cannot be 1.5"),
    ({"sampling": {"max_tokens": PRIVATE}}, "`max_tokens` cannot be"),
    ({"sampling": {PRIVATE: 1}}, "unknown key"),
    ({"sampling_parameters": b'{"stop": "\xff"}'}, "`sampling_parameters` is not valid UTF-8, at byte 10"),
    (chat(PRIVATE), "send no `text_input`"),
    (
        {"text_input": "", "messages": b'[{"role": "user", "content": "\xff"}]'},
        "`messages` .* UTF-8",
    ),
    (
        {"text_input": "", **chat(PRIVATE, {"type": "image_embeds"})},
        "the type `image_embeds` is not supported",
    ),
    ({"image": [SQUARE.ljust(200_001)]}, "image 0: the file has 200001 bytes, over the limit of 200000"),
    ({"image": [png_header(13_001, 1000)]}, "image 0: .* 13001000 pixels, over the limit of 13000000"),
    ({"image": [SQUARE] * 4}, "4 items, but `limit_mm_per_prompt` allows 3"),
    ({"text_input": "é" * 50_001}, "100002 bytes, over the limit of 100000"),
    ({"text_input": "", **chat(PRIVATE * 12_500)}, "media aside it is over the limit of 100000"),
    ({"sampling": {"stop": PRIVATE * 6250}}, "has 50012 bytes, over the limit of 50000"),
    ({"sampling_parameters": '{"stop": [[[[[[[[]]]]]]]]}'}, "deeper than the limit of 8"),
    ({"sampling": {"n": 129}}, "`n` cannot be 129"),
    ({"sampling": {"logprobs": 11}}, "`logprobs` is 11, over the limit of 10"),
]


@pytest.mark.parametrize(("inputs", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_a_refusal_names_its_cause_harms_no_other_and_is_not_logged(server, oracle, inputs, message):
    other = start(server, **chat(SQUARE, "Why?"))
    with pytest.raises(InferenceServerException, match=message):
        server.ask(MODEL, **{"text_input": PRIVATE, **inputs})
    assert_responses_match(other.rest(), oracle("idefics3").answer(ASKED, 8))
    assert not any(text in server.log for text in (PRIVATE, "Why?", base64.b64encode(SQUARE)[:40].decode()))


def test_a_host_that_is_not_listed_gets_no_connection(server):
    with Web(SQUARE) as web:
        url = f"http://localhost:{web.server_port}/file"
        for inputs in ({"image": [url]}, chat(image_part(url))):
            with pytest.raises(InferenceServerException, match="not in `allowed_media_domains`"):
                server.ask(MODEL, **inputs)
        assert web.num_connections == 0
