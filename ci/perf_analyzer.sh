#!/usr/bin/env bash
# Runs perf_analyzer, fetched into .venv on first use. Arguments go to it.
# Its own wheel needs glibc 2.38. The copy in tritonclient 2.51 runs wherever the `server` extra does.
set -euo pipefail
venv=$(cd "$(dirname "$0")/../.venv" && pwd)
home=$venv/perf_analyzer
if [[ ! -e $home/lib/libcudart.so.12 ]]; then
    "$venv/bin/pip" install --quiet --no-deps --upgrade --target "$home" tritonclient==2.51.0
    mkdir -p "$home/lib"
    ln -sf "$venv"/lib/python*/site-packages/nvidia_pytriton.libs/libb64-* "$home/lib/libb64.so.0d"
    ln -sf "$venv"/lib/python*/site-packages/nvidia_pytriton.libs/libcudart-* "$home/lib/libcudart.so.12"
fi
LD_LIBRARY_PATH=$home/lib exec "$home/bin/perf_analyzer" "$@"
