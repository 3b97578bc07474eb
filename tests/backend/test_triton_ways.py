"""Triton's own features, on a plain tritonserver that got the backend from `despina install-backend`."""

import shutil
import subprocess

import pytest

from despina.cli.triton_install import find_triton
from tests.support.harness import SMALL
from tests.support.perf_analyzer import perf_analyzer
from tests.support.server import DESPINA, Server, add_model, text_of

OWN_ENTRIES = """
instance_group [{ count: 1, kind: KIND_MODEL }]
max_batch_size: 0
model_transaction_policy { decoupled: true }
input [{ name: "text_input", data_type: TYPE_STRING, dims: [1] }]
output [{ name: "text_output", data_type: TYPE_STRING, dims: [1] }]
parameters { key: "owner" value: { string_value: "me" } }
"""
# A user's streaming model, which passes on each delta in capitals.
SHOUTER = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender, inputs = request.get_response_sender(), request.inputs()
            inputs.append(pb_utils.Tensor("stream", np.array([True])))
            call = pb_utils.InferenceRequest(
                model_name="writer", inputs=inputs, requested_output_names=["text_output"]
            )
            for response in call.exec(decoupled=True):
                for tensor in response.output_tensors():
                    loud = np.array([tensor.as_numpy()[0].upper()], object)
                    sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("text_output", loud)]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    install, backends, models = find_triton(), *map(tmp_path_factory.mktemp, ("backends", "models"))
    shutil.copytree(install.backends / "python", backends / "python")
    if install.stub:
        shutil.copy(install.stub, backends / "python")
    subprocess.run([DESPINA, "install-backend", "--name=chosen", "--backend-directory", backends], check=True)

    add_model(models, "writer", {"model": "weights", **SMALL}, "chosen", OWN_ENTRIES)
    shutil.copytree(tiny("llama"), models / "writer/1/weights")
    add_model(models, "shouter", {}, "python", OWN_ENTRIES, SHOUTER)
    flags = [f"--{name}-address=127.0.0.1" for name in ("http", "grpc", "metrics")]
    flags.append(f"--backend-directory={backends}")
    with Server(models, *flags, command=[install.binary], env=install.environment()) as server:
        yield server


def test_a_users_own_entries_stay_and_the_rest_is_added(plain):
    config = plain.client.get_model_config("writer").config
    inputs, outputs = ({tensor.name: tensor for tensor in side} for side in (config.input, config.output))
    assert not inputs["text_input"].optional and inputs["stream"].optional
    assert (outputs["text_output"].dims, outputs["finish_reason"].dims) == ([1], [-1])
    assert config.parameters["owner"].string_value == "me"


def test_a_users_model_streams_from_ours_through_bls(plain):
    expected = text_of(plain.ask("writer", text_input="the", stream=True))
    found = text_of(filter(None, plain.ask("shouter", text_input="the")))
    assert found.encode() == expected.encode().upper() != expected.encode()


def test_perf_analyzer_streams_text(plain, tmp_path):
    flags = ["-u", plain.grpc_url, "-i", "grpc", "--async", "--streaming"]
    assert all(perf_analyzer("text", ["-m", "writer", *flags], tmp_path))
