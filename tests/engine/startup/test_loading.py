"""What a load does about its device: dtypes, captures, the lock, and the budget beside decodes."""

import gc
import sysconfig
import tempfile
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from despina.engine.ops import selection
from despina.engine.ops.cuda import kernels
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.runner.recorder import cuda_recorder
from despina.engine.startup.device import choose_dtype
from despina.engine.startup.engine_core import load_engine_core
from despina.engine.startup.gpu_turn import gpu_load_lock
from despina.engine.startup.limits import prefill_budget
from tests.support.harness import Harness
from tests.support.shapes import SMALL_SHAPES

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("name", "overflows"),
    [
        ("llama", False),
        ("gemma", False),
        *((name, True) for name in ("gemma2", "gemma3", "gemma3_text", "paligemma2")),
    ],
)
def test_a_model_that_overflows_in_float16_never_gets_it_unasked(name, overflows, tiny, monkeypatch, caplog):
    flag = Harness(tiny(name), load_format="dummy").family.decoder_spec().overflows_float16

    def chosen(capability, stored):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        return choose_dtype("auto", stored, GPU, flag)

    assert chosen((7, 5), torch.bfloat16) == (torch.float32 if overflows else torch.float16)
    assert chosen((9, 0), torch.float16) == (torch.bfloat16 if overflows else torch.float16)
    assert chosen((9, 0), torch.bfloat16) == torch.bfloat16
    assert Harness(tiny(name), dtype="float16").model.dtype == torch.float16
    assert ("can overflow in float16" in caplog.text) == overflows


def test_loads_take_turns_on_one_gpu_but_not_across_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=device.index)
    )
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    has_lock = [threading.Event(), threading.Event()]

    def load(index):
        with gpu_load_lock(torch.device("cuda", index)):
            has_lock[index].set()

    with gpu_load_lock(GPU):
        for index in range(2):
            threading.Thread(target=load, args=(index,)).start()
        assert has_lock[1].wait(60) and not has_lock[0].wait(0.3)
    assert has_lock[0].wait(60)


def test_a_capture_that_fails_at_its_end_leaves_the_usual_stream_current(monkeypatch):
    class Stream:
        def wait_stream(self, _):
            pass

    streams = [Stream()]

    @contextmanager
    def switch(stream):
        depth = len(streams)
        streams.append(stream)
        try:
            yield
        finally:
            del streams[depth:]

    @contextmanager
    def graph(_, stream, **__):  # as torch's: it switches back only once the capture has ended well
        streams.append(stream)
        yield
        raise RuntimeError("capture invalidated")

    fakes = {"Stream": Stream, "stream": switch, "graph": graph, "current_stream": lambda: streams[-1]}
    for name, fake in (fakes | {"CUDAGraph": object, "graph_pool_handle": object}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    with pytest.raises(RuntimeError, match="invalidated"):
        cuda_recorder()(lambda: None, 1)
    assert len(streams) == 1


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_garbage_collector_is_paused_until_the_last_capture_ends(was_enabled, monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda _: None)
    is_enabled = []

    @contextmanager
    def graph(*_, **__):
        is_enabled.append(gc.isenabled())
        yield
        is_enabled.append(gc.isenabled())

    def step_beside_a_capture_that_fails():
        if len(is_enabled) == 1:
            with pytest.raises(StopIteration):
                cuda_recorder()(iter([None]).__next__, 1)  # its second call, in the capture, raises

    fakes = {
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "graph": graph,
        "CUDAGraph": object,
        "graph_pool_handle": object,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    if not was_enabled:
        gc.disable()
    try:
        cuda_recorder()(step_beside_a_capture_that_fails, 1)
        assert is_enabled == [False, False, False]
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


def test_a_failed_capture_drops_the_towers_graphs_too(tiny, monkeypatch):
    def fails_after_the_tower(runner, _):
        runner.encoder_cache.runner.graphs[1] = "captured"
        raise RuntimeError("out of memory")

    monkeypatch.setenv("DESPINA_OPS", "auto")
    monkeypatch.setattr(ModelRunner, "capture_graphs", fails_after_the_tower)
    harness = Harness(tiny("idefics3"), enforce_eager=False)
    assert not load_engine_core(harness.family, harness.settings, "cpu").runner.encoder_cache.runner.graphs


@pytest.mark.parametrize(
    ("has_gcc", "has_headers", "command"),
    [
        (False, True, "apt-get install gcc libc6-dev`"),
        (True, False, "apt-get install python3."),
        (True, True, "pip install torch=="),
    ],
)
def test_a_gpu_fallback_names_what_is_missing(has_gcc, has_headers, command, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("DESPINA_OPS", "auto")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(selection.shutil, "which", lambda _: "/usr/bin/gcc" if has_gcc else None)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    if has_headers:
        (tmp_path / "Python.h").touch()
    monkeypatch.delattr(kernels, "KERNEL_OPS")
    assert not selection.checked_kernels(SMALL_SHAPES["plain"]).capturable and command in caplog.text


@pytest.mark.parametrize(
    ("device", "billions", "setting", "tokens"),
    [("cuda", 7.6, None, 1280), ("cuda", 70, None, 512), ("cuda", 7.6, 8192, 8192), ("cpu", 1.7, None, 512)],
)
def test_the_prefill_budget_follows_the_models_size(device, billions, setting, tokens):
    model = SimpleNamespace(device=torch.device(device), flops_per_token=2e9 * billions)
    assert prefill_budget(model, setting) == tokens
