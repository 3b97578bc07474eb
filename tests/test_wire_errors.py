import pytest

from despina.engine.config.settings import Settings
from despina.engine.frontend.admission import AdmissionController
from despina.errors import EngineError, EngineUnavailable, InvalidRequest, Overloaded, UnknownLoRA
from despina.wire_errors import message_of, split_kind


def kind_on_the_wire(error):
    message, kind = split_kind(message_of(error, with_kind=True))
    assert message == message_of(error, with_kind=False)
    return kind


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (InvalidRequest("image 0: the file is empty"), InvalidRequest),
        (UnknownLoRA("LoRA x is not supported"), InvalidRequest),
        (InvalidRequest("the model's processor cannot take it: ValueError: too thin"), InvalidRequest),
        (EngineUnavailable("the engine was closed"), EngineUnavailable),
        (EngineError("the media encoder failed: RuntimeError: no memory"), EngineError),
        (KeyError("x"), EngineError),
        # Words that once decided the kind, and a user's text that looks like a tag.
        (InvalidRequest("ValueError: no such key"), InvalidRequest),
        (EngineError("out of memory"), EngineError),
        (Overloaded("busy"), Overloaded),
        (InvalidRequest("unknown key x [Overloaded]"), InvalidRequest),
    ],
)
def test_an_errors_kind_crosses_the_wire_whatever_its_words(error, kind):
    assert kind_on_the_wire(error) is kind


@pytest.mark.parametrize("limit", ["max_waiting_requests", "max_waiting_media_bytes"])
def test_both_limits_on_waiting_read_as_overload(limit):
    admission = AdmissionController(Settings(model="m", **{limit: 1}))
    admission.enter(0, 1)
    with pytest.raises(Overloaded) as caught:
        admission.enter(1, 1)
    assert kind_on_the_wire(caught.value) is Overloaded


def test_tritons_own_words_have_no_kind():
    assert split_kind("Request for unknown model: 'x' is not found")[1] is None
