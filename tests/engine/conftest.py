from unittest import mock

import pytest


@pytest.fixture(scope="module")
def shared_decoders():
    """Let a module's prompt builders share their decoder processes, which are slow to start.

    It is not for a module that closes an Engine, since that would close the shared decoder.
    """
    from despina.engine.inputs import prompt_builder
    from despina.engine.inputs.media_decoder import MediaDecoder

    decoders = {}

    def shared(modalities, max_pixels):
        return decoders.setdefault((*modalities, max_pixels), MediaDecoder(modalities, max_pixels))

    with mock.patch.object(prompt_builder, "MediaDecoder", shared):
        yield
    for decoder in decoders.values():
        decoder.close()
