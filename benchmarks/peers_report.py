"""Turns the record of peers.py into tables and a picture."""

from pathlib import Path

from benchmarks.peers_engines import BYTES_PER_WEIGHT, Engine
from benchmarks.peers_models import MODELS, Model
from benchmarks.peers_record import Record, Results
from benchmarks.peers_rows import ROWS

_WEIGHINGS = {"start": "Start, s", "memory": "GiB", "beyond-kv": "GiB beyond the KV in use"}
_LABELS = {name: row.label for name, row in ROWS.items()} | _WEIGHINGS
_PLOTTED_ROWS = ("one-stream", "32-streams", "prefill")
_BASES = {"turns": "", "trials": ", in trials", "heats": ", in another heat"}
_START_TARGET = 1.3


def _table(header: list[str], lines: list[list[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *lines])


def _three_digits(figure: float) -> str:
    rounded = float(f"{figure:.3g}")
    return f"{rounded:,g}"


def _figure_cell(results: Results, row: str, engine: Engine) -> str:
    figure = results.figure(row, engine)
    if figure is not None:
        return _three_digits(figure)
    trial = results.trial(row, engine)
    return f"({_three_digits(trial)} in its trial)" if trial else ""


def _figure_table(model: Model, results: Results) -> str:
    rows = [row for row in _LABELS if results.engines(row)]
    lines = []
    for engine in results.engines():
        lines.append([str(engine), *(_figure_cell(results, row, engine) for row in rows)])
    return _table([model.title, *(_LABELS[row] for row in rows)], lines)


def _ratio_cell(results: Results, row: str, ours: Engine) -> str:
    ratio = results.ratio(row, ours)
    if not ratio:
        return ""
    has_target = not ROWS[row].prompts
    verdict = " missed" if has_target and ratio.value < ours.target else ""
    return f"{ratio.value:.2f}{verdict} ({ratio.peer}{_BASES[ratio.basis]})"


def _ratio_table(results: Results) -> str:
    rows = [row for row in ROWS if results.engines(row)]
    lines = []
    for engine in results.engines():
        if engine.is_ours:
            ratios = [_ratio_cell(results, row, engine) for row in rows]
            lines.append([str(engine), str(engine.target), *ratios])
    return _table(["Over the best peer", "Target", *rows], lines)


def _limits(record: Record, model: Model, ours: Engine) -> dict[str, float]:
    """Return the tokens a second that the weights' bytes, or the layers' products alone, would allow."""
    if ours.weights:
        rate = record.rates["int8"]
    elif ours.is_float32:
        rate = record.rates["float32"]
    else:
        rate = max(record.rates["float32"], record.rates["bfloat16"])
    bytes_per_weight = BYTES_PER_WEIGHT[ours.weights]
    num_bytes = model.layer_weights * bytes_per_weight + model.head_weights * max(bytes_per_weight, 1)
    return {
        "one-stream": record.bandwidth / num_bytes,
        "prefill": rate / (2 * model.layer_weights),
        # Each output token has about one prompt token beside it.
        "32-streams": rate / (4 * model.layer_weights + 2 * model.head_weights),
    }


def _limit_table(record: Record, model: Model, results: Results) -> str:
    lines = []
    for engine in results.engines():
        if engine.is_ours:
            limits = _limits(record, model, engine)
            cells = [str(engine)]
            for row in _PLOTTED_ROWS:
                figure = results.figure(row, engine)
                cells.append(f"{figure / limits[row]:.0%}" if figure else "")
            lines.append(cells)
    return _table(["Share of the limit", *_PLOTTED_ROWS], lines)


def _start_line(results: Results) -> str:
    default = results.figure("start", Engine("despina"))
    int4 = results.figure("start", Engine("despina", "int4"))
    if not default or not int4:
        return ""
    verdict = ", missed" if int4 / default > _START_TARGET else ""
    return f"int4 starts in {int4 / default:.2f} times the default's time (target {_START_TARGET}{verdict})."


def tables(record: Record) -> str:
    rates = ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in record.rates.items())
    parts = [f"{record.machine}\n{record.bandwidth / 1e9:.1f} GB/s; billions of operations a second: {rates}"]
    for size, results in record.by_size.items():
        parts.append(_figure_table(MODELS[size], results))
        parts.append(_ratio_table(results))
        parts.append(_limit_table(record, MODELS[size], results))
        parts.append(_start_line(results))
    for engine, cause in record.errors.items():
        parts.append(f"{engine} failed, so the ratios may lack it: {cause}")
    return "\n\n".join(filter(None, parts))


def plot(record: Record, path: Path) -> None:
    from matplotlib.figure import Figure

    most_engines = max(len(results.engines()) for results in record.by_size.values())
    figure = Figure(figsize=(15, len(record.by_size) * (1 + 0.22 * most_engines)), layout="constrained")
    figure.suptitle(record.machine.partition(":")[0])
    grid = figure.subplots(len(record.by_size), len(_PLOTTED_ROWS), squeeze=False)
    for line, (size, results) in zip(grid, record.by_size.items(), strict=True):
        for axes, row in zip(line, _PLOTTED_ROWS, strict=True):
            engines = [engine for engine in results.engines(row) if results.figure(row, engine)]
            bars = axes.barh(
                [str(engine) for engine in engines],
                [results.figure(row, engine) for engine in engines],
                color=["tab:blue" if engine.is_ours else "darkgrey" for engine in engines],
            )
            axes.bar_label(bars, fmt=_three_digits, padding=3)
            axes.set_title(f"{MODELS[size].title}: {_LABELS[row]}", loc="left", fontsize=10)
            axes.margins(x=0.2)
            axes.invert_yaxis()
    figure.savefig(path, dpi=100)
