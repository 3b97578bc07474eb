"""Tiny random checkpoints, saved by transformers with its real processor classes."""

import json
import shutil
from functools import partial

import torch
import transformers as hf
from packaging.version import Version
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.mistral_format import save_in_mistral_format, tekken
from tests.support.tokenizers import OptFiles, byte_level, gemma3_pieces, sentence_piece, unigram

DECODER = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def chat_template(start, placeholder, end):
    return (
        "{{ bos_token }}{% for message in messages %}" + start + "{% for part in message['content'] %}"
        "{% if part['type'] == 'image' %}" + placeholder + "{% else %}{{ part['text'] }}{% endif %}"
        "{% endfor %}{% endfor %}" + end
    )


def decoder_config(config_class, tokenizer, **options):
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return config_class(**{"vocab_size": len(tokenizer), **ids, **DECODER, **options})


def text_model(config_class, make_tokenizer=byte_level, **options):
    tokenizer = make_tokenizer()
    return hf.AutoModelForCausalLM.from_config(decoder_config(config_class, tokenizer, **options)), tokenizer


def idefics3(prefix="Idefics3"):
    tags = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = byte_level(
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tags]
    )
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = getattr(hf, f"{prefix}Processor")(
        image_processor=getattr(hf, f"{prefix}ImageProcessor")(**sizes),
        tokenizer=tokenizer,
        image_seq_len=4,
        chat_template=chat_template("User:", "<image>", "<end_of_utterance>Assistant:"),
        **(
            {"video_processor": hf.SmolVLMVideoProcessor(**sizes, fps=1, num_frames=8)}
            if prefix == "SmolVLM"
            else {}
        ),
    )
    config = getattr(hf, f"{prefix}Config")(
        text_config=decoder_config(hf.LlamaConfig, tokenizer).to_dict(),
        vision_config={**TOWER, "image_size": 32, "patch_size": 8},
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return hf.AutoModelForImageTextToText.from_config(config), processor


def vision_model(config_class, processor, text_config, **options):
    ids = {name: getattr(processor.tokenizer, name) for name in ("eos_token_id", "pad_token_id")}
    model = hf.AutoModelForImageTextToText.from_config(config_class(text_config=text_config, **options))
    model.generation_config.update(**ids)
    return model, processor


def paligemma(config_class, **options):
    images = hf.SiglipImageProcessor(size={"height": 32, "width": 32})
    images.image_seq_length = 16
    processor = hf.PaliGemmaProcessor(images, sentence_piece(["<image>"], bos="<bos>", eos="<eos>"))
    return vision_model(
        hf.PaliGemmaConfig,
        processor,
        decoder_config(config_class, processor.tokenizer, head_dim=16, **options),  # it has grown
        vision_config=hf.SiglipVisionConfig(**TOWER, image_size=32, patch_size=8, vision_use_head=False),
        image_token_index=processor.image_token_id,
        projection_dim=DECODER["hidden_size"],
    )


def llava():
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}),
        sentence_piece(["<image>"]),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=chat_template("USER: ", "<image>\n", " ASSISTANT:").removeprefix("{{ bos_token }}"),
    )
    return vision_model(
        hf.LlavaConfig,
        processor,
        decoder_config(hf.LlamaConfig, processor.tokenizer),
        vision_config=hf.CLIPVisionConfig(**TOWER, image_size=32, patch_size=8),
        image_token_index=processor.image_token_id,
    )


def pixtral():
    processor = hf.PixtralProcessor(
        hf.PixtralImageProcessor(size={"longest_edge": 96}, patch_size={"height": 16, "width": 16}),
        tekken(),
        chat_template=chat_template("[INST]", "[IMG]", "[/INST]"),
    )
    return vision_model(
        hf.LlavaConfig,
        processor,
        decoder_config(hf.MistralConfig, processor.tokenizer, head_dim=16, sliding_window=None),
        vision_config=hf.PixtralVisionConfig(**TOWER, image_size=96, patch_size=16, hidden_act="silu"),
        image_token_index=processor.image_token_id,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )


