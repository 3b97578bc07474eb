"""Adds the engine's metrics, under vLLM's names, to the `/metrics` of the worker's system port."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from dynamo.common.utils.prometheus import register_engine_metrics_callback
from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from despina.backend.metric_names import COUNTERS, GAUGES, HISTOGRAMS
from despina.backend.metrics import Metrics
from despina.dynamo.flags import Options
from despina.engine.config.settings import Settings
from despina.engine.frontend.frontend import Frontend


class _Model(NamedTuple):
    name: str
    settings: Settings


class _EngineCollector(Collector):
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics

    def collect(self) -> Iterator[Metric]:
        snapshot = self._metrics.snapshot()
        totals = snapshot.totals
        for name, text in GAUGES.items():
            yield GaugeMetricFamily(name, text, snapshot.gauges[name])
        for name, text in COUNTERS.items():
            yield CounterMetricFamily(name, text, totals.counters[name])

        labels = ["finished_reason"]
        finished = CounterMetricFamily("vllm:request_success_total", "Choices that have ended", labels=labels)
        for reason, count in totals.finished.items():
            finished.add_metric([reason], count)
        yield finished

        for name, spec in HISTOGRAMS.items():
            distribution = totals.histograms[name]
            edges = map(floatToGoString, spec.edges_for(snapshot.context_length))
            buckets: list[tuple[str, float]] = list(zip(edges, accumulate(distribution.counts), strict=False))
            buckets.append(("+Inf", sum(distribution.counts)))
            yield HistogramMetricFamily(name, spec.help, buckets, distribution.sum)


def open_metrics(frontend: Frontend, endpoint: Any, options: Options, model_name: str) -> Metrics | None:
    """Keep metrics, unless the settings turn them off. Dynamo reads them at each scrape, and labels them."""
    settings = frontend.supervisor.load.settings
    if settings.disable_log_stats:
        return None
    metrics = Metrics(_Model(model_name, settings), frontend)
    registry = CollectorRegistry()
    registry.register(_EngineCollector(metrics))
    register_engine_metrics_callback(
        endpoint,
        registry,
        namespace_name=options.namespace,
        component_name=options.component,
        endpoint_name=options.endpoint,
        model_name=model_name,
    )
    return metrics
