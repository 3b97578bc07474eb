import random
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from despina.engine.executor import core_channel
from despina.engine.request import CrossAttention, MediaItem, Prompt, Request


class Counting(socket.socket):
    num_sent = 0

    def sendall(self, data):
        self.num_sent += len(data)
        super().sendall(data)


@pytest.fixture
def ends(monkeypatch):
    monkeypatch.setattr(core_channel, "_KEPT_MEDIA_BYTES", 1_000_000)
    ours, theirs = socket.socketpair()
    with Counting(fileno=ours.detach()) as counting, theirs:
        yield core_channel.CoreChannel(counting), core_channel.CoreChannel(theirs)


def item(number):
    """From 0 to 1.2 MB, so that some are too large to keep. Not contiguous."""
    return MediaItem(
        b"%d" % number, {"pixels": np.full((number * 150, 500), number, np.int16)[:, ::2]}, np.arange(2)
    )


def through(ends, message):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ends[0].send, message)
        return ends[1].receive()


@pytest.mark.parametrize("numbers", [[8], [8, 9, 10]], ids=["small", "more than is kept"])
def test_a_known_items_pixels_are_not_sent_again(ends, numbers):
    request = Request(0, Prompt([1], list(map(item, numbers))), 1)
    first, second = (through(ends, request).prompt.media[0].inputs["pixels"] for _ in range(2))
    assert first is second and first.flags.writeable
    assert 0 < ends[0].socket.num_sent - 75_000 * sum(numbers) < 10_000


def test_both_ends_agree_on_what_is_known_through_any_evictions(ends):
    rng = random.Random(0)
    for _ in range(150):
        inline, cross = (
            [item(rng.choice([0, 1, 2, 3, 5, 8, 16])) for _ in range(rng.randrange(3))] for _ in "ab"
        )
        prompt = Prompt([1], inline, cross=CrossAttention(cross, []))
        for sent, got in zip(
            prompt.all_media, through(ends, Request(0, prompt, 1)).prompt.all_media, strict=True
        ):
            assert np.array_equal(sent.inputs["pixels"], got.inputs["pixels"])
    ends[0].socket.close()
    with pytest.raises(EOFError):
        ends[1].receive()