def fuyu():
    processor = hf.FuyuProcessor(hf.FuyuImageProcessor(size={"height": 120, "width": 180}), unigram())
    text_config = decoder_config(hf.PersimmonConfig, processor.tokenizer, **PERSIMMON)
    ids_and_size = {"image_token_id": processor.image_token_id, "hidden_size": text_config.hidden_size}
    return vision_model(hf.FuyuConfig, processor, text_config, **ids_and_size)


def mllama():
    turn_tokens = ["<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|end_of_text|>"]
    tokenizer = byte_level(turn_tokens, bos="<|begin_of_text|>", eos="<|eot_id|>")
    cross = {"num_hidden_layers": 6, "cross_attention_layers": [1, 4]}
    text_config = decoder_config(hf.MllamaTextConfig, tokenizer, **cross)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|image|>"]})  # it has no row in the head
    user, assistant = (f"<|start_header_id|>{role}<|end_header_id|>" for role in ("user", "assistant"))
    processor = hf.MllamaProcessor(
        hf.MllamaImageProcessor(size={"height": 48, "width": 48}),
        tokenizer,
        chat_template=chat_template(user, "<|image|>", "<|eot_id|>" + assistant),
    )
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_global_layers": 1}
    vision_config = hf.MllamaVisionConfig(
        **tower,
        attention_heads=2,
        image_size=48,
        patch_size=16,
        intermediate_layers_indices=[1],
        vision_output_dim=64,
    )
    model, _ = vision_model(
        hf.MllamaConfig,
        processor,
        text_config,
        vision_config=vision_config,
        image_token_index=processor.image_token_id,
    )
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids([*turn_tokens[2:], "<|eot_id|>"])
    return model, processor


def gemma3():
    template = chat_template(
        "<start_of_turn>user\n", "<start_of_image>", "<end_of_turn>\n<start_of_turn>model\n"
    )
    images, tokenizer = hf.Gemma3ImageProcessor(size={"height": 48, "width": 48}), gemma3_pieces()
    return vision_model(
        hf.Gemma3Config,
        hf.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=9),
        decoder_config(hf.Gemma3TextConfig, tokenizer, **GEMMA3),
        vision_config=hf.SiglipVisionConfig(**TOWER, image_size=48, patch_size=8, vision_use_head=False),
        mm_tokens_per_image=9,
        **{f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")},
    )


def qwen_vl(prefix, tower, text=None, **options):
    """A token is 16x16 pixels, and an image has 4 to 24 of them."""
    names = ["image_pad", "video_pad", "vision_start", "vision_end", "im_start"]
    tokenizer = byte_level([f"<|{name}|>" for name in names], eos="<|im_end|>", adds_bos=False)
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    template = chat_template("<|im_start|>user\n", placeholder, "<|im_end|>\n<|im_start|>assistant\n")
    is_qwen3 = prefix.startswith(("Qwen3", "Qwen4"))
    video_size = {
        "shortest_edge": 4 * 256,
        "longest_edge": (80 if is_qwen3 else 12) * 256,
    }  # all frames, or one
    processor = (hf.Qwen3VLProcessor if is_qwen3 else getattr(hf, f"{prefix}Processor"))(
        hf.Qwen2VLImageProcessor(size={"shortest_edge": 4 * 256, "longest_edge": 24 * 256}, patch_size=8),
        tokenizer,
        (hf.Qwen3VLVideoProcessor if is_qwen3 else hf.Qwen2VLVideoProcessor)(size=video_size, patch_size=8),
        chat_template=template.removeprefix("{{ bos_token }}"),
    )
    # A low base, so that the slow frequencies, which follow height and width, also turn.
    rope = {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [4, 3, 1] if is_qwen3 else [1, 2, 3]}
    return vision_model(
        getattr(hf, f"{prefix}Config"),
        processor,
        decoder_config(getattr(hf, f"{prefix}TextConfig"), tokenizer, rope_parameters=rope, **text or {}),
        vision_config={"depth": 2, "num_heads": 2, "patch_size": 8, **tower},
        **{f"{name.removesuffix('_pad')}_token_id": tokenizer.vocab[f"<|{name}|>"] for name in names[:4]},
        **options,
    )


