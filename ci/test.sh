#!/usr/bin/env bash
# Installs what is needed, lints, and runs every test. Arguments go to pytest.
# A first argument of --quick leaves out the tests that start a server, load many or real models, or run GPU kernels.
set -euo pipefail
cd "$(dirname "$0")/.."
# Without cached bytecode, every server and engine process compiles torch and transformers anew.
unset PYTHONDONTWRITEBYTECODE
ci/setup.sh dev
# The tests of transcription make their speech with espeak-ng. FFmpeg and Poppler are the oracles for video and PDFs.
# samples/dynamo.sh needs iproute2.
packages=(espeak-ng ffmpeg fonts-liberation fonts-wqy-microhei iproute2 poppler-data poppler-utils)
install_packages() {
    if [[ ${1:-} == --quick ]]; then return; fi
    if dpkg --status "${packages[@]}" &>/dev/null; then return; fi
    as_root=$([[ $EUID == 0 ]] || echo sudo)
    $as_root apt-get update --quiet=2
    $as_root apt-get install --quiet=2 --yes --no-install-recommends "${packages[@]}"
}
# Compile the kernels and the bytecode on the core that the lint leaves free, or else both workers would.
.venv/bin/python -c 'import despina.engine.ops.cpu.native, tests.support.checkpoints' &
compiling=$!
install_packages "$@" &
installing=$!
ci/lint.sh
wait $installing
wait $compiling
# Two workers of one thread each: tiny models gain nothing from a second thread.
OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses=2 --dist=loadgroup --no-loadscope-reorder --durations=20 "$@"
