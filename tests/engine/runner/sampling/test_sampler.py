import ctypes

import numpy as np
import pytest
import torch
import transformers as hf

from despina.engine.ops import sampling as reference
from despina.engine.ops.cpu import native
from despina.engine.ops.cpu.native import NATIVE_OPS
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.cuda.sampling import find_cutoffs
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.ops.sampling import draw
from despina.engine.request import Prompt, Request, Sampling
from despina.engine.runner.device_tokens import DeviceTokens
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.sampling.logprobs import rank, ranked_tokens
from despina.engine.runner.sampling.sampler import Sampler, sampling_options
from despina.engine.runner.transfer import Transfer
from despina.engine.scheduler.output import Admission, SchedulerOutput
from tests.support.shapes import DEVICE

pytestmark = pytest.mark.device
VOCAB_SIZE = 700
OPS = KERNEL_OPS if DEVICE.type == "cuda" else NATIVE_OPS
MIXED = [
    Sampling(0.7, seed=1),
    Sampling(1.3, top_k=5, seed=2),
    Sampling(1.0, top_p=0.6, seed=3, num_logprobs=3),
    Sampling(0.9, top_k=40, top_p=0.8, min_p=0.02, seed=4),
    Sampling(2.0, top_k=10**9, min_p=0.3, seed=-5, num_logprobs=0),
    Sampling(1.0, top_p=1e-9),
]


def table_of(samplings, prompt_ids=(0,), output_ids=()):
    table = RequestTable(len(samplings), 32)
    requests = [
        Request(req_index, Prompt(list(prompt_ids)), 9, sampling)
        for req_index, sampling in enumerate(samplings)
    ]
    table.apply(
        SchedulerOutput(
            admissions=[Admission(request.id, request, list(output_ids), []) for request in requests]
        )
    )
    return table, np.arange(len(samplings))


def sample(logits, table, req_indices, ops=OPS):
    output = Sampler(table, Transfer(DEVICE), ops, DeviceTokens(0, DEVICE)).sample(logits, req_indices, {})
    return output.token_ids, output.ranking


