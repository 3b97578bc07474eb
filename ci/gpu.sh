#!/usr/bin/env bash
# Checks and times the GPU path from the source tree. Needs no network, weights or Triton server.
#
#   ci/gpu.sh [PART...]         all parts by default; each ends within 8 minutes
#       tests:   kernels graphs parity
#       targets: limits llama paligemma pixtral fuyu mllama, or speed for all six
#   ci/gpu.sh --cpu [PART...]   a tiny form, on interpreted kernels, with no GPU
#   ci/gpu.sh --fetch           with a network: put the small dependencies that GPU images often lack
#                               into .whl/, to be taken along
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ -z ${PYTHON:-} ]]; then
    PYTHON=$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)
fi
small=(av cachetools llguidance msgspec num2words psutil soxr)

if [[ ${1:-} == --fetch ]]; then
    for version in 3.11 3.12; do
        "$PYTHON" -m pip download --quiet --no-deps --only-binary=:all: --python-version $version \
            --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 --dest .whl \
            --constraint constraints.txt "${small[@]}"
    done
    exit
fi

packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT
ln -s "$PWD/src" "$packages/despina"
export PYTHONPATH=$packages${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
for name in "${small[@]}"; do
    "$PYTHON" -c "import $name" 2>/dev/null ||
        "$PYTHON" -m pip install --quiet --no-index --no-deps --find-links .whl --target "$packages" "$name" ||
        { echo "$name is missing: run ci/gpu.sh --fetch where there is a network, and bring .whl/" >&2; exit 1; }
done

select=() speed=()
if [[ ${1:-} == --cpu ]]; then
    shift
    export CUDA_VISIBLE_DEVICES=
    select=(-k "(kernels_agree and plain) or (slots and graphs) or (16_bit and mllama)")
    speed=(--tiny)
else
    "$PYTHON" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("No GPU. The tiny form is ci/gpu.sh --cpu")'
fi

status=0
run() { timeout 470 "$PYTHON" "$@" || status=1; }
run_tests() { run -m pytest -q -p no:cacheprovider -m device "${select[@]}" "$@"; }

tests=() targets=()
for part in ${@:-kernels graphs parity speed}; do
    case $part in
        kernels) tests+=("tests/engine/ops/test_ops.py tests/engine/runner/test_sampler.py") ;;
        graphs) tests+=("$(echo tests/engine/runner/test_{graphs,memory,adapters,encoder_cache}.py)") ;;
        parity) tests+=("$(echo tests/engine/models/test_{parity,idefics3,qwen_vl}.py)") ;;
        limits | llama | paligemma | pixtral | fuyu | mllama) targets+=("$part") ;;
        speed) targets+=(limits llama paligemma pixtral fuyu mllama) ;;
        *) echo "Unknown part: $part" >&2; exit 2 ;;
    esac
done
if ((${#speed[@]})); then # the tiny form needs no fresh process for each part
    tests=(${tests:+"${tests[*]}"}) targets=(${targets:+"${targets[*]}"})
fi
for files in "${tests[@]}"; do run_tests $files; done
for parts in "${targets[@]}"; do run -m benchmarks.gpu $parts "${speed[@]}"; done
exit $status
