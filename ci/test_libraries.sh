#!/usr/bin/env bash
# Installs the tests' format libraries, clients, Dynamo, LMCache and llama.cpp into folders of their own, in the
# given virtual environment.
set -euo pipefail
venv=$1
"$(dirname "$0")/llama_cpp.sh" "$venv"
lists=$(dirname "$0")/../tests/support
install=("$venv/bin/pip" install --quiet --no-compile --no-deps --upgrade)
grep -v auto-gptq "$lists/format_libraries.txt" | "${install[@]}" --target "$venv/formats" --requirement /dev/stdin
# auto-gptq has no wheel for Python 3.12, and only its Python code is used.
"${install[@]}" --target "$venv/formats" --python-version 3.11 --only-binary=:all: \
    "$(grep auto-gptq "$lists/format_libraries.txt")"
"${install[@]}" --target "$venv/clients" --requirement "$lists/client_libraries.txt"
"${install[@]}" --target "$venv/lmcache" --requirement "$lists/lmcache_libraries.txt"
"${install[@]}" --target "$venv/fleet" --requirement "$lists/fleet_libraries.txt"
# Every Python of the environment can import these.
site=$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')
echo ../../../fleet >"$site/fleet.pth"
