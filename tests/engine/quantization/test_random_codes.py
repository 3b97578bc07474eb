"""Random weights for a quantised checkpoint (`load_format` dummy)."""

from copy import deepcopy

import pytest
import torch

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.models.registry import load_family
from despina.engine.models.transformers.random_weights import fill_at_random
from despina.engine.ops.quantized_weight import Scheme
from despina.engine.quantization.random_codes import STANDARD_DEVIATION, random_weight

SCHEMES = [
    Scheme("fp8", 32, block_rows=32),
    Scheme("fp8", block_rows=0),
    Scheme("int8"),
    Scheme("int8", 64, has_zeros=True),
    Scheme("int4", 128),
    Scheme("int4", 32, has_zeros=True),
    Scheme("fp4", 32),
]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_random_codes_have_the_values_of_a_new_matrix(scheme):
    weight = random_weight(scheme, (80, 256), torch.Generator().manual_seed(0))
    values = weight.dequantize(torch.float32)
    assert (values.shape, weight.kind, weight.group_size) == (
        (80, 256),
        scheme.kind,
        scheme.group_size or 256,
    )
    assert 0.5 < values.std() / STANDARD_DEVIATION < 1.5 and abs(values.mean()) < STANDARD_DEVIATION / 30
    scales = weight.row_scales[:, None] if weight.scales is None else weight.scales
    for block in scales.split(scheme.block_rows or 80):
        assert (block == block[0]).all()


def test_quantised_matrices_take_no_memory_until_their_layer_is_built(tiny):
    overrides = {"quantization_config": {"quant_method": "mxfp4"}, "hidden_size": 64, "intermediate_size": 64}
    settings = Settings(model=str(tiny("gpt_oss")), hf_overrides=overrides, model_impl="transformers")
    family = load_family(Checkpoint.open(settings))
    torch.manual_seed(0)
    # One model has too few sinks to show their usual size.
    plain = [family.model_class._from_config(deepcopy(family.config), dtype=torch.float32) for _ in range(8)]
    with torch.device("meta"):
        model = family.model_class._from_config(deepcopy(family.config), dtype=torch.float32)
    fill_at_random(model, family.quantization, torch.device("cpu"), seed=0)

    # As in the published checkpoint, only the experts are quantised.
    stored = {path: module for path, module in model.named_modules() if hasattr(module, "stored")}
    coded = {path: module for path, module in stored.items() if isinstance(module.stored, dict)}
    assert not any(module.stored.is_quantized for path, module in stored.items() if path not in coded)
    assert list(coded) == [f"model.layers.{number}.mlp.experts" for number in range(2)]
    first, second = (module.stored for module in coded.values())
    assert all(module.down_proj.untyped_storage().nbytes() == 4 for module in coded.values())
    assert first["0.up_proj"].read().codes is not first["0.up_proj"].read().codes
    assert torch.equal(first["0.up_proj"].read().codes, first["0.up_proj"].read().codes)
    assert not torch.equal(first["0.up_proj"].read().codes, first["1.up_proj"].read().codes)
    assert not torch.equal(first["0.up_proj"].read().codes, second["0.up_proj"].read().codes)

    for name, buffer in model.named_buffers():
        assert torch.equal(buffer, plain[0].get_buffer(name)), name
    plain_matrices = {f"{path}.weight": stored[path].stored.read() for path in stored.keys() - coded.keys()}
    for name, parameter in [*model.named_parameters(), *plain_matrices.items()]:
        drawn = torch.stack([other.get_parameter(name) for other in plain])
        expected = drawn.square().mean().sqrt().item()
        assert parameter.square().mean().sqrt().item() == pytest.approx(expected, rel=0.9), name
