"""Fuyu's boxes and points. It writes a token for each number, in half the pixels of the image that it saw."""

from typing import NamedTuple

from despina.engine.tokenization.detokenizer import Detokenizer
from despina.engine.tokenization.tokenizer import Tokenizer


class _Shape(NamedTuple):
    tag: str
    num_coordinates: int
    closing_byte: str


# By the byte that opens one.
_SHAPES = {
    "\x00": _Shape("box", num_coordinates=4, closing_byte="\x01"),
    "\x02": _Shape("point", num_coordinates=2, closing_byte="\x03"),
}


class CoordinateDetokenizer(Detokenizer):
    """Writes boxes and points as tags, in pixels of the image as it was sent."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: list[int], skips: bool, scale: float) -> None:
        """The model saw the image at `scale`. With `skips`, special tokens are left out."""
        super().__init__(tokenizer, prompt_ids, skips)
        self._scale = scale
        self._shape: list[str] = []  # the texts of an open shape's tokens

    def add(self, token_id: int) -> str:
        text = super().add(token_id)
        if text in _SHAPES:
            unfinished = self._release()
            self._shape = [text]
            return unfinished
        if not self._shape:
            return text

        opening, *numbers = self._shape
        shape = _SHAPES[opening]
        self._shape.append(text)
        if len(numbers) < shape.num_coordinates:
            return "" if text.isdecimal() else self._release()
        if text != shape.closing_byte:
            return self._release()
        self._shape = []
        pixels = ", ".join(map(self._in_pixels, numbers))
        return f" <{shape.tag}>{pixels}</{shape.tag}>"

    def _in_pixels(self, number: str) -> str:
        half_pixels = int(int(number) / self._scale)
        return str(2 * half_pixels)

    def flush(self) -> str:
        return self._release() + super().flush()

    def _release(self) -> str:
        """Give up on the open shape, and return its text as the model wrote it."""
        texts = self._shape
        self._shape = []
        return "".join(texts)
