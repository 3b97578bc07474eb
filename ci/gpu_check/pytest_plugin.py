"""Tell the runner of each test as it ends, so that a part which times out still names its failures."""

import os

import pytest

from ci.gpu_check.events import PATH_VARIABLE, emit


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):  # xdist repeats a worker's reports in the main process
        os.environ.pop(PATH_VARIABLE, None)


def _emit_failure(report: pytest.TestReport | pytest.CollectReport) -> None:
    crash = getattr(report.longrepr, "reprcrash", None)
    emit("failure", name=report.nodeid, error=crash.message[:500] if crash else report.longreprtext[-500:])


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        emit("test", outcome=report.outcome)
    if report.failed:
        _emit_failure(report)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _emit_failure(report)
