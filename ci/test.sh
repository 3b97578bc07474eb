#!/usr/bin/env bash
# Installs what is needed, lints, and runs every test. Arguments go to pytest.
# A first argument of --quick leaves out the tests that start a server, need real weights or run GPU kernels.
set -euo pipefail
cd "$(dirname "$0")/.."
# Without cached bytecode, every server and engine process compiles torch and transformers anew.
unset PYTHONDONTWRITEBYTECODE
ci/lint.sh
if [[ ${1:-} == --all ]]; then shift; fi  # all is the default
# Two workers of one thread each: tiny models gain nothing from a second thread.
OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder "$@"
