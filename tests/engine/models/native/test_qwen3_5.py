"""Qwen3-Next and Qwen3.5. test_parity.py has their batches, chunks and caches."""

import json
import re
from collections import Counter
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from despina import LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.layers.spec import Shard
from despina.engine.models.native.building import build_model
from despina.engine.models.native.filling import fill_weights
from despina.engine.models.registry import load_backend, load_family
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.quantization.method import QuantizedMethod
from tests.support.adapters import adapted_oracle
from tests.support.cases import MIXER_CASES, NO_IMAGE, TEXT_CASES
from tests.support.checkpoints import edited_copy
from tests.support.decode_launches import DecodeLaunches
from tests.support.harness import Harness, run_prompts
from tests.support.oracle import Oracle, assert_matches, assert_output_matches
from tests.support.published import PUBLISHED
from tests.support.quantized_checkpoints import HYBRIDS_WITH_EXPERTS
from tests.support.ranks import engine_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
NEVER_QUANTIZED = re.compile(r"(in_proj_[ab]|conv1d_.|gate|embed_tokens)$")


def family_of(folder, **settings):
    return load_family(Checkpoint.open(parse_settings({"model": str(folder), **settings})))


def published(name, folder, num_layers=None, way="despina", **changes):
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name].config | changes))
    family = family_of(folder, model_impl=way)
    if num_layers:
        config = family.config.get_text_config()
        config.layer_types = config.layer_types[:num_layers]
        config.num_hidden_layers = num_layers
    return family


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_moe"])
def test_a_preempted_request_gets_its_states_again(name, tiny, oracle):
    harness = Harness(tiny(name), model_impl="despina")
    cases = MIXER_CASES[name]
    core = harness.tight_core(cases, block_size=2, spare_blocks=3, token_budget=24)
    harness.check(core, cases + cases[-1:] * 12, oracle(name), 36)
    assert core.scheduler.counts.num_preemptions > 0


@pytest.mark.parametrize(("name", "is_stacked"), [("qwen3_5_moe_text", True), ("qwen3_next", False)])
def test_a_shared_expert_joins_the_others_if_it_has_their_size(name, is_stacked, tiny, oracle, monkeypatch):
    monkeypatch.setenv("DESPINA_OPS", "reference")  # the CPU's kernels always run it apart
    harness = Harness(tiny(name), model_impl="despina")
    assert {layer.mlp.experts.has_shared for layer in harness.model.decoder.layers} == {is_stacked}
    harness.check(harness.new_core(token_budget=13), TEXT_CASES, oracle(name), 6)


EVERY_MATRIX = r".*\.(\w+_proj\w*|shared_expert_gate)"
# In Qwen3-Next, PEFT takes the shared expert's names for the routed experts, whose adapters are refused.
MIXERS_AND_GATE = r".*(_attn\.\w+_proj\w*|shared_expert_gate)"


@pytest.mark.parametrize(
    ("name", "ops", "targets"),
    [
        ("qwen3_5_moe_text", "reference", EVERY_MATRIX),
        ("qwen3_5_moe_text", "auto", EVERY_MATRIX),
        ("qwen3_next", "auto", MIXERS_AND_GATE),
    ],
)
def test_lora_on_matrices_and_norms_beside_the_base(name, ops, targets, tiny, oracle, tmp_path, monkeypatch):
    monkeypatch.setenv("DESPINA_OPS", ops)
    adapted = adapted_oracle(tiny(name), tmp_path, 0, target_modules=targets, modules_to_save=["norm"])
    harness = Harness(tiny(name), {"own": tmp_path}, model_impl="despina")
    case = TEXT_CASES[0]
    answers = run_prompts(harness.new_core(), [harness.prompt(case)] * 2, 4, adapters=[0, 1])
    for answer, expected in zip(answers, (oracle(name), adapted), strict=True):
        assert_matches(answer.token_ids, answer.logprobs, expected.answer(case, 4))


