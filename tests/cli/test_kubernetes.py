"""The sample manifest's command, probes and times fit the product."""

import os
import subprocess
from importlib import metadata

import httpx
import yaml

from despina.cli.supervision import LAST_WORDS_SECONDS
from despina.gateway.watchdog import _ANSWER_SECONDS
from tests.support.media import ROOT
from tests.support.server import DESPINA, TIMEOUT, free_ports, wait_for

DEPLOYMENT, SERVICE = yaml.safe_load_all((ROOT / "samples/kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
FLAGS = dict(word.split("=") for word in CONTAINER["args"][3:])
PROBES = {kind: CONTAINER[f"{kind}Probe"] for kind in ("startup", "liveness", "readiness")}
ANNOTATIONS = POD["metadata"]["annotations"]


def test_its_ports_and_times_agree():
    (port,) = CONTAINER["ports"]
    assert FLAGS["--host"] == "0.0.0.0"
    assert FLAGS["--port"] == ANNOTATIONS["prometheus.io/port"] == str(port["containerPort"])
    assert SERVICE["spec"]["ports"][0]["targetPort"] == port["name"]
    assert SERVICE["spec"]["selector"] == POD["metadata"]["labels"]
    assert CONTAINER["image"] == f"despina:{metadata.version('despina')}"
    for probe in PROBES.values():
        assert probe["httpGet"]["port"] == port["name"]
    assert PROBES["liveness"]["timeoutSeconds"] > _ANSWER_SECONDS  # or a slow model would be killed
    _, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    drain_seconds = int(pause) + int(FLAGS["--shutdown-timeout"]) + LAST_WORDS_SECONDS
    assert POD["spec"]["terminationGracePeriodSeconds"] > drain_seconds
    mounts = {mount["mountPath"]: mount["name"] for mount in CONTAINER["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in POD["spec"]["volumes"]}
    assert volumes[mounts["/dev/shm"]]["emptyDir"]["medium"] == "Memory"


def test_while_its_model_loads_it_is_live_and_scraped_but_not_ready(tmp_path):
    (tmp_path / "backends/python").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    endless_load = tmp_path / "bin/tritonserver"
    endless_load.write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/flags\nexec sleep 1000\n')
    endless_load.chmod(0o755)
    values = {"DESPINA_API_KEY": "sesame", "XDG_CACHE_HOME": str(tmp_path)}
    environment = os.environ | {variable["name"]: values[variable["name"]] for variable in CONTAINER["env"]}
    environment["PATH"] = f"{endless_load.parent}:{os.environ['PATH']}"
    (port,) = free_ports(1)
    program, *words = CONTAINER["args"]
    assert program == "despina"
    command = [DESPINA, *words, "--host=127.0.0.1", f"--port={port}"]
    with (
        subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT) as kubelet,
    ):
        try:
            assert str(port) in server.stderr.readline()
            statuses = {kind: kubelet.get(PROBES[kind]["httpGet"]["path"]).status_code for kind in PROBES}
            assert statuses == {"startup": 503, "liveness": 200, "readiness": 503}
            assert kubelet.get(ANNOTATIONS["prometheus.io/path"]).status_code == 200
            assert kubelet.get("/v1/models").status_code == 401
            wait_for((tmp_path / "flags").exists)
            server.terminate()
            assert server.wait(TIMEOUT) == 0
        finally:
            server.kill()
    triton_flags = dict(word.partition("=")[::2] for word in (tmp_path / "flags").read_text().split())
    assert triton_flags.keys().isdisjoint(FLAGS)  # a flag that Despina does not know would go to Triton
    assert triton_flags["--exit-timeout-secs"] == FLAGS["--shutdown-timeout"]
