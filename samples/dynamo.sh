#!/usr/bin/env bash
# Sets up .venv, starts Dynamo's front end and two workers, asks them, checks the answers, and stops them.
# Some of Dynamo's sockets listen on every interface, so it all runs in a network that has only loopback.
set -euo pipefail
cd "$(dirname "$0")/.."
model=HuggingFaceTB/SmolLM2-135M-Instruct

if [[ ${1:-} != --inside ]]; then
    ci/setup.sh dynamo
    .venv/bin/hf download --quiet "$model" --include '*.json' --include '*.safetensors' --include '*.txt' >/dev/null
    exec unshare --map-root-user --net samples/dynamo.sh --inside
fi
ip link set lo up

# On one machine, the programs find each other through a folder. On several, they use etcd or Kubernetes.
folder=$(mktemp --directory)
export DYN_DISCOVERY_BACKEND=file DYN_FILE_KV=$folder/discovery DYN_EVENT_PLANE=zmq DYN_TCP_RPC_HOST=127.0.0.1
export TMPDIR=$folder HF_HUB_OFFLINE=1 DO_NOT_TRACK=1

stop() {
    status=$?
    trap '' INT  # a second Ctrl-C would leave the workers behind
    kill $(jobs -p) 2>/dev/null || true
    wait
    # 130 is Ctrl-C.
    ((status == 0 || status == 130)) || tail --lines=20 "$folder"/*.log >&2
    rm -r "$folder"
}
trap stop EXIT

echo "Starting the front end and two workers." >&2
.venv/bin/python -m dynamo.frontend --http-host 127.0.0.1 --http-port 8000 \
    --router-mode kv --router-prefill-load-scale 10 --migration-limit 2 &>"$folder/front-end.log" &
for number in 0 1; do
    # With two GPUs, each worker takes one. Otherwise they share the CPU.
    CUDA_VISIBLE_DEVICES=$([[ -e /dev/nvidia1 ]] && echo $number) \
        .venv/bin/despina dynamo "$model" --served-model-name smollm2 &>"$folder/worker-$number.log" &
done

.venv/bin/python samples/dynamo_client.py --url http://127.0.0.1:8000 --model smollm2 --workers 2 &
client=$!
# The client waits for the workers, so whatever ends before it has failed.
wait -n -p ended
[[ $ended == "$client" ]]
echo "Stopping. Each worker first finishes its open requests." >&2
