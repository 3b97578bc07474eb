"""Vision models from the converter's two files, against transformers on their original checkpoints."""

import re
import runpy
import shutil
from functools import cache, partial
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from despina import InvalidRequest, LoadError
from despina.engine.config.gguf_names import choose_mmproj
from despina.engine.gguf.file import GgufFile
from tests.engine.inputs.test_prompt import new_builder
from tests.support import checkpoints
from tests.support.cases import QWEN_IMAGE, SQUARE, TALL, WIDE
from tests.support.footage import moving
from tests.support.gguf_models import rewritten
from tests.support.gguf_tools import LLAMA_CPP, convert
from tests.support.harness import Harness
from tests.support.media import picture
from tests.support.mixer_models import DEEPSTACK, DELTA_NET, EXPERTS, QWEN3_TOWER
from tests.support.oracle import Case, Oracle, assert_matches
from tests.support.tokenizers import byte_level

STEPS = 4
Q8_0 = gguf.GGMLQuantizationType.Q8_0
CASES = [Case("Compare", (WIDE, SQUARE), is_bare=True), Case("no picture")]
QWEN_CASES = [
    Case("Compare", (picture(200, 150, 1), TALL), is_bare=True),
    Case(QWEN_IMAGE.replace("image", "video"), videos=(moving(20),), options={"fps": 2}),
]


def gemma3():
    """The converter takes a byte-level vocabulary, and only the published pattern of layers."""
    named = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    tokenizer = byte_level(named.values(), extra_special_tokens=named)
    images = hf.Gemma3ImageProcessor(size={"height": 48, "width": 48}, image_seq_length=9)
    template = checkpoints.chat_template("user\n", "<start_of_image>", "\nmodel\n")
    text = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 10}
    return checkpoints.vision_model(
        hf.Gemma3Config,
        hf.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=9),
        checkpoints.decoder_config(hf.Gemma3TextConfig, tokenizer, **text),
        vision_config=hf.SiglipVisionConfig(
            **checkpoints.TOWER, image_size=48, patch_size=8, vision_use_head=False
        ),
        mm_tokens_per_image=9,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()},
    )


def qwen(prefix, tower, text=None):
    """Its processors have the published limits in tokens, since a file does not hold any."""
    model, processor = checkpoints.qwen_vl(prefix, tower, text)
    is_qwen3 = prefix.startswith("Qwen3")
    processor.image_processor.size = {"shortest_edge": 256 * (64 if is_qwen3 else 4), "longest_edge": 2**22}
    processor.video_processor.size = {"shortest_edge": 256 * 4, "longest_edge": 2**22}
    for name in ("image_mean", "image_std"):
        setattr(processor.video_processor, name, getattr(processor.image_processor, name))
    model.resize_token_embeddings(len(processor.tokenizer) + 8, mean_resizing=False)  # as published ones have
    return model, processor


def idefics3():
    model, processor = checkpoints.idefics3()
    model.config.text_config.architectures = ["LlamaForCausalLM"]  # by which the converter knows it
    return model, processor


def pixtral():
    model, processor = checkpoints.pixtral()
    model.config.vision_config.num_hidden_layers = DEPTH
    return type(model)(model.config), processor


def llava():
    model, processor = checkpoints.llava()
    processor.tokenizer = byte_level(["<image>", "<unk>"])
    processor.image_token_id = processor.tokenizer.convert_tokens_to_ids("<image>")
    model.config.image_token_index = processor.image_token_id
    model.config.vision_config.num_hidden_layers = DEPTH
    return type(model)(model.config), processor


def convert_llava_tower(model, folder):
    """Run the older script that writes LLaVA's mmproj, from a whole CLIP and the projector's weights."""
    clip = hf.CLIPModel(
        hf.CLIPConfig(text_config=checkpoints.TOWER, vision_config=model.config.vision_config)
    )
    tower = model.model.vision_tower
    clip.vision_model.load_state_dict(getattr(tower, "vision_model", tower).state_dict())
    clip.save_pretrained(folder / "clip")
    projector = model.model.multi_modal_projector.state_dict(prefix="multi_modal_projector.")
    torch.save(projector, folder / "projector")
    script = str(LLAMA_CPP / "tools/mtmd/legacy-models/convert_image_encoder_to_gguf.py")
    arguments = [script, "-m", folder / "clip", "--llava-projector", folder / "projector", "-o", folder]
    no_processor = mock.patch.object(hf.CLIPProcessor, "from_pretrained", return_value=None)
    with mock.patch("sys.argv", list(map(str, arguments))), no_processor:
        runpy.run_path(script)
    return folder / "mmproj-model-f16.gguf"


