"""Check and time the GPU path from the source tree. Relative paths start at the repository's root."""

import argparse
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from ci.gpu_check import wheels
from ci.gpu_check.environment import describe_machine, prepare_environment
from ci.gpu_check.parts import GROUPS, NAMES, Part, emulated_part, select_parts
from ci.gpu_check.results import Results, read_log, status_of


def _parse_arguments() -> argparse.Namespace:
    groups = "; ".join(f"{name}: {' '.join(parts)}" for name, parts in GROUPS.items())
    parser = argparse.ArgumentParser("ci/gpu.sh", description=__doc__, epilog=f"Groups of parts. {groups}.")
    parser.add_argument("parts", nargs="*", metavar="PART", help="parts or groups; by default all")
    parser.add_argument("--cpu", action="store_true", help="the tiny form, whose figures mean nothing")
    parser.add_argument("--emulated", action="store_true", help="the checks on the emulated GPU, and no part")
    parser.add_argument("--fetch", action="store_true", help="download the wheels to take along, and exit")
    parser.add_argument("--wheels", type=Path, default=Path(".whl"), help="their folder (%(default)s)")
    parser.add_argument(
        "--results", type=Path, default=Path("gpu-results.json"), help="the file to write (%(default)s)"
    )
    parser.add_argument("--limit", type=float, metavar="SECONDS", help="for each part, in place of its own")
    parser.add_argument("--workers", type=int, help="of pytest; by default half of the cores, up to 8")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.parts if name not in (*NAMES, *GROUPS)]:
        parser.error(f"unknown part {unknown[0]}; choose from {' '.join([*NAMES, *GROUPS])}")
    if arguments.emulated and (arguments.parts or arguments.cpu):
        parser.error("--emulated takes no parts, and no --cpu")
    if arguments.workers is None:
        num_cores = len(os.sched_getaffinity(0))
        cores_per_worker = 1 if arguments.emulated else 2
        arguments.workers = 1 if arguments.cpu else min(8, num_cores // cores_per_worker)
    return arguments


def _run_part(part: Part, environment: dict[str, str], results: Results) -> None:
    print(f"\n== {part.name}", flush=True)
    results.update(part.name, status="running")
    start = time.monotonic()
    ending: dict[str, object] = {"status": "interrupted", "exit_code": None}
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        try:
            exit_code = part.run(environment, log)
            ending = {"status": status_of(exit_code), "exit_code": exit_code}
        finally:
            seconds = round(time.monotonic() - start, 1)
            results.update(part.name, seconds=seconds, **ending, **read_log(log))


def run_parts(parts: list[Part], environment: dict[str, str], results: Results) -> bool:
    """Run all `parts`, unless interrupted, and print a summary. Return whether all passed."""
    with suppress(KeyboardInterrupt):
        for part in parts:
            _run_part(part, environment, results)
    print(f"\n== Summary\n{results.summary()}", flush=True)
    return results.all_passed


def main() -> int:
    arguments = _parse_arguments()
    if arguments.fetch:
        print(f"{arguments.wheels} holds {wheels.fetch(arguments.wheels) / 2**20:.1f} MiB")
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # end as on Ctrl-C
    if arguments.emulated:
        parts = [emulated_part(arguments.workers, arguments.limit)]
    else:
        parts = select_parts(arguments.parts, arguments.cpu, arguments.workers, arguments.limit)
    hides_gpu = arguments.cpu or arguments.emulated
    results = Results(arguments.results, [part.name for part in parts], hides_gpu)
    with tempfile.TemporaryDirectory() as packages:
        wheels.install_missing(arguments.wheels, Path(packages))
        environment = prepare_environment(Path(packages), hides_gpu)
        results.describe(machine := describe_machine(environment))
        if not (hides_gpu or machine["card"]):
            sys.exit("No GPU. Without one, run ci/gpu.sh --emulated or ci/gpu.sh --cpu")
        return 0 if run_parts(parts, environment, results) else 1


if __name__ == "__main__":
    sys.exit(main())
