"""Ranks' shares and plans, with no process group."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch

from despina import LoadError
from despina.engine.executor.core import load_engine_core
from despina.engine.layers.sharding import Shard, check_divisible
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.parallel import rank_runner
from despina.engine.parallel.wire import decode_step, encode_step
from despina.engine.scheduler.output import Admission, SchedulerOutput
from despina.engine.scheduler.request import Request
from despina.engine.weights.loader import load_model
from tests.support.cases import CASES
from tests.support.harness import Harness


@pytest.mark.parametrize("name", CASES)
def test_every_family_loads_in_shares_and_its_plans_cross_the_wire(name, tiny):
    harness = Harness(tiny(name))
    spec = harness.family.decoder_spec()
    models = [
        load_model(harness.family, REFERENCE_OPS, torch.device("cpu"), torch.float32, Shard(spec, rank, 2))
        for rank in range(2)
    ]
    assert models[1].encoder is None
    assert models[0].num_decoder_weights == pytest.approx(models[1].num_decoder_weights, rel=0.01)

    prompt = harness.prompt(CASES[name][0])
    scheduled = SchedulerOutput(
        0, [3], [Admission(1, Request(0, prompt, 1, adapter=2), [7], [4, 5], [6])], [(2, 9)], [(1, 0, 5)]
    )
    received = decode_step(data := encode_step(scheduled))
    assert encode_step(received) == data and len(data) < 4096
    assert (received.vacated, received.new_blocks, received.chunks) == ([3], [(2, 9)], [(1, 0, 5)])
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
    admission = SchedulerOutput(admissions=[Admission(0, Request(0, prompt, 1), [], [1], [])])
    rank_runner.broadcast_step(decode)
    assert len(sent) == 1
    rank_runner.broadcast_step(admission)
    assert len(sent) == 3
    monkeypatch.setattr(rank_runner.dist, "broadcast", lambda tensor, _: tensor.copy_(sent.pop(0)))
    assert [rank_runner.receive_step(), rank_runner.receive_step()] == [decode, admission]


def test_kv_heads_are_replicated_and_the_vocabulary_is_padded(tiny):
    sizes = {"num_heads": 8, "num_kv_heads": 2, "head_size": 1, "vocab_size": 10, "mlp_size": 7}
    spec = replace(Harness(tiny("llama")).family.decoder_spec(), **sizes)

    def shares(module, height):
        weight = 1 + torch.arange(height)[:, None]
        return [
            Shard(spec, n, 4).of_weight(f"decoder.{module}.weight", weight)[:, 0].tolist() for n in range(4)
        ]

    assert shares("q_proj", 8) == [[1, 2], [3, 4], [5, 6], [7, 8]]
    assert shares("k_proj", 2) == [[1], [1], [2], [2]]
    assert shares("lm_head", 10) == [[1, 2, 3], [4, 5, 6], [7, 8, 9], [10, 0, 0]]
    assert [len(rows) for rows in shares("up_proj", 7)] == [Shard(spec, n, 4).spec.mlp_size for n in range(4)]
    with pytest.raises(LoadError, match=r"is 3, which does not divide the model's 8 heads.*do: 1, 2, 4, 8$"):
        check_divisible(spec, 3)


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
