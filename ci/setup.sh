#!/usr/bin/env bash
# Makes .venv, with Despina and the given extras (default: server,audio). Quick when nothing has changed.
set -euo pipefail
cd "$(dirname "$0")/.."
extras=${1:-server,audio}
checksum=$({ pwd; cat pyproject.toml constraints.txt tests/support/*.txt ci/llama_cpp.sh; } | cksum | cut -d' ' -f1)
stamp=.venv/.installed-$extras-$checksum
[[ -e $stamp || -e .venv/.installed-dev-$checksum ]] && exit  # dev has all the other extras

if [[ ! -x .venv/bin/pip ]]; then
    for python in ${PYTHON:-python3 python3.12 python3.11} ""; do
        [[ $python ]] || { echo "Python 3.11 or 3.12 is needed; set PYTHON to name one." >&2; exit 1; }
        "$python" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null && break
    done
    "$python" -m venv .venv
fi

# pip uses one core, so two of them run side by side.
if [[ $extras == dev ]]; then ci/test_libraries.sh .venv; fi &
# Python compiles what it imports. Compiling all of torch beforehand takes longer.
.venv/bin/pip install --no-compile --constraint constraints.txt --editable ".[$extras]"
wait $!
# pyproject.toml says why the extra cannot name it.
if [[ ,$extras, == *,dynamo,* ]]; then
    .venv/bin/pip install --no-compile --constraint constraints.txt --no-deps ai-dynamo
fi
touch "$stamp"