def qwen2_audio():
    specials = ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>", "<|im_start|>"]
    tokenizer = byte_level(specials, eos="<|im_end|>", adds_bos=False)
    processor = hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(feature_size=16, chunk_length=3), tokenizer)
    tower = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
    config = hf.Qwen2AudioConfig(
        audio_config={**tower, "num_mel_bins": 16, "max_source_positions": 150},
        text_config=decoder_config(hf.Qwen2Config, tokenizer),
        audio_token_index=processor.audio_token_id,
    )
    return hf.Qwen2AudioForConditionalGeneration(config), processor


def whisper():
    """Its window is 3 s."""
    names = ["startoftranscript", "en", "zh", "de", "translate", "transcribe", "startofprev", "notimestamps"]
    specials = [f"<|{name}|>" for name in names]
    vocabulary = {piece: index for index, piece in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = hf.WhisperTokenizer(vocab=vocabulary, merges=[], additional_special_tokens=specials)
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(specials), strict=True))
    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], tokenizer.eos_token_id)
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    config = hf.WhisperConfig(
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **{
            "vocab_size": len(tokenizer),
            "d_model": 32,
            "num_mel_bins": 16,
            "max_source_positions": 150,
            **ends,
        },
        begin_suppress_tokens=None,
    )
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(
        **ends,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "zh", "de")},
        task_to_id={task: ids[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        prev_sot_token_id=ids["startofprev"],
        # So many that they change most answers.
        suppress_tokens=[*range(0, 256, 2), *ids.values()],
        begin_suppress_tokens=[*range(1, 200, 2), tokenizer.eos_token_id],
    )
    return model, hf.WhisperProcessor(hf.WhisperFeatureExtractor(feature_size=16, chunk_length=3), tokenizer)


# Caps low enough to bite, and a window shorter than the prompts.
GEMMA2 = {
    "sliding_window": 10,
    "query_pre_attn_scalar": 9,
    "attn_logit_softcapping": 3.0,
    "final_logit_softcapping": 4.0,
}
# Earlier versions of the oracle forget PaliGemma's cap on its logits.
PALIGEMMA2 = (
    GEMMA2 if Version(hf.__version__) >= Version("5.27") else GEMMA2 | {"final_logit_softcapping": None}
)
GEMMA3 = {
    "head_dim": 16,
    "sliding_window": 10,
    "query_pre_attn_scalar": 9,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
    },
}
QWEN2_5_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "out_hidden_size": 48,
    "window_size": 32,
    "fullatt_block_indexes": [1],
}
PERSIMMON = {"num_key_value_heads": 4, "hidden_size": 64, "rope_theta": 25000.0}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TEXT_MODELS = {
    "llama": partial(text_model, hf.LlamaConfig, tie_word_embeddings=True),
    "llama3": partial(
        text_model,
        hf.LlamaConfig,
        attention_bias=True,
        mlp_bias=True,
        rope_parameters={**LLAMA3_ROPE, "rope_theta": 500.0, "original_max_position_embeddings": 32},
    ),
    "mistral": partial(text_model, hf.MistralConfig, sentence_piece, head_dim=16, sliding_window=11),
    "qwen2": partial(
        text_model, hf.Qwen2Config, use_sliding_window=True, sliding_window=9, max_window_layers=1
    ),
    "qwen3": partial(
        text_model,
        hf.Qwen3Config,
        head_dim=32,
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 256,
        },
    ),
    "gemma": partial(text_model, hf.GemmaConfig, sentence_piece, head_dim=16, num_key_value_heads=1),
    "gemma2": partial(text_model, hf.Gemma2Config, sentence_piece, head_dim=16, **GEMMA2),
    "persimmon": partial(text_model, hf.PersimmonConfig, unigram, **PERSIMMON),
    "gemma3_text": partial(
        text_model, hf.Gemma3TextConfig, gemma3_pieces, **GEMMA3, final_logit_softcapping=4.0
    ),
}
# These run in transformers' code.
OPT_MODELS = {
    "opt": partial(text_model, hf.OPTConfig, OptFiles, ffn_dim=80),
    "opt_350m": partial(
        text_model, hf.OPTConfig, OptFiles, ffn_dim=80, word_embed_proj_dim=24, do_layer_norm_before=False
    ),
}
VISION_MODELS = {
    "idefics3": idefics3,
    "smolvlm": partial(idefics3, "SmolVLM"),
    "paligemma": partial(paligemma, hf.GemmaConfig, num_key_value_heads=1),
    "paligemma2": partial(paligemma, hf.Gemma2Config, **PALIGEMMA2),
    "llava": llava,
    "pixtral": pixtral,
    "pixtral_mistral": pixtral,  # the same weights, saved in Mistral's own format
    "fuyu": fuyu,
    "mllama": mllama,
    "gemma3": gemma3,
    "qwen2_vl": partial(qwen_vl, "Qwen2VL", {"embed_dim": 32, "hidden_size": 48}, tie_word_embeddings=True),
    "qwen2_5_vl": partial(qwen_vl, "Qwen2_5_VL", QWEN2_5_TOWER),
}
MEDIA_MODELS = VISION_MODELS | {"qwen2_audio": qwen2_audio, "whisper": whisper}