DEPTH = 3  # the converter knows `mm.2` only in a tower of as many layers
QWEN25_TOWER = checkpoints.QWEN2_5_TOWER | {"depth": DEPTH, "window_size": 112, "tokens_per_second": 2}
MODELS = {
    "idefics3": idefics3,
    "gemma3": gemma3,
    "llava": llava,
    "pixtral": pixtral,
    "qwen2vl": partial(qwen, "Qwen2VL", {"depth": DEPTH, "embed_dim": 32, "hidden_size": 48}),
    "qwen2.5vl": partial(qwen, "Qwen2_5_VL", QWEN25_TOWER),
    "qwen3vl": partial(qwen, "Qwen3VL", DEEPSTACK | {"deepstack_visual_indexes": [1, 2]}, {"head_dim": 16}),
    "qwen3vlmoe": partial(qwen, "Qwen3VLMoe", DEEPSTACK, EXPERTS | {"head_dim": 16}),
    "qwen35": partial(qwen, "Qwen3_5", QWEN3_TOWER, DELTA_NET | {"full_attention_interval": 3}),
}


@torch.no_grad()
def save(name, folder):
    """Round the weights to what the files hold: Q8_0 where that fits, or else 16 bits."""
    torch.manual_seed(0)
    model, processor = MODELS[name]()
    checkpoints.randomise(model)
    for weight in model.parameters():
        if weight.dim() == 2 and weight.shape[1] % 32 == 0 and name != "llava":
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), Q8_0), Q8_0)))
        else:
            weight.copy_(weight.half())
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def as_published(name, checkpoint, folder):
    """Copy a checkpoint, with the names and layouts that the converter expects."""
    shutil.copytree(checkpoint, folder)
    tensors = {}
    for key, tensor in load_file(checkpoint / "model.safetensors").items():
        if name == "gemma3":
            key = re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", key)
        tensors[key] = tensor.mT.contiguous() if key.endswith("_proj") else tensor
    save_file(tensors, folder / "model.safetensors")
    return folder


class Converted:
    """A tiny checkpoint, and a folder with its two GGUF files."""

    def __init__(self, name, tmp_path_factory):
        self.checkpoint = save(name, tmp_path_factory.mktemp("checkpoint"))
        folder = tmp_path_factory.mktemp("gguf")
        source = as_published(name, self.checkpoint, folder / "source")
        flags = ["--no-mtp"] if name == "qwen35" else []
        self.model = convert(source, folder / "tiny-f32.gguf", "f32", *flags, pre_tokenizer="gpt-2")
        self.oracle = Oracle(self.checkpoint)
        self.source = source
        if name == "llava":
            self.mmproj = convert_llava_tower(self.oracle.model, folder)
        else:
            self.mmproj = convert(source, folder / "mmproj-tiny-f32.gguf", mmproj=True)

    def check(self, cases, model=None, **settings):
        harness = Harness(model or self.model, **settings)
        harness.check(harness.new_core(), cases, self.oracle, STEPS)


@pytest.fixture(scope="module")
def converted(tmp_path_factory, shared_decoders):
    return cache(partial(Converted, tmp_path_factory=tmp_path_factory))


@pytest.mark.parametrize("name", MODELS)
def test_each_projector_is_exact(name, converted):
    converted(name).check(QWEN_CASES if name.startswith("qwen") else CASES)


@pytest.mark.parametrize("name", ["idefics3", "pixtral", "qwen2.5vl"])
def test_a_quantised_tower_has_exactly_the_files_weights(name, converted, tmp_path, monkeypatch):
    files = converted(name)
    mmproj = convert(files.source, tmp_path / "mmproj-q8_0.gguf", "q8_0", mmproj=True)
    assert GgufFile.open([mmproj]).tensors["v.blk.0.attn_q.weight"].type == "Q8_0"
    monkeypatch.setenv("DESPINA_OPS", "reference")  # which rounds no activations
    files.check(CASES[:1], mmproj=str(mmproj))


def test_an_early_file_has_its_mlps_names_swapped(converted, tmp_path):
    files = converted("idefics3")
    tensors = {}
    for tensor in gguf.GGUFReader(files.mmproj).tensors:
        for name, other in (("ffn_up", "ffn_down"), ("ffn_down", "ffn_up")):
            if name in tensor.name:
                tensors[tensor.name.replace(name, other)] = np.array(tensor.data)
    files.check(CASES, mmproj=str(rewritten(files.mmproj, tmp_path / "early.gguf", tensors=tensors)))


