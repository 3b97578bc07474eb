"""The steps of docs/adding-an-output.md, taken in a copy of the source."""

import json
import re
import shutil
import subprocess
import sys

from tests.support.media import ROOT

FILES = ["output.py", "writer.py", "declarations.py"]  # under engine/outputs/, in the order of the page
# Two tokens go through the writer, the sender, the unary proxy and the gateway.
PROGRAM = """
import json, sys
from types import SimpleNamespace
from tests.support import pb_utils
sys.modules["triton_python_backend_utils"] = pb_utils

from despina.backend import http_front, schema
from despina.gateway.deltas import read_deltas
config = schema.complete(pb_utils.ModelConfig("CPU"))
assert not {"torch", "transformers"} & sys.modules.keys()

from despina.backend.requests import read_request
from despina.backend.responses import data_response
from despina.backend.sender import Reply, Sender
from despina.engine.config.settings import parse_settings
from despina.engine.outputs.joining import join_outputs
from despina.engine.outputs.writer import OutputWriter
from despina.engine.request import NewToken
from despina.engine.tokenization.tokenizer import Tokenizer
from tests.support.tokenizers import byte_level

settings = parse_settings({"model": "any"})
request = config.request(return_token_lengths=[True])
_, params, reply_format, _ = read_request(request, settings, is_from_gateway=False)
writer = OutputWriter(Tokenizer(byte_level()), params)
tokens = [NewToken(0, 40, None, None), NewToken(0, 41, None, "length")]
deltas = [writer.add([token], [5], True) for token in tokens]

sender = Sender()
reply = Reply(request.sender, format=reply_format)
for delta in deltas:
    sender.put(reply, delta)
sender.close()
((whole, _),) = request.sender.sent

streamed = [data_response([delta], reply_format)._arrays["token_lengths"] for delta in deltas]
proxied = http_front._joined_tensor("token_lengths", streamed, echo=b"")

contents = {"text_output": bytes(4), "finish_reason": b"\\4\\0\\0\\0stop"}
contents |= {"token_lengths": b"\\3\\0\\0\\0[1]", "num_input_tokens": bytes(4), "num_output_tokens": bytes(4)}
tensors = [SimpleNamespace(name=name) for name in contents]
(read,) = read_deltas(SimpleNamespace(outputs=tensors, raw_output_contents=list(contents.values())), 0)

print(json.dumps({
    "config": [tensor for tensor in config.as_dict()["output"] if tensor["name"] == "token_lengths"],
    "unasked": list(read_request(config.request(), settings, is_from_gateway=False).reply.outputs),
    "streamed": [array[0].decode() for array in streamed],
    "whole": whole.first_of("token_lengths").decode(),
    "proxied": proxied.as_numpy()[0].decode(),
    "library": join_outputs(deltas).token_lengths,
    "gateway": read.finish_reason,
}))
"""


def test_adding_an_output_touches_one_folder(tmp_path):
    source = shutil.copytree(ROOT / "src", tmp_path / "despina")
    page = (ROOT / "docs/adding-an-output.md").read_text()
    changes = re.findall(r"```diff\n (.*?\n)(.*?)```", page, re.DOTALL)
    for name, (line, additions) in zip(FILES, changes, strict=True):
        file = source / "engine/outputs" / name
        before, after = file.read_text().split(line)
        file.write_text(before + line + re.sub(r"(?m)^\+", "", additions) + after)

    program = f"import sys; sys.path[:0] = {[str(tmp_path), str(ROOT)]}\n{PROGRAM}"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    assert json.loads(printed) == {
        "config": [{"name": "token_lengths", "data_type": "TYPE_STRING", "dims": [-1]}],
        "unasked": ["text_output"],
        "streamed": ["[1]", "[1]"],
        "whole": "[1, 1]",
        "proxied": "[1, 1]",
        "library": [1, 1],
        "gateway": "stop",  # it passes over an output that it has no field for
    }
