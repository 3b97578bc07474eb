#!/usr/bin/env bash
# Checks and times the GPU path from the source tree. Needs no network, weights or Triton server.
#
#   ci/gpu.sh [PART...]         all parts by default, the most telling first; writes gpu-results.json
#   ci/gpu.sh --emulated        with no GPU: the compiled kernels and whole loads, on an emulated one
#   ci/gpu.sh --cpu [PART...]   a tiny form, with no GPU
#   ci/gpu.sh --fetch           with a network: put the small dependencies that GPU images often lack
#                               into .whl/, to be taken along
#   ci/gpu.sh --help            the parts and the other flags
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ -z ${PYTHON:-} ]]; then
    PYTHON=$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)
fi
ulimit -c 0  # a part that is aborted would write a core file of many gigabytes
exec "$PYTHON" -m ci.gpu_check "$@"
