#!/usr/bin/env bash
# Sets up .venv, starts Triton on model_repository/, streams an answer about a photo, and stops Triton.
set -euo pipefail
cd "$(dirname "$0")/.."
ci/setup.sh

# Free ports, so that a server which is already running does not matter.
port=$(.venv/bin/python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
.venv/bin/despina serve --model-repository model_repository --model-control-mode=explicit --load-model=smolvlm \
    --grpc-port="$port" --allow-http=false --allow-metrics=false --log-info=false --log-warning=false &
server=$!
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT

echo "Starting Triton. Without a GPU it reports CUDA errors, which do no harm." >&2
until (: </dev/tcp/127.0.0.1/"$port") 2>/dev/null; do
    kill -0 "$server" 2>/dev/null || { echo "Triton did not start." >&2; exit 1; }
    sleep 0.5
done
question=${1:-Describe this photo in one sentence.}
printf '\n> %s\n' "$question"
.venv/bin/despina ask --url "127.0.0.1:$port" --image samples/media/cat.jpg "$question"
echo
