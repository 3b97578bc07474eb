"""An instance's metrics. They are kept as plain numbers in this process, and both ports read them here."""

import uuid
from typing import Protocol

from despina.backend.metric_requests import RequestMetrics
from despina.backend.metric_snapshot import AdapterUse, CacheConfig, Snapshot, Totals
from despina.engine.config.settings import Settings
from despina.engine.executor.messages import Ended, FromCore, Stats
from despina.engine.frontend.frontend import Frontend
from despina.engine.request import EngineCoreOutputs


class ServedModel(Protocol):
    """An instance in Triton, or a Dynamo worker."""

    @property
    def name(self) -> str: ...

    @property
    def settings(self) -> Settings: ...


def _core_counters(stats: Stats) -> dict[str, float]:
    return {
        "vllm:num_preemptions_total": stats.num_preemptions,
        "vllm:spec_decode_num_drafts_total": stats.num_drafts,
        "vllm:spec_decode_num_draft_tokens_total": stats.num_draft_tokens,
        "vllm:spec_decode_num_accepted_tokens_total": stats.num_accepted_tokens,
        "vllm:external_prefix_cache_queries_total": stats.num_external_queries,
        "vllm:external_prefix_cache_hits_total": stats.num_external_hits,
        "vllm:kv_offload_store_bytes_total": stats.num_offloaded_bytes,
        "vllm:kv_offload_load_bytes_total": stats.num_reloaded_bytes,
        "despina:kv_load_failures_total": stats.num_failed_loads,
        "vllm:nixl_num_kv_expired_reqs_total": stats.num_expired_offers,
        "despina:encoder_cache_hits_total": stats.num_encoder_hits,
        "despina:encoder_seconds_total": stats.encoder_seconds,
    }


class Metrics:
    """Gathers the figures of the requests, of the frontend and of the engine core's messages."""

    def __init__(self, instance: ServedModel, frontend: Frontend) -> None:
        self.requests = RequestMetrics()
        self.context_length = frontend.core.context_length
        self._instance = instance
        self._instance_id = uuid.uuid4().hex
        self._frontend = frontend
        self._step_tokens = self.requests.histograms["vllm:iteration_tokens_total"]
        self._num_queried_tokens = 0
        self._num_cached_tokens = 0
        # A restarted engine core counts from zero, so the counts of those before it are added.
        self._lost_cores_counts = dict.fromkeys(_core_counters(Stats()), 0.0)
        self._core_counts = self._lost_cores_counts
        frontend.supervisor.on_message = self._note_message

    def counters(self) -> dict[str, float]:
        return self._core_counts | {
            "vllm:prompt_tokens_total": self.requests.num_prompt_tokens,
            "vllm:generation_tokens_total": self.requests.num_generated_tokens,
            "vllm:prefix_cache_queries_total": self._num_queried_tokens,
            "vllm:prefix_cache_hits_total": self._num_cached_tokens,
            "despina:refusals_total": self.requests.num_refusals,
            "despina:engine_restarts_total": self._frontend.supervisor.num_restarts,
            "despina:media_decoding_seconds_total": self._frontend.media_seconds,
        }

    def gauges(self) -> dict[str, float]:
        stats = self._frontend.supervisor.stats
        # The scheduler does not know a request whose media or grammar are not ready, or that came mid-step.
        num_outside_batch = self.requests.count_open_choices() - stats.num_running
        return {
            "vllm:num_requests_running": stats.num_running,
            "vllm:num_requests_waiting": max(stats.num_waiting, num_outside_batch),
            "vllm:kv_cache_usage_perc": stats.kv_usage,
            "despina:slow_fallbacks": stats.num_fallbacks,
        }

    def snapshot(self) -> Snapshot:
        """Return everything that the API's port shows. Any thread may call this."""
        histograms = {name: histogram.read() for name, histogram in self.requests.histograms.items()}
        return Snapshot(
            instance_id=self._instance_id,
            model_name=self._served_name(),
            context_length=self.context_length,
            totals=Totals(self.counters(), dict(self.requests.finished), histograms),
            gauges=self.gauges(),
            cache=self._cache_config(),
            adapters=self._adapter_use(),
        )

    def _served_name(self) -> str:
        names = self._instance.settings.served_model_name or self._instance.name
        if isinstance(names, str):
            return names
        return names[0]

    def _cache_config(self) -> CacheConfig:
        settings = self._instance.settings
        limits = self._frontend.core.limits
        return CacheConfig(
            block_size=limits.block_size,
            num_gpu_blocks=limits.num_blocks,
            enable_prefix_caching=limits.prefix_caching,
            cache_dtype=settings.kv_cache_dtype,
            gpu_memory_utilization=settings.gpu_memory_utilization,
        )

    def _adapter_use(self) -> AdapterUse | None:
        if not self._instance.settings.enable_lora:
            return None
        return AdapterUse(
            num_slots=self._frontend.core.limits.num_adapter_slots,
            running=self.requests.adapters_in_use(has_started=True),
            waiting=self.requests.adapters_in_use(has_started=False),
        )

    def _note_message(self, message: FromCore) -> None:
        """Take the figures out of a message from the engine core. This runs on the supervisor's thread."""
        match message:
            case EngineCoreOutputs() if message.rows:
                self._note_step(message)
            case Stats():
                counts = _core_counters(message)
                for name, count in self._lost_cores_counts.items():
                    counts[name] += count
                self._core_counts = counts
            case Ended():
                self._lost_cores_counts = self._core_counts

    def _note_step(self, step: EngineCoreOutputs) -> None:
        """Count a prompt's tokens in the step that gives its first token, as vLLM does."""
        num_tokens = len(step.rows)
        for prompt in step.prompts:
            num_tokens += prompt.num_tokens - prompt.num_cached_tokens
            # The choices of one request share their prompt even without prefix caching.
            if self._frontend.core.limits.prefix_caching or prompt.num_cached_tokens:
                self._num_queried_tokens += prompt.num_tokens
                self._num_cached_tokens += prompt.num_cached_tokens
        self._step_tokens.observe(num_tokens)
