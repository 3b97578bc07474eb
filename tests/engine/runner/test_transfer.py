import numpy as np
import torch

from despina.engine.runner import transfer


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
