"""Tiny random checkpoints that embed images, and what transformers computes with them."""

import io
from functools import partial

import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.checkpoints import TOWER, VISION_MODELS, randomise
from tests.support.media import picture

TEXT_TOWER = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 3}
MAX_TOKENS = 40  # of CLIP's and SigLIP's texts
MIXED = ["A red Cat, sitting.", picture(50, 70), "x", picture(90, 40, seed=1), "two dogs in the rain"]


def with_random_parts(model):
    for part in model.children():
        randomise(part)
    return model


def clip(projection_dim=24, **text_options):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*alphabet, *(f"{piece}</w>" for piece in alphabet), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = hf.CLIPTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": MAX_TOKENS}
    config = hf.CLIPConfig(
        text_config=TEXT_TOWER | sizes | ids | text_options,
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
        projection_dim=projection_dim,
    )
    images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    return with_random_parts(hf.CLIPModel(config)), hf.CLIPProcessor(images, tokenizer)


def siglip():
    """Its tokenizer is like SigLIP 2's, whose padding is not its EOS."""
    pieces = ["<pad>", "<eos>", "<unk>", "▁", *map(chr, range(33, 127))]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="$A <eos>", special_tokens=[("<eos>", 1)])
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>", model_input_names=["input_ids"]
    )
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": MAX_TOKENS, "projection_size": 32}
    config = hf.SiglipConfig(
        text_config=TEXT_TOWER | sizes | {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1},
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
    )
    images = hf.SiglipImageProcessor(size={"height": 32, "width": 32})
    return with_random_parts(hf.SiglipModel(config)), hf.SiglipProcessor(images, tokenizer)


def retriever(prefix, wrapped):
    model, processor = VISION_MODELS[wrapped]()
    config = getattr(hf, f"{prefix}Config")(vlm_config=model.config, embedding_dim=16)
    own_processor = getattr(hf, f"{prefix}Processor")(processor.image_processor, processor.tokenizer)
    whole = getattr(hf, f"{prefix}ForRetrieval")(config)
    randomise(model)
    randomise(whole.embedding_proj_layer)
    whole.vlm = model.model
    return whole, own_processor


TWO_TOWERS = {
    "clip": clip,
    "old_wide_clip": partial(clip, projection_dim=64, eos_token_id=2),  # as OpenAI's configs name their EOS
    "siglip": siglip,
}
LATE_INTERACTION = {
    "colpali": partial(retriever, "ColPali", "paligemma"),
    "colqwen2": partial(retriever, "ColQwen2", "qwen2_vl"),
    "colqwen2_5": partial(retriever, "ColQwen2", "qwen2_5_vl"),
}


class Retriever:
    """A saved checkpoint, and its model in transformers. An input is a text, a PNG or a Pillow image."""

    def __init__(self, name, folder):
        torch.manual_seed(0)
        self.name = name
        self.folder = folder
        self.model, self.processor = (TWO_TOWERS | LATE_INTERACTION)[name]()
        self.model.eval()
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def _inputs(self, given, **text_options):
        if isinstance(given, str):
            return self.processor(text=[given], return_tensors="pt", **text_options)
        image = Image.open(io.BytesIO(given)) if isinstance(given, bytes) else given
        return self.processor(images=[image], return_tensors="pt")

    @torch.no_grad()
    def vector(self, given):
        if isinstance(given, str):
            padding = {"padding": "max_length", "max_length": MAX_TOKENS} if self.name == "siglip" else {}
            output = self.model.get_text_features(**self._inputs(given, **padding))
        else:
            output = self.model.get_image_features(**self._inputs(given))
        return F.normalize(output.pooler_output)[0]

    @torch.no_grad()
    def token_vectors(self, given):
        inputs = self._inputs(given)
        inputs.pop("labels", None)
        if "image_grid_thw" in inputs:
            # ColQwen2 was trained with M-RoPE. transformers 4 gave it these positions, and 5 leaves them out.
            token_ids = inputs["input_ids"]
            is_image = (token_ids == self.model.config.vlm_config.image_token_id).int()
            inputs["position_ids"], _ = self.model.vlm.get_rope_index(
                token_ids, is_image, inputs["image_grid_thw"]
            )
        return self.model(**inputs).embeddings[0]
