from unittest import mock

import pytest


@pytest.fixture(scope="module")
def shared_decoders():
    """Let a module's prompt builders share their decoder processes, which are slow to start."""
    from despina.engine.inputs import prompt_builder
    from despina.engine.inputs.media_decoder import MediaDecoder

    class SharedDecoder(MediaDecoder):
        def close(self):
            """Outlive an Engine that uses it."""

    decoders = {}

    def shared(modalities, max_pixels):
        key = (*modalities, max_pixels)
        return decoders.setdefault(key, SharedDecoder(modalities, max_pixels))

    with mock.patch.object(prompt_builder, "MediaDecoder", shared):
        yield
    for decoder in decoders.values():
        MediaDecoder.close(decoder)
