"""A GGUF file's own tokenizer, against the original and against llama.cpp's."""

import json
import random
import re
import shutil
import unicodedata
from importlib.resources import files
from pathlib import Path

import gguf
import pytest
import tokenizers
from huggingface_hub import snapshot_download
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from despina import Engine, LoadError
from despina.engine.gguf.file import GgufFile
from despina.engine.gguf.tokenizer import special_token_ids, tokenizer_files, word_rules
from despina.engine.gguf.vocabulary import TokenType
from despina.engine.tokenization.detokenizer import Detokenizer
from despina.engine.tokenization.kimi import WORD_PATTERN
from tests.engine.chat.test_formats import PARIS, QUESTION, RECORDED
from tests.engine.inputs.test_prompt import new_builder
from tests.support.gguf_models import rewritten
from tests.support.gguf_tools import convert, run_tool
from tests.support.harness import SMALL
from tests.support.real_models import SMOLLM2
from tests.support.tokenizers import gemma3_pieces, sentence_piece
from tests.support.tool_models import TOOLS, build, builder_for, new_tokenizer, read_reply

MISTRAL_DATA = files("mistral_common") / "data"
PLAIN_PIECES = [
    *["0", "12", "345", "67890", "1,000.5", "²", "Ⅷ", "٣"],
    *[" ", "  ", "    ", " " * 19, "\n", "\n\n", "\r\n", "\t", " \n"],
    *["the", "Hello", "WORLD", "camelCase", "x", "'s", "'LL", "'t", "é"],
    *["...", "!?", "/", "//", "()", "$+", "<", ">", "_", "`", "—", "。"],
    *["日本語", "中文", "한국어", "こんにちは", "😀", "👨\u200d👩\u200d👧"],
]
# llama.cpp's patterns only approximate the originals' for some of these.
PIECES = [*PLAIN_PIECES, "e\u0301", "नमस्ते", "ไทย", "Привет", "ÉCOLE", "مرحبا", "\u00a0", "\u3000"]
APPROXIMATED = ("tekken", "gpt-4o", "llama4", "minimax-m2", "kanana2", "deepseek-llm", "deepseek-coder")
# The tests' release of llama.cpp lacks the first three, and splits the others unlike their originals.
NOT_IN_LLAMA_CPP = ("mellum2", "glm5", "minicpm5", "pixtral", "kimi-k2")


def hard_texts(count, pieces=PIECES, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(pieces, k=rng.randint(1, 9))) for _ in range(count)]


def metadata_of(tokens, types=None, model="gpt2", **entries):
    """`types` has those that are not normal, by token."""
    token_types = [int((types or {}).get(token, TokenType.NORMAL)) for token in tokens]
    entries |= {"model": model, "tokens": tokens, "token_type": token_types}
    return {f"tokenizer.ggml.{key}": value for key, value in entries.items()}


def metadata_like(original, **entries):
    """Describe a `tokenizers` tokenizer as the converter does."""
    content = json.loads(original.to_str())
    ids = original.get_vocab()
    types = {
        token["content"]: TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        for token in content["added_tokens"]
    }
    merges = [" ".join(pair) for pair in content["model"]["merges"]]
    return metadata_of(sorted(ids, key=ids.get), types, merges=merges, **entries)


def file_of(metadata):
    return GgufFile(Path("model.gguf"), metadata, {})


def rebuilt(metadata):
    return tokenizers.Tokenizer.from_str(tokenizer_files(file_of(metadata))["tokenizer.json"])


def write_vocabulary(metadata, path):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        value_type = gguf.GGUFValueType.UINT32 if key.endswith("_id") else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def tokens_of_llama_cpp(path, text):
    prompt = path.with_suffix(".txt")
    prompt.write_bytes(text.encode())
    options = ["--ids", "--no-escape", "--log-disable"]
    return json.loads(run_tool("llama-tokenize", "--model", path, "--file", prompt, *options))


def assert_same_tokens(ours, original, texts):
    for text in texts:
        token_ids = original.encode(text).ids
        assert ours.encode(text).ids == token_ids, text
        assert ours.decode(token_ids, False) == original.decode(token_ids, False), text


