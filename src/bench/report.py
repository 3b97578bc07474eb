"""The statistics of a benchmark run, as data, as text and as a plot."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from despina.bench.load import Run

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_LATENCIES = {
    "first_token_ms": "First token",
    "inter_token_ms": "Between tokens",
    "inter_response_ms": "Between responses",
    "request_ms": "Whole request",
}


def _latencies(run: Run) -> dict[str, np.ndarray]:
    good = [trace for trace in run.traces if not trace.error]
    gaps = np.concatenate([np.empty(0), *(np.diff(trace.times) for trace in good)])
    counts = np.array([count for trace in good for count in trace.counts[1:]], int)
    seconds = {
        "first_token_ms": [trace.times[0] - trace.start for trace in good],
        # The tokens of a response share the wait for it.
        "inter_token_ms": np.repeat(gaps / np.maximum(counts, 1), counts),
        "inter_response_ms": gaps,
        "request_ms": [trace.times[-1] - trace.start for trace in good],
    }
    return {name: 1000 * np.asarray(values) for name, values in seconds.items()}


def _statistics(values: np.ndarray) -> dict[str, float] | None:
    if not len(values):
        return None
    percentiles = {name: float(np.percentile(values, rank)) for name, rank in _PERCENTILES.items()}
    return {"mean": float(values.mean()), **percentiles}


def summarise(run: Run) -> dict[str, Any]:
    """Return the statistics of `run`. A failed request adds to the time, but its tokens do not count."""
    good = [trace for trace in run.traces if not trace.error]
    output_tokens = sum(sum(trace.counts) for trace in good)
    return {
        "requests": len(run.traces),
        "failed": len(run.traces) - len(good),
        "errors": dict(Counter(trace.error for trace in run.traces if trace.error).most_common()),
        "seconds": run.seconds,
        "input_tokens": sum(trace.input_tokens or 0 for trace in good),
        "output_tokens": output_tokens,
        "responses": sum(len(trace.counts) for trace in good),
        "tokens_per_second": output_tokens / run.seconds,
        "requests_per_second": len(good) / run.seconds,
        "client_cores": run.client_cpu_seconds / run.seconds,
        **{name: _statistics(values) for name, values in _latencies(run).items()},
    }


def as_text(summary: dict[str, Any]) -> str:
    """Lay out what `summarise` returned for a terminal."""
    lines = [
        "{requests} requests in {seconds:.2f} s, {failed} failed".format_map(summary),
        "{input_tokens:,} tokens in, {output_tokens:,} out in {responses:,} responses".format_map(summary),
        "{tokens_per_second:,.1f} tok/s, {requests_per_second:,.2f} requests/s".format_map(summary),
        "The client used {client_cores:.0%} of a core".format_map(summary),
        "",
        f"{'ms':<18}" + "".join(f"{name:>10}" for name in ("mean", *_PERCENTILES)),
    ]
    for name, label in _LATENCIES.items():
        if summary[name]:
            lines.append(f"{label:<18}" + "".join(f"{value:>10.1f}" for value in summary[name].values()))
    lines += [f"{count} failed: {error}" for error, count in list(summary["errors"].items())[:5]]
    return "\n".join(lines)


def plot(run: Run, path: Path, title: str = "") -> None:
    """Draw the throughput over time, and the percentiles of the latencies, into the file at `path`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    figure.suptitle(title)
    rate, *others = figure.subplots(1, 3)
    good = [trace for trace in run.traces if not trace.error]
    times = [time - run.start for trace in good for time in trace.times]
    counts = [count for trace in good for count in trace.counts]
    tokens, edges = np.histogram(times, bins=30, range=(0, run.seconds), weights=counts)
    rate.stairs(tokens / np.diff(edges), edges, fill=True)
    rate.set(title="Throughput", xlabel="s", ylabel="tok/s")
    latencies = _latencies(run)
    ranks = np.linspace(0, 100, 201)
    for axes, name in zip(others, ("first_token_ms", "inter_token_ms"), strict=True):
        if len(latencies[name]):
            axes.plot(ranks, np.percentile(latencies[name], ranks))
        axes.set(title=_LATENCIES[name], xlabel="percentile", ylabel="ms", ylim=(0, None))
    figure.savefig(path)