@torch.no_grad()
def randomise(model):
    """Weights under which every part matters. With transformers' own, a wrong mask could go unseen."""
    for name, weight in model.named_parameters():
        if name.endswith("gate"):
            weight.normal_(0.7, 0.1)
        elif name.endswith("A_log"):  # slow decay, so that a recurrent state remembers the whole prompt
            weight.normal_(-3.5, 0.7)
        elif name.endswith("_proj") and weight.dim() == 3:  # stacked experts
            weight.normal_(0, 1.5 / max(weight.shape[1:]) ** 0.5)
        elif weight.dim() == 1:
            weight += 0.1 * torch.randn_like(weight)
        elif name.endswith("embed_tokens.weight") and "vision" not in name:
            # A large tied head only repeats its input, and Gemma scales its embeddings up.
            is_head = weight is getattr(model.get_output_embeddings(), "weight", None)
            weight.normal_(0, 0.05 if "gemma" in model.config.model_type else 0.2 if is_head else 1.0)
        else:
            weight.normal_(0, 1.5 / weight[0].numel() ** 0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(0, 0.2)


def save_checkpoint(name, folder):
    torch.manual_seed(0)
    from tests.support.attention_models import ATTENTION_MODELS  # these build on this file
    from tests.support.hf_media_models import HF_MEDIA_MODELS
    from tests.support.mixer_models import MIXER_MODELS

    makers = TEXT_MODELS | OPT_MODELS | MEDIA_MODELS | HF_MEDIA_MODELS | MIXER_MODELS | ATTENTION_MODELS
    model, processor = makers[name]()
    randomise(model)
    if name == "pixtral_mistral":
        return save_in_mistral_format(model, folder)
    model.save_pretrained(folder, max_shard_size="100KB" if name == "llama3" else "1GB")
    processor.save_pretrained(folder)
    return folder


def edited_copy(folder, target, file_name, **changes):
    """A copy of a checkpoint with some keys of one JSON file changed. None removes a key."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    content = json.loads((target / file_name).read_text()) | changes
    kept = {key: value for key, value in content.items() if value is not None or key not in changes}
    (target / file_name).write_text(json.dumps(kept))
    return target
