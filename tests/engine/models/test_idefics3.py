import pytest
import torch
import transformers as hf

from despina.engine.models.idefics3 import _Encoder
from tests.support.checkpoints import DECODER, TOWER


@pytest.mark.device
@pytest.mark.parametrize("config_class", [hf.Idefics3Config, hf.SmolVLMConfig])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_patches_keep_their_positions_in_16_bits(config_class, dtype):
    """With 27 patches a side, as in SmolVLM 2.2B, fractions of the side do not fit 16 bits."""
    config = config_class(
        text_config=DECODER, vision_config=TOWER | {"image_size": 54, "patch_size": 2}, scale_factor=3
    )
    encoder, positions = _Encoder(config).to(dtype), []
    encoder.vision_model.embeddings.position_embedding.register_forward_hook(
        lambda _, ids, __: positions.append(ids[0])
    )
    encoder(torch.zeros(1, 2, 3, 54, 54, dtype=dtype))
    assert positions[0].tolist() == [list(range(27 * 27))] * 2
