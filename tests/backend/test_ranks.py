"""Tensor parallelism on Gloo, through the real server. tests/engine/parallel has the families and formats."""

import json
import shutil
import subprocess
import sys

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from despina.wire_parameters import CONTROL_PARAMETER
from tests.support.adapters import adapted_oracle
from tests.support.cases import CASES, TEXT_CASES
from tests.support.harness import SMALL
from tests.support.oracle import Oracle
from tests.support.server import add_model, free_ports, is_gone, running, text_of, wait_for
from tests.support.sweep_models import save_tiny_model

TWO_RANKS = SMALL | {"tensor_parallel_size": 2, "max_num_batched_tokens": 29}
LONG = {"max_tokens": 900, "n": 128, "ignore_eos": True}


def ranks_under(process_id):
    return running("despina.engine.rank", psutil.Process(process_id).children(recursive=True))


def control(server, model, kind, body):
    message = json.dumps({"kind": kind, "body": body})
    return json.loads(text_of(server.ask(model, parameters={CONTROL_PARAMETER: message}, text_input="")))


def load_adapter(server, model, name, path):
    body = {"ticket": "ticket", "name": name, "path": path}
    (answer,) = control(server, model, "prepare_adapter", body | {"may_replace": True})
    control(server, model, "commit_adapter", body | {"digest": answer["result"]})


@pytest.mark.filterwarnings("ignore:::peft")
def test_a_rank_that_is_killed_or_hangs_fails_open_requests_and_restarts(server, tiny, oracle, tmp_path):
    """Its adapters come back too: a stored one, and one that was loaded meanwhile, whose files are gone."""
    adapted = {
        name: adapted_oracle(tiny("llama"), tmp_path / name, seed)
        for seed, name in enumerate(["doll", "own"])
    }
    settings = TWO_RANKS | {"model": tiny("llama"), "max_step_seconds": 3, "runtime_lora_dir": tmp_path}
    add_model(server.repository, "frail", settings)
    (server.repository / "frail/1/multi_lora.json").write_text(json.dumps({"own": str(tmp_path / "own")}))
    server.client.load_model("frail")
    load_adapter(server, "frail", "doll", "doll")
    shutil.rmtree(tmp_path / "doll")
    for fail, cause in [("kill", "rank 1 was killed|by peer"), ("suspend", "a step took over 3 s")]:
        (rank,) = ranks_under(server.process.pid)
        call = server.start("frail", text_input="the", sampling=LONG, stream=True)
        call.next(whole=True)
        getattr(rank, fail)()
        with pytest.raises(InferenceServerException, match=f"^Model is unavailable.*({cause})"):
            call.rest(whole=True)
        server.check("frail", CASES["llama"], oracle("llama"))
        for name, expected in adapted.items():
            server.check("frail", CASES["llama"][:1], expected, lora_name=name)
        assert is_gone(rank)
    server.client.unload_model("frail")
    wait_for(lambda: not ranks_under(server.process.pid), 30)


def test_a_rank_from_torchrun_joins_serves_and_ends_with_the_model(server, tmp_path):
    """The model runs in transformers' code."""
    save_tiny_model("olmo2", tmp_path)
    port, own_port = free_ports(2)
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=1",
        f"--master-port={own_port}",
    ]
    command += ["--master-addr=127.0.0.1", "-m", "despina.engine.rank", f"127.0.0.1:{port}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as torchrun:
        try:
            with server.serving("apart", tmp_path, TWO_RANKS | {"nnodes": 2, "master_port": port}):
                assert not ranks_under(server.process.pid) and ranks_under(torchrun.pid)
                server.check("apart", TEXT_CASES, Oracle(tmp_path))
            torchrun.wait(30)
        finally:
            torchrun.terminate()
