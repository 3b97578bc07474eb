"""Configs and tokenizers that name remote code, for a model that transformers has built in."""

import base64
import json
import random
import shutil

import pytest
import tiktoken
from tiktoken._educational import bpe_train

from despina import Engine, LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.models.registry import load_family
from despina.engine.tokenization.kimi import WORD_PATTERN, load_kimi_tokenizer
from tests.support.cases import TEXT_CASES, WIDE
from tests.support.checkpoints import edited_copy
from tests.support.harness import SMALL, Harness
from tests.support.oracle import Case

REMOTE_MODEL = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
REMOTE_TOKENIZER = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
TEMPLATE = "{% for one in messages %}<|im_user|>{{ one.content }}<|im_end|>{% endfor %}<think>"
WORDS = [
    "the",
    " rain",
    "Rain",
    "RAIN",
    "'s",
    "'LL",
    "你好",
    "世界",
    "。",
    "2024",
    " ",
    "\n",
    "é",
    "🌧",
    "a_b",
    "かな",
]


def family_of(folder, **settings):
    return load_family(Checkpoint.open(parse_settings({"model": str(folder), **settings})))


def texts(count, seed):
    draw = random.Random(seed)
    return ["".join(draw.choices(WORDS, k=12)) for _ in range(count)]


def save_vocabulary(folder, size, remote_code=REMOTE_TOKENIZER, marks=()):
    """Its tokens cross the borders of words, so that another pattern gives other tokens."""
    ranks = bpe_train("".join(texts(20, 0)), size, r"[\s\S]{1,12}", visualise=None)
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    special = {"[BOS]": size, "[EOS]": size + 1, "<|im_end|>": size + 2, "<|im_user|>": size + 3}
    special |= {mark: number for number, mark in enumerate(marks, start=size + 6)}
    added = {str(number): {"content": token, "special": True} for token, number in special.items()}
    added[str(size + 5)] = {"content": "<think>", "special": False}
    config = {"added_tokens_decoder": added, "auto_map": remote_code, "tokenizer_class": "TikTokenTokenizer"}
    config |= {"bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    special["<think>"] = size + 5
    return tiktoken.Encoding("kimi", pat_str=WORD_PATTERN, mergeable_ranks=ranks, special_tokens=special)


@pytest.fixture
def kimi(tiny, tmp_path):
    folder = edited_copy(
        tiny("kimi_k2"), tmp_path, "config.json", model_type="kimi_k2", auto_map=REMOTE_MODEL
    )
    (folder / "configuration_deepseek.py").write_text("raise SystemExit('remote code has run')")
    return folder


def test_kimi_k2_runs_as_deepseek_v3(kimi, oracle):
    harness = Harness(kimi, trust_remote_code=True)
    harness.check(harness.new_core(), TEXT_CASES, oracle("kimi_k2"), 4)


def test_a_class_that_is_only_spelled_otherwise_is_the_built_in_one(tmp_path):
    config = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]}
    config |= {"text_config": {"model_type": "kimi_k2"}, "auto_map": {"AutoConfig": "remote.KimiK25Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert family_of(tmp_path).model_class.__name__ == "Kimi_K25ForConditionalGeneration"


def test_another_type_with_a_built_in_class_loads_only_if_the_user_says_that_it_is_the_same(kimi, tmp_path):
    folder = edited_copy(kimi, tmp_path.with_name("other"), "config.json", model_type="homemade")
    with pytest.raises(LoadError, match=r"for the type 'deepseek_v3'; if .* `model_type` in `hf_overrides`"):
        family_of(folder)
    assert family_of(folder, hf_overrides={"model_type": "deepseek_v3"}).config.model_type == "deepseek_v3"


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("kimi_k2", "scoring_func", "softmax"),
        ("deepseek_v2", "scoring_func", "sigmoid"),
        ("deepseek_v2", "norm_topk_prob", True),
        ("glm_moe_dsa", "indexer_rope_interleave", False),
    ],
)
def test_a_key_that_only_the_remote_code_would_honour_is_refused(name, key, value, tiny, tmp_path):
    with pytest.raises(LoadError, match=f"`{key}` is {value!r}, but transformers' code"):
        family_of(edited_copy(tiny(name), tmp_path, "config.json", **{key: value}))


