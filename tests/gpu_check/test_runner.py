"""The runner of ci/gpu.sh, on small parts that fail in every way."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from ci.gpu_check.__main__ import run_parts
from ci.gpu_check.environment import ROOT, prepare_environment
from ci.gpu_check.parts import NAMES, Part, pytest_part, select_parts
from ci.gpu_check.results import Results, read_log

PRELUDE = (
    "import os, subprocess, sys, time\nfrom benchmarks.gpu.report import Report\nreport = Report('', False)\n"
)


def part(name, program, limit_seconds=60):
    return Part(name, [sys.executable, "-c", PRELUDE + program], limit_seconds)


def run(parts, folder):
    results = Results(folder / "results.json", [one.name for one in parts], is_tiny=False)
    passed = run_parts(parts, dict(os.environ), results)
    return passed, json.loads((folder / "results.json").read_text())["parts"]


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_no_failure_ends_the_rest_or_loses_a_figure(tmp_path, capfd):
    raises = (
        "with report.attempt('row'): 1 / 0\nreport.figure('b', 61, 'ms', at_most=60)\nexit(report.has_failed)"
    )
    hangs = f"open('{tmp_path}/pid', 'w').write(str(subprocess.Popen(['sleep', '100']).pid)); time.sleep(100)"
    passed, parts = run(
        [
            part("raises", raises),
            part("crashes", "report.figure('c', 1.5, 'x'); os.abort()"),
            part("hangs", hangs, limit_seconds=3),
            part("passes", "report.figure('a', 81.234, '%', at_least=80)"),
        ],
        tmp_path,
    )
    assert not passed
    assert [one["status"] for one in parts.values()] == ["failed", "crashed", "timed out", "passed"]
    assert parts["raises"]["failures"] == [{"name": "row", "error": "ZeroDivisionError: division by zero"}]
    assert [figure for one in parts.values() for figure in one["figures"]] == [
        {"name": "b", "value": 61, "unit": "ms", "target": {"at_most": 60}, "met": False},
        {"name": "c", "value": 1.5, "unit": "x", "target": None, "met": None},
        {"name": "a", "value": 81.23, "unit": "%", "target": {"at_least": 80}, "met": True},
    ]
    assert 3 <= parts["hangs"]["seconds"] < 30
    wait_for(lambda: has_ended(int((tmp_path / "pid").read_text())))
    assert capfd.readouterr().err.count("Fatal Python error: Aborted") == 2  # the hang's stack too


def test_a_crashed_part_leaves_no_process_to_hold_the_gpu(tmp_path):
    starts_child = f"open('{tmp_path}/pid', 'w').write(str(subprocess.Popen(['sleep', '100']).pid))"
    run([part("crashes", f"{starts_child}; os.abort()")], tmp_path)
    wait_for(lambda: has_ended(int((tmp_path / "pid").read_text())))


def test_a_missed_target_and_a_failed_peer_still_pass(tmp_path):
    program = (
        "with report.attempt_peer('peer'): 1 / 0\nreport.figure('a', 1, '%', 80)\nexit(report.has_failed)"
    )
    passed, parts = run([part("slow", program)], tmp_path)
    assert passed and parts["slow"]["figures"][0]["met"] is False
    assert [peer["name"] for peer in parts["slow"]["peer_failures"]] == ["peer"]


def test_an_interrupted_run_leaves_its_figures_and_no_process(tmp_path):
    path = tmp_path / "results.json"
    started = tmp_path / "started"
    sleeper = part(
        "first", f"report.figure('pid', 1, str(os.getpid())); open('{started}', 'w'); time.sleep(100)"
    )
    program = (
        "import os, pathlib, signal; from ci.gpu_check.__main__ import *\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"results = Results(pathlib.Path('{path}'), ['first', 'second'], False)\n"
        f"exit(not run_parts([{sleeper}, {part('second', '')}], dict(os.environ), results))"
    )
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT) as runner:
        try:
            wait_for(started.exists)
            assert json.loads(path.read_text())["parts"]["first"]["status"] == "running"
        finally:
            runner.send_signal(signal.SIGINT)
    parts = json.loads(path.read_text())["parts"]
    assert runner.returncode != 0
    assert (parts["first"]["status"], parts["second"]["status"]) == ("interrupted", "not run")
    (figure,) = parts["first"]["figures"]
    wait_for(lambda: has_ended(int(figure["unit"])))


def test_a_killed_run_leaves_no_process(tmp_path):
    pid_file = tmp_path / "pid"
    sleeper = part("first", f"print(os.getpid(), file=open('{pid_file}', 'w'), flush=True); time.sleep(100)")
    program = (
        "import os, pathlib; from ci.gpu_check.__main__ import *\n"
        f"results = Results(pathlib.Path('{tmp_path}/results.json'), ['first'], False)\n"
        f"run_parts([{sleeper}], dict(os.environ), results)"
    )
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT) as runner:
        try:
            process_id = int(wait_for(lambda: pid_file.exists() and pid_file.read_text()))
        finally:
            runner.kill()
    wait_for(lambda: has_ended(process_id))
    assert json.loads((tmp_path / "results.json").read_text())["parts"]["first"]["status"] == "running"


@pytest.mark.parametrize("num_workers", [1, 2])
def test_failed_tests_are_named_once(num_workers, tmp_path):
    (tmp_path / "test_broken.py").write_text("import not_installed")
    (tmp_path / "test_some.py").write_text(
        "import pytest\ndef test_good(): pass\ndef test_bad(): assert 1 == 2\ndef test_out(): pytest.skip()"
    )
    passed, parts = run(
        [pytest_part("tests", [str(tmp_path), f"--rootdir={tmp_path}"], num_workers, 60)], tmp_path
    )
    assert not passed and parts["tests"]["tests"] == {"passed": 1, "failed": 1, "skipped": 1}
    broken, bad = parts["tests"]["failures"]
    assert broken["name"] == "test_broken.py" and "not_installed" in broken["error"]
    assert bad == {"name": "test_some.py::test_bad", "error": "assert 1 == 2"}


def test_a_line_that_a_crash_cut_short_is_left_out(tmp_path):
    (tmp_path / "log").write_text('{"$report_type": "figures", "name": "a"}\n{"$report_type": "fig')
    assert read_log(tmp_path / "log")["figures"] == [{"name": "a"}]


def test_parts_run_in_the_order_given_and_once():
    def names(*given):
        return [one.name for one in select_parts(list(given), False, 1, None)]

    assert names() == list(NAMES)
    assert names("llama", "kernels", "speed")[:3] == ["llama", "kernels", "attention"]
    assert names("llama", "speed").count("llama") == 1


def test_the_source_tree_wins_over_installed_packages_of_its_names(tmp_path, monkeypatch):
    for name in ("benchmarks", "tests", "despina"):
        (tmp_path / "site" / name).mkdir(parents=True)
        (tmp_path / "site" / name / "__init__.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    program = "import benchmarks.gpu.report, despina.errors, tests.support.replays"
    subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=prepare_environment(tmp_path, True), check=True
    )
