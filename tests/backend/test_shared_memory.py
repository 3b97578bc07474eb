"""A result that Triton's shared memory cannot hold is refused, since sending it would lose it."""

import importlib
import shutil
import sys
from types import SimpleNamespace

import numpy as np

from despina.engine.outputs.elements import ReplyFormat
from despina.engine.outputs.output import Output, Pooled
from tests.support import pb_utils


def test_a_result_needs_free_room_unless_one_as_large_has_been_sent(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", pb_utils)
    module = importlib.import_module("despina.backend.sender")
    monkeypatch.setattr(module, "pb_utils", pb_utils)
    errors = []
    monkeypatch.setattr(module, "data_response", lambda *_: "data")
    monkeypatch.setattr(module, "error_response", lambda error, **_: errors.append(str(error)) or "error")
    sender = module.Sender()

    def response_to(mebibytes, free):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free << 20))
        counts = np.ones(mebibytes, np.uint32)
        pooled = Pooled(
            "embed", np.zeros((mebibytes, 1 << 18), np.float32), counts, counts, counts, (), False
        )
        triton_sender = pb_utils.ResponseSender()
        reply = module.Reply(triton_sender, format=ReplyFormat(outputs=frozenset({"vectors"})))
        sender.put(
            reply, Output(text="", token_ids=[], finish_reason="stop", num_input_tokens=1, pooled=pooled)
        )
        assert triton_sender.finished.wait(60)
        ((response, _),) = triton_sender.sent
        return response

    responses = [response_to(*sizes) for sizes in [(4, 4), (4, 6), (4, 1), (5, 1)]]
    sender.close()
    assert responses == ["error", "data", "data", "error"]
    assert "--shm-size" in errors[0]
