"""The commands of the manifest for Dynamo's operator run, and answer the operator's probes."""

import tomllib
from importlib import metadata

import yaml

from tests.support.fleet import Fleet, download
from tests.support.media import ROOT
from tests.support.real_models import SMOLLM2

MANIFEST = yaml.safe_load((ROOT / "samples/kubernetes_dynamo.yaml").read_text())
COMPONENTS = {component["type"]: component for component in MANIFEST["spec"]["components"]}
# What the operator gives to a worker.
WORKER_VARIABLES = {
    "DYN_HEALTH_CHECK_ENABLED": "false",
    "DYN_NAMESPACE_WORKER_SUFFIX": "1a2b3c4d",
    "DYN_SYSTEM_PORT": "9090",
    "DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS": '["generate"]',
}


def container_of(kind):
    (container,) = COMPONENTS[kind]["podTemplate"]["spec"]["containers"]
    return container


def test_its_versions_and_times_agree():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    constraints = (ROOT / "constraints.txt").read_text().splitlines()
    version = metadata.version("ai-dynamo")
    assert f"ai-dynamo-runtime=={version}" in extras["dynamo"]
    assert f"ai-dynamo=={version}" in constraints
    for kind, component in COMPONENTS.items():
        assert component["runtimeVersionOverride"] == version
        assert container_of(kind)["image"] == f"despina:{metadata.version('despina')}"
    flags = dict(word.split("=") for word in container_of("worker")["args"][1:])
    pod = COMPONENTS["worker"]["podTemplate"]["spec"]
    assert pod["terminationGracePeriodSeconds"] > int(flags["--shutdown-timeout"])


def test_its_commands_serve_and_answer_the_probes(tmp_path):
    download(SMOLLM2)
    _, *worker_flags = container_of("worker")["args"]
    front_end_flags = [*container_of("frontend")["args"], "--namespace-prefix=default-despina"]
    with Fleet(tmp_path, front_end_flags, DYN_NAMESPACE="default-despina") as fleet:
        fleet.start_worker(SMOLLM2, *worker_flags, **WORKER_VARIABLES)
        fleet.wait_for(fleet.front_end.models)
        probes = fleet.client(9090)
        fleet.wait_for(lambda: probes.get("/health").is_success)
        assert probes.get("/live").is_success
        body = {"model": SMOLLM2, "prompt": "The capital of France is", "temperature": 0, "max_tokens": 4}
        # The front end hears of the model before it hears of the endpoint.
        fleet.wait_for(lambda: fleet.front_end.http.post("/v1/completions", json=body).is_success)
        assert "Paris" in fleet.front_end.post("/v1/completions", **body)["choices"][0]["text"]
