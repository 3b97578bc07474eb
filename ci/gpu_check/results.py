"""Gather the parts' logs into the JSON file of results, which is saved after each part."""

import json
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

# A part's log has a JSON object on each line. pytest-reportlog writes it, or a benchmark's `Report`.
LOG_VARIABLE = "GPU_CHECK_LOG"
_TIMED_OUT = 124  # the exit status of `timeout`


def status_of(exit_code: int) -> str:
    if exit_code == 0:
        return "passed"
    if exit_code == _TIMED_OUT:
        return "timed out"
    return "crashed" if exit_code < 0 else "failed"


def _pytest_failure(report: dict[str, Any]) -> dict[str, str]:
    error = report["longrepr"]
    if isinstance(error, dict) and error.get("reprcrash"):
        return {"name": report["nodeid"], "error": error["reprcrash"]["message"][:500]}
    return {"name": report["nodeid"], "error": str(error)[-500:]}


def read_log(log: Path) -> dict[str, Any]:
    """Return a part's figures, failures and counts of tests."""
    findings: dict[str, Any] = {"figures": [], "failures": [], "peer_failures": []}
    outcomes: Counter[str] = Counter()
    *lines, _unfinished = log.read_text().split("\n")
    for entry in map(json.loads, lines):
        kind = entry.pop("$report_type")
        if kind in findings:
            findings[kind].append(entry)
        if kind == "TestReport" and (entry["when"] == "call" or entry["outcome"] != "passed"):
            outcomes[entry["outcome"]] += 1
        if kind in ("TestReport", "CollectReport") and entry["outcome"] == "failed":
            findings["failures"].append(_pytest_failure(entry))
    if outcomes:
        findings["tests"] = dict(outcomes)
    return findings


def describe_figure(figure: dict[str, Any]) -> str:
    text = f"{figure['name']}: {figure['value']:,g} {figure['unit']}"
    if target := figure["target"]:
        ((bound, limit),) = target.items()
        verdict = {True: ": met", False: ": missed", None: ""}[figure["met"]]
        text += f" (target {bound.replace('_', ' ')} {limit:g}{verdict})"
    return text


class Results:
    def __init__(self, path: Path, part_names: list[str], is_tiny: bool) -> None:
        self._path = path
        self._run = {"started": datetime.now(UTC).isoformat(timespec="seconds"), "tiny": is_tiny}
        self._parts: dict[str, dict[str, Any]] = {
            name: {"status": "not run", "seconds": 0, "figures": [], "failures": [], "peer_failures": []}
            for name in part_names
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        self._save()

    def describe(self, machine: dict[str, Any]) -> None:
        self._run |= machine
        self._save()

    def update(self, name: str, **fields: Any) -> None:
        self._parts[name].update(fields)
        self._save()

    @property
    def all_passed(self) -> bool:
        return all(part["status"] == "passed" for part in self._parts.values())

    def summary(self) -> str:
        """List each part's status, its figures that have a target, and its first failures."""
        lines = []
        for name, part in self._parts.items():
            counts = "".join(f", {count} {outcome}" for outcome, count in part.get("tests", {}).items())
            lines.append(f"{name}: {part['status']}, {part['seconds']:.0f} s{counts}")
            lines += [f"    {describe_figure(figure)}" for figure in part["figures"] if figure["target"]]
            lines += [f"    FAILED {failure['name']}" for failure in part["failures"][:5]]
        return "\n".join([*lines, f"All results are in {self._path}"])

    def _save(self) -> None:
        draft = self._path.with_name(self._path.name + ".new")
        draft.write_text(json.dumps(self._run | {"parts": self._parts}, indent=1) + "\n")
        draft.replace(self._path)
