"""Rebuilds the files of a model's tokenizer from the metadata of a GGUF file.

transformers has converters for this, but they take GPT-2's pattern for any pre-tokenizer that they do not
know, such as SmolLM's and DeepSeek's, and leave out normalisers and `ignore_merges`.
"""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from despina.engine.gguf.file import GgufFile
from despina.engine.gguf.vocabulary import ADVICE, TokenType, Vocabulary, chat_templates
from despina.errors import LoadError

_SPACE = "\u2581"  # as SentencePiece spells it
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # as the file's reader keeps it
_PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")  # its other added tokens swallow the spaces after them
# Jinja drops the line's end after a comment. So the rest starts a line, and is stripped as it was before.
_TEMPLATE_BOS = "{{ bos_token }}{# as the file asks #}\n"

_Merges = list[tuple[str, str]]


class _WordRules(msgspec.Struct, forbid_unknown_fields=True):
    """One kind in pre_tokenizers.toml, which explains the fields."""

    names: list[str]
    splits: list[str]
    nfc: bool = False
    ignore_merges: bool = False
    adds_bos: bool = False


@cache
def word_rules() -> dict[str, _WordRules]:
    """Return the rules for each value of `tokenizer.ggml.pre` that is supported."""
    table = tomllib.loads(Path(__file__).with_name("pre_tokenizers.toml").read_text(encoding="utf-8"))
    by_name = {}
    for rules in msgspec.convert(table["kinds"], list[_WordRules]):
        for name, part in table["parts"].items():
            rules.splits = [split.replace(f"<{name}>", part) for split in rules.splits]
        by_name.update(dict.fromkeys(rules.names, rules))
    return by_name


def tokenizer_files(file: GgufFile) -> dict[str, Any]:
    """Return the text of tokenizer.json, and tokenizer_config.json, which has the chat templates."""
    vocabulary = Vocabulary(file.metadata)
    tokenizer = _build(vocabulary)
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    for name, role in _ROLES.items():
        config[name] = vocabulary.token_of(role)
    templates = {name: _with_bos(text, vocabulary) for name, text in chat_templates(file.metadata).items()}
    if templates.keys() == {"default"}:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": config}


def _with_bos(template: str, vocabulary: Vocabulary) -> str:
    """Give BOS to a template that leaves it out. llama.cpp adds it to chats too, and Unsloth relies on it."""
    bos = vocabulary.token_of("bos")
    if not bos or not _adds_bos(vocabulary) or bos in template or "bos_token" in template:
        return template
    return _TEMPLATE_BOS + template


def special_token_ids(file: GgufFile) -> dict[str, Any]:
    """Return the entries of generation_config.json that name tokens. They hold for any `tokenizer`."""
    vocabulary = Vocabulary(file.metadata)
    entries: dict[str, Any] = {
        "bos_token_id": vocabulary.id_of("bos"),
        "eos_token_id": vocabulary.end_ids() or None,
        "pad_token_id": vocabulary.id_of("padding"),
    }
    suppressed = vocabulary.get("suppress_tokens")
    if suppressed:
        entries["suppress_tokens"] = suppressed
    return entries


def _build(vocabulary: Vocabulary) -> Tokenizer:
    if vocabulary.kind not in ("gpt2", "llama", "gemma4"):
        raise LoadError(
            f"the GGUF file's tokenizer is of the kind `{vocabulary.kind}`, which is not supported; {ADVICE}"
        )
    if not vocabulary.tokens:
        raise LoadError(f"the GGUF file lists no tokens; {ADVICE}")
    if len(vocabulary.ids) < len(vocabulary.tokens):
        raise LoadError(f"the GGUF file lists a token twice; {ADVICE}")
    if _STRAY_BYTE.search("".join(vocabulary.tokens)):
        raise LoadError(f"the GGUF file has a token that is not UTF-8; {ADVICE}")

    if vocabulary.kind == "gpt2":
        tokenizer = _byte_level(vocabulary, _rules_of(vocabulary))
    else:
        tokenizer = _sentencepiece(vocabulary)
    tokenizer.add_tokens(_added_tokens(vocabulary))
    tokenizer.post_processor = _frame(vocabulary)
    return tokenizer


def _rules_of(vocabulary: Vocabulary) -> _WordRules:
    name = vocabulary.get("pre")
    if name in (None, "", "default"):
        raise LoadError(
            f"the GGUF file does not say how to split a text, in `tokenizer.ggml.pre`; {ADVICE}, "
            "or convert the model again"
        )
    if name not in word_rules():
        raise LoadError(f"the GGUF file's pre-tokenizer `{name}` is not supported; {ADVICE}")
    return word_rules()[name]


