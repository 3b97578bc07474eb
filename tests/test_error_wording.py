import pytest

from despina.engine.config.settings import Settings
from despina.engine.frontend.admission import AdmissionController
from despina.error_wording import kind_of, wording_of
from despina.errors import EngineError, EngineUnavailable, InvalidRequest, Overloaded


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (InvalidRequest("image 0: the file is empty"), InvalidRequest),
        (InvalidRequest("LoRA x is not supported"), InvalidRequest),
        (InvalidRequest("the model's processor cannot take it: ValueError: too thin"), InvalidRequest),
        (EngineUnavailable("the engine was closed"), EngineUnavailable),
        (EngineError("the media encoder failed: RuntimeError: no memory"), EngineError),
        (KeyError("x"), EngineError),
    ],
)
def test_an_errors_kind_can_be_read_from_its_words(error, kind):
    assert kind_of(wording_of(error)) is kind


@pytest.mark.parametrize("limit", ["max_waiting_requests", "max_waiting_media_bytes"])
def test_both_limits_on_waiting_read_as_overload(limit):
    room = AdmissionController(Settings(model="m", **{limit: 1}))
    room.enter(0, 1)
    with pytest.raises(Overloaded) as caught:
        room.enter(1, 1)
    assert kind_of(wording_of(caught.value)) is Overloaded


def test_tritons_own_words_have_no_kind():
    assert kind_of("Request for unknown model: 'x' is not found") is None