def test_an_early_qwen_file_has_a_table_of_positions_that_nothing_reads(converted, tmp_path):
    files = converted("qwen2vl")
    tensors = {"v.position_embd.weight": np.zeros((10, 10), np.float32)}
    files.check(QWEN_CASES[:1], mmproj=str(rewritten(files.mmproj, tmp_path / "early.gguf", tensors=tensors)))


@pytest.mark.parametrize(("name", "token"), [("gemma3", "<image_soft_token>"), ("llava", "<image>")])
def test_a_vocabulary_may_lack_the_token_that_embeddings_replace(name, token, converted, tmp_path):
    files = converted(name)
    metadata = GgufFile.open([files.model]).metadata
    changes = {
        "tokenizer.ggml.tokens": [text.replace(token, "<x>") for text in metadata["tokenizer.ggml.tokens"]]
    }
    if name == "llava":  # whose files have the template of a text model
        changes["tokenizer.chat_template"] = (
            "{% for m in messages %}USER: {{ m.content + '' }}{% endfor %} ASSISTANT:"
        )
    harness = Harness(rewritten(files.model, tmp_path / "model.gguf", changes), mmproj=str(files.mmproj))
    (answer,) = harness.run(harness.new_core(), CASES[:1], STEPS)
    assert_matches(answer.token_ids, answer.logprobs, files.oracle.answer(CASES[0], STEPS))


def test_the_setting_tokenizer_holds_for_the_processor_too(converted, tmp_path):
    files = converted("gemma3")
    model = rewritten(files.model, tmp_path / "model.gguf", {"tokenizer.ggml.pre": None})
    files.check(CASES, model, mmproj=str(files.mmproj), tokenizer=str(files.checkpoint))


@pytest.mark.parametrize("name", ["qwen2vl", "qwen3vl"])
def test_without_its_mmproj_a_model_serves_text_and_refuses_images(name, converted, tmp_path):
    files = converted(name)
    harness = Harness(shutil.copy(files.model, tmp_path))
    harness.check(harness.new_core(), CASES[1:], files.oracle, STEPS)
    with pytest.raises(InvalidRequest, match=r"takes no `image` input.*`mmproj`"):
        harness.prompt(CASES[0])


@pytest.mark.parametrize(
    ("name", "metadata", "tensor", "cause"),
    [
        ("gemma3", {"clip.projector_type": "internvl"}, None, "type `internvl`, which is not supported"),
        ("gemma3", {"clip.has_audio_encoder": True}, None, "an audio encoder"),
        ("gemma3", {}, "v.blk.0.ls1.weight", "a tensor v.blk.0.ls1"),
        ("gemma3", {}, "mm.input_projection.weight", "have 4 numbers, and the model's 48"),
        ("pixtral", {}, "mm.patch_merger.weight", "merges patches"),
        ("llava", {}, "model.image_newline", "LLaVA 1.6"),
        ("qwen3vl", {"clip.vision.is_deepstack_layers": None}, None, "deep.?stack"),
    ],
)
def test_another_kind_of_tower_is_refused_unless_images_are_off(
    name, metadata, tensor, cause, converted, tmp_path
):
    files = converted(name)
    tensors = {tensor: np.ones((4, 4), np.float32)} if tensor else {}
    rewritten(files.mmproj, tmp_path / files.mmproj.name, metadata, tensors)
    model = shutil.copy(files.model, tmp_path)
    with pytest.raises(LoadError, match=f"{cause}.*`limit_mm_per_prompt`"):
        new_builder(model)
    assert new_builder(model, limit_mm_per_prompt={"image": 0}).limits.media == {}


@pytest.mark.parametrize(
    ("name", "other", "cause"),
    [
        ("qwen2vl", "qwen3vl", "not qwen2vl"),
        ("pixtral", "idefics3", "has no token <fake_token_around_image>"),
    ],
)
def test_another_models_mmproj_is_refused(name, other, cause, converted):
    with pytest.raises(LoadError, match=cause):
        new_builder(converted(name).model, mmproj=str(converted(other).mmproj))


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["mmproj-Base-f16.gguf"], "mmproj-Base-f16.gguf"),
        (["mmproj-F16.gguf", "a-2B-imat-Q4_0.gguf"], "mmproj-F16.gguf"),
        (["mmproj-b-2B-f16.gguf", "b-2B-Q8_0.gguf"], None),
        (["mmproj-b-f16.gguf", "mmproj-c-f16.gguf"], None),
    ],
)
def test_a_repository_gives_no_mmproj_that_may_be_another_models(others, expected):
    model = "a-2B-Q4_K_M.gguf"
    assert choose_mmproj([model, *others], model, is_one_model=True) == expected
