"""The processes that only pass requests on import no large library that they do not use."""

import subprocess
import sys

import pytest

MODEL_LIBRARIES = {"torch", "transformers", "tokenizers", "huggingface_hub", "gguf"}
UNUSED = {
    "despina.cli.main, despina.cli.serve_model": MODEL_LIBRARIES | {"grpc", "httpx"},
    "despina.gateway.app": MODEL_LIBRARIES,
}


@pytest.mark.parametrize("modules", UNUSED)
def test_the_supervisor_and_the_gateway_import_only_what_they_use(modules):
    program = f"import sys, {modules}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not UNUSED[modules].intersection(imported)
