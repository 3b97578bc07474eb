"""The emulated device keeps a GPU's rules, so it notices faults that are planted in the host's code."""

import numpy as np
import pytest
import torch

from despina.engine.ops.cuda.activation import activate
from despina.engine.runner.recorder import cuda_recorder
from despina.engine.runner.transfer import Transfer
from tests.support.emulated_gpu import GpuFault

WAITS = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x.tolist(),
    "a copy to the host": lambda x: x.cpu(),
    "a copy from the host": lambda x: x.copy_(torch.ones(2, 8)),
    "a constant": lambda x: x + torch.tensor([1.0], device=x.device),
    "a mask": lambda x: x[x > 0],
    "a list of indices": lambda x: x[[1, 0]],
    "synchronize": lambda x: torch.cuda.synchronize(),
}


def test_a_replay_repeats_kernels_and_ops_on_the_same_memory(gpu):
    x, output = torch.zeros(2, 2, 8, device="cuda")
    replay = cuda_recorder()(lambda: output.add_(activate(2 * x, "relu", False)), 2)
    output.zero_()
    for value in (3, -1, 4):
        x.fill_(value)
        replay(2)
    assert output.unique().tolist() == [14]
    assert (gpu.stream.num_replays, gpu.launches["activation_kernel"]) == (3, 4)


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_is_counted_and_fails_a_capture(wait, gpu):
    x = torch.ones(2, 8, device="cuda")
    wait(x)
    assert gpu.stream.num_waits == 1
    with pytest.raises(GpuFault, match="not permitted when stream is capturing"):
        cuda_recorder()(lambda: wait(x), 2)


@pytest.mark.parametrize("num_steps_between", [1, 2])
def test_a_pinned_buffer_that_is_reused_too_early_is_noticed(num_steps_between, gpu):
    """Steps alternate between two buffers. So the second step after an upload must wait for it first."""
    transfer = Transfer(torch.device("cuda", 0))
    first = transfer.upload(np.array([1, 2]))
    for _ in range(num_steps_between):
        transfer.next_step()
    wait = transfer.download([first, transfer.upload(np.array([3, 4]))])
    if num_steps_between == 1:
        assert [array.tolist() for array in wait()] == [[1, 2], [3, 4]]
    else:
        with pytest.raises(GpuFault, match="pinned buffer was reused"):
            wait()


def test_a_download_is_garbage_until_it_is_waited_for(gpu):
    copy = torch.ones(3, device="cuda").to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    assert copy.isnan().all()
    event.synchronize()
    assert copy.tolist() == [1, 1, 1]


def test_new_memory_holds_garbage(gpu):
    assert torch.empty(3, device="cuda").isnan().all()


@pytest.mark.parametrize(
    "mix",
    [
        lambda on_gpu, on_host: on_gpu + on_host,
        lambda on_gpu, on_host: torch.cat([on_gpu, on_host]),
        lambda on_gpu, on_host: on_host[on_gpu.long()],
        lambda on_gpu, on_host: activate(on_host, "relu", False),
    ],
    ids=["sum", "cat", "index", "kernel"],
)
def test_devices_do_not_mix(mix, gpu):
    with pytest.raises(GpuFault, match=r"same device|on the host"):
        mix(torch.ones(2, 8, device="cuda"), torch.ones(2, 8))
