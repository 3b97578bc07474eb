"""Custom Triton metrics. Each update is a round trip to the server, so one thread makes them all."""

import ctypes
import logging
import os
import random
import re
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from despina.backend.instance import Instance
from despina.backend.metric_names import COUNTERS, GAUGES, HISTOGRAMS
from despina.engine.frontend.frontend import Frontend
from despina.engine.frontend.output import Output, OutputCallback
from despina.errors import DespinaError, InvalidRequest, Overloaded

logger = logging.getLogger(__name__)

# Per `publish` call. A GPU makes more tokens than Triton can observe, so beyond this they are sampled.
_MAX_TOKEN_GAPS = 200


def _token_buckets(limit: int) -> list[float]:
    return [size for power in range(10) for digit in (1, 2, 5) if (size := digit * 10**power) <= limit]


class Metrics:
    def __init__(self, instance: Instance, frontend: Frontend) -> None:
        self._frontend, self._num_instances = frontend, instance.num_instances
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._observations: defaultdict[str, list[float]] = defaultdict(list)
        self._reported: defaultdict[str, float] = defaultdict(float)
        self._metrics: dict[str, Any] = {}
        labels, kinds = {"model": instance.name, "version": instance.version}, pb_utils.MetricFamily
        for kind, texts in ((kinds.COUNTER, COUNTERS), (kinds.GAUGE, GAUGES)):
            for name, text in texts.items():
                self._add(name, text, kind, labels=labels)
        if not hasattr(kinds, "HISTOGRAM"):
            logger.warning("This Triton has no histograms, so only counters and gauges are reported")
            return
        for name, (text, buckets) in HISTOGRAMS.items():
            edges = list(buckets) or _token_buckets(frontend.core.context_length)
            self._add(name, text, kinds.HISTOGRAM, labels=labels, buckets=edges)

    def _add(self, name: str, text: str, kind: Any, **options: Any) -> None:
        family = pb_utils.MetricFamily(name=name, description=text, kind=kind)
        self._metrics[name] = family.Metric(**options)
        # Never deleted. Triton would free the series for all who share it: other instances, or a reload.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((family, self._metrics[name])))

    def wrap_callback(self, callback: OutputCallback, num_choices: int) -> OutputCallback:
        """Wrap `callback` to record latency and token metrics for a request with `num_choices` choices."""
        start, latest, num_tokens = time.monotonic(), [0.0] * num_choices, [0] * num_choices
        unfinished = set(range(num_choices))

        def record(event: Output | DespinaError) -> None:
            callback(event)
            if not isinstance(event, Output):
                return self.record_error(event)
            now, choice, observed = time.monotonic(), event.index, self._observations
            count = len(event.token_ids)
            with self._lock:
                if latest[choice]:  # the tokens of one delta share the wait for it
                    gaps = [(now - latest[choice]) / count] * count
                else:
                    gaps = [0.0] * (count - 1)
                    observed["vllm:time_to_first_token_seconds"].append(now - start)
                    self._counts["vllm:prompt_tokens_total"] += event.num_input_tokens
                observed["vllm:time_per_output_token_seconds"] += gaps
                latest[choice] = now
                num_tokens[choice] += count
                self._counts["vllm:generation_tokens_total"] += count
                if event.finish_reason:
                    observed["vllm:e2e_request_latency_seconds"].append(now - start)
                    observed["vllm:request_prompt_tokens"].append(event.num_input_tokens)
                    observed["vllm:request_generation_tokens"].append(num_tokens[choice])
                    unfinished.remove(choice)
                    if not unfinished:
                        observed["vllm:request_params_n"].append(num_choices)

        return record

    def record_error(self, error: Exception) -> None:
        with self._lock:
            self._counts["despina:refusals_total"] += isinstance(error, InvalidRequest | Overloaded)

    def publish(self) -> None:
        with self._lock:
            totals, observations = {**self._counts, **self._readings()}, dict(self._observations)
            self._observations.clear()
        if len(gaps := observations.get("vllm:time_per_output_token_seconds", [])) > _MAX_TOKEN_GAPS:
            gaps[:] = random.sample(gaps, _MAX_TOKEN_GAPS)
        try:
            self._report_totals(totals)
            for name in observations.keys() & self._metrics.keys():
                for value in observations[name]:
                    self._metrics[name].observe(value)
        except pb_utils.TritonModelException as error:
            logger.warning("Triton did not take a metric: %s", error)

    def close(self) -> None:
        self._report_totals(dict.fromkeys(GAUGES, 0))

    def _readings(self) -> dict[str, float]:
        frontend, stats = self._frontend, self._frontend.supervisor.stats
        return {
            "vllm:spec_decode_num_drafts_total": stats.num_drafts,
            "vllm:spec_decode_num_draft_tokens_total": stats.num_draft_tokens,
            "vllm:spec_decode_num_accepted_tokens_total": stats.num_accepted_tokens,
            "despina:prefix_cache_hit_tokens_total": stats.num_cached_tokens,
            "despina:encoder_cache_hits_total": stats.num_encoder_hits,
            "despina:preemptions_total": stats.num_preemptions,
            "despina:engine_restarts_total": frontend.supervisor.num_restarts,
            "despina:media_decoding_seconds_total": frontend.media_seconds,
            "despina:encoder_seconds_total": stats.encoder_seconds,
            "despina:num_requests_running": stats.num_running,
            "despina:num_requests_waiting": max(stats.num_waiting, len(frontend.admission)),
            "despina:kv_cache_usage_ratio": stats.kv_usage / self._num_instances,
            "despina:slow_fallbacks": stats.num_fallbacks,
        }

    def _report_totals(self, totals: dict[str, float]) -> None:
        """Report `totals` as increments, since a model's instances share each metric."""
        for name, total in totals.items():
            change, self._reported[name] = total - self._reported[name], total
            if change > 0 or (change and name in GAUGES):  # a counter falls when a new engine starts at zero
                self._metrics[name].increment(change)


def _server_has_metrics_off() -> bool:
    """Return whether Triton's command line turns metrics off. Its API still accepts them, and drops them."""
    try:
        command = Path(f"/proc/{os.getppid()}/cmdline").read_bytes()
    except OSError:
        return False
    return bool(re.search(rb"--allow-metrics[=\0](false|off|0)\0", command, re.IGNORECASE))


def open_metrics(instance: Instance, frontend: Frontend) -> Metrics | None:
    if not instance.is_on("REPORT_CUSTOM_METRICS") or instance.settings.disable_log_stats:
        return None
    if _server_has_metrics_off():
        logger.warning("No metrics are reported, since the server has them off")
        return None
    try:
        return Metrics(instance, frontend)
    except pb_utils.TritonModelException as error:
        logger.warning("No metrics are reported, since this Triton does not take them: %s", error)
        return None