@pytest.fixture(scope="module")
def unsplit():
    """A vocabulary whose merges cross every kind of boundary, so that any wrong split shows."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=3000,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<s>", "<|end|>"],
        show_progress=False,
    )
    tokenizer.train_from_iterator(hard_texts(3000, seed=1), trainer)
    return tokenizer


@pytest.mark.parametrize("name", [name for name in word_rules() if name not in NOT_IN_LLAMA_CPP])
def test_each_pre_tokenizer_splits_as_in_llama_cpp(name, unsplit, tmp_path):
    metadata = metadata_like(unsplit, pre=name, bos_token_id=0, eos_token_id=1)
    text = "<|end|>".join(hard_texts(300, PLAIN_PIECES if name in APPROXIMATED else PIECES))
    ours = rebuilt(metadata).encode(text).ids
    if word_rules()[name].nfc:  # which llama.cpp leaves out
        text = unicodedata.normalize("NFC", text)
    assert ours == tokens_of_llama_cpp(write_vocabulary(metadata, tmp_path / "vocabulary.gguf"), text)


def test_kimi_splits_as_its_own_pattern_does(unsplit):
    ours = rebuilt(metadata_like(unsplit, pre="kimi-k2")).pre_tokenizer
    original = tokenizers.pre_tokenizers.Split(tokenizers.Regex(WORD_PATTERN), "isolated")
    for text in hard_texts(300):
        assert [span for _, span in ours.pre_tokenize_str(text)] == [
            span for _, span in original.pre_tokenize_str(text)
        ]


def test_smollm_has_its_originals_tokens_and_template(tmp_path):
    folder = Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt"]))
    file = GgufFile.open([convert(folder, tmp_path / "vocabulary.gguf", "f32", "--vocab-only")])
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert_same_tokens(rebuilt(file.metadata), original, hard_texts(500, [*PIECES, "<|im_start|>"]))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    for key in ("chat_template", "bos_token", "eos_token", "pad_token"):
        assert tokenizer_files(file)["tokenizer_config.json"][key] == config[key]


def test_tekken_has_the_tokens_of_mistrals_own_library():
    path = str(MISTRAL_DATA / "tekken_240911.json")
    ours = rebuilt(
        metadata_like(convert_tekken_tokenizer(path, "").backend_tokenizer, pre="tekken", bos_token_id=1)
    )
    original = Tekkenizer.from_file(path)
    for text in hard_texts(500):
        assert ours.encode(text).ids == original.encode(text, bos=True, eos=False), text


@pytest.fixture(scope="module")
def mistral_v3(tiny, tmp_path_factory):
    """Mistral's SentencePiece model, as the converter writes it."""
    folder = tmp_path_factory.mktemp("mistral")
    config = json.loads((tiny("llama") / "config.json").read_text())
    config |= {"vocab_size": 32768, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(MISTRAL_DATA / "mistral_instruct_tokenizer_240323.model.v3", folder / "tokenizer.model")
    return convert(folder, folder / "vocabulary.gguf", "f32", "--vocab-only")


@pytest.mark.parametrize("changes", [{}, {"add_space_prefix": False, "add_bos_token": False}], ids=str)
def test_sentencepiece_has_llama_cpps_tokens(changes, mistral_v3, tmp_path):
    changes = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    path = rewritten(mistral_v3, tmp_path / "vocabulary.gguf", changes)
    ours = rebuilt(GgufFile.open([path]).metadata)
    text = "[INST]".join(hard_texts(1000))
    assert ours.encode(text).ids == tokens_of_llama_cpp(path, text)
    for text in hard_texts(200):
        assert ours.decode(ours.encode(text).ids) == text


def test_sentencepiece_without_scores_has_the_same_tokens(mistral_v3):
    metadata = GgufFile.open([mistral_v3]).metadata
    placeholders = {"tokenizer.ggml.scores": [-1000.0] * 32768}
    assert_same_tokens(rebuilt(metadata | placeholders), rebuilt(metadata), hard_texts(1000))


def test_a_file_may_say_that_only_the_first_word_gets_a_space():
    original = sentence_piece().backend_tokenizer
    size = original.get_vocab_size()
    entries = {"metaspace.prepend_scheme": "first", "bos_token_id": original.token_to_id("<s>")}
    metadata = metadata_like(original, model="llama", scores=[-index for index in range(size)], **entries)
    metadata["tokenizer.ggml.unknown_token_id"] = -1
    assert_same_tokens(rebuilt(metadata), original, hard_texts(300, [*PIECES, "</s>", "</s>the"]))


def test_gemma4_has_its_originals_tokens_and_special_markers():
    original = gemma3_pieces().backend_tokenizer
    original.add_special_tokens(['<|"|>'])
    bos_id = original.token_to_id("<bos>")
    metadata = metadata_like(original, model="gemma4", bos_token_id=bos_id, add_bos_token=False)
    metadata["tokenizer.ggml.token_type"][-1] = TokenType.USER_DEFINED
    ours = rebuilt(metadata)
    assert_same_tokens(ours, original, hard_texts(300, [*PIECES, "<end_of_turn>", '<|"|>']))
    assert ours.decode(ours.encode('a<|"|>').ids, skip_special_tokens=True) == "a"


def test_a_file_says_how_to_normalise_and_frame_a_text(unsplit):
    def tokens(text, **entries):
        metadata = metadata_like(unsplit, bos_token_id=0, eos_token_id=1, **entries)
        return rebuilt(metadata).encode(text).ids

    composed = tokens("é", pre="gpt-2")
    assert tokens("e\u0301", pre="gpt-2") != composed
    assert tokens("e\u0301", pre="qwen2") == composed
    assert tokens("e\u0301", pre="qwen2", **{"normalizer.nfc": False}) != composed
    assert (
        tokens("E\u0301", pre="gpt-2", **{"normalizer.nfc": True, "normalizer.lowercase": True}) == composed
    )
    assert tokens("é", pre="llama-bpe") == [0, *composed]
    assert tokens("é", pre="llama-bpe", add_bos_token=False, add_eos_token=True) == [*composed, 1]


@pytest.mark.parametrize(
    ("controls", "others", "entries", "expected"),
    [
        (
            "<|end_of_text|> <|eot_id|> <|eom_id|>",
            "<|python_tag|>",
            {},
            "<|end_of_text|> <|eot_id|> <|eom_id|>",
        ),
        ("<eos> <end_of_turn>", "</s>", {}, "<eos> <end_of_turn>"),
        ("<|endoftext|> <|end|>", "", {}, "<|endoftext|> <|end|>"),
        ("<|return|> <|end|> <|call|>", "", {}, "<|return|> <|call|>"),
        ("<a> <b> <c> <d>", "", {"eos_token_id": 0, "eot_token_id": 2, "eom_token_id": 3}, "<a> <c> <d>"),
        ("<s>", "<|im_end|> <|eot_id|>", {"eos_token_id": 2**32 - 1}, "<|im_end|>"),
    ],
)
def test_the_tokens_that_end_a_reply(controls, others, entries, expected):
    tokens = [*controls.split(), *others.split()]
    metadata = metadata_of(tokens, dict.fromkeys(controls.split(), TokenType.CONTROL), **entries)
    metadata["tokenizer.chat_template"] = "{{ messages }}<|im_end|>"
    end_ids = special_token_ids(file_of(metadata))["eos_token_id"]
    assert [tokens[token_id] for token_id in end_ids] == expected.split()


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"pre": None}, "does not say how to split"),
        ({"pre": "default"}, "does not say how to split"),
        ({"pre": "superbpe"}, "pre-tokenizer `superbpe`"),
        ({"model": "bert"}, "kind `bert`"),
        ({"model": "llama"}, "lacks its tokens' scores"),
        ({"merges": []}, "no merges"),
        ({"merges": ["a c"]}, "merges do not fit"),
        ({"tokens": ["a", "a", "ab"]}, "a token twice"),
        ({"tokens": ["a", "b", "\udcff"]}, "not UTF-8"),
        ({"add_bos_token": True}, "adds its `bos` token to each text, but names none"),
        ({"add_space_prefix": True}, "add_space_prefix"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused(entries, cause):
    entries = {"tokens": ["a", "b", "ab"], "pre": "gpt-2", "merges": ["a b"]} | entries
    with pytest.raises(LoadError, match=f"{cause}.*set `tokenizer`"):
        rebuilt(metadata_of(**entries))


@pytest.fixture
def with_vocabulary(gguf_files, tmp_path):
    """Give a tiny Qwen2 another vocabulary. Its weights do not fit that, so it can only build prompts."""

    def write(metadata):
        source = gguf_files.converted("qwen2")
        own_keys = [key for key in GgufFile.open([source]).metadata if key.startswith("tokenizer.")]
        return rewritten(source, tmp_path / "model.gguf", dict.fromkeys(own_keys) | metadata)

    return write


def test_the_architecture_does_not_decide_how_a_text_is_split(unsplit, with_vocabulary):
    metadata = metadata_like(unsplit, pre="glm4")
    tokenizer = new_builder(with_vocabulary(metadata)).tokenizer
    for text in hard_texts(100):
        token_ids = tokenizer.encode(text, add_special_tokens=True)
        assert token_ids == rebuilt(metadata).encode(text).ids
        detokenizer = Detokenizer(tokenizer, [5], skip_special_tokens=True)
        assert "".join(map(detokenizer.add, token_ids)) == text


def test_the_setting_replaces_a_tokenizer_that_is_refused(unsplit, with_vocabulary, gguf_files):
    path = with_vocabulary(metadata_like(unsplit, pre="superbpe"))
    with pytest.raises(LoadError, match="superbpe"):
        new_builder(path)
    assert new_builder(path, tokenizer=str(gguf_files.checkpoint("qwen2"))).tokenizer.bos == "<s>"


def test_a_named_template_serves_requests_with_tools(with_vocabulary):
    qwen = new_tokenizer("qwen2_5")
    templates = {
        "tokenizer.chat_template": "plain {% for message in messages %}{{ message.content }}{% endfor %}",
        "tokenizer.chat_template.tool_use": qwen.chat_template,
        "tokenizer.chat_templates": ["tool_use"],
    }
    metadata = metadata_like(qwen.backend_tokenizer, pre="gpt-2", eos_token_id=qwen.eos_token_id)
    builder = new_builder(with_vocabulary(metadata | templates))
    assert builder.tokenizer.decode(build(builder, QUESTION).prompt.token_ids) == "plain Weather?"
    assert "<tools>" in builder.tokenizer.decode(build(builder, QUESTION, tools=TOOLS).prompt.token_ids)


@pytest.mark.parametrize(
    ("start", "adds_bos", "expected"),
    [
        ("", True, "<s>"),
        ("  {% set role = 1 %}\n", True, "<s>"),
        ("\n", True, "<s>\n"),
        ("{{ bos_token }}", True, "<s>"),
        ("<s>", True, "<s>"),
        ("", False, ""),
    ],
)
def test_a_chat_starts_with_one_bos_if_the_file_adds_it(start, adds_bos, expected, unsplit, with_vocabulary):
    metadata = metadata_like(unsplit, pre="gpt-2", bos_token_id=0, add_bos_token=adds_bos)
    template = start + "{% for message in messages %}{{ message.content }}{% endfor %}"
    path = with_vocabulary(metadata | {"tokenizer.chat_template": template})
    token_ids = build(new_builder(path, hf_overrides={"vocab_size": 3000}), QUESTION).prompt.token_ids
    assert list(token_ids) == unsplit.encode(expected + "Weather?").ids


def test_a_templates_markers_are_one_token_though_the_file_calls_them_normal():
    tokens = ["<unk>", "<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>", "<b>", "<", "b", ">"]
    types = dict.fromkeys(tokens[:3], TokenType.CONTROL)
    metadata = metadata_of(tokens, types, "llama", scores=[0.0] * len(tokens), add_space_prefix=False)
    metadata["tokenizer.chat_template"] = "<start_of_turn>{{ messages }}<end_of_turn>"
    assert rebuilt(metadata).encode("<start_of_turn><b><end_of_turn>").ids == [1, 3, 6, 7, 8, 4]


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "gptoss", "mistral_medium_3_5"])
def test_tool_calls_are_prompted_and_read_as_with_the_original(name, with_vocabulary, tiny, tmp_path):
    tokenizer = new_tokenizer(name)
    original = builder_for(tokenizer, tiny("llama"), tmp_path)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    metadata = metadata_like(tokenizer.backend_tokenizer, pre="gpt-2", **ids)
    path = with_vocabulary(metadata | {"tokenizer.chat_template": tokenizer.chat_template})
    ours = new_builder(path, hf_overrides={"vocab_size": 400})
    child = build(ours, QUESTION, tools=TOOLS)
    assert child.prompt.token_ids == build(original, QUESTION, tools=TOOLS).prompt.token_ids
    reply, reasoning, text, calls = next(case[1:] for case in RECORDED if case[0] == name and case[4])
    token_ids = [*tokenizer.encode(reply), tokenizer.eos_token_id]
    assert read_reply(ours, child, token_ids)[:3] == (reasoning, text, calls)
    assert calls[:1] == PARIS


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_structured_output(kind, gguf_files, tmp_path):
    path = gguf_files.converted("qwen2")
    if kind == "llama":
        size = len(GgufFile.open([path]).metadata["tokenizer.ggml.tokens"])
        pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
        pieces += [f"[PAD{index}]" for index in range(len(pieces), size)]
        types = dict.fromkeys(pieces[:3], TokenType.CONTROL) | dict.fromkeys(pieces[6:], TokenType.BYTE)
        types |= dict.fromkeys(pieces[262:], TokenType.UNUSED)
        ids = {"bos_token_id": 1, "eos_token_id": 2, "padding_token_id": None, "merges": None}
        metadata = metadata_of(pieces, types, "llama", scores=[0.0] * size, **ids)
        path = rewritten(path, tmp_path / "model.gguf", metadata)
    pattern = r"(é|日) a\n\{[0-9]{2}\}"
    with Engine(path, **SMALL) as engine:
        output = engine.generate("Hello", max_tokens=20, structured_outputs={"regex": pattern})
    assert re.fullmatch(pattern, output.text)
    assert output.finish_reason == "stop"
