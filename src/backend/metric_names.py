"""The metrics, their help texts and their buckets. Dashboards rely on the `vllm:` names and buckets."""

from typing import NamedTuple


class HistogramSpec(NamedTuple):
    """A histogram's help text, and the upper edges of its buckets."""

    help: str
    edges: tuple[float, ...]

    def edges_for(self, context_length: int) -> tuple[float, ...]:
        """Return the edges that are published. Those of a request's tokens end at the context length."""
        if self.edges is not _TOKENS:
            return self.edges
        return tuple(edge for edge in self.edges if edge <= context_length)


_TOKENS = tuple(digit * 10**power for power in range(10) for digit in (1, 2, 5))
_CHOICES = (1, 2, 5, 10, 20)
_STEP_TOKENS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
# The two short ones are those of Triton's vLLM backend. `vllm serve` adds longer times to them.
_SHORT_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_SHORT_TOKEN_GAP = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
_FIRST_TOKEN = (*_SHORT_FIRST_TOKEN, 20, 40, 80, 160, 640, 2560)
_TOKEN_GAP = (*_SHORT_TOKEN_GAP, 5, 7.5, 10, 20, 40, 80)
_PHASE = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)

FINISH_REASONS = ("stop", "length", "repetition", "abort", "error")

# Both ports have these counters and gauges.
COUNTERS = {
    "vllm:prompt_tokens_total": "Prompt tokens of the requests that have started",
    "vllm:generation_tokens_total": "Tokens generated",
    "vllm:prefix_cache_queries_total": "Prompt tokens that the prefix cache could have served",
    "vllm:prefix_cache_hits_total": "Prompt tokens whose KV came from the cache",
    "vllm:external_prefix_cache_queries_total": "Tokens that a KV connector could have served",
    "vllm:external_prefix_cache_hits_total": "Tokens whose KV came from host memory or from another worker",
    "vllm:kv_offload_store_bytes_total": "Bytes of KV copied to host memory",
    "vllm:kv_offload_load_bytes_total": "Bytes of KV copied back from host memory",
    "despina:kv_load_failures_total": "Loads of KV that failed, and whose tokens were computed instead",
    "vllm:nixl_num_kv_expired_reqs_total": "Offers of KV that no decode worker released in time",
    "vllm:num_preemptions_total": "Times that a running request was put back in the queue",
    "vllm:spec_decode_num_drafts_total": "Times that a step checked proposals for a request",
    "vllm:spec_decode_num_draft_tokens_total": "Proposed tokens that were checked",
    "vllm:spec_decode_num_accepted_tokens_total": "Proposed tokens that were accepted",
    "despina:encoder_cache_hits_total": "Uses of a media item that needed no encoder run",
    "despina:refusals_total": "Requests refused for bad input or overload",
    "despina:engine_restarts_total": "Restarts of the engine process",
    "despina:media_decoding_seconds_total": "CPU time spent on prompts with media, ahead of the engine",
    "despina:encoder_seconds_total": "Time that the engine core spent calling the media encoder",
}
GAUGES = {
    "vllm:num_requests_running": "Requests in the batch",
    "vllm:num_requests_waiting": "Open requests that are not in the batch",
    "vllm:kv_cache_usage_perc": "The share of the KV pool that requests hold, from 0 to 1",
    "despina:slow_fallbacks": "Slow paths that serve in place of fast ones; the log gives the cause of each",
}
# A model's other gauges are summed over its instances.
AVERAGED_GAUGES = {"vllm:kv_cache_usage_perc"}

# The API's port has these, as `vllm serve` does.
HISTOGRAMS = {
    "vllm:time_to_first_token_seconds": HistogramSpec("Time to the first token", _FIRST_TOKEN),
    "vllm:inter_token_latency_seconds": HistogramSpec("Time between tokens", _TOKEN_GAP),
    "vllm:request_time_per_output_token_seconds": HistogramSpec(
        "The mean time between the tokens of a finished choice", _TOKEN_GAP
    ),
    "vllm:e2e_request_latency_seconds": HistogramSpec("Time to the last token", _PHASE),
    "vllm:request_queue_time_seconds": HistogramSpec("Time in the scheduler's queue", _PHASE),
    "vllm:request_prefill_time_seconds": HistogramSpec("Time from the queue to the first token", _PHASE),
    "vllm:request_decode_time_seconds": HistogramSpec("Time from the first token to the last", _PHASE),
    "vllm:request_inference_time_seconds": HistogramSpec("Time from the queue to the last token", _PHASE),
    "vllm:request_prompt_tokens": HistogramSpec("Prompt tokens of a finished choice", _TOKENS),
    "vllm:request_prefill_kv_computed_tokens": HistogramSpec(
        "Prompt tokens of a finished choice that were not in the cache", _TOKENS
    ),
    "vllm:request_generation_tokens": HistogramSpec("Generated tokens of a finished choice", _TOKENS),
    "vllm:request_max_num_generation_tokens": HistogramSpec(
        "Generated tokens of a finished request's longest choice", _TOKENS
    ),
    "vllm:request_params_max_tokens": HistogramSpec("The `max_tokens` of a finished choice", _TOKENS),
    "vllm:request_params_n": HistogramSpec("The `n` of a finished request", _CHOICES),
    "vllm:iteration_tokens_total": HistogramSpec("Tokens of each step that gave an output", _STEP_TOKENS),
}

# Triton's port has these, as its vLLM backend does. Each observes the same as the histogram that it names.
TRITON_HISTOGRAMS = {
    "vllm:time_to_first_token_seconds": ("vllm:time_to_first_token_seconds", _SHORT_FIRST_TOKEN),
    "vllm:time_per_output_token_seconds": ("vllm:inter_token_latency_seconds", _SHORT_TOKEN_GAP),
    "vllm:e2e_request_latency_seconds": (
        "vllm:e2e_request_latency_seconds",
        (1, 2.5, 5, 10, 15, 20, 30, 40, 50, 60),
    ),
    "vllm:request_prompt_tokens": ("vllm:request_prompt_tokens", _TOKENS),
    "vllm:request_generation_tokens": ("vllm:request_generation_tokens", _TOKENS),
    "vllm:request_params_n": ("vllm:request_params_n", _CHOICES),
}