def _byte_level(vocabulary: Vocabulary, rules: _WordRules) -> Tokenizer:
    if vocabulary.get("add_space_prefix"):
        raise LoadError(f"`add_space_prefix` is not supported with a byte-level vocabulary; {ADVICE}")
    tokenizer = _bpe(vocabulary, _listed_merges(vocabulary), ignore_merges=rules.ignore_merges)
    steps = _normalizers(vocabulary, rules.nfc)
    if steps:
        tokenizer.normalizer = normalizers.Sequence(steps)
    splits = [pre_tokenizers.Split(Regex(split), behavior="isolated") for split in rules.splits]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary) -> Tokenizer:
    """Build a tokenizer that merges over the whole text, and spells unknown characters as byte tokens."""
    is_gemma4 = vocabulary.kind == "gemma4"
    merges = _listed_merges(vocabulary) if is_gemma4 else _implied_merges(vocabulary)
    unknown = vocabulary.token_of("unknown")
    tokenizer = _bpe(vocabulary, merges, byte_fallback=True, fuse_unk=True, unk_token=unknown)

    # Newer files say where the original puts its space. Otherwise each stretch between added tokens gets one.
    scheme = vocabulary.get("metaspace.prepend_scheme")
    if scheme not in (None, "first", "always", "never"):
        raise LoadError(f"the GGUF file's `prepend_scheme` of `{scheme}` is not supported; {ADVICE}")
    adds_space = vocabulary.get("add_space_prefix", not is_gemma4) and scheme != "never"
    steps = _normalizers(vocabulary, nfc=False)
    if adds_space and scheme:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    elif adds_space:
        steps.append(normalizers.Prepend(_SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])

    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _bpe(vocabulary: Vocabulary, merges: _Merges, **options: Any) -> Tokenizer:
    try:
        return Tokenizer(models.BPE(vocabulary.ids, merges, **options))
    except Exception as error:  # the library raises no narrower type
        raise LoadError(f"the GGUF file's merges do not fit its tokens: {error}; {ADVICE}") from error


def _normalizers(vocabulary: Vocabulary, nfc: bool) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = []
    if vocabulary.get("normalizer.nfc", nfc):
        steps.append(normalizers.NFC())
    if vocabulary.get("normalizer.lowercase"):
        steps.append(normalizers.Lowercase())
    if vocabulary.get("normalizer.strip_accents"):
        raise LoadError(f"the GGUF file's tokenizer strips accents, which is not supported; {ADVICE}")
    return steps


def _listed_merges(vocabulary: Vocabulary) -> _Merges:
    merges = []
    for merge in vocabulary.get("merges", []):
        left, _, right = merge.partition(" ")
        merges.append((left, right))
    if not merges:
        raise LoadError(f"the GGUF file's tokenizer has no merges; {ADVICE}")
    return merges


def _implied_merges(vocabulary: Vocabulary) -> _Merges:
    """Return every way to join two tokens into a third. SentencePiece first joins what scores highest.

    Of equal scores it takes the leftmost, so a run of spaces grows from its start. Putting the longer left
    part first has the same effect.
    """
    ids = vocabulary.ids
    ranked = []
    for token, score in _scores(vocabulary).items():
        for cut in range(1, len(token)):
            left = token[:cut]
            if left in ids and token[cut:] in ids:
                ranked.append((-score, -cut, left, token[cut:]))
    ranked.sort()
    return [(left, right) for _, _, left, right in ranked]


def _scores(vocabulary: Vocabulary) -> dict[str, float]:
    """Return the score of each token that merges can make."""
    listed = vocabulary.get("scores", [])
    if len(listed) < len(vocabulary.tokens):
        raise LoadError(f"the GGUF file's tokenizer lacks its tokens' scores; {ADVICE}")
    scores = {}
    for token, token_type, score in zip(vocabulary.tokens, vocabulary.types, listed, strict=False):
        if token_type == TokenType.NORMAL:
            scores[token] = float(score)
    if len(set(scores.values())) > 1:
        return scores
    # Without a tokenizer.model, the converter writes one score for all. But SentencePiece numbers its tokens
    # by their scores, except that runs of spaces are joined last.
    last = len(vocabulary.tokens)
    for token in scores:
        scores[token] = -vocabulary.ids[token] if token.strip(_SPACE) else -last
    return scores


def _added_tokens(vocabulary: Vocabulary) -> list[AddedToken]:
    """Return the tokens that are found in a text before it is normalised and split."""
    is_phi3 = vocabulary.kind == "llama" and _PHI3_NAME.search(vocabulary.metadata.get("general.name", ""))
    added = []
    for token, token_type in zip(vocabulary.tokens, vocabulary.types, strict=True):
        is_special = token_type in _SPECIAL_TYPES
        if is_special or token_type == TokenType.USER_DEFINED:
            strips = bool(is_phi3) and token not in _PHI3_UNSTRIPPED
            added.append(AddedToken(token, special=is_special, normalized=False, rstrip=strips))
    return added


def _adds_bos(vocabulary: Vocabulary) -> bool:
    if vocabulary.kind == "gemma4":  # early files say no, but the model needs it
        return True
    by_default = vocabulary.kind != "gpt2" or _rules_of(vocabulary).adds_bos
    return bool(vocabulary.get("add_bos_token", by_default))


def _frame(vocabulary: Vocabulary) -> processors.TemplateProcessing:
    """Return the step that puts BOS before a text and EOS after it, as far as the file asks for them."""
    special_tokens = []
    template = ["$A"]
    if _adds_bos(vocabulary):
        special_tokens.append(_framing_token(vocabulary, "bos"))
        template.insert(0, "bos")
    if vocabulary.get("add_eos_token"):
        special_tokens.append(_framing_token(vocabulary, "eos"))
        template.append("eos")
    second = [f"{piece.replace('$A', '$B')}:1" for piece in template]
    return processors.TemplateProcessing(template, template + second, special_tokens)


def _framing_token(vocabulary: Vocabulary, role: str) -> dict[str, Any]:
    token_id = vocabulary.id_of(role)
    if token_id is None:
        raise LoadError(f"the GGUF file adds its `{role}` token to each text, but names none; {ADVICE}")
    return {"id": role, "ids": [token_id], "tokens": [vocabulary.tokens[token_id]]}
