#!/usr/bin/env bash
# Installs what is needed, lints, and runs the tests. Arguments go to pytest.
# A first argument of --all adds the thorough tests, which take about ten minutes more on two cores.
set -euo pipefail
cd "$(dirname "$0")/.."
# Without cached bytecode, every server and engine process compiles torch and transformers anew.
unset PYTHONDONTWRITEBYTECODE
ci/lint.sh
choice=(-m "not thorough")
if [[ ${1:-} == --all ]]; then
    shift
    choice=()
fi
# Two workers of one thread each: tiny models gain nothing from a second thread.
OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder "${choice[@]}" "$@"
