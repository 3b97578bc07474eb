"""Triton's own features, on a plain tritonserver that got the backend from `despina install-backend`."""

import shutil
import subprocess

import pytest

from despina.bench.load import run_load
from despina.bench.triton_client import TritonClient
from despina.bench.workload import Workload
from despina.cli.triton_install import find_triton
from tests.support.harness import SMALL
from tests.support.media import SPEECH
from tests.support.perf_analyzer import perf_analyzer
from tests.support.server import DESPINA, Server, add_model, text_of

OWN_ENTRIES = """
instance_group [{ count: 2, kind: KIND_MODEL }]
max_batch_size: 0
model_transaction_policy { decoupled: true }
input [{ name: "text_input", data_type: TYPE_STRING, dims: [1] }]
output [{ name: "text_output", data_type: TYPE_STRING, dims: [1] }]
parameters { key: "owner" value: { string_value: "me" } }
"""
ENSEMBLE = """
platform: "ensemble"
input [{ name: "speech", data_type: TYPE_STRING, dims: [1] }]
output [{ name: "reply", data_type: TYPE_STRING, dims: [-1] }]
ensemble_scheduling { step [
  { model_name: "listener", model_version: -1
    input_map { key: "audio" value: "speech" } output_map { key: "text_output" value: "words" } },
  { model_name: "writer", model_version: -1
    input_map { key: "text_input" value: "words" } output_map { key: "text_output" value: "reply" } }
] }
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
    add_model(models, "listener", {"model": "openai/whisper-tiny", **SMALL}, "chosen")
    add_model(models, "shouter", {}, "python", OWN_ENTRIES.replace("count: 2", "count: 1"), SHOUTER)
    (models / "pipeline/1").mkdir(parents=True)
    (models / "pipeline/config.pbtxt").write_text(ENSEMBLE)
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


def test_two_instances_with_relative_weights_share_the_work_beside_another_model(plain):
    engines = plain.engine_processes()
    before = {engine: engine.cpu_times().user for engine in engines}
    heard = plain.start("listener", audio=[SPEECH])
    sampling = {"max_tokens": 100, "ignore_eos": True, "temperature": 0}
    calls = [plain.start("writer", text_input="the", sampling=sampling) for _ in range(16)]
    assert len({text_of(call.rest()) for call in calls}) == 1
    assert "train to the city" in text_of(heard.rest())
    assert [engine.cpu_times().user - before[engine] > 0.02 for engine in engines] == [True] * 3


def test_an_ensemble_feeds_a_transcript_to_a_language_model(plain):
    words = text_of(plain.ask("listener", audio=[SPEECH]))
    expected = text_of(plain.ask("writer", text_input=words))
    replies = [response["reply"] for response in plain.ask("pipeline", speech=[SPEECH]) if response]
    assert replies == [expected] and len(expected) > len(words) > 0


def test_a_users_model_streams_from_ours_through_bls(plain):
    expected = text_of(plain.ask("writer", text_input="the", stream=True))
    found = text_of(filter(None, plain.ask("shouter", text_input="the")))
    assert found.encode() == expected.encode().upper() != expected.encode()


def test_perf_analyzer_streams_text_and_audio(plain, tmp_path):
    flags = ["-u", plain.grpc_url, "-i", "grpc", "--async", "--streaming"]
    assert all(perf_analyzer("text", ["-m", "writer", *flags], tmp_path))
    for answer in perf_analyzer("audio", ["-m", "listener", *flags], tmp_path):
        assert "train to the city" in answer


def test_the_bench_sends_audio_that_whisper_takes(plain):
    jobs = Workload((0, 0), (6, 6), "audio", audio_seconds=1).jobs(1)
    (trace,) = run_load(TritonClient(plain.grpc_url, "listener"), jobs).traces
    assert (trace.error, sum(trace.counts)) == (None, 6)
