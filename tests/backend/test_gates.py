from importlib import metadata

import pytest
from tritonclient.utils import InferenceServerException

from despina.backend import gates
from tests.support.cases import SQUARE
from tests.support.server import MODEL_PY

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


@pytest.mark.parametrize(
    ("closed", "distribution", "still_open"),
    [("image", "pillow", "audio"), ("audio", "av", "image"), ("video", "av", "image")],
)
def test_a_closed_gate_in_the_real_server(server, tiny, tmp_path, closed, distribution, still_open):
    record = tmp_path / f"{distribution}-9.5.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 9.5\n")
    source = f"import sys\nsys.path.insert(0, {str(tmp_path)!r})\n{MODEL_PY}"
    # The user's own entry differs from ours, and must be left alone.
    config = 'input [{ name: "text_input", data_type: TYPE_STRING, dims: [1] }]'
    with server.serving(
        f"no_{closed}", tiny("idefics3"), backend="python", source=source, config=config
    ) as model:
        inputs = {tensor.name: tensor for tensor in server.client.get_model_config(model).config.input}
        assert closed not in inputs and still_open in inputs and not inputs["text_input"].optional
        needed = gates.GATES[closed][distribution]
        assert (
            f"the `{closed}` input is off: it needs {distribution} {needed} or newer, found 9.5" in server.log
        )
        assert server.ask(model, text_input="the")[0]["text_output"].startswith("the")
        with pytest.raises(InferenceServerException, match=closed):
            server.ask(model, text_input="the", **{closed: [SQUARE]})
