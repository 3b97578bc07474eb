"""Turns the record of peers.py into tables and a picture."""

from pathlib import Path

LABELS = {
    "one-stream": "One stream, tok/s",
    "32-streams": "32 streams, tok/s",
    "prefill": "Prefill of 1,000, tok/s",
    "new-image": "New images a second",
    "start": "Start, s",
    "pss": "GiB (PSS)",
    "rss": "GiB (RSS)",
}
RACES = list(LABELS)[:4]
# Ours: the peers whose best counts, the target, the bytes for each weight, and the arithmetic.
TARGETS = {
    "despina": (("vllm", "llama.cpp:F16", "llama.cpp:BF16"), 1.0, 2, ("float32", "bfloat16")),
    "despina:int8": (("vllm", "llama.cpp:Q8_0"), 1.1, 1, ("int8",)),
    "despina:int4": (("llama.cpp:Q4_0",), 1.0, 19 / 32, ("int8",)),
}
TITLES = {"135M": "SmolLM2-135M", "1.7B": "SmolLM2-1.7B", "hybrid": "Qwen3.5-0.8B"}
# In the layers, and in the head.
WEIGHTS = {"135M": (106.2e6, 28.3e6), "1.7B": (1610.6e6, 100.7e6), "hybrid": (498.1e6, 254.3e6)}


def _table(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [lines[0], ["---"] * len(lines[0]), *lines[1:]])


def _ratio(row: str, by_engine: dict[str, float], ours: str) -> str:
    peers, target, *_ = TARGETS[ours]
    if ours not in by_engine or not (best := max(by_engine.get(peer, 0) for peer in peers)):
        return ""
    lacking = [peer for peer in peers if peer not in by_engine and (peer == "vllm" or row != "new-image")]
    ratio, note = by_engine[ours] / best, f" (without {', '.join(lacking)})" if lacking else ""
    return f"{ratio:.2f}{note if ratio >= target else ' (missed)'}"


def _limits(record: dict, size: str, ours: str) -> dict[str, float]:
    """Return the tokens a second that the weights' bytes, or the layers' products alone, would allow."""
    (layers, head), (*_, size_of_weight, precisions) = WEIGHTS[size], TARGETS[ours]
    rate = max(record["rates"][name] for name in precisions)
    num_bytes = layers * size_of_weight + head * max(size_of_weight, 1)
    # With 32 streams, each output token has about one prompt token beside it.
    return {
        "one-stream": record["bandwidth"] / num_bytes,
        "32-streams": rate / (4 * layers + 2 * head),
        "prefill": rate / (2 * layers),
    }


def tables(record: dict) -> str:
    rates = ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in record["rates"].items())
    parts = [
        f"{record['machine']}\n{record['bandwidth'] / 1e9:.1f} GB/s; billions of operations a second: {rates}"
    ]
    for size, figures in record["figures"].items():
        rows = [row for row in LABELS if figures.get(row)]
        engines = dict.fromkeys(engine for row in rows for engine in figures[row])
        lines = [[TITLES[size], *map(LABELS.get, rows)]]
        for engine in engines:
            cells = (figures[row].get(engine) for row in rows)
            lines.append([engine, *("" if one is None else f"{float(f'{one:.3g}'):,g}" for one in cells)])
        for ours in (engine for engine in engines if engine in TARGETS):
            ratios = (_ratio(row, figures[row], ours) if row in RACES else "" for row in rows)
            lines.append([f"{ours} over its peers (target {TARGETS[ours][1]})", *ratios])
            limits = {
                row: limit
                for row, limit in _limits(record, size, ours).items()
                if ours in figures.get(row, ())
            }
            shares = (f"{figures[row][ours] / limits[row]:.0%}" if row in limits else "" for row in rows)
            lines.append([f"{ours}, share of the limit", *shares])
        parts.append(_table(lines))
    return "\n\n".join(parts)


def plot(record: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 * len(record["figures"]), 6.5), layout="constrained")
    figure.suptitle(record["machine"].partition(":")[0])
    columns = figure.subplots(3, len(record["figures"]), squeeze=False).T
    for column, (size, figures) in zip(columns, record["figures"].items(), strict=True):
        for axes, row in zip(column, RACES, strict=False):
            by_engine = figures.get(row, {})
            colours = ["tab:blue" if engine in TARGETS else "darkgrey" for engine in by_engine]
            axes.bar_label(
                axes.barh(list(by_engine), list(by_engine.values()), color=colours), fmt="{:.4g}", padding=3
            )
            axes.set_title(f"{TITLES[size]}: {LABELS[row]}", loc="left", fontsize=10)
            axes.margins(x=0.2)
            axes.invert_yaxis()
    figure.savefig(path, dpi=100)
