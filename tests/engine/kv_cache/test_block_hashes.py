import numpy as np

from despina.engine.kv_cache.block_hashes import BlockHashes
from despina.engine.request import MediaItem, Prompt, Request, Span


def test_the_first_block_of_a_bidirectional_span_depends_on_where_its_media_stand():
    def first_key(position):
        prompt = Prompt([0] * 9, [MediaItem(b"dog", {}, np.array([position]))], [Span(0, 9)])
        return BlockHashes(Request(0, prompt, 1), block_size=2).of_full_blocks(prompt.token_ids, 2)

    assert first_key(4) == first_key(4) != first_key(5)
