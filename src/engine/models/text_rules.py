"""How a family turns texts into tokens. The frontend applies these rules, so they need no torch."""

from functools import cached_property

from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest


class TextRules:
    """The rules of most families."""

    @cached_property
    def unpooled_pad_id(self) -> int | None:
        """The token that is dropped from the end of an input to pool, if any."""
        return None

    @cached_property
    def refuses_last_pad(self) -> bool:
        """Whether an input that ends with that token is refused instead."""
        return False

    def tokenize(self, text: str, tokenizer: Tokenizer) -> list[int]:
        """Tokenize `text`, adding the family's special tokens. A placeholder stays one token."""
        has_bos = tokenizer.bos and text.startswith(tokenizer.bos)
        return tokenizer.encode(text, add_special_tokens=not has_bos)

    def pooling_text(self, text: str, is_query: bool) -> str:
        """Return a plain text as the model's own processor would write it, for a vector or a score."""
        return text

    def pooling_tokens(self, token_ids: list[int]) -> list[int]:
        """Return what the model reads for a text's tokens, once those have been truncated."""
        end = len(token_ids)
        while end > 1 and token_ids[end - 1] == self.unpooled_pad_id:
            end -= 1
        if end < len(token_ids) and self.refuses_last_pad:
            raise InvalidRequest(
                "it ends with the config's `pad_token_id`, which a bidirectional classifier does not support"
            )
        return token_ids[:end]
