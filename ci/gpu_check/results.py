"""Keep the JSON file of results up to date, so that a run which is killed leaves what it found."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any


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

    def update(self, name: str, events: list[tuple[str, dict[str, Any]]], **state: Any) -> None:
        """Add a part's new `events`, and set the fields in `state`."""
        part = self._parts[name]
        for kind, fields in events:
            if kind == "test":
                counts = part.setdefault("tests", {})
                counts[fields["outcome"]] = counts.get(fields["outcome"], 0) + 1
            else:
                part[f"{kind}s"].append(fields)
        part.update(state)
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
