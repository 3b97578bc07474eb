"""What a rank reads and holds while it loads, as a share of the checkpoint, and that the proof stays one."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from despina import LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.layers.spec import Shard
from despina.engine.models.registry import load_backend, load_family
from despina.engine.models.transformers import loader
from despina.engine.models.weight_files import WeightFiles
from despina.engine.ops.quantized_weight import QuantizedWeight
from despina.engine.quantization.schemes import AT_LOAD
from despina.engine.quantization.stored_matrix import StoredMatrix, cut
from tests.support.attention_models import ATTENTION_MODELS
from tests.support.cases import TEXT_CASES
from tests.support.cpu_forms import SCHEMES_AT_LOAD
from tests.support.harness import Harness
from tests.support.load_meter import measuring_ranks
from tests.support.oracle import Oracle, assert_output_matches
from tests.support.quantized_checkpoints import CHECKPOINTS, plain
from tests.support.ranks import engine_on_ranks
from tests.support.sweep_models import save_tiny_model

CPU = torch.device("cpu")
IN_TRANSFORMERS = {"model_impl": "transformers"}
BY_EXPERT = {"enable_expert_parallel": True}


@pytest.fixture(scope="module")
def measure(tmp_path_factory):
    with measuring_ranks(tmp_path_factory.mktemp("group") / "store") as measure:
        yield measure


@pytest.fixture(scope="module")
def deep(tmp_path_factory, quantized):
    @cache
    def folder_of(name):
        if name.startswith("deep_"):
            return quantized / name
        folder = tmp_path_factory.mktemp(name)
        model, weights = plain("deep_qwen3_moe", folder)
        assert "model.layers.0.mlp.experts.3.up_proj.weight" in weights
        if name == "stacked":
            model.save_pretrained(folder, save_original_format=False)
        return folder

    return folder_of


def size_of(folder):
    return (folder / "model.safetensors").stat().st_size


# With the most that a rank may hold in the end. Scales take more room in memory than in the file.
LAYOUTS = [
    ("apart", {}, 0.52),
    ("stacked", {}, 0.52),
    ("stacked", BY_EXPERT | {"quantization": "int4"}, 0.17),
    ("deep_fp8", BY_EXPERT, 0.57),
    ("deep_awq", {}, 0.53),
]


@pytest.mark.parametrize(("name", "settings", "share"), LAYOUTS)
def test_in_our_families_a_rank_reads_and_holds_only_its_half(name, settings, share, deep, measure):
    size = size_of(deep(name))
    for usage in measure(deep(name), model_impl="despina", **settings):
        assert 0.49 < usage.read / size < 0.54
        assert usage.held / size < share
        assert usage.peak / size < share + 0.13


@pytest.mark.parametrize(("name", "settings", "share"), [*LAYOUTS, ("deep_fp8_deepseek", {}, 0.59)])
def test_in_transformers_code_it_also_reads_its_half_for_the_proof(name, settings, share, deep, measure):
    size = size_of(deep(name))
    for usage in measure(deep(name), **IN_TRANSFORMERS, **settings):
        assert 0.49 < usage.read / size < 1.05
        assert usage.held / size < share
        assert usage.peak / size < share + 0.13


def test_four_ranks_read_a_quarter_each_and_as_much_for_the_proof(deep, tmp_path):
    folder = deep("deep_fp8_deepseek")
    with measuring_ranks(tmp_path / "store", num_ranks=4) as measure:
        for usage in measure(folder):
            assert usage.read / size_of(folder) < 0.58
            assert usage.peak / size_of(folder) < 0.45


def test_quantised_stacks_are_never_unpacked_whole(deep, measure):
    """gpt-oss's attention stays whole on each rank."""
    for usage in measure(deep("deep_mxfp4"), **IN_TRANSFORMERS):
        assert usage.peak / size_of(deep("deep_mxfp4")) < 0.8