def test_kimis_vocabulary_gives_tiktokens_tokens(tmp_path):
    encoding = save_vocabulary(tmp_path, 380)
    tokenizer = load_kimi_tokenizer(tmp_path)
    for text in [*texts(200, 1), "<|im_user|>你好the<|im_end|><think>"]:
        token_ids = tokenizer.encode(text)
        assert token_ids == encoding.encode(text, allowed_special="all")
        assert tokenizer.decode(token_ids) == text
    assert tokenizer.decode([383, 65, 385], skip_special_tokens=True) == "A<think>"


def test_its_pattern_parts_han_from_other_letters_and_words_at_their_capitals(tmp_path):
    save_vocabulary(tmp_path, 257)
    text = "你好theRain's 20245"
    pieces = load_kimi_tokenizer(tmp_path).backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in pieces] == ["你好", "the", "Rain's", " ", "202", "45"]


@pytest.mark.parametrize("has_usual_file", [False, True])
def test_a_chat_with_kimis_own_files(has_usual_file, kimi):
    if not has_usual_file:
        (kimi / "tokenizer.json").unlink()
    encoding = save_vocabulary(kimi, 257)
    with Engine(kimi, **SMALL) as engine:
        output = engine.generate(messages=[{"role": "user", "content": "the rain"}], max_tokens=2)
    assert output.num_input_tokens == len(
        encoding.encode("<|im_user|>the rain<|im_end|><think>", allowed_special="all")
    )


@pytest.mark.parametrize("content", ["", "version https://git-lfs.github.com/spec/v1\n", "IQ== 0\nIg=="])
def test_a_broken_vocabulary_is_named(content, tmp_path):
    save_vocabulary(tmp_path, 257)
    (tmp_path / "tiktoken.model").write_text(content)
    with pytest.raises(LoadError, match=r"tiktoken\.model is not a whole vocabulary"):
        load_kimi_tokenizer(tmp_path)


@pytest.mark.parametrize("has_remote_processor", [True, False])
def test_kimi_k25s_prompts_have_tiktokens_tokens_with_and_without_an_image(
    has_remote_processor, tiny, tmp_path
):
    folder = shutil.copytree(tiny("kimi_k25"), tmp_path / "kimi")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "tokenizer.json").unlink()
    marks = [
        "<|user|>",
        "<|assistant|>",
        "<|media_begin|>",
        "<|media_content|>",
        "<|media_pad|>",
        "<|media_end|>",
    ]
    encoding = save_vocabulary(folder, 380, marks=marks)
    (folder / "chat_template.jinja").write_text(template)
    config = json.loads((folder / "config.json").read_text())
    config["image_token_id"] = encoding.encode_single_token("<|media_pad|>")
    config["video_token_id"] = config["text_config"]["vocab_size"] = 380 + 256
    (folder / "config.json").write_text(json.dumps(config))
    if has_remote_processor:
        (folder / "processor_config.json").unlink()
        processor = {"auto_map": {"AutoProcessor": "kimi_k25_processor.KimiK25Processor"}}
        processor["media_proc_cfg"] = {"in_patch_limit": 64, "patch_size": 8}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))

    harness = Harness(folder, load_format="dummy")
    words = "".join(texts(10, 2))
    assert harness.prompt(Case(words)).token_ids == encoding.encode(words)
    text = f"{words}<|media_begin|>image<|media_content|><|media_pad|><|media_end|>\n{words}"
    prompt = harness.prompt(Case(text, (WIDE,)))
    (image,) = prompt.all_media
    expanded = text.replace("<|media_pad|>", "<|media_pad|>" * len(image.positions))
    assert prompt.token_ids == encoding.encode(expanded, allowed_special="all")


def test_another_models_vocabulary_is_refused(tmp_path):
    save_vocabulary(tmp_path, 257, remote_code={"AutoTokenizer": ["tokenization_other.Tokenizer", None]})
    with pytest.raises(LoadError, match="does not say how a text is cut into words"):
        load_kimi_tokenizer(tmp_path)
