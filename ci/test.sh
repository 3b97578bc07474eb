#!/usr/bin/env bash
# Installs what is needed, lints, and runs every test. Arguments go to pytest.
# A first argument of --quick leaves out the tests that start a server, load many or real models, or run GPU kernels.
set -euo pipefail
cd "$(dirname "$0")/.."
# Without cached bytecode, every server and engine process compiles torch and transformers anew.
unset PYTHONDONTWRITEBYTECODE
ci/setup.sh dev
# Compile the kernels and the bytecode on the core that the lint leaves free, or else both workers would.
.venv/bin/python -c 'import despina.engine.ops.cpu.native, tests.support.checkpoints' &
ci/lint.sh
# The tests of transcription need speech in several languages.
if [[ ${1:-} != --quick ]] && ! command -v espeak-ng >/dev/null; then
    as_root=$([[ $EUID == 0 ]] || echo sudo)
    $as_root apt-get update --quiet=2
    $as_root apt-get install --quiet=2 --yes --no-install-recommends espeak-ng
fi
wait $!
if [[ ${1:-} == --all ]]; then shift; fi  # all is the default
# Two workers of one thread each: tiny models gain nothing from a second thread.
OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder "$@"