def random_logits(num_rows):
    return 3 * torch.randn(num_rows, VOCAB_SIZE, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def cut_by_the_kernel(logits, options, upload):
    tops, cutoffs = find_cutoffs(logits, upload(options.view(np.int32))).split(1, dim=1)
    scaled = (logits.float() - tops) / upload(options["temperature"].copy())[:, None]
    return scaled.masked_fill(logits < cutoffs, -torch.inf)


def cut_in_c(logits, options, _):
    logits = logits.cpu()
    shaped, masses = torch.empty(2, *logits.shape)
    for row in range(len(logits)):
        arrays = (shaped[row].numpy(), masses[row].numpy(), logits[row].numpy(), options[row:])
        native._kernels.library.shape_logits(*(array.ctypes for array in arrays), ctypes.c_long(VOCAB_SIZE))
    return shaped


@pytest.mark.parametrize("process", [reference.process_logits, cut_in_c, cut_by_the_kernel])
def test_each_row_is_shaped_as_transformers_would_shape_it(process):
    logits = random_logits(len(MIXED))
    shaped = process(logits, sampling_options(*table_of(MIXED), VOCAB_SIZE), Transfer(DEVICE).upload)
    for row, sampling in enumerate(MIXED):
        warpers = hf.LogitsProcessorList(
            [hf.TemperatureLogitsWarper(sampling.temperature), hf.MinPLogitsWarper(sampling.min_p)]
        )
        warpers += [hf.TopKLogitsWarper(sampling.top_k or VOCAB_SIZE), hf.TopPLogitsWarper(sampling.top_p)]
        expected = warpers(None, logits[row, None].cpu())[0]
        assert torch.equal(shaped[row].isinf().cpu(), expected.isinf())
        torch.testing.assert_close(shaped[row].softmax(-1).cpu(), expected.softmax(-1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("size", "mean"), [(5, 0), (VOCAB_SIZE, -40), (9001, 2)])
def test_the_kernels_keep_and_draw_the_references_tokens(dtype, size, mean):
    """Logits of both signs, with the ties that 16 bits bring, and a largest one in two groups."""
    samplings = [*MIXED, Sampling(1e-5, seed=7), Sampling(1e6, top_k=3), Sampling(1.0, min_p=1.0), Sampling()]
    options, upload = sampling_options(*table_of(samplings), size), Transfer(DEVICE).upload
    options["step"] = 1000 * np.arange(len(options))
    logits = mean + 3 * torch.randn(len(options), size, generator=torch.Generator().manual_seed(size))
    logits[-4:, [3, -1]] = mean + 20.0
    logits = logits.to(DEVICE, dtype)
    kept = cut_by_the_kernel(logits[:-1], options[:-1], upload).isfinite()
    assert torch.equal(kept, reference.process_logits(logits[:-1].float(), options[:-1], upload).isfinite())
    tokens = KERNEL_OPS.sample(logits, options, upload).tolist()
    assert tokens == REFERENCE_OPS.sample(logits, options, upload).tolist() and tokens[-1] == 3
    assert tokens == NATIVE_OPS.sample(logits.cpu(), options, torch.from_numpy).tolist()


@pytest.mark.parametrize("varying", ["seeds", "steps"])
def test_draws_follow_the_softmax(varying):
    count, logits = 20_000, random_logits(1)
    logits[0, 256:512] = -torch.inf  # a whole group
    numbers, zeros = torch.arange(count, device=DEVICE), torch.zeros(count, dtype=torch.int64, device=DEVICE)
    tokens = draw(logits.expand(count, -1), *((numbers, zeros) if varying == "seeds" else (zeros, numbers)))
    observed, expected = tokens.bincount(minlength=VOCAB_SIZE), logits[0].softmax(-1) * count
    assert observed[256:512].sum() == 0
    common = expected > 10
    chi_square = ((observed - expected)[common] ** 2 / expected[common]).sum()
    assert common.sum() > 40 and chi_square < common.sum() + 4 * (2 * common.sum()) ** 0.5


def test_a_row_does_not_depend_on_its_batch():
    samplings = [*MIXED, Sampling(), Sampling(repetition_penalty=2.0)]
    logits = random_logits(len(samplings))
    together = sample(logits.clone(), *table_of(samplings))[0].tolist()
    assert together == [
        sample(logits[row, None].clone(), *table_of([one]))[0].item() for row, one in enumerate(samplings)
    ]
    assert together[5:7] == logits[5:7].argmax(-1).tolist()


def test_the_order_of_tokens_that_tie_does_not_depend_on_a_neighbour():
    logprobs = random_logits(1).cpu().round().expand(2, -1)
    chosen = torch.zeros(2, dtype=torch.int64)
    for count in range(1, 20):
        alone = rank(logprobs[:1], chosen[:1], np.array([count]))[0]
        beside = rank(logprobs, chosen, np.array([count, 20]))[0]
        assert alone[0].tolist() == beside[0, : 1 + count].tolist()


def test_penalties_keep_each_rows_own_history():
    table = RequestTable(3, 32)
    sampling, histories = (
        Sampling(frequency_penalty=1.0, repetition_penalty=2.0),
        [([0], [1, 1]), ([2, 3], []), ([1], [3])],
    )
    requests = [(Request(0, Prompt(prompt), 9, sampling), output) for prompt, output in histories]
    table.apply(
        SchedulerOutput(
            admissions=[Admission(req_index, *pair, []) for req_index, pair in enumerate(requests)]
        )
    )
    sample(logits := torch.full((3, 4), 8.0, device=DEVICE), table, np.array([2, 0, 1]))
    assert logits.tolist() == [[8, 4, 8, 3], [4, 2, 8, 8], [8, 8, 4, 4]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("ops", [OPS, KERNEL_OPS], ids=["default", "kernels"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nan_logits_stay_in_the_vocabulary(ops, value):
    logits = torch.full((len(MIXED), VOCAB_SIZE), value, device=DEVICE)
    assert all(0 <= token < VOCAB_SIZE for token in sample(logits, *table_of(MIXED), ops)[0].tolist())


def test_penalties_and_the_logprobs_before_them():
    sampling = Sampling(presence_penalty=0.5, frequency_penalty=0.25, repetition_penalty=2.0, num_logprobs=2)
    logits = torch.tensor([[8.0, -1.0, 9.0, 4.5, 6.0]], device=DEVICE)
    before = logits[0].log_softmax(-1).tolist()
    # Token 7 has an embedding, but no row in the head.
    table, req_indices = table_of([sampling], prompt_ids=[0, 1, 7], output_ids=[2, 2, 4])
    _, ranking = sample(logits, table, req_indices)
    assert logits[0].tolist() == [4.0, -2.0, 4.5 - 0.5 - 0.5, 4.5, 3.0 - 0.25 - 0.5]
    expected = [
        (3, pytest.approx(before[3]), 4),
        (2, pytest.approx(before[2]), 1),
        (0, pytest.approx(before[0]), 2),
    ]
    assert ranked_tokens(np.array([2]), *ranking) == [expected]
