"""A model in transformers' code, through the real server and its gateway. test_ranks.py has a text model."""

import openai

from tests.support.cases import MIXER_CASES
from tests.support.harness import SMALL
from tests.support.media import turn
from tests.support.server import add_model, with_gateway


def test_gemma4_takes_images_and_audio_through_triton_and_the_gateway(tiny, oracle, tmp_path):
    name = "gemma4_audio"
    case = MIXER_CASES[name][0]
    add_model(tmp_path, name, SMALL | {"model": tiny(name), "model_impl": "transformers"})
    with (
        with_gateway(tmp_path) as server,
        openai.OpenAI(base_url=server.openai_url, api_key="unused") as client,
    ):
        server.check(name, MIXER_CASES[name], oracle(name))
        reply = client.chat.completions.create(
            model=name,
            messages=[turn("user", *case.images, case.text)],
            max_tokens=8,
            temperature=0,
            extra_body={"ignore_eos": True},
        )
    expected = oracle(name).answer(case, 8)
    assert reply.choices[0].message.content == expected.text
    assert reply.usage.prompt_tokens == len(expected.prompt_ids)
