from importlib import metadata

import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig
from tritonclient.utils import InferenceServerException

from despina.backend import gates, schema
from tests.support.cases import CASES, SQUARE
from tests.support.server import MODEL_PY, add_model

NEEDS = [(name, *need) for name, needs in gates.GATES.items() for need in needs.items()]


def pretend(monkeypatch, distribution, version):
    real = metadata.version

    def version_of(name):
        if name == distribution and version is None:
            raise metadata.PackageNotFoundError(name)
        return version if name == distribution else real(name)

    monkeypatch.setattr(metadata, "version", version_of)


@pytest.mark.parametrize(("name", "distribution", "needed"), NEEDS)
def test_each_gate_opens_at_its_version_and_closes_below(monkeypatch, name, distribution, needed):
    for version in (needed, f"{needed}.0a0+nv26", "100.0"):
        pretend(monkeypatch, distribution, version)
        assert name not in gates.closed_gates()
    for version in ("0.1", "unknown", None):
        pretend(monkeypatch, distribution, version)
        assert (
            f"needs {distribution} {needed} or newer, found {version or 'none'}" in gates.closed_gates()[name]
        )


def test_versions_are_compared_as_numbers_and_gates_are_apart(monkeypatch):
    pretend(monkeypatch, "soxr", "0.10")
    assert gates.closed_gates() == {}
    pretend(monkeypatch, "torchvision", "0.9")
    assert gates.closed_gates().keys() == {"image", "video"}


def test_the_declared_tensors_leave_out_a_closed_input_and_say_why(monkeypatch, caplog):
    pretend(monkeypatch, "soxr", None)
    config = text_format.Parse(schema.declared_tensors(), ModelConfig())
    assert {tensor.name for tensor in config.input} == schema.INPUTS.keys() - {"audio"}
    assert "the `audio` input is off" in caplog.text


# The real auto-complete, with no model behind it.
CONFIG_ALONE = """
class TritonPythonModel(TritonPythonModel):
    def initialize(self, args):
        pass
"""
# The user's own entry differs from ours, and must be left alone.
OWN_ENTRY = 'input [{ name: "text_input", data_type: TYPE_STRING, dims: [1] }]'


def source_with_old(distribution, folder):
    record = folder / f"{distribution}-9.5.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 9.5\n")
    return f"import sys\nsys.path.insert(0, {str(folder)!r})\n{MODEL_PY}"


def assert_closed(server, model, distribution, closed, still_open):
    inputs = {tensor.name: tensor for tensor in server.client.get_model_config(model).config.input}
    assert still_open in inputs and not inputs["text_input"].optional
    for name in closed:
        assert name not in inputs
        needed = gates.GATES[name][distribution]
        assert (
            f"the `{name}` input is off: it needs {distribution} {needed} or newer, found 9.5" in server.log
        )
        with pytest.raises(InferenceServerException, match=name):
            server.ask(model, text_input="the", **{name: [SQUARE]})


def test_an_old_pillow_closes_images_and_video(server, tmp_path):
    source = source_with_old("pillow", tmp_path) + CONFIG_ALONE
    with server.serving("old_pillow", "unread", backend="python", source=source, config=OWN_ENTRY) as model:
        assert_closed(server, model, "pillow", closed=["image", "video"], still_open="audio")


def test_text_and_images_are_served_beside_closed_gates(server, tiny, oracle, tmp_path):
    """The checkpoint is in Mistral's format, where no processor's file shows that it takes images."""
    name = "pixtral_mistral"
    source = source_with_old("av", tmp_path)
    with server.serving("old_av", tiny(name), backend="python", source=source, config=OWN_ENTRY) as model:
        assert_closed(server, model, "av", closed=["audio", "video"], still_open="image")
        server.check(model, CASES[name], oracle(name))


def test_the_declared_tensors_are_those_that_auto_complete_adds(server):
    add_model(server.repository, "bare", {}, backend="python", source=MODEL_PY + CONFIG_ALONE)
    server.client.load_model("bare")
    completed = server.client.get_model_config("bare").config
    server.client.unload_model("bare")
    declared = text_format.Parse(schema.declared_tensors(), ModelConfig())
    assert (declared.input, declared.output) == (completed.input, completed.output)
    assert declared.model_transaction_policy == completed.model_transaction_policy
