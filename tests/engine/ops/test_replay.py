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


def test_the_rotary_table_is_pytorchs_even_at_a_million_positions():
    rotary = Rotary(tuple((1e4 ** -torch.linspace(0, 1, 24)).tolist()), amplitude=1.2)
    positions = torch.arange(0, 1 << 20, 9973, dtype=torch.int32)
    ours, expected = (
        RotaryEmbedding(rotary, one)(positions, None) for one in (NATIVE_OPS.rotary_table, None)
    )
    assert (ours - expected).abs().max() < 1e-6