def test_the_language_model_loads_from_a_checkpoint_with_a_tower(tiny, oracle, tmp_path):
    folder = edited_copy(tiny("qwen3_5"), tmp_path, "config.json", architectures=["Qwen3_5ForCausalLM"])
    harness = Harness(folder, model_impl="despina")
    assert harness.model.encoder is None
    harness.check(harness.new_core(), [NO_IMAGE], oracle("qwen3_5"), 4)


@pytest.mark.parametrize(
    ("changes", "key"),
    [({"hidden_act": "gelu"}, "hidden_act"), ({"layer_types": ["full_attention"] * 3}, "layer_types")],
)
def test_a_variant_that_the_family_lacks_is_refused_by_its_key(changes, key, tiny):
    with pytest.raises(LoadError, match=f"`{key}`"):
        family_of(tiny("qwen3_next"), hf_overrides=changes, model_impl="despina")


class TorchOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **kwargs or {})


def replayed_torch_ops(harness, cases, oracle):
    """Check the answers of replayed decodes, and count PyTorch's ops in one replay."""
    replays = []

    def record(step, num_rows):
        replays.append(harness.model.ops.record(step, num_rows))
        return replays[-1]

    core = harness.new_core()
    core.runner.capture_graphs(record)
    harness.check(core, cases, oracle, 5)
    with torch.inference_mode(), TorchOps() as ops:
        replays[0](0)
    return ops.count


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next"])
def test_a_cpu_replays_a_decode_step_with_no_more_of_pytorchs_ops_than_llama(name, tiny, oracle):
    ours, llamas = (
        replayed_torch_ops(Harness(tiny(one), device="cpu"), TEXT_CASES, oracle(one))
        for one in (name, "llama")
    )
    assert ours == llamas


def collectives_of_a_prompt(engine):
    counts = Counter()

    def counting(name):
        collective = getattr(dist, name)

        def counted(tensor, *arguments, **options):
            counts[name] += tensor.is_floating_point()
            return collective(tensor, *arguments, **options)

        return patch.object(dist, name, counted)

    with counting("all_reduce"), counting("all_gather_into_tensor"):
        engine.generate(prompt_token_ids=[5, 6, 7], max_tokens=1)
    return counts


@pytest.mark.parametrize(("name", "ops"), [("qwen3_5_moe_text", "reference"), ("qwen3_next", "auto")])
def test_two_ranks_make_two_all_reduces_a_layer(name, ops, tiny, oracle, tmp_path, monkeypatch):
    monkeypatch.setenv("DESPINA_OPS", ops)
    adapted = adapted_oracle(tiny(name), tmp_path, 0, target_modules=r".*linear_attn\.(in|out)_proj\w*")
    options = {"max_tokens": 6, "ignore_eos": True, "logprobs": 5}
    with engine_on_ranks(tiny(name), adapters={"own": str(tmp_path)}, enable_lora=True) as engine:
        streams = [engine.stream(**case.request, **options) for case in TEXT_CASES]
        for case, stream in zip(TEXT_CASES, streams, strict=True):
            assert_output_matches(stream.result(), oracle(name).answer(case, 6))
        output = engine.generate(**TEXT_CASES[0].request, **options, lora_name="own")
        assert_output_matches(output, adapted.answer(TEXT_CASES[0], 6))
        # The embeddings make one more all-reduce, and the sharded head makes the all-gather.
        assert collectives_of_a_prompt(engine) == {"all_reduce": 2 * 3 + 1, "all_gather_into_tensor": 1}


@pytest.mark.parametrize(
    ("name", "shard"), [("qwen3_5", Shard()), ("qwen3_5_moe", Shard(1, 4)), ("qwen3_next", Shard(0, 2, True))]
)
def test_the_published_weights_load_with_none_missing_or_left_over(name, shard, tmp_path):
    """Four layers show every kind of weight. The loader leaves out those for multi-token prediction."""
    family = published(name, tmp_path, num_layers=4)
    shapes = PUBLISHED[name].listing()
    left_out = re.compile(r"mtp\.|.*\.layers\.([4-9]|\d\d)\.")
    weights = {key: torch.empty(shapes[key], device="meta") for key in shapes if not left_out.match(key)}
    stores_head = "lm_head.weight" in weights
    model = build_model(family, REFERENCE_OPS, torch.device("meta"), torch.bfloat16, stores_head, shard)
    fill_weights(model, family, weights.items())


