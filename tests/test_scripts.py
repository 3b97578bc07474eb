import os
import re
import subprocess
import sys

from tests.support.media import ROOT


def run(*command):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("DESPINA_OPS", "PYTEST_ADDOPTS")
    } | {"PYTHON": sys.executable}
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_the_gpu_script_in_its_tiny_form():
    printed = run("ci/gpu.sh", "--cpu")
    assert "7 passed" in printed
    assert re.search(r"decode, 4 x 32 tokens: [\d,.]+ tok/s\nprefill, 64 tokens: [\d,]+ tok/s", printed)


def test_the_readmes_first_command():
    assert "cat" in run("samples/demo.sh").partition("\n> ")[2].lower()
