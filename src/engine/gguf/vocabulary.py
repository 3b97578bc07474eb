"""The tokens that a GGUF file lists: their types, their roles, and which of them end a reply."""

import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from despina.errors import LoadError

ADVICE = "set `tokenizer` to the original model's folder or name"
_TEMPLATE_KEY = "tokenizer.chat_template"
# SentencePiece's own ids, which hold where a file names none.
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file has room for few end tokens, and most name only one. So llama.cpp knows the others by their text.
_END_TEXTS = frozenset(
    [
        "</s>",
        "<EOT>",
        "<end_of_turn>",
        "<end_of_utterance>",
        "<eos>",
        "<fim_pad>",
        "<reponame>",
        "<turn|>",
        "<|call|>",
        "<|calls|>",
        "<|end|>",
        "<|end_of_text|>",
        "<|endoftext|>",
        "<|eom_id|>",
        "<|eot|>",
        "<|eot_id|>",
        "<|file_sep|>",
        "<|fim_pad|>",
        "<|flush|>",
        "<|im_end|>",
        "<|repo_name|>",
        "<|return|>",
        "<|tool_response>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
        "[EOS]",
        "[EOT]",
        "[e~[",
    ]
)
_CALL_ENDS = ("<|call|>", "<|calls|>")  # beside these, <|end|> ends only a part of a reply, as in gpt-oss
_MARKER = re.compile(r"<\|?[a-z_]+\|?>")  # which SentencePiece would never learn as one piece
# These are special in Gemma 4's tokenizer. The converter demotes them, so that llama.cpp's parser sees them.
_GEMMA4_MARKERS = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def chat_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Return the file's chat templates by name. The main one is called `default`."""
    templates = {}
    for key, text in metadata.items():
        if key == _TEMPLATE_KEY:
            templates["default"] = text
        elif key.startswith(f"{_TEMPLATE_KEY}."):
            templates[key.removeprefix(f"{_TEMPLATE_KEY}.")] = text
    # Some files hold only the name of a format that is built into llama.cpp, such as `chatml`.
    return {name: text for name, text in templates.items() if "{" in text}


class Vocabulary:
    """The `tokenizer.ggml` entries of a file's metadata."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.metadata = metadata
        self.kind: str | None = self.get("model")
        self.tokens: list[str] = list(self.get("tokens", []))
        self.types = [int(value) for value in self.get("token_type", [TokenType.NORMAL] * len(self.tokens))]
        if len(self.types) != len(self.tokens):
            raise LoadError(f"the GGUF file has {len(self.tokens)} tokens, but types for {len(self.types)}")
        self._drop_padding()
        self.ids = {token: token_id for token_id, token in enumerate(self.tokens)}
        self._restore_controls()

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"tokenizer.ggml.{key}", default)

    def id_of(self, role: str) -> int | None:
        """Return the id of the token that has `role`, such as `bos`, if the file has one."""
        default = _SENTENCEPIECE_IDS.get(role) if self.kind == "llama" else None
        token_id = self.get(f"{role}_token_id", default)
        if token_id is None or not 0 <= token_id < len(self.tokens):  # some files write -1 for none
            return None
        return int(token_id)

    def token_of(self, role: str) -> str | None:
        token_id = self.id_of(role)
        return None if token_id is None else self.tokens[token_id]

    def end_ids(self) -> list[int]:
        """Return the tokens that end a reply.

        Unlike in llama.cpp, a text counts only if it is a control token: to Gemma and Qwen, </s> is HTML.
        """
        texts = self.ids.keys() & _END_TEXTS
        if not texts.isdisjoint(_CALL_ENDS):
            texts.discard("<|end|>")
        by_text = {self.ids[text] for text in texts if self.types[self.ids[text]] == TokenType.CONTROL}
        by_role = [self.id_of(role) for role in _END_ROLES]
        return sorted(by_text.union(token_id for token_id in by_role if token_id is not None))

    def _drop_padding(self) -> None:
        """Drop the tokens that the converter invented to fill the last rows of the embeddings."""
        while self.types and self.types[-1] == TokenType.UNUSED:
            self.types.pop()
            self.tokens.pop()

    def _restore_controls(self) -> None:
        """Make control tokens of those that the file gives another type, though they mark turns."""
        templates = "".join(chat_templates(self.metadata).values())
        texts = [text for text in _END_TEXTS if text in templates]
        if self.kind == "gemma4":
            texts += _GEMMA4_MARKERS
        if self.kind == "llama":  # some exports of Gemma 3 have <start_of_turn> as a normal token
            markers = self.ids.keys() & _MARKER.findall(templates)
            texts += [text for text in markers if self.types[self.ids[text]] == TokenType.NORMAL]
        for text in self.ids.keys() & texts:
            self.types[self.ids[text]] = TokenType.CONTROL
