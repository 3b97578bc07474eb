"""Loads Kimi's tokenizer from its vocabulary, tiktoken.model, without the remote code that comes with it.

The file lacks the pattern that cuts a text into words. transformers would guess GPT-4's, which differs.
"""

from base64 import b64decode
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from despina.engine.config.checkpoint import read_json
from despina.errors import LoadError

_VOCABULARY_FILE = "tiktoken.model"
_REMOTE_MODULES = ("tokenization_kimi.", "tokenization_moonshot.")  # which have this pattern
_NUM_RESERVED = 256  # ids after the vocabulary, of which tokenizer_config.json names some
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
WORD_PATTERN = "|".join(_WORDS)


def _read_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / "tokenizer_config.json") or {}


def _is_kimis(config: dict[str, Any]) -> bool:
    remote_code = str(config.get("auto_map"))
    return any(module in remote_code for module in _REMOTE_MODULES)


def needs_tiktoken_file(folder: Path) -> bool:
    """Return whether the tokenizer is in tiktoken.model. Kimi's remote code reads no tokenizer.json."""
    if not (folder / _VOCABULARY_FILE).is_file():
        return False
    has_usual_file = (folder / "tokenizer.json").is_file()
    return not has_usual_file or _is_kimis(_read_config(folder))


def _read_ranks(file: Path) -> dict[str, int]:
    """Return each token's id, with its bytes spelled as a byte-level tokenizer spells them."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    spelling = bytes_to_unicode()
    ranks = {}
    broken = f"{file} is not a whole vocabulary, with a token in base64 and its id on each line"
    for line in filter(None, file.read_bytes().splitlines()):
        try:
            encoded, rank = line.split()
            token = b64decode(encoded).decode("latin-1").translate(spelling)
            ranks[token] = int(rank)
        except ValueError as error:
            raise LoadError(broken) from error
    has_every_byte = all(letter in ranks for letter in spelling.values())
    if not has_every_byte:
        raise LoadError(broken)
    return ranks


def _merges(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """List each way to join two tokens into a third. tiktoken prefers the result with the lowest id."""
    merges = []
    for token in sorted(ranks, key=ranks.__getitem__):
        for cut in range(1, len(token)):
            left = token[:cut]
            right = token[cut:]
            if left in ranks and right in ranks:
                merges.append((left, right))
    return merges


def _added_tokens(config: dict[str, Any], first_id: int) -> list[AddedToken]:
    named = config.get("added_tokens_decoder", {})
    tokens = []
    for token_id in range(first_id, first_id + _NUM_RESERVED):
        entry = named.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>"})
        tokens.append(AddedToken(entry["content"], normalized=False, special=entry.get("special", True)))
    return tokens


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    file = folder / "chat_template.jinja"
    if file.is_file():
        return file.read_text(encoding="utf-8")
    return config.get("chat_template")


def load_kimi_tokenizer(folder: Path) -> Any:
    """Return transformers' tokenizer for the vocabulary in `folder`. Refuse that of another model."""
    from transformers import TokenizersBackend

    config = _read_config(folder)
    if not _is_kimis(config):
        raise LoadError(
            f"{_VOCABULARY_FILE} does not say how a text is cut into words, and this one is not Kimi's; "
            "set `tokenizer` to a folder with the model's tokenizer.json"
        )
    ranks = _read_ranks(folder / _VOCABULARY_FILE)
    backend = Tokenizer(models.BPE(ranks, _merges(ranks), ignore_merges=True))
    into_words = pre_tokenizers.Split(Regex(WORD_PATTERN), behavior="isolated")
    into_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([into_words, into_bytes])
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(_added_tokens(config, first_id=len(ranks)))
    return TokenizersBackend(
        tokenizer_object=backend,
        bos_token=config.get("bos_token"),
        eos_token=config.get("eos_token"),
        pad_token=config.get("pad_token"),
        chat_template=_chat_template(folder, config),
    )
