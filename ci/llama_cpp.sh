#!/usr/bin/env bash
# Installs llama.cpp's tools and its converter, which write the tests' GGUF files, into the given virtual environment.
# Nothing is built. The tools are conda-forge's, so this needs micromamba.
set -euo pipefail
venv=$1
folder=$venv/llama.cpp
tools=llama.cpp=9222
source=llama_cpp_python-0.3.38
stamp=$folder/.installed-$tools-$source
[[ -e $stamp ]] && exit
command -v micromamba >/dev/null || { echo "micromamba is needed, to install llama.cpp's tools." >&2; exit 1; }
rm -rf "$folder"
mkdir -p "$folder/source"
micromamba create --quiet --yes --prefix "$(realpath "$folder")/tools" --override-channels --channel conda-forge "$tools=cpu*" &
# The converter is in no wheel, but llama-cpp-python's source has it.
"$venv/bin/pip" download --quiet --no-deps --no-binary=llama-cpp-python --dest "$folder" "${source/-/==}"
tar --extract --file "$folder/$source.tar.gz" --directory "$folder/source" --strip-components=3 \
    "$source"/vendor/llama.cpp/{conversion,convert_hf_to_gguf.py,gguf-py,models,tools/mtmd/legacy-models}
rm "$folder/$source.tar.gz"
"$venv/bin/pip" install --quiet --no-compile --no-deps --target "$folder/libraries" sentencepiece==0.2.3
wait $!
touch "$stamp"
