import threading

import numpy as np
import pytest
import torch

from despina import Engine
from despina.engine.runner import transfer
from tests.support.cases import SQUARE
from tests.support.harness import SMALL


def test_two_steps_uploads_never_share_staging_memory(monkeypatch):
    """On a CPU an upload is the staging memory itself, so overwriting it would show."""
    monkeypatch.setattr(transfer, "_STAGING_BYTES", 1024)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    mover, rng = transfer.Transfer(torch.device("cpu")), np.random.default_rng(0)
    mover._staging = [torch.empty(1024, dtype=torch.uint8) for _ in range(2)]
    buffers, previous = {buffer.data_ptr() for buffer in mover._staging}, []
    for _ in range(50):
        mover.next_step()
        arrays = [
            rng.integers(0, 100, (rng.integers(0, 30), 3)).astype(rng.choice(["u1", "i4", "i8", "f4", "?"]))
            for _ in range(12)
        ]
        current = [(array, mover.upload(array)) for array in [np.arange(3), *arrays]]
        assert current[0][1].data_ptr() in buffers
        assert all(np.array_equal(array, tensor.numpy()) for array, tensor in previous + current)
        previous = current


def test_pinned_media_go_up_as_they_are_outlive_their_upload_and_are_bounded(monkeypatch):
    monkeypatch.setattr(transfer, "_MAX_PINNED_BYTES", 3 << 20)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    mover, pixels = transfer.Transfer(torch.device("cpu")), np.full(2 << 20, 7, np.uint8)
    mover._staging = [torch.empty(16 << 20, dtype=torch.uint8) for _ in range(2)]
    pinned = mover.pin(pixels)
    assert pinned is not pixels and np.array_equal(pinned, pixels)
    assert mover.upload(pinned).data_ptr() == pinned.ctypes.data
    del pinned
    for _ in range(2):  # until its step is over, it counts against the bound
        assert mover.pin(pixels) is pixels
        mover.next_step()
    assert mover.pin(pixels) is not pixels


@pytest.mark.gpu
def test_pinned_media_reach_the_gpu():
    mover, pixels = transfer.Transfer(torch.device("cuda", 0)), np.arange(1 << 20).astype(np.uint8)
    pinned = mover.pin(pixels)
    assert torch.from_numpy(pinned).is_pinned() and np.array_equal(mover.upload(pinned).cpu().numpy(), pixels)


def test_pixels_are_pinned_off_the_steps_thread_and_only_if_they_need_encoding(tiny, monkeypatch):
    threads = []
    monkeypatch.setattr(
        transfer.Transfer, "pin", lambda _, array: threads.append(threading.current_thread().name) or array
    )
    with Engine(tiny("paligemma"), **SMALL) as engine:
        engine.generate("Why?", images=[SQUARE], max_tokens=1)
        count = len(threads)
        engine.generate("How?", images=[SQUARE], max_tokens=1)
    assert len(threads) == count > 0 and "despina-core" not in threads
