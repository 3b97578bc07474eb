"""Measures requests by their outputs: tokens, times and finish reasons.

`_Record.add` runs on the output thread for every delta, so between a choice's first token and its last it
takes no lock.
"""

import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from despina.backend.metric_names import FINISH_REASONS, HISTOGRAMS
from despina.backend.metric_snapshot import Distribution
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.outputs.output import Output, OutputCallback
from despina.errors import DespinaError, InvalidRequest, Overloaded

Cancel = Callable[[], None]
Submit = Callable[[OutputCallback], Cancel]


class Histogram:
    """Counts values in buckets. Only one thread may observe, and any may read."""

    def __init__(self, edges: Sequence[float]) -> None:
        self._edges = [float(edge) for edge in edges]
        self._counts = [0] * (len(edges) + 1)
        self._sum = 0.0
        # Triton takes single values. Whoever reports to it sets a list here, and keeps emptying it.
        self.unreported: list[float] | None = None

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._edges, value)] += times
        self._sum += value * times
        if self.unreported is not None:
            self.unreported += [value] * times

    def read(self) -> Distribution:
        return Distribution(self._counts.copy(), self._sum)


class RequestMetrics:
    """The figures of all the requests of one instance. Each of `n` choices counts as a request."""

    def __init__(self) -> None:
        self.histograms = {name: Histogram(spec.edges) for name, spec in HISTOGRAMS.items()}
        self.token_gaps = self.histograms["vllm:inter_token_latency_seconds"]
        self.num_prompt_tokens = 0
        self.num_generated_tokens = 0
        # Requests begin and end on several threads. The lock guards what follows.
        self.lock = threading.Lock()
        self.num_refusals = 0
        self.finished = dict.fromkeys(FINISH_REASONS, 0)
        self.open_records: set[_Record] = set()

    def track(self, submit: Submit, params: SamplingParams, callback: OutputCallback) -> Cancel:
        """Start a request by `submit`, and measure it. Return the function that cancels it."""
        record = _Record(self, params.n, callback)
        with self.lock:
            self.open_records.add(record)
        try:
            cancel = submit(record.add)
        except Exception as error:
            record.fail(error)
            raise
        # Only now is the name known to be an adapter's, and so fit for a label.
        record.adapter = params.lora_name

        def abort() -> None:
            record.close("abort")
            cancel()

        return abort

    def note_error(self, error: Exception) -> None:
        """Count `error` if it is a refusal."""
        if _is_refusal(error):
            with self.lock:
                self.num_refusals += 1

    def count_open_choices(self) -> int:
        with self.lock:
            return sum(record.num_unfinished for record in self.open_records)

    def adapters_in_use(self, has_started: bool) -> list[str]:
        """Return the LoRA adapters of the open requests that have a first token, or of those without."""
        with self.lock:
            names = {record.adapter for record in self.open_records if record.has_started == has_started}
        return sorted(filter(None, names))


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, InvalidRequest | Overloaded)


@dataclass(slots=True)
class _Choice:
    first_token_time: float | None = None
    latest_token_time: float = 0.0
    num_prompt_tokens: int = 0
    num_tokens: int = 0


