"""Tokenises the words at the ends of an item together with the text beside them, as a processor does.

Gemma 3's processor writes two line breaks around an image. With the template's, they are one token.
"""

from dataclasses import replace
from typing import Any

from despina.engine.models.processed_media import PlacedMedia, ProcessedMedia


class Junctions:
    """Joins items and text for transformers' `tokenizer`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._control_ids = {token_id for token_id, token in added.items() if token.special}

    def join(self, token_ids: list[int], placed: list[PlacedMedia]) -> tuple[list[int], list[PlacedMedia]]:
        """Return the prompt's new tokens, and its items without their words."""
        joined: list[int] = []
        moved = []
        words_after: list[int] = []  # of the item before
        text_start = 0
        for item in placed:
            own_ids = item.media.token_ids
            start, end = self._without_words(item.media)
            joined += self._as_one_text(words_after, token_ids[text_start : item.start], own_ids[:start])
            offsets = item.media.embedding_offsets - start
            media = replace(item.media, token_ids=own_ids[start:end], embedding_offsets=offsets)
            moved.append(PlacedMedia(item.key, len(joined), media))
            joined += media.token_ids
            words_after = own_ids[end:]
            text_start = item.start + len(own_ids)
        joined += self._as_one_text(words_after, token_ids[text_start:])
        return joined, moved

    def _without_words(self, media: ProcessedMedia) -> tuple[int, int]:
        """Return the range from the item's first control token or embedding to its last."""
        offsets = media.embedding_offsets
        places = [index for index, token_id in enumerate(media.token_ids) if token_id in self._control_ids]
        places += [int(offsets[0]), int(offsets[-1])]
        return min(places), max(places) + 1

    def _as_one_text(self, *pieces: list[int]) -> list[int]:
        """Tokenise `pieces` anew, unless one would change by that, as an escaped control token would."""
        present = [piece for piece in pieces if piece]
        if len(present) > 1:
            texts = [self._tokenizer.decode(piece, clean_up_tokenization_spaces=False) for piece in present]
            if [self._encode(text) for text in texts] == present:
                return self._encode("".join(texts))
        return [token_id for piece in present for token_id in piece]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)