def test_a_rank_keeps_only_its_own_heads_states(tmp_path):
    spec = published("qwen3_5_moe", tmp_path).decoder_spec()
    assert spec.rank_counts() == [1, 2, 4, 8, 16]
    states = spec.sharded(Shard(3, 4)).states
    assert [state.sizes for state in states] == [(3, 2048), (8, 128, 128)] * 30


@pytest.mark.parametrize("name", HYBRIDS_WITH_EXPERTS)
def test_a_quantised_checkpoint_runs_on_two_ranks(name, quantized, monkeypatch):
    monkeypatch.setenv("DESPINA_OPS", "reference")  # which round no activation
    settings = {"model_impl": "despina", "enable_expert_parallel": "nvfp4" in name}
    with engine_on_ranks(quantized / name, **settings) as engine:
        output = engine.generate(**TEXT_CASES[0].request, max_tokens=4, ignore_eos=True, logprobs=5)
    assert_output_matches(output, Oracle(quantized / f"{name}_read").answer(TEXT_CASES[0], 4))


def forms_of_codes(folder, **settings):
    """Return the kind of codes that each quantised layer of the decoder is given, by its path."""
    forms = {}
    process = QuantizedMethod.process_weights_after_loading

    def note(method, layer, *arguments, **options):
        forms[layer] = getattr(method.loaded_matrices(layer)[0], "kind", None)
        process(method, layer, *arguments, **options)

    with patch.object(QuantizedMethod, "process_weights_after_loading", note):
        layers = Harness(folder, **settings).model.decoder.layers
    return {path: forms[layer] for path, layer in layers.named_modules() if forms.get(layer)}


@pytest.mark.parametrize("name", HYBRIDS_WITH_EXPERTS)
def test_random_weights_are_quantised_where_the_checkpoints_are(name, quantized):
    """`despina plan` sizes a model by the same reading of its config."""
    stored = forms_of_codes(quantized / name)
    assert stored["0.mlp.experts.up"]
    assert forms_of_codes(quantized / name, load_format="dummy") == stored


@pytest.mark.parametrize("way", ["despina", "transformers"])
def test_a_plan_counts_the_layers_that_nvidia_leaves_in_16_bits(way, tmp_path):
    blocks = ("linear_attn*", "self_attn*", "mlp.shared_expert*")
    ignored = [f"model.language_model.layers.{index}.{block}" for index in range(4) for block in blocks]
    nvfp4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignored}
    plain, coded = (
        load_backend(published("qwen3_5_moe", tmp_path, 4, way, **changes)).size(torch.bfloat16, Shard())
        for changes in ({}, {"quantization_config": nvfp4})
    )
    num_routed_weights = 4 * 256 * 3 * 2048 * 512
    assert plain.weight_bytes - coded.weight_bytes == num_routed_weights * (2 - 1 / 2 - 2 / 16)


def all_in(form):
    return lambda path: None if NEVER_QUANTIZED.search(path) else form


def nvfp4_beside_fp8(path):
    return all_in("fp8" if "_attn." in path else "nvfp4")(path)


FORMS = {
    "bfloat16": lambda path: None,
    "FP8 by block": all_in("fp8_block"),
    "W4A16": all_in("w4a16"),
    "only the routed experts in NVFP4": lambda path: "nvfp4" if ".experts." in path else None,
    "NVFP4 beside FP8": nvfp4_beside_fp8,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_a_decode_step_makes_at_most_20_launches_a_layer(name, form, tmp_path):
    """The dense model is whole. In a part of the others, the launches outside the layers count for more."""
    num_layers = None if name == "qwen3_5" else 16
    changes = {} if form == "bfloat16" else {"quantization_config": {"quant_method": "fp8"}}
    launches = DecodeLaunches(published(name, tmp_path, num_layers, **changes), FORMS[form])
    for num_streams in (1, 8, 64, 256):
        assert launches.per_layer(num_streams) <= 20, launches.count(num_streams)