class _Record:
    """Follows one request. It records an event before passing it on, so a client finds its own counted."""

    def __init__(self, metrics: RequestMetrics, num_choices: int, callback: OutputCallback) -> None:
        self.adapter: str | None = None
        self.has_started = False
        self.num_unfinished = num_choices
        self._metrics = metrics
        self._callback = callback
        self._arrival_time = time.monotonic()
        self._choices = [_Choice() for _ in range(num_choices)]

    def add(self, event: Output | DespinaError) -> None:
        if not isinstance(event, Output):
            self._metrics.note_error(event)
            self.fail(event)
            self._callback(event)
            return
        now = time.monotonic()
        choice = self._choices[event.index]
        num_tokens = len(event.token_ids)
        if choice.first_token_time is None:
            self._start(choice, event, now)
        elif num_tokens:  # the tokens of one delta share the wait for it
            gap = (now - choice.latest_token_time) / num_tokens
            self._metrics.token_gaps.observe(gap, num_tokens)
        choice.latest_token_time = now
        choice.num_tokens += num_tokens
        self._metrics.num_generated_tokens += num_tokens
        if event.finish_reason:
            self._finish(choice, event, event.finish_reason)
        self._callback(event)

    def fail(self, error: Exception) -> None:
        """End the request by `error`. One that is refused before its first token has no finish reason."""
        if _is_refusal(error) and not self.has_started:
            self.close(None)
        else:
            self.close("error")

    def close(self, reason: str | None) -> None:
        """End the choices that are still open, if there are any, with `reason`."""
        with self._metrics.lock:
            if reason:
                self._metrics.finished[reason] += self.num_unfinished
            self.num_unfinished = 0
            self._metrics.open_records.discard(self)

    def _start(self, choice: _Choice, first: Output, now: float) -> None:
        self.has_started = True
        choice.first_token_time = now
        self._count_prompt(choice, first)
        self._observe("vllm:time_to_first_token_seconds", now - self._arrival_time)
        if len(first.token_ids) > 1:
            self._metrics.token_gaps.observe(0.0, len(first.token_ids) - 1)

    def _count_prompt(self, choice: _Choice, delta: Output) -> None:
        """Count the prompt tokens that are new. A transcript has more with each window."""
        self._metrics.num_prompt_tokens += delta.num_input_tokens - choice.num_prompt_tokens
        choice.num_prompt_tokens = delta.num_input_tokens

    def _finish(self, choice: _Choice, last: Output, reason: str) -> None:
        metrics = self._metrics
        self._count_prompt(choice, last)
        if reason == "tool_calls":  # vLLM's metric has no such reason
            reason = "stop"
        with metrics.lock:
            if not self.num_unfinished:  # it was cancelled while this delta was on its way
                return
            metrics.finished[reason] += 1
            self.num_unfinished -= 1
            is_last_choice = not self.num_unfinished
            if is_last_choice:
                metrics.open_records.discard(self)
        self._observe_sizes(choice, last)
        self._observe_times(choice, last)
        if is_last_choice:
            longest = max(sibling.num_tokens for sibling in self._choices)
            self._observe("vllm:request_max_num_generation_tokens", longest)
            self._observe("vllm:request_params_n", len(self._choices))

    def _observe_sizes(self, choice: _Choice, last: Output) -> None:
        self._observe("vllm:request_prompt_tokens", choice.num_prompt_tokens)
        self._observe("vllm:request_generation_tokens", choice.num_tokens)
        if last.start:
            num_computed = choice.num_prompt_tokens - last.start.num_cached_tokens
            self._observe("vllm:request_prefill_kv_computed_tokens", max(0, num_computed))
            if choice.num_tokens:  # an embedding has no such limit
                self._observe("vllm:request_params_max_tokens", last.start.max_tokens)

    def _observe_times(self, choice: _Choice, last: Output) -> None:
        assert choice.first_token_time is not None
        end_time = choice.latest_token_time
        decode_seconds = end_time - choice.first_token_time
        num_gaps = max(1, choice.num_tokens - 1)
        self._observe("vllm:e2e_request_latency_seconds", end_time - self._arrival_time)
        self._observe("vllm:request_decode_time_seconds", decode_seconds)
        self._observe("vllm:request_time_per_output_token_seconds", decode_seconds / num_gaps)
        if last.start:
            scheduled_time = last.start.scheduled_time
            self._observe("vllm:request_queue_time_seconds", scheduled_time - last.start.queued_time)
            self._observe("vllm:request_prefill_time_seconds", choice.first_token_time - scheduled_time)
            self._observe("vllm:request_inference_time_seconds", end_time - scheduled_time)

    def _observe(self, name: str, value: float) -> None:
        self._metrics.histograms[name].observe(value)
