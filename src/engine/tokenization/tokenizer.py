"""Text to tokens and back, safe to share among threads.

A control token is a special token, or another added token that looks like a tag. If a user types the text of
one, that must not become the token. But a chat template joins the user's text with its own control tokens
into one string. So `escape` puts a secret mark into each that the user typed, and `encode` reads the marked
ones as plain text.
"""

import copy
import re
import uuid
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Self

import tokenizers
from tokenizers import normalizers

from despina.errors import LoadError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_TAG = re.compile(r"<[^\s\d]+>|\[[A-Z_/]+\]")  # not the thousands of spare ones, such as <unused7>
_TAG_WORD = re.compile(r"\uff5c\w+\uff5c")  # DeepSeek's word between wide bars, which makes a tag markup


def _byte_spellings() -> dict[str, int]:
    """Return the byte that each character of a byte-level vocabulary stands for.

    A visible byte is spelt as its Latin-1 character, and the others in order from U+0100 on.
    """
    spellings = {}
    next_code_point = 0x100
    for byte in range(256):
        character = chr(byte)
        if character == " " or not character.isprintable():
            character = chr(next_code_point)
            next_code_point += 1
        spellings[character] = byte
    return spellings


_SPELT_BYTES = _byte_spellings()


class _PlainTokenizer(NamedTuple):
    """A copy of a tokenizer that reads control tokens as text, and has a secret stand-in token for each."""

    backend: tokenizers.Tokenizer
    real_ids: dict[int, int]  # by the stand-in's id


