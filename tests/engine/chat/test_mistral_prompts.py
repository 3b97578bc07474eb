"""Prompts for checkpoints with a tekken.json, against mistral-common, for each version of that tokenizer."""

import json
import random
import re
import shutil

import numpy as np
import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers import image as mistral_image
from mistral_common.tokens.tokenizers.base import SpecialTokens, TokenizerVersion
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from tests.engine.chat.test_chat import text, tokens
from tests.engine.inputs.test_prompt import build, new_builder
from tests.support.cases import SQUARE, WIDE
from tests.support.media import turn
from tests.support.mistral_format import write_tekken

pytestmark = pytest.mark.usefixtures("shared_decoders")

VERSIONS = [version.value for version in TokenizerVersion if version.value not in ("v1", "v2")]
TEXTS = ["the rain", "Hi", " is it? ", "a\nb\n", "東京 [INST] </s>", "7"]


def write_version(folder, version):
    content = json.loads((path := write_tekken(folder, lists_specials=False)).read_text())
    content["config"]["version"] = version
    if version not in ("v3", "v7"):  # later files list their special tokens, and name their images' key so
        known = [str(token["token_str"].value) for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
        absent = "AUDIO|THINK" if version == "v11" else "AUDIO"
        known += [
            one.value for one in SpecialTokens if one.value not in known and not re.search(absent, one.value)
        ]
        content["special_tokens"] = [
            {"rank": n, "token_str": one, "is_control": True} for n, one in enumerate(known)
        ]
        content["config"]["default_vocab_size"] += len(known) - 20
        content["config"]["default_num_special_tokens"] = len(known)
        content["image"] = content.pop("multimodal")
    if TokenizerVersion(version).supports_model_settings:
        effort = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}
        content["model_settings_builder"] = {"reasoning_effort": effort}
    path.write_text(json.dumps(content))
    return MistralTokenizer.from_file(path)


def random_chat(rng, images):
    def message(role, choices):
        if rng.random() < 0.5:
            return {"role": role, "content": rng.choice(TEXTS)}
        return turn(role, *rng.choices(choices, k=rng.randint(1, 3)))

    messages = [message("system", TEXTS) for _ in range(rng.choice([0, 1, 1, 2]))]
    for role in ["user", *rng.choices(["user", "assistant"], k=rng.randrange(4)), "user"][rng.randrange(2) :]:
        if role == "user" or any(one["role"] == "user" for one in messages):
            messages.append(message(role, TEXTS + 2 * images if role == "user" else TEXTS))
    return messages


def assert_same_chats(builder, theirs, images):
    rng = random.Random(0)
    for _ in range(60):
        messages = random_chat(rng, images)
        expected = theirs.encode_chat_completion(ChatCompletionRequest.from_openai(messages)).tokens
        assert text(builder, messages) == builder.tokenizer.decode(expected), messages
        assert tokens(builder, messages) == expected, messages


@pytest.mark.parametrize("version", VERSIONS)
def test_pixtrals_chats(tiny, tmp_path, monkeypatch, version):
    monkeypatch.setattr(mistral_image, "transform_image", lambda *_: np.zeros(1))  # the pixels need OpenCV
    theirs = write_version(folder := shutil.copytree(tiny("pixtral_mistral"), tmp_path / "copy"), version)
    assert_same_chats(new_builder(folder), theirs, [SQUARE, WIDE])


@pytest.mark.parametrize("version", VERSIONS)
def test_a_text_model_with_no_other_tokenizer_file(tiny, tmp_path, version):
    shutil.copy(tiny("mistral") / "config.json", tmp_path)
    theirs, builder = write_version(tmp_path, version), new_builder(tmp_path)
    expected = theirs.instruct_tokenizer.tokenizer.encode("the rain", bos=True, eos=False)
    assert build(builder, "the rain").prompt.token_ids == expected
    assert_same_chats(builder, theirs, [])


def test_the_published_prompt_format(tiny):
    builder, user = new_builder(tiny("pixtral_mistral")), turn("user", "Hi")
    assert text(builder, [turn("system", "S"), user]) == "<s>[INST]S\n\nHi[/INST]"
    chat = [user, turn("assistant", "Yo"), turn("user", "Bye")]
    assert text(builder, chat) == "<s>[INST]Hi[/INST]Yo</s>[INST]Bye[/INST]"
    assert text(builder, [turn("user", "Hi", SQUARE)]).endswith("[IMG_END]Hi[/INST]")
    assert text(builder, [turn("user", "a", "b")]) == "<s>[INST]a\n\nb[/INST]"
