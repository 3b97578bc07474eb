"""Ranks' shards and the scheduler outputs that they receive, with no process group."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch

from despina import LoadError
from despina.engine.layers.decoder import Decoder
from despina.engine.layers.linear import Linear, LinearMethod, RowParallelLinear, WeightSlot
from despina.engine.layers.spec import Shard
from despina.engine.models.native.loader import load_model
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.parallel import rank_runner
from despina.engine.parallel.wire import decode_step, encode_step
from despina.engine.request import Request
from despina.engine.scheduler.output import Admission, Premise, SchedulerOutput
from despina.engine.startup.engine_core import load_engine_core
from tests.support.cases import CASES
from tests.support.harness import Harness


@pytest.mark.parametrize("name", CASES)
def test_every_family_loads_in_shares_and_its_plans_cross_the_wire(name, tiny):
    harness = Harness(tiny(name))
    models = [
        load_model(harness.family, REFERENCE_OPS, torch.device("cpu"), torch.float32, Shard(rank, 2))
        for rank in range(2)
    ]
    assert models[1].encoder is None
    assert models[0].num_decoder_weights == pytest.approx(models[1].num_decoder_weights, rel=0.01)

    prompt = harness.prompt(CASES[name][0])
    scheduled = SchedulerOutput(
        0,
        [3],
        [],
        [Admission(1, Request(0, prompt, 1, adapter=2), [7], [[4, 5], [6]])],
        [(2, 0, 9)],
        [(1, 0, 5)],
        premises={1: Premise(4, [8, 9])},
    )
    received = decode_step(data := encode_step(scheduled))
    assert encode_step(received) == data and len(data) < 4096
    assert (received.freed_indices, received.new_blocks, received.chunks) == ([3], [(2, 0, 9)], [(1, 0, 5)])
    assert received.premises[1].token_ids == [8, 9]
    got = received.admissions[0].request.prompt
    assert (got.token_ids, got.bidirectional_spans) == (prompt.token_ids, prompt.bidirectional_spans)
    np.testing.assert_array_equal(got.position_shifts, prompt.position_shifts)
    for sent, item in zip(prompt.all_media, got.all_media, strict=True):
        assert not item.inputs and np.array_equal(sent.positions, item.positions)


def test_a_decode_step_is_one_broadcast_and_a_long_admission_two(monkeypatch, tiny):
    sent = []
    monkeypatch.setattr(rank_runner.dist, "broadcast", lambda tensor, _: sent.append(tensor.clone()))
    prompt = replace(Harness(tiny("llama")).prompt(CASES["llama"][0]), token_ids=list(range(20_000)))
    decode = SchedulerOutput(chunks=[(req_index, 5000, 5001) for req_index in range(512)])
    admission = SchedulerOutput(admissions=[Admission(0, Request(0, prompt, 1), [], [[1]])])
    rank_runner.broadcast_step(decode)
    assert len(sent) == 1
    rank_runner.broadcast_step(admission)
    assert len(sent) == 3
    monkeypatch.setattr(rank_runner.dist, "broadcast", lambda tensor, _: tensor.copy_(sent.pop(0)))
    assert [rank_runner.receive_step(), rank_runner.receive_step()] == [decode, admission]


def test_kv_heads_are_replicated_and_the_vocabulary_is_padded(tiny):
    sizes = {"num_heads": 8, "num_kv_heads": 2, "head_size": 1, "vocab_size": 10, "mlp_size": 7}
    spec = replace(Harness(tiny("llama")).family.decoder_spec(), **sizes)

    specs = [spec.sharded(Shard(rank, 4)) for rank in range(4)]

    def share(rank_spec, module, height):
        layers = Decoder(replace(rank_spec, tied_head=False), REFERENCE_OPS).named_modules(prefix="decoder")
        slots = (one.weight_slots(path).items() for path, one in layers if isinstance(one, Linear))
        slot = next(slot for some in slots for name, slot in some if name.endswith(f"{module}.weight"))
        slot.load(1 + torch.arange(height)[:, None])
        return slot.target[:, 0].tolist()

    def shares(module, height):
        return [share(rank_spec, module, height) for rank_spec in specs]

    assert shares("q_proj", 8) == [[1, 2], [3, 4], [5, 6], [7, 8]]
    assert shares("k_proj", 2) == [[1], [1], [2], [2]]
    assert shares("lm_head", 10) == [[1, 2, 3], [4, 5, 6], [7, 8, 9], [10, 0, 0]]
    assert [len(rows) for rows in shares("up_proj", 7)] == [
        one.op_shapes(None, None, 1).mlp_size for one in specs
    ]
    with pytest.raises(LoadError, match=r"is 3, which does not divide the model's 8 heads.*do: 1, 2, 4, 8$"):
        spec.sharded(Shard(0, 3))


def test_a_method_shards_its_own_tensors(monkeypatch):
    """A scale for each row has one column, which a row-parallel layer must not cut."""

    def weight_slots(_, layer, matrix, rows):
        return {"scale": WeightSlot(torch.empty(4, 1)[rows], (matrix.shape[0], 1), (matrix.rows,))}

    monkeypatch.setattr(LinearMethod, "weight_slots", weight_slots)
    for rank, bias in enumerate([[1] * 4, [0] * 4]):
        slots = RowParallelLinear(6, 4, True, Shard(rank, 2)).weight_slots("o_proj")
        for slot in slots.values():
            slot.load(torch.ones(slot.stored_shape))
        assert (slots["o_proj.scale"].target.tolist(), slots["o_proj.bias"].target.tolist()) == (
            [[1]] * 4,
            bias,
        )


def test_too_few_gpus_or_uneven_machines_fail_the_load(tiny, monkeypatch):
    harness = Harness(tiny("llama"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    for changes, message in [
        ({}, "needs 2 GPUs here.*sees 1"),
        ({"nnodes": 3}, "`nnodes` of 3 does not divide"),
    ]:
        settings = msgspec.structs.replace(harness.settings, tensor_parallel_size=2, **changes)
        with pytest.raises(LoadError, match=message):
            load_engine_core(harness.family, settings, "cuda:0")