class PairFrame(NamedTuple):
    """The special tokens that a tokenizer puts around two texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    num_first_type: int  # how many of them have the first text's token type

    @property
    def num_tokens(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class Tokenizer:
    """Wraps a private copy of the tokenizer, since transformers changes its settings in each call."""

    def __init__(self, source: Any, placeholders: Sequence[str] = ()) -> None:
        """`source` is transformers' tokenizer. `escape` also marks `placeholders`, tokens or not."""
        if not hasattr(source, "backend_tokenizer"):
            name = type(source).__name__
            raise LoadError(f"{name} is not supported; the checkpoint needs a tokenizer.json")
        self._backend = _unbounded_copy(source.backend_tokenizer)
        self.bos: str = source.bos_token or ""
        self.eos_id: int | None = source.eos_token_id
        self.truncation_side: Literal["left", "right"] = getattr(source, "truncation_side", "right")
        self.has_token_types = "token_type_ids" in getattr(source, "model_input_names", ())

        special = {}
        tags = {}  # Qwen's <tool_call>, for one, is not flagged as special, so that it shows in the output
        for token_id, token in self._backend.get_added_tokens_decoder().items():
            if token.special:
                special[token_id] = token
            elif _TAG.fullmatch(token.content) or _TAG_WORD.fullmatch(token.content):
                tags[token_id] = token
        self._controls: dict[int, tokenizers.AddedToken] = special | tags
        special_texts = [token.content for token in special.values()]
        control_texts = [token.content for token in self._controls.values()]
        self.special_ids = frozenset(special)
        self.control_ids = frozenset(self._controls)
        self.special_pattern = _any_of(special_texts)
        self.control_pattern = _any_of(control_texts)
        # A grammar takes the spelling of a tag's word for its token, so a reply's reader must too.
        words = [token.content for token in tags.values() if _TAG_WORD.fullmatch(token.content)]
        self.guarded_pattern = _any_of(set(control_texts).difference(words))
        self.longest_control = max(map(len, control_texts), default=1)

        self._escapable_specials = _any_of([*special_texts, *placeholders])
        self._escapable_controls = _any_of([*control_texts, *placeholders])
        self._sorted_controls = sorted(control_texts)
        self._nonce = uuid.uuid4().hex
        self._mark = f"{self._nonce}~"

        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_text = self.decode(self._anchor)
        self._texts: dict[int, str] = {}
        self._bytes: dict[int, bytes] = {}

    @cached_property
    def has_vocabulary(self) -> bool:
        """Without a vocabulary's files, transformers builds a tokenizer that has only its special tokens."""
        added = self._backend.get_added_tokens_decoder()
        num_tokens = self._backend.get_vocab_size(with_added_tokens=False)
        return any(token_id not in added for token_id in range(num_tokens))

    def to_json(self) -> str:
        return self._backend.to_str()

    def lowering_case(self) -> Self:
        """Return a copy that lowers a text's case, except in special tokens. It reads the same marks."""
        backend = _unbounded_copy(self._backend)
        own_steps = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own_steps])
        lowering = copy.copy(self)
        lowering._backend = backend
        vars(lowering).pop("_plain", None)
        return lowering

    # From text to tokens.

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenise `text`. A control token that `escape` has marked is read as plain text."""
        if self._nonce not in text:
            return _encode(self._backend, text, add_special_tokens)
        # Only the unmarked control tokens match the pattern. Their stand-ins stay tokens in the plain copy.
        plain = self._plain
        text = self.control_pattern.sub(lambda match: self._stand_in(self.token_id(match[0])), text)
        text = text.replace(self._mark, "")
        token_ids = _encode(plain.backend, text, add_special_tokens)
        real_ids = plain.real_ids
        return [real_ids.get(token_id, token_id) for token_id in token_ids]

    def encode_many(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        """Tokenise `texts`, none of which has been through `escape`."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def token_offsets(self, text: str) -> list[tuple[int, int]]:
        """Return where in `text` each of its tokens starts and ends."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        return encoding.offsets

    @cached_property
    def pair_frame(self) -> PairFrame:
        encoding = self._backend.encode("a", "a")
        token_ids = encoding.ids
        own_positions = [at for at, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
        length = len(own_positions) // 2  # of each text
        first_start = own_positions[0]
        second_start = own_positions[length]
        return PairFrame(
            before=token_ids[:first_start],
            between=token_ids[first_start + length : second_start],
            after=token_ids[second_start + length :],
            num_first_type=encoding.type_ids.count(0) - length,
        )

    def token_id(self, token: str) -> int:
        token_id = self._backend.token_to_id(token)
        if token_id is None:
            raise LoadError(f"the tokenizer has no token {token}")
        return token_id

    def special_tokens_in(self, text: str) -> list[str]:
        return self.special_pattern.findall(text)

    def escape(self, user_text: str, all_controls: bool = False) -> str:
        """Mark the special-token strings in `user_text`, so that `encode` reads them as plain text."""
        pattern = self._escapable_controls if all_controls else self._escapable_specials
        return self._escape(pattern, user_text)

    def marker_escaper(self, source: str) -> Callable[[str], str]:
        """Return an `escape` for the control tokens that `source` mentions. Gemma's <table> is no marker."""
        markers = [text for text in self._sorted_controls if text in source]
        return partial(self._escape, _any_of(markers))

    def _escape(self, pattern: re.Pattern[str], user_text: str) -> str:
        text = pattern.sub(self._marked, user_text)
        # Also mark a partial one at the end: the next part could complete it once a template trims both.
        end = len(text.rstrip())
        earliest = max(0, end - self.longest_control)
        controls = self._sorted_controls
        for start in reversed(range(earliest, end)):
            tail = text[start:end]
            index = bisect_right(controls, tail)  # the longer ones that start with `tail` sort from here on
            if index < len(controls) and controls[index].startswith(tail):
                return text[:end] + self._mark + text[end:]
        return text

    def _marked(self, match: re.Match[str]) -> str:
        token = match[0]
        return token[0] + self._mark + token[1:]

    def _stand_in(self, token_id: int) -> str:
        return f"{self._nonce}<{token_id}>"

    @cached_property
    def _plain(self) -> _PlainTokenizer:
        """The tokenizer for a text with marks.

        Encoding the chunks between the real control tokens separately would be simpler, but changes how
        spaces at their boundaries are read.
        """
        stand_ins = {}
        tags = []
        for token_id, token in self._controls.items():
            stand_ins[token_id] = tokenizers.AddedToken(
                self._stand_in(token_id),
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            if not token.special:
                tags.append(token.content)
        backend = _unbounded_copy(self._backend)
        backend.add_special_tokens(tags)
        backend.add_tokens(list(stand_ins.values()))
        backend.encode_special_tokens = True  # this means: read special tokens as plain text
        real_ids = {}
        for real_id, stand_in in stand_ins.items():
            real_ids[backend.token_to_id(stand_in.content)] = real_id
        return _PlainTokenizer(backend, real_ids)

    # From tokens to text.

    def decode(self, token_ids: list[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def spellings(self, token_ids: list[int]) -> list[str]:
        """Return the tokens as the vocabulary lists them."""
        return list(map(self._backend.id_to_token, token_ids))

    def token_text(self, token_id: int) -> str:
        """Return `token_id`'s text as it reads mid-text. Some tokenizers drop a text's leading space."""
        text = self._texts.get(token_id)
        if text is None:
            anchored = self.decode([*self._anchor, token_id])
            text = anchored.removeprefix(self._anchor_text)
            self._texts[token_id] = text
        return text

    def token_bytes(self, token_id: int) -> bytes:
        """Return `token_id`'s text in UTF-8, which may hold only a part of a character."""
        data = self._bytes.get(token_id)
        if data is None:
            data = self._read_bytes(token_id)
            self._bytes[token_id] = data
        return data

    def _read_bytes(self, token_id: int) -> bytes:
        text = self.token_text(token_id)
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return text.encode()
        # Decoding may have lost a part of a character, so read the bytes from the token's spelling.
        spelling = self._backend.id_to_token(token_id)
        byte_token = _BYTE_TOKEN.fullmatch(spelling)
        if byte_token:
            return bytes.fromhex(byte_token[1])
        if all(character in _SPELT_BYTES for character in spelling):
            return bytes(_SPELT_BYTES[character] for character in spelling)
        return text.encode()


def _unbounded_copy(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    unbounded = tokenizers.Tokenizer.from_str(backend.to_str())
    unbounded.no_truncation()
    unbounded.no_padding()
    return unbounded


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of `texts`, or never if there are none."""
    longest_first = sorted(texts, key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first))
    return re.compile(alternatives or "(?!)")


def _encode(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # The batch call is the one that releases the GIL.
    (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return encoding.ids
