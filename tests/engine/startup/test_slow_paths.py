"""Each slow path is logged once with its cause and counted, and fails a strict load only if it is a fault."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from transformers.models.llama import modeling_llama

from despina import LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.models.registry import load_family
from despina.engine.models.transformers import stored_weights
from despina.engine.models.transformers.sharding import report_whole_blocks, sharding_plan
from despina.engine.models.transformers.waits import ignoring_waits, noting_waits
from despina.engine.models.weight_files import WeightFiles
from despina.engine.ops import quantized_check, selection, slow_paths
from despina.engine.ops.quantized_weight import QuantizedWeight
from despina.engine.quantization.rounding import quantize
from despina.engine.quantization.schemes import HEAD_SCHEME
from despina.engine.quantization.stored_matrix import StoredMatrix
from despina.engine.runner import encoder_runner, graphs
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.startup import loading, reports
from despina.engine.startup.device import open_device
from despina.engine.startup.engine_core import load_engine_core
from tests.support.emulated_gpu import emulated_gpu
from tests.support.harness import SMALL
from tests.support.sweep_models import save_tiny_model, tiny_model

IN_TRANSFORMERS = {"model_impl": "transformers"}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Return the folder of a tiny model whose MLP is wide enough to be fused."""
    width = 128 * torch.get_num_threads()

    def save(model_type, **changes):
        changes = {"intermediate_size": width} | changes
        return save_tiny_model(model_type, tmp_path_factory.mktemp(model_type), **changes)

    save.llama = cache(lambda: save("llama"))
    return save


@pytest.fixture
def strict(monkeypatch):
    monkeypatch.setenv("DESPINA_OPS", "kernels")


@pytest.fixture(autouse=True)
def lenient(monkeypatch, caplog):
    monkeypatch.setenv("DESPINA_OPS", "auto")
    caplog.set_level(logging.INFO, "despina")


def load(folder, device="cpu", **changes):
    settings = parse_settings({"model": str(folder), **SMALL, "max_num_seqs": 2, **changes})
    return load_engine_core(load_family(Checkpoint.open(settings)), settings, device)


def logged(caplog, level):
    records = (record for record in caplog.records if record.name == slow_paths.logger.name)
    return [record.message for record in records if record.levelno == level]


def summaries(caplog):
    return [message for message in caplog.messages if message.startswith("Fast paths: ")]


def assert_slow_paths(core, caplog, causes, level=logging.WARNING):
    """Check that the log has one line for each of `causes` and no other, and that the count agrees."""
    messages = logged(caplog, level)
    assert [sum(cause in message for message in messages) for cause in causes] == [1] * len(causes), messages
    assert len(messages) == core.stats().num_fallbacks == len(causes), messages
    assert summaries(caplog)[-1].endswith(f"Slow paths: {len(causes)}")


@pytest.mark.parametrize(
    ("model_type", "settings", "fast_paths"),
    [
        ("llama", {}, "fused MLPs"),
        ("llama", IN_TRANSFORMERS, "fused norms, fused RoPE, fused MLPs"),
        ("llama", {"quantization": "fp8"}, "fp8 products, int8 products, fused MLPs"),
        ("mixtral", IN_TRANSFORMERS, "fused norms, fused RoPE, fused experts"),
        ("mixtral", {"quantization": "fp8"}, "fp8 products, quantised experts, int8 products, fused experts"),
    ],
)
def test_one_line_says_what_a_model_got(model_type, settings, fast_paths, saved, strict, caplog):
    core = load(saved(model_type), **settings)
    if settings is not IN_TRANSFORMERS:
        fast_paths += ", the same bits in any batch"
    assert summaries(caplog) == [f"Fast paths: CPU kernels, {fast_paths}, replayed decodes. Slow paths: 0"]
    assert_slow_paths(core, caplog, [])


@pytest.mark.parametrize(
    ("model_type", "changes", "settings", "causes"),
    [
        ("llama", {}, {"enforce_eager": True}, ["`enforce_eager` is set"]),
        ("llama", {}, {"dtype": "float16"}, ["slower ops run. To fix it, set `dtype` to auto"]),
        ("llama", {"intermediate_size": 2000}, {}, ["their width is not a multiple of 64"]),
        ("llama", DYNAMIC_ROPE, IN_TRANSFORMERS, ["at modeling_rope_utils.py:"]),
        ("llama", {}, IN_TRANSFORMERS | {"max_model_len": 10}, ["too small for the proof"]),
        ("opt", {}, IN_TRANSFORMERS, ["written inline"]),
        ("cohere", {}, {}, ["`CohereLayerNorm` is not fused", "RoPE is not fused"]),
        ("mixtral", {"intermediate_size": 100}, IN_TRANSFORMERS, ["not multiples of 8"]),
        ("qwen3_next", {}, {}, []),
        ("qwen3_next", {}, IN_TRANSFORMERS, ["`Qwen3NextRMSNormGated` is not fused"]),
        ("gpt2", {}, {"quantization": "fp8"}, ["their layers are `Conv1D`", "`GPT2MLP` is not fused"]),
        ("llama", {"intermediate_size": 72}, {"quantization": "fp8"}, ["rows of 72 weights"]),
    ],
)
def test_a_choice_or_a_structure_is_counted_and_never_fails(
    model_type, changes, settings, causes, saved, strict, caplog
):
    core = load(saved(model_type, **changes), **settings)
    assert_slow_paths(core, caplog, causes)


