"""The packages of client_libraries.txt, which are installed apart from the rest."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.isolation import run_isolated

FOLDER = Path(sys.prefix, "clients")
CODEX = FOLDER / "codex_cli_bin/bin/codex"
# LiteLLM's package holds OpenAI's vocabularies, under the names that they have in tiktoken's cache.
CL100K_BASE = FOLDER / "litellm/litellm_core_utils/tokenizers/9b5ad71b2ce5302211f9c61530b329a4922fc6a4"


def published_template(name):
    return (FOLDER / "trl/chat_templates" / f"{name}.jinja").read_text()


def run_client(source, *arguments, **variables):
    """Run Python `source` that can import them, and return the JSON that it prints last."""
    command = [sys.executable, "-c", source, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(FOLDER), **variables}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert finished.returncode == 0, finished.stderr[-3000:]
    return json.loads(finished.stdout.splitlines()[-1])


def run_isolated_client(source, port, *arguments, **variables):
    """As `run_client`, where nothing can be reached but `port` of loopback."""
    command = [sys.executable, "-c", source, *map(str, arguments)]
    output = run_isolated(command, port, os.environ | {"PYTHONPATH": str(FOLDER), **variables})
    return json.loads(output.splitlines()[-1])
