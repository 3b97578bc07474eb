import pytest
import torch

from despina.engine.layers.rotary import Rotary, RotaryEmbedding
from despina.engine.ops.cpu.native import NATIVE_OPS

NUM_ROWS, SIZE = 16, 32


def layers(x, depth, addresses):
    """Kernels, with one of PyTorch's ops in the middle."""
    for index in range(depth):
        x = NATIVE_OPS.activate(x, "silu", False)
        addresses.add(x.data_ptr())
        x = x + 3 if index == depth // 2 else x
    return x


def test_a_replay_does_any_number_of_rows_in_a_few_buffers():
    x, result, addresses = torch.zeros(NUM_ROWS, SIZE), torch.zeros(NUM_ROWS, SIZE), set()
    replay = NATIVE_OPS.record(lambda: result.copy_(layers(x, 10, addresses)), NUM_ROWS)
    assert len(addresses) <= 3
    for num_rows in (3, NUM_ROWS, 1, 7):
        expected = layers(x.uniform_(1, 5), 10, set())
        replay(num_rows)
        assert torch.equal(result[:num_rows], expected[:num_rows])
        assert not torch.isclose(result[num_rows:], expected[num_rows:]).all(dim=1).any()  # skipped


def test_pytorchs_ops_share_a_few_buffers_too_and_replay_whatever_they_do():
    x, result, addresses = torch.zeros(NUM_ROWS, SIZE), torch.zeros(NUM_ROWS, 2), set()

    def step():
        y = x + torch.tensor([1.0]).mul_(2)  # a literal that is written to
        for _ in range(10):
            addresses.add((y := y.sin() + 1).data_ptr())
        values, indices = y.unsqueeze_(0).topk(2)
        return (values + indices)[0]

    replay = NATIVE_OPS.record(lambda: result.copy_(step()), NUM_ROWS)
    assert len(addresses) <= 3
    for _ in range(3):
        x.normal_()
        replay(NUM_ROWS)
        assert torch.equal(result, step())


def test_a_step_that_branches_on_a_value_cannot_be_recorded():
    with pytest.raises(RuntimeError, match="reads a tensor's value"):
        NATIVE_OPS.record(lambda: bool(torch.zeros(NUM_ROWS).sum() > 0), NUM_ROWS)


def test_the_rotary_table_is_pytorchs_even_at_a_million_positions():
    rotary = Rotary(tuple((1e4 ** -torch.linspace(0, 1, 24)).tolist()), amplitude=1.2)
    positions = torch.arange(0, 1 << 20, 9973, dtype=torch.int32)
    ours, expected = (
        RotaryEmbedding(rotary, one)(positions, None) for one in (NATIVE_OPS.rotary_table, None)
    )
    assert (ours - expected).abs().max() < 1e-6
