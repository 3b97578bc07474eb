"""What the Triton at hand cannot show, against a stand-in for its API: GPUs, and fewer kinds of metrics."""

import importlib
import json
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from despina import LoadError, Output
from despina.engine.executor.messages import Stats
from despina.engine.inputs.sampling_params import SamplingParams

GPUS = [{"kind": "KIND_GPU", "count": 2, "gpus": [0, 1]}, {"kind": "KIND_GPU", "count": 1, "gpus": [1]}]


@pytest.fixture
def triton(monkeypatch, tmp_path):
    api = MagicMock(TritonModelException=RuntimeError, get_model_dir=lambda: tmp_path)
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", api)

    def instance(gpu=0, **settings):
        (tmp_path / "model.json").write_text(json.dumps({"model": "m", **settings}))
        parameters = {"REPORT_CUSTOM_METRICS": {"string_value": "True"}}
        config = json.dumps({"max_batch_size": 0, "instance_group": GPUS, "parameters": parameters})
        names = {"model_name": "m", "model_version": "1", "model_instance_kind": "GPU"}
        return modules[0].Instance(names | {"model_config": config, "model_instance_device_id": str(gpu)})

    modules = [
        importlib.reload(importlib.import_module(f"despina.backend.{name}"))
        for name in ("instance", "metrics", "metric_reporter")
    ]
    frontend = MagicMock(
        media_seconds=0,
        supervisor=SimpleNamespace(stats=Stats(), num_restarts=0),
    )
    metrics = modules[1].Metrics(instance(), frontend)
    return SimpleNamespace(
        api=api,
        instance=instance,
        metrics=metrics,
        open_reporter=lambda: modules[2].open_reporter(instance(), metrics),
    )


def test_instances_know_their_gpu_and_how_many_share_it(triton):
    found = [(one.device, one.num_on_device, one.num_instances) for one in map(triton.instance, (0, 1))]
    assert found == [("cuda:0", 2, 5), ("cuda:1", 3, 5)]
    with pytest.raises(LoadError, match=r"KIND_GPU gives an instance one GPU.*KIND_MODEL"):
        triton.instance(tensor_parallel_size=2)
    with pytest.raises(LoadError, match=r"cannot read .*multi_lora\.json"):
        triton.instance(enable_lora=True)
    with pytest.raises(LoadError, match="only between the workers of `despina dynamo`"):
        triton.instance(kv_transfer_config={"kv_connector": "NixlConnector"})


def test_without_histograms_the_counters_go_on(triton, caplog):
    del triton.api.MetricFamily.HISTOGRAM
    reporter = triton.open_reporter()
    delta = {"text": "", "logprobs": None, "cumulative_logprob": None, "finish_reason": "stop"}
    output = Output(token_ids=[1], num_input_tokens=7, **delta)
    triton.metrics.requests.track(lambda callback: callback(output), SamplingParams(), lambda _: None)
    reporter.publish()
    metric = triton.api.MetricFamily().Metric()
    assert sorted(call.args[0] for call in metric.increment.call_args_list) == [1, 7]
    assert "no histograms" in caplog.text and not metric.observe.called


def test_a_build_without_metrics_gets_a_log_line(triton, caplog):
    triton.api.MetricFamily.side_effect = RuntimeError("metrics not supported")
    assert triton.open_reporter() is None and "metrics not supported" in caplog.text
