"""The requests with which each tiny checkpoint is compared with transformers."""

from tests.support.checkpoints import TEXT_MODELS
from tests.support.media import picture
from tests.support.oracle import Case

SQUARE, WIDE, TALL = picture(96, 96, 1), picture(120, 50, 2), picture(44, 110, 3)

TEXT_CASES = [
    Case("the rain in the hills is thin at this time of the year"),
    Case("the rain in the hills is thin at dawn"),
    Case("Ünï 🌧"),
]
IDEFICS3_CASES = [
    Case("What is this?", (SQUARE,), is_bare=True),
    Case("<image>Compare with <image> please", (WIDE, TALL)),
    Case("Two, untiled", (TALL, SQUARE), is_bare=True, options={"do_image_splitting": False}),
    Case("no picture at all"),
]
# The first case of a vision model has one image.
CASES = dict.fromkeys(TEXT_MODELS, TEXT_CASES) | {"idefics3": IDEFICS3_CASES, "smolvlm": IDEFICS3_CASES}
