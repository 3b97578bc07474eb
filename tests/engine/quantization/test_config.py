"""Each key of a format's config is read, is refused, or changes nothing that its library computes."""

import inspect
import json
from types import SimpleNamespace

import pytest
import transformers as hf
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

from despina import LoadError
from despina.engine.quantization.config import read_quantization

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}
WEIGHTS = {"num_bits": 8, "strategy": "channel"}


def compressed(top=None, group=None, weights=None):
    one = {"weights": WEIGHTS | (weights or {})} | (group or {})
    return {"quant_method": "compressed-tensors", "config_groups": {"all": one}} | (top or {})


def read(config):
    stored = json.loads(json.dumps({"quantization_config": config}))
    checkpoint = SimpleNamespace(
        name="m", quantization=None, is_mistral_format=False, read_config=lambda: stored
    )
    return read_quantization(checkpoint)


def arguments_of(config_class):
    return set(inspect.signature(config_class.__init__).parameters) - {"self", "kwargs"}


# These say how the codes were found, or which kernel the library runs.
CALIBRATION = {"tokenizer", "dataset", "damp_percent", "act_group_aware", "true_sequential", "model_seqlen"}
CALIBRATION |= {"batch_size", "pad_token_id", "cache_block_outputs", "module_name_preceding_first_block"}
CALIBRATION |= {"observer", "observer_kwargs", "global_compression_ratio"}
CALIBRATION |= {"backend", "max_input_length", "dequantize"}
# The tensors say the same, and they are what we go by.
IN_THE_TENSORS = {"desc_act", "actorder", "scale_dtype", "zp_dtype", "quantization_status", "targets"}
IN_THE_TENSORS |= {"block_name_to_quantize", "modules_in_block_to_quantize", "modules_to_convert"}
# We round activations and the cache less than the library does, or not at all.
ROUNDING = {"activation_scheme", "scale_fmt", "output_activations", "kv_cache_scheme"}

OTHER_VALUES = {
    "bits": 8,
    "num_bits": 4,
    "type": "float",
    "group_size": 32,
    "sym": False,
    "symmetric": False,
    "zero_point": False,
    "meta": {"quantizer": ["gptqmodel:5.7.0"]},
    "weight_block_size": [64, 64],
    "block_structure": [64, 64],
    "weights": {"num_bits": 4},
    "input_activations": {"num_bits": 8},
    "config_groups": {},
}
LIBRARIES_KEYS = {
    "gptq": (arguments_of(hf.GPTQConfig), lambda change: GPTQ | change),
    "awq": (arguments_of(hf.AwqConfig), lambda change: AWQ | change),
    "fp8": (arguments_of(hf.FineGrainedFP8Config), lambda change: FP8 | change),
    "mxfp4": (arguments_of(hf.Mxfp4Config), lambda change: {"quant_method": "mxfp4"} | change),
    "compressed": (set(QuantizationConfig.model_fields), lambda change: compressed(top=change)),
    "compressed_group": (set(QuantizationScheme.model_fields), lambda change: compressed(group=change)),
    "compressed_weights": (set(QuantizationArgs.model_fields), lambda change: compressed(weights=change)),
}


@pytest.mark.parametrize("part", LIBRARIES_KEYS)
def test_no_key_of_a_librarys_config_is_passed_over(part):
    """A key that a new release of the library adds fails this, until it is read or listed above."""
    keys, changed = LIBRARIES_KEYS[part]
    passed_over = set()
    for key in keys - CALIBRATION - IN_THE_TENSORS - ROUNDING:
        try:
            if read(changed({key: OTHER_VALUES.get(key, "other")})) == read(changed({})):
                passed_over.add(key)
        except LoadError:
            continue
    assert not passed_over


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (GPTQ | {"rotation": "random"}, "rotation"),
        (GPTQ | {"adapter": {"name": "lora", "path": "eora", "rank": 32}}, "adapter"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_p"}, "format"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"data_type": "mx_fp"}, "data_type"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"pack_dtype": "int8"}}}, "pack_dtype"),
        (AWQ | {"rotation": "hadamard"}, "rotation"),
        (AWQ | {"method": "paroquant"}, "method"),
        (AWQ | {"zero_point": False}, "zero_point"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (FP8 | {"fmt": "e5m2"}, "fmt"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype"),
        (MODELOPT | {"pre_quant_scale": True}, "pre_quant_scale"),
        (compressed(top={"format": "marlin-24"}), "format"),
        (compressed(top={"moe_sparsity_config": {"method": "novice"}}), "moe_sparsity_config"),
        (compressed(weights={"dynamic": True}), "dynamic"),
    ],
)
def test_a_key_that_we_do_not_follow_is_refused_by_name(config, key):
    with pytest.raises(LoadError, match=f"`{key}`.* is not supported"):
        read(config)


def test_those_keys_may_have_their_usual_values():
    usual = {"rotation": None, "pack_dtype": "int32", "method": "gptq", "format": "gptq", "dynamic": {}}
    by_auto_round = {"data_type": "int", "iters": 200, "autoround_version": "0.4.0"}
    assert read(GPTQ | usual | by_auto_round) == read(GPTQ)


def test_older_modelopt_names_its_algorithm_in_lower_case():
    assert read(MODELOPT | {"quant_algo": "fp8_pb_wo"}) == read(MODELOPT)


def test_mixed_precision_names_the_algorithm_that_we_lack():
    layers = {"model.layers.0.mlp.up_proj": {"quant_algo": "W4A8_AWQ"}}
    with pytest.raises(LoadError, match="ModelOpt's W4A8_AWQ is not supported"):
        read(MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
