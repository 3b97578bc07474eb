"""NIXL listens on every interface, so the tests that use it run in a namespace that has only loopback."""

import os
from pathlib import Path

from tests.support.isolation import run_tests_isolated

FOLDER = Path(__file__).parent


def test_transfers_with_real_nixl(request, tmp_path):
    files = sorted(FOLDER.glob("inside_*.py"))
    environment = os.environ | {"NIXL_TELEMETRY_ENABLE": "n"}
    run_tests_isolated(files, environment, request.config.rootpath, tmp_path)
