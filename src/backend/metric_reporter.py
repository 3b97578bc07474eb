"""Reports to Triton's own metrics port. Each update is a round trip, so one thread makes them all."""

import ctypes
import logging
import os
import random
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from despina.backend.instance import Instance
from despina.backend.metric_names import AVERAGED_GAUGES, COUNTERS, GAUGES, HISTOGRAMS, TRITON_HISTOGRAMS
from despina.backend.metrics import Metrics

logger = logging.getLogger(__name__)

# For each `publish` call. A GPU makes more tokens than Triton can observe, so beyond this they are sampled.
_MAX_TOKEN_GAPS = 200


class TritonReporter:
    """Copies an instance's metrics to Triton's, each time that `publish` is called."""

    def __init__(self, instance: Instance, metrics: Metrics) -> None:
        self._metrics = metrics
        self._num_instances = instance.num_instances
        self._labels = {"model": instance.name, "version": instance.version}
        self._series: dict[str, Any] = {}
        self._reported: defaultdict[str, float] = defaultdict(float)
        self._unreported: dict[str, list[float]] = {}  # the new values of each histogram
        for name, text in COUNTERS.items():
            self._add(name, text, pb_utils.MetricFamily.COUNTER)
        for name, text in GAUGES.items():
            self._add(name, text, pb_utils.MetricFamily.GAUGE)
        if hasattr(pb_utils.MetricFamily, "HISTOGRAM"):
            self._add_histograms()
        else:
            logger.warning("This Triton has no histograms, so its port has only counters and gauges")

    def publish(self) -> None:
        new_values = {name: self._take_values(name) for name in self._unreported}
        gauges = self._metrics.gauges()
        for name in AVERAGED_GAUGES:
            gauges[name] /= self._num_instances
        try:
            self._report_totals(self._metrics.counters() | gauges)
            for name, values in new_values.items():
                for value in values:
                    self._series[name].observe(value)
        except pb_utils.TritonModelException as error:
            logger.warning("Triton did not take a metric: %s", error)

    def close(self) -> None:
        self._report_totals(dict.fromkeys(GAUGES, 0))

    def _add_histograms(self) -> None:
        for name, (source, edges) in TRITON_HISTOGRAMS.items():
            spec = HISTOGRAMS[source]._replace(edges=edges)
            buckets = list(spec.edges_for(self._metrics.context_length))
            self._add(name, spec.help, pb_utils.MetricFamily.HISTOGRAM, buckets=buckets)
        # Only now, since nothing would empty these lists if Triton had refused a histogram.
        for name, (source, _) in TRITON_HISTOGRAMS.items():
            self._unreported[name] = []
            self._metrics.requests.histograms[source].unreported = self._unreported[name]

    def _add(self, name: str, text: str, kind: Any, **options: Any) -> None:
        family = pb_utils.MetricFamily(name=name, description=text, kind=kind)
        self._series[name] = family.Metric(labels=self._labels, **options)
        # Never deleted. Triton would free the series for all who share it: other instances, or a reload.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((family, self._series[name])))

    def _take_values(self, name: str) -> list[float]:
        """Remove a histogram's new values from its list, to which the output thread may be adding more."""
        values = self._unreported[name].copy()
        del self._unreported[name][: len(values)]
        if name == "vllm:time_per_output_token_seconds" and len(values) > _MAX_TOKEN_GAPS:
            return random.sample(values, _MAX_TOKEN_GAPS)
        return values

    def _report_totals(self, totals: dict[str, float]) -> None:
        """Report `totals` as increments, since a model's instances share each metric."""
        for name, total in totals.items():
            change = total - self._reported[name]
            if change > 0 or (change < 0 and name in GAUGES):
                self._reported[name] = total
                self._series[name].increment(change)


def _server_has_metrics_off() -> bool:
    """Return whether Triton's command line turns metrics off. Its API still accepts them, and drops them."""
    try:
        command = Path(f"/proc/{os.getppid()}/cmdline").read_bytes()
    except OSError:
        return False
    return bool(re.search(rb"--allow-metrics[=\0](false|off|0)\0", command, re.IGNORECASE))


def open_reporter(instance: Instance, metrics: Metrics | None) -> TritonReporter | None:
    """Return a reporter if the config asks for one and the server takes its metrics, or else None."""
    if metrics is None or not instance.is_on("REPORT_CUSTOM_METRICS"):
        return None
    if _server_has_metrics_off():
        logger.warning("No metrics are reported to Triton, since the server has them off")
        return None
    try:
        return TritonReporter(instance, metrics)
    except pb_utils.TritonModelException as error:
        logger.warning("No metrics are reported to Triton, since it does not take them: %s", error)
        return None
