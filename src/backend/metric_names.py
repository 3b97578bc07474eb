"""The metrics and their help texts. Dashboards rely on the `vllm:` names and buckets."""

COUNTERS = {
    "vllm:prompt_tokens_total": "Prompt tokens of the requests that have started",
    "vllm:generation_tokens_total": "Tokens generated",
    "vllm:spec_decode_num_drafts_total": "Times that a step checked proposals for a request",
    "vllm:spec_decode_num_draft_tokens_total": "Proposed tokens that were checked",
    "vllm:spec_decode_num_accepted_tokens_total": "Proposed tokens that were accepted",
    "despina:prefix_cache_hit_tokens_total": "Prompt tokens whose KV came from the cache",
    "despina:encoder_cache_hits_total": "Uses of a media item that needed no encoder run",
    "despina:preemptions_total": "Requests preempted for lack of KV blocks",
    "despina:refusals_total": "Requests refused for bad input or overload",
    "despina:engine_restarts_total": "Restarts of the engine process",
    "despina:media_decoding_seconds_total": "CPU time spent on prompts with media, ahead of the engine",
    "despina:encoder_seconds_total": "Time that the engine core spent calling the media encoder",
}
GAUGES = {
    "despina:num_requests_running": "Requests in the batch",
    "despina:num_requests_waiting": "Requests that have no first token yet, or were preempted",
    "despina:kv_cache_usage_ratio": "The share of the KV pool that requests hold",
    "despina:slow_fallbacks": "Slow paths that serve in place of fast ones; the log gives the cause of each",
}
# With no buckets, they are 1, 2, 5, 10 and so on up to the context length.
HISTOGRAMS: dict[str, tuple[str, tuple[float, ...]]] = {
    "vllm:time_to_first_token_seconds": (
        "Time to the first token",
        (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    ),
    "vllm:time_per_output_token_seconds": (
        "Time between tokens",
        (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5),
    ),
    "vllm:e2e_request_latency_seconds": ("Time to the last token", (1, 2.5, 5, 10, 15, 20, 30, 40, 50, 60)),
    "vllm:request_prompt_tokens": ("Prompt tokens of a finished choice", ()),
    "vllm:request_generation_tokens": ("Generated tokens of a finished choice", ()),
    "vllm:request_params_n": ("The `n` of a finished request", (1, 2, 5, 10, 20)),
}
