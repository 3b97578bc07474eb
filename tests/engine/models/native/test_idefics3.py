import numpy as np
import pytest
import torch
import transformers
import transformers as hf

from despina.engine.layers.pixels import pixel_table
from despina.engine.models.native.siglip import SiglipEncoder
from despina.engine.ops.reference import REFERENCE_OPS
from tests.support.checkpoints import DECODER, TOWER


@pytest.mark.device
@pytest.mark.parametrize("config_class", [hf.Idefics3Config, hf.SmolVLMConfig])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.inference_mode()
def test_patches_keep_their_positions_in_16_bits(config_class, dtype):
    """With 27 patches a side, as in SmolVLM 2.2B, fractions of the side do not fit 16 bits."""
    config = config_class(
        text_config=DECODER, vision_config=TOWER | {"image_size": 54, "patch_size": 2}, scale_factor=3
    )
    encoder, rows = SiglipEncoder(config.vision_config, REFERENCE_OPS, None).to(dtype), []
    for parameter in encoder.patch_embedding.parameters():
        parameter.zero_()
    encoder.tower.layers[0].forward = lambda x, *_: (rows.append(x), (x, x))[1]
    next(encoder(None, torch.zeros(2, 3, 54, 54, dtype=dtype)))
    assert (
        torch.equal(rows[0], encoder.position_embedding.weight.repeat(2, 1)) and len(rows[0]) == 2 * 27 * 27
    )


def test_the_pillow_image_processor_gives_the_same_pixel_table():
    """transformers falls back to it where torchvision has no Lanczos resizing."""
    options = {"image_mean": [0.2, 0.5, 0.7], "image_std": [0.3, 0.5, 0.1]}
    kinds = (transformers.Idefics3ImageProcessor, transformers.Idefics3ImageProcessorPil)
    np.testing.assert_allclose(*(pixel_table(kind(**options)) for kind in kinds), atol=1e-5)
