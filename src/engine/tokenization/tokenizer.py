"""Text to tokens and back, safe to share among threads."""

import re
import uuid
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import tokenizers

from despina.errors import LoadError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_TAG = re.compile(r"<[^\s\d]+>|\[[A-Z_/]+\]")  # not the thousands of spare ones, such as <unused7>
# Byte-level vocabularies spell a visible byte as its Latin-1 character, and the others from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_SPELT_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


def _unbounded_copy(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    copy = tokenizers.Tokenizer.from_str(backend.to_str())
    copy.no_truncation()
    copy.no_padding()
    return copy


def _any_of(tokens: dict[int, tokenizers.AddedToken], others: Iterable[str] = ()) -> re.Pattern[str]:
    longest_first = sorted([*(token.content for token in tokens.values()), *others], key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _encode(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # The batch call is the one that releases the GIL.
    return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


class Tokenizer:
    """Wraps a private copy of the tokenizer, since transformers changes its settings in each call."""

    def __init__(self, source: Any, placeholders: Sequence[str] = ()) -> None:
        """`escape` also marks `placeholders`, which need not be tokens."""
        if not hasattr(source, "backend_tokenizer"):
            name = type(source).__name__
            raise LoadError(f"{name} is not supported; the checkpoint needs a tokenizer.json")
        self._backend = _unbounded_copy(source.backend_tokenizer)
        self.bos: str = source.bos_token or ""
        self.eos_id: int | None = source.eos_token_id
        added = self._backend.get_added_tokens_decoder()
        special = {id_: token for id_, token in added.items() if token.special}
        # Qwen's <tool_call>, for one, is not flagged as special, so that it shows in the output.
        self._control = special | {id_: one for id_, one in added.items() if _TAG.fullmatch(one.content)}
        self.special_ids, self.control_ids = frozenset(special), frozenset(self._control)
        self.special_pattern, self.control_pattern = _any_of(special), _any_of(self._control)
        self._escapable = _any_of(special, placeholders), _any_of(self._control, placeholders)
        self._sorted_controls = sorted(token.content for token in self._control.values())
        self.longest_control = max((len(token.content) for token in self._control.values()), default=1)
        self._nonce = uuid.uuid4().hex
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_text = self.decode(self._anchor)
        self._texts: dict[int, str] = {}
        self._bytes: dict[int, bytes] = {}

    def to_json(self) -> str:
        return self._backend.to_str()

    def escape(self, user_text: str, all_controls: bool = False) -> str:
        """Mark the special-token strings in `user_text`, so that `encode` reads them as plain text."""
        return self._escape(self._escapable[all_controls], user_text)

    def marker_escaper(self, source: str) -> Callable[[str], str]:
        """Return an `escape` for the control tokens that `source` mentions. Gemma's <table> is no marker."""
        markers = {id_: token for id_, token in self._control.items() if token.content in source}
        return partial(self._escape, _any_of(markers))

    def _escape(self, pattern: re.Pattern[str], user_text: str) -> str:
        mark = f"{self._nonce}~"
        text = pattern.sub(lambda match: match[0][0] + mark + match[0][1:], user_text)
        # Also mark a partial one at the end: the next part could complete it once a template trims both.
        end = len(text.rstrip())
        for start in reversed(range(max(0, end - self.longest_control), end)):
            at = bisect_right(self._sorted_controls, tail := text[start:end])
            if at < len(self._sorted_controls) and self._sorted_controls[at].startswith(tail):
                return text[:end] + mark + text[end:]
        return text

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._nonce not in text:
            return _encode(self._backend, text, add_special_tokens)
        plain, real_ids = self._plain
        text = self.control_pattern.sub(lambda match: self._stand_in(self.token_id(match[0])), text)
        token_ids = _encode(plain, text.replace(f"{self._nonce}~", ""), add_special_tokens)
        return [real_ids.get(token_id, token_id) for token_id in token_ids]

    def spellings(self, token_ids: list[int]) -> list[str]:
        return list(map(self._backend.id_to_token, token_ids))

    def decode(self, token_ids: list[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def token_id(self, token: str) -> int:
        if (token_id := self._backend.token_to_id(token)) is None:
            raise LoadError(f"the tokenizer has no token {token}")
        return token_id

    def token_text(self, token_id: int) -> str:
        """Return `token_id`'s text as it reads mid-text. Some tokenizers drop a text's leading space."""
        if (known := self._texts.get(token_id)) is None:
            known = self._texts[token_id] = self.decode([*self._anchor, token_id]).removeprefix(
                self._anchor_text
            )
        return known

    def token_bytes(self, token_id: int) -> bytes:
        """Return `token_id`'s text in UTF-8, which may hold only a part of a character."""
        if (known := self._bytes.get(token_id)) is None:
            known = self._bytes[token_id] = self._read_bytes(token_id)
        return known

    def _read_bytes(self, token_id: int) -> bytes:
        text = self.token_text(token_id)
        spelling = self._backend.id_to_token(token_id)
        if "\N{REPLACEMENT CHARACTER}" in text:
            if match := _BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(match[1])
            if all(character in _SPELT_BYTES for character in spelling):
                return bytes(_SPELT_BYTES[character] for character in spelling)
        return text.encode()

    def special_tokens_in(self, text: str) -> list[str]:
        return self.special_pattern.findall(text)

    def _stand_in(self, token_id: int) -> str:
        return f"{self._nonce}<{token_id}>"

    @cached_property
    def _plain(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """Return a copy that reads control tokens as text, and the real id of its secret stand-in for each.

        Encoding the chunks separately would be simpler, but changes how spaces at their boundaries are read.
        """
        plain = _unbounded_copy(self._backend)
        stand_ins = {
            id_: tokenizers.AddedToken(
                self._stand_in(id_), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            for id_, token in self._control.items()
        }
        plain.add_special_tokens([one.content for one in self._control.values() if not one.special])
        plain.add_tokens(list(stand_ins.values()))
        plain.encode_special_tokens = True
        return plain, {plain.token_to_id(token.content): real for real, token in stand_ins.items()}
