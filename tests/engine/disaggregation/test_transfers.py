"""NIXL listens on every interface, so the tests that use it run in a namespace that has only loopback."""

import os
import sys
from contextlib import closing
from pathlib import Path
from subprocess import PIPE, STDOUT

from tests.support.isolation import Namespace

FOLDER = Path(__file__).parent


def test_transfers_with_real_nixl(request, tmp_path):
    files = sorted(FOLDER.glob("inside_*.py"))
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path}/inside",
    ]
    environment = os.environ | {"NIXL_TELEMETRY_ENABLE": "n", "HF_HUB_OFFLINE": "1"}
    with closing(Namespace()) as namespace:
        process = namespace.start(
            [*command, *files], cwd=request.config.rootpath, env=environment, stdout=PIPE, stderr=STDOUT
        )
        output, _ = process.communicate()
    assert process.returncode == 0, output.decode(errors="replace")[-20_000:]
