#!/usr/bin/env bash
# Runs the quick tests on the lowest version of each dependency that pyproject.toml allows.
# It downloads an older torch, several GB, so CI does not run it. Arguments go to pytest, in place of --quick.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-${TMPDIR:-/tmp}/despina-lowest}
[[ -d $venv ]] || python3 -m venv "$venv"
"$venv/bin/pip" install --quiet uv
extras=(--extra={audio,bench,heic,kv-events,mistral,openai,pdf,server,video})
"$venv/bin/uv" pip compile --quiet --python "$venv/bin/python" --resolution lowest-direct "${extras[@]}" \
    pyproject.toml >"$venv/lowest.txt"
"$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --constraint "$venv/lowest.txt" --editable ".[dev]"
ci/test_libraries.sh "$venv"
unset PYTHONDONTWRITEBYTECODE
OMP_NUM_THREADS=1 "$venv/bin/pytest" --numprocesses=2 --dist=loadgroup "${@:---quick}"
