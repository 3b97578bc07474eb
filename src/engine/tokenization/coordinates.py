"""Fuyu's boxes and points. It writes a token for each number, in half the pixels of the image that it saw."""

from despina.engine.tokenization.detokenizer import Detokenizer
from despina.engine.tokenization.tokenizer import Tokenizer

# By the byte that opens one: its tag, how many numbers it has, and the byte that closes it.
_SHAPES = {"\x00": ("box", 4, "\x01"), "\x02": ("point", 2, "\x03")}


class CoordinateDetokenizer(Detokenizer):
    """Writes them as tags, in pixels of the image as it was sent. The model saw that image at `scale`."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: list[int], skips: bool, scale: float) -> None:
        super().__init__(tokenizer, prompt_ids, skips)
        self._scale = scale
        self._shape: list[str] = []  # the texts of an open shape's tokens

    def add(self, token_id: int) -> str:
        text = super().add(token_id)
        if text in _SHAPES:
            unfinished = self._shape
            self._shape = [text]
            return "".join(unfinished)
        if not self._shape:
            return text
        (opening, *numbers), self._shape = self._shape, [*self._shape, text]
        tag, count, closing = _SHAPES[opening]
        if len(numbers) < count and text.isdecimal():
            return ""
        if len(numbers) < count or text != closing:
            return self._release()
        self._shape = []
        return f" <{tag}>{', '.join(str(2 * int(int(one) / self._scale)) for one in numbers)}</{tag}>"

    def flush(self) -> str:
        return self._release() + super().flush()

    def _release(self) -> str:
        """Give up on the open shape, and return its text as the model wrote it."""
        texts = self._shape
        self._shape = []
        return "".join(texts)