@pytest.mark.parametrize(
    ("name", "settings", "fast_paths", "causes"),
    [
        ("smolvlm", {}, "CUDA graphs of the decoder, CUDA graphs of the tower", []),
        ("qwen2_vl", {}, "CUDA graphs of the decoder", ["its inputs have no fixed shape"]),
        (
            "smolvlm",
            IN_TRANSFORMERS,
            "fused norms, fused RoPE, CUDA graphs of the decoder",
            ["The tower runs without our kernels"],
        ),
    ],
)
def test_what_a_tower_gets_on_a_gpu(name, settings, fast_paths, causes, tiny, strict, monkeypatch, caplog):
    monkeypatch.setattr(selection, "compare_with_reference", lambda *_: None)  # the ops' own tests do this
    monkeypatch.setattr(graphs, "MIXED_SIZES", (16,))
    monkeypatch.setattr(encoder_runner, "_MAX_GRAPHS", 1)
    folder = tiny(name)
    with emulated_gpu():
        core = load(folder, device="cuda", dtype="bfloat16", **settings)
    assert_slow_paths(core, caplog, causes)
    assert f": GPU kernels, overlapped softmax, {fast_paths}, overlapped steps." in summaries(caplog)[0]


@pytest.mark.parametrize(
    ("model_type", "whole"),
    [
        ("llama", []),
        ("deepseek_v3", []),
        ("qwen2_moe", ["`Qwen2MoeMLP`"]),  # its `tp_plan` leaves the shared expert out
        ("gpt_oss", ["`GptOssAttention`"]),
    ],
)
def test_a_block_that_each_rank_computes_whole_is_counted(model_type, whole):
    model = tiny_model(model_type)
    record = slow_paths.PathRecord()
    with slow_paths.recording_paths(record):
        report_whole_blocks(model, sharding_plan(model, num_ranks=2))
    assert [message.split()[0] for message in record.slow_paths] == whole
    assert record.num_failures == 0


@pytest.mark.parametrize(("matrix", "causes"), [("embed_tokens", []), ("conv1d", ["no quantised product"])])
def test_only_codes_that_no_kernel_takes_are_counted(matrix, causes, saved, strict, monkeypatch, caplog):
    folder = saved("qwen3_5_text", linear_conv_kernel_dim=16) if causes else saved.llama()
    read = WeightFiles.stored

    def with_quantised_matrix(files, device):
        for name, weight in read(files, device):
            yield (
                name,
                StoredMatrix.of(quantize(weight.flatten(1), HEAD_SCHEME)) if matrix in name else weight,
            )

    monkeypatch.setattr(WeightFiles, "stored", with_quantised_matrix)
    assert_slow_paths(load(folder), caplog, causes)


def test_the_reference_ops_count_once_with_all_that_follows_from_them(saved, monkeypatch, caplog):
    monkeypatch.setenv("DESPINA_OPS", "reference")
    core = load(saved.llama(), quantization="fp8")
    assert_slow_paths(core, caplog, ["DESPINA_OPS is reference"])
    assert summaries(caplog) == ["Fast paths: none. Slow paths: 1"]


def test_a_draft_has_slow_paths_of_its_own(saved, strict, caplog):
    draft = {"model": str(saved.llama()), "num_speculative_tokens": 2, "enforce_eager": True}
    core = load(saved.llama(), speculative_config=draft)
    assert_slow_paths(core, caplog, ["In the draft: There are no graphs"])
    assert "replayed decodes. The draft's: CPU kernels, fused MLPs. Slow" in summaries(caplog)[0]
    assert load(saved.llama(), speculative_config=draft, enforce_eager=True).stats().num_fallbacks == 2


def break_the_capture(monkeypatch):
    monkeypatch.setattr(ModelRunner, "capture_graphs", lambda *_: 1 / 0)


def break_the_self_test(monkeypatch):
    monkeypatch.setattr(selection, "compare_with_reference", lambda *_: 1 / 0)


def break_the_driver(monkeypatch):
    def fails(*_):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    fakes = {"is_available": lambda: False, "device_count": lambda: 1, "init": fails, "set_device": fails}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)


def make_dequantising_wait(monkeypatch):
    """On a GPU, the copy of the codes from the host waits. Here a read of their value stands in for that."""
    dequantize = QuantizedWeight.dequantize

    def waiting(weight, dtype):
        weight.codes.view(torch.uint8)[0, 0].item()
        return dequantize(weight, dtype)

    monkeypatch.setattr(QuantizedWeight, "dequantize", waiting)


