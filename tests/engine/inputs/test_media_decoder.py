import pytest
from PIL import Image

from despina import InvalidRequest
from despina.engine.inputs import media_decoder
from tests.support.cases import SQUARE
from tests.support.media import file_of, png_header


def test_a_file_that_takes_too_long_is_refused_and_the_next_is_decoded(monkeypatch):
    decoder, large = (
        media_decoder.MediaDecoder(["image"], 10**8),
        file_of(Image.new("RGB", (6000, 6000)), "JPEG"),
    )
    with monkeypatch.context() as patch, pytest.raises(InvalidRequest, match=r"over the limit of 0\.01 s"):
        patch.setattr(media_decoder, "MAX_DECODE_SECONDS", 0.01)
        decoder.call("decode_image", large)
    assert decoder.call("decode_image", SQUARE).shape == (96, 96, 3)


def test_every_worker_allows_as_many_pixels_as_the_settings_do():
    with pytest.raises(InvalidRequest, match="cannot be decoded") as refusal:  # it has only a header
        media_decoder.MediaDecoder(["image"], 250_000_000).call("decode_image", png_header(16320, 12240))
    assert "bomb" not in str(refusal.value)
