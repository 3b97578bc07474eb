"""Tiny random checkpoints, saved by transformers with its real processor classes."""

from functools import partial

import torch
import transformers as hf

from tests.support.tokenizers import byte_level, sentence_piece

DECODER = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def chat_template(start, marker, end):
    return (
        "{{ bos_token }}{% for message in messages %}" + start + "{% for part in message['content'] %}"
        "{% if part['type'] == 'image' %}" + marker + "{% else %}{{ part['text'] }}{% endif %}"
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
        **({"video_processor": hf.SmolVLMVideoProcessor()} if prefix == "SmolVLM" else {}),
    )
    config = getattr(hf, f"{prefix}Config")(
        text_config=decoder_config(hf.LlamaConfig, tokenizer).to_dict(),
        vision_config={**TOWER, "image_size": 32, "patch_size": 8},
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return hf.AutoModelForImageTextToText.from_config(config), processor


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
}
VISION_MODELS = {"idefics3": idefics3, "smolvlm": partial(idefics3, "SmolVLM")}


@torch.no_grad()
def randomise(model):
    """Weights under which every part matters. With transformers' own, a wrong mask could go unseen."""
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight += 0.1 * torch.randn_like(weight)
        elif "embed_tokens" in name:
            is_head = weight is model.get_output_embeddings().weight
            weight.normal_(0, 0.2 if is_head else 1.0)  # a large tied head only repeats its input
        else:
            weight.normal_(0, 1.5 / weight[0].numel() ** 0.5)


def save_checkpoint(name, folder):
    torch.manual_seed(0)
    model, processor = (TEXT_MODELS | VISION_MODELS)[name]()
    randomise(model)
    model.save_pretrained(folder, max_shard_size="100KB" if name == "llama3" else "1GB")
    processor.save_pretrained(folder)
    return folder