def wait_in_our_own_code(monkeypatch):
    make_dequantising_wait(monkeypatch)
    monkeypatch.setattr(stored_weights, "ignoring_waits", torch.no_grad)


@pytest.mark.parametrize(
    ("spoil", "settings", "cause"),
    [
        (break_the_capture, {}, '"enforce_eager": true. The cause: ZeroDivisionError'),
        (break_the_self_test, {}, "apt-get install gcc"),
        (break_the_driver, {"device": "auto"}, "driver on your system is too old"),
        (wait_in_our_own_code, IN_TRANSFORMERS | {"quantization": "fp8"}, "at stored_matrix.py:"),
    ],
)
def test_a_fault_is_counted_or_fails_a_strict_load(
    spoil, settings, cause, saved, request, monkeypatch, caplog
):
    spoil(monkeypatch)
    assert_slow_paths(load(saved.llama(), **settings), caplog, [cause], logging.ERROR)
    request.getfixturevalue("strict")
    with pytest.raises(LoadError, match="allows no fallback") as raised:
        load(saved.llama(), **settings)
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("model_type", "check", "has_graphs"),
    [("llama", "_check_own_product", True), ("mixtral", "_check_own_experts", False)],
)
def test_a_failed_quantised_kernel_is_reported_once_by_each_engine(
    model_type, check, has_graphs, saved, request, monkeypatch, caplog
):
    monkeypatch.setattr(quantized_check, "_passed", set())
    monkeypatch.setattr(quantized_check, check, lambda *_: 1 / 0)
    folder = saved(model_type, intermediate_size=64)
    for _ in range(2):
        caplog.clear()
        core = load(folder, quantization="fp8")
        assert_slow_paths(core, caplog, ["a kernel for quantised weights"], logging.ERROR)
        assert (core.runner.graphs is not None) == has_graphs
    request.getfixturevalue("strict")
    with pytest.raises(LoadError, match="quantised weights"):
        load(folder, quantization="fp8")


def test_a_quantised_check_that_ran_out_of_memory_is_tried_again(saved, strict, monkeypatch):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(quantized_check, "_passed", set())
    folder = saved("llama", intermediate_size=64)
    with monkeypatch.context() as full_gpu, pytest.raises(LoadError, match="out of memory"):
        full_gpu.setattr(quantized_check, "_check_own_product", run_out_of_memory)
        load(folder, quantization="fp8")
    assert load(folder, quantization="fp8").stats().num_fallbacks == 0


def test_a_driver_too_old_fails_only_a_load_that_names_the_gpu(saved, strict, monkeypatch):
    break_the_driver(monkeypatch)
    assert load(saved.llama(), device="cpu").stats().num_fallbacks == 0
    with pytest.raises(LoadError, match=r"GPU 0 was asked for.*update the NVIDIA driver.*too old"):
        open_device("cuda")


def test_a_wait_that_only_the_trace_has_costs_no_graphs(saved, strict, monkeypatch, caplog):
    make_dequantising_wait(monkeypatch)
    around_the_body = modeling_llama.LlamaForCausalLM.forward
    rotate = modeling_llama.rotate_half

    def reading_its_tokens(model, input_ids, **options):
        input_ids.tolist()
        return around_the_body(model, input_ids, **options)

    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", reading_its_tokens)
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.tolist() and rotate(x))
    core = load(saved.llama(), quantization="fp8", **IN_TRANSFORMERS)
    assert core.runner.graphs is not None
    assert_slow_paths(core, caplog, [])


def test_waits_are_noted_except_where_they_are_ignored():
    numbers = torch.arange(3)
    with noting_waits(numbers.device) as waits:
        numbers.tolist()
        numbers[numbers]
        with ignoring_waits():
            numbers.nonzero()
        numbers[numbers > 0]
    assert [wait.action for wait in waits] == ["`tolist`", "`aten::index`"]


def test_engines_that_load_at_the_same_time_keep_their_own_counts(saved, monkeypatch, caplog):
    set_up_graphs = loading.set_up_graphs
    together = threading.Barrier(3, timeout=60)
    turn = threading.Lock()  # a load sets torch's default dtype, which is the whole process's

    def set_up_together(*arguments):
        turn.release()
        together.wait()
        turn.acquire()
        set_up_graphs(*arguments)

    def count(enforce_eager):
        with turn:
            return load(saved.llama(), enforce_eager=enforce_eager).stats().num_fallbacks

    monkeypatch.setattr(loading, "set_up_graphs", set_up_together)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(count, [True, False, True])) == [1, 0, 1]
    assert len(logged(caplog, logging.WARNING)) == 2


@pytest.mark.parametrize(("most_failures", "count"), [(0, 0), (2, 1)])
def test_rank_0_counts_a_failure_that_only_another_rank_has(most_failures, count):
    record = slow_paths.PathRecord()
    with slow_paths.recording_paths(record):
        reports.report_other_ranks(lambda own: min(own, -most_failures))
    assert record.num_failures == count