def test_random_weights_are_never_whole_either(deep, measure):
    for usage in measure(deep("apart"), **IN_TRANSFORMERS, load_format="dummy"):
        assert usage.read == 0
        assert usage.peak / size_of(deep("apart")) < 0.6


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_head_and_the_embeddings_are_sharded_as_the_plan_says(is_tied, measure, tmp_path):
    """They are most of this model, and two ranks do not divide their rows."""
    folder = save_tiny_model("olmo", tmp_path, vocab_size=20_001, tie_word_embeddings=is_tied)
    backend = load_backend(load_family(Checkpoint.open(Settings(model=str(folder)))))
    planned = backend.size(torch.float32, Shard(0, 2)).rank_weight_bytes
    assert planned / size_of(folder) == pytest.approx(0.5, abs=0.01)
    for usage in measure(folder, dtype=torch.float32):
        assert usage.held == pytest.approx(planned, rel=0.03)


def test_qwen4s_ngram_table_is_sharded_too(measure, tmp_path):
    """It is most of this model, and is stored in four parts."""
    model, tokenizer = ATTENTION_MODELS["qwen4_exp_text"]()
    model.config.ngram_vocab_size_base = 100_000
    type(model)(model.config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    for usage in measure(tmp_path, dtype=torch.float32):
        assert usage.read / size_of(tmp_path) < 0.6
        assert usage.held / size_of(tmp_path) < 0.55


def test_a_head_with_a_bias_and_padded_shares_gives_the_same_answers(tmp_path):
    folder = save_tiny_model("phi", tmp_path, vocab_size=321)
    with engine_on_ranks(folder) as engine:
        output = engine.generate(**TEXT_CASES[0].request, max_tokens=4, ignore_eos=True, logprobs=5)
    assert_output_matches(output, Oracle(folder).answer(TEXT_CASES[0], 4))


@pytest.mark.parametrize("settings", [{}, {"quantization": "int8"}])
def test_the_proof_notices_experts_that_are_loaded_wrongly(settings, tmp_path, monkeypatch):
    folder = save_tiny_model("qwen3_moe", tmp_path)
    Harness(folder, **IN_TRANSFORMERS, **settings)
    fuse_experts = loader.fuse_experts

    def with_gate_and_up_swapped(model, forms, *rest):
        for path in forms:
            stored = model.get_submodule(path).stored
            for gate in [name for name in stored if "gate" in name]:
                up = gate.replace("gate", "up")
                stored[gate], stored[up] = stored[up], stored[gate]
        return fuse_experts(model, forms, *rest)

    monkeypatch.setattr(loader, "fuse_experts", with_gate_and_up_swapped)
    with pytest.raises(LoadError, match="its logits differ"):
        Harness(folder, **IN_TRANSFORMERS, **settings)


def values(matrix):
    """With activation order, a rank's columns stay in the order in which they are stored."""
    return replace(matrix, order=None).dequantize(torch.float32)


def assert_parts_are_those_of_the_whole(matrix):
    whole = matrix.read()
    assert isinstance(whole, QuantizedWeight)
    assert whole.shape == matrix.shape
    height, width = matrix.shape
    middle = width // 32 * 16
    spans = [slice(0, 32), slice(middle, middle + 16), slice(middle, width), slice(width - 16, width)]
    for rows in (slice(3, 21), slice(height - 5, height)):  # which cut words and blocks
        for columns in spans:
            part = matrix.read(rows, columns)
            expected = cut(whole, rows, columns)
            assert torch.equal(values(part), values(expected))
            assert whole.order is None or torch.equal(part.order, expected.order)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_part_of_a_format_is_read_as_it_is_in_the_whole(name, quantized):
    family = load_family(Checkpoint.open(Settings(model=str(quantized / name))))
    last_names = ("down_proj.weight", "up_proj.weight")
    stored = [one for key, one in WeightFiles(family).stored(CPU) if key.endswith(last_names)]
    first, *_, last = [one for one in stored if isinstance(one, StoredMatrix)]
    assert_parts_are_those_of_the_whole(first)
    assert_parts_are_those_of_the_whole(last)


@pytest.mark.parametrize("scheme", [*AT_LOAD.values(), *SCHEMES_AT_LOAD.values()])
@pytest.mark.parametrize("width", [128, 192, 256])
def test_a_part_is_rounded_as_it_is_in_the_whole(scheme, width):
    assert_parts_are_those_of_the_whole(StoredMatrix.of(torch.randn(40, width)).rounded(scheme, CPU))
