"""Tiny models with no KV cache, and what transformers computes with them."""

import numpy as np
import torch
import transformers as hf
from tokenizers import processors

from tests.support.tokenizers import byte_level

CONTEXT = 40  # the most tokens of an input
PAD_ID = 3
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_BERT = _SIZES | {"max_position_embeddings": CONTEXT}
_ROBERTA = _SIZES | {"max_position_embeddings": CONTEXT + PAD_ID + 1, "type_vocab_size": 1}
_DISTILBERT = {"dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 2, "max_position_embeddings": CONTEXT}
_MODERNBERT = _BERT | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2}
_BIASES = {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "classifier_bias": True}
_DECODER = _BERT | {"num_key_value_heads": 1, "head_dim": 32}
_TWO_WAY = _DECODER | {"is_causal": False}
_GEMMA = _DECODER | {
    "use_bidirectional_attention": True,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 24,
}

# By name: transformers' class, and its config.
ENCODERS = {
    "bert": ("BertModel", _BERT),
    "bert pretraining": ("BertForPreTraining", _BERT | {"hidden_act": "gelu_new"}),
    "roberta": ("RobertaForMaskedLM", _ROBERTA),
    "xlm-roberta": ("XLMRobertaModel", _ROBERTA | {"type_vocab_size": 2}),
    "camembert": ("CamembertForMaskedLM", _ROBERTA),
    "distilbert": ("DistilBertForMaskedLM", _DISTILBERT),
    "modernbert": ("ModernBertForMaskedLM", _MODERNBERT),
    "modernbert biased": ("ModernBertModel", _MODERNBERT | _BIASES),
    "embeddinggemma": ("Gemma3TextModel", _GEMMA),
    "llama": ("LlamaModel", _TWO_WAY),
    "mistral": ("MistralModel", _TWO_WAY | {"sliding_window": 4}),
    "qwen2": ("Qwen2ForCausalLM", _TWO_WAY),
    "qwen3": ("Qwen3Model", _TWO_WAY),
}
CLASSIFIERS = {
    "bert pairs": ("BertForSequenceClassification", _BERT),
    "xlm-roberta pairs": ("XLMRobertaForSequenceClassification", _ROBERTA | {"type_vocab_size": 2}),
    "distilbert pairs": ("DistilBertForSequenceClassification", _DISTILBERT),
    "modernbert pairs": ("ModernBertForSequenceClassification", _MODERNBERT | _BIASES),
    "modernbert mean": ("ModernBertForSequenceClassification", _MODERNBERT | {"classifier_pooling": "mean"}),
    "llama pairs": ("LlamaForSequenceClassification", _TWO_WAY),
}
TAGGERS = {
    "bert tags": ("BertForTokenClassification", _BERT),
    "roberta tags": ("RobertaForTokenClassification", _ROBERTA),
    "modernbert tags": ("ModernBertForTokenClassification", _MODERNBERT),
}


def pair_tokenizer(has_types):
    """Frames a pair as BERT's does."""
    names = ["input_ids", "attention_mask"]
    if has_types:
        names.append("token_type_ids")
    tokenizer = byte_level(model_input_names=names)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1",
        special_tokens=[("<s>", tokenizer.bos_token_id), ("</s>", tokenizer.eos_token_id)],
    )
    return tokenizer


def _randomise(model):
    """Give weights under which a wrong mask or position shows."""
    for weight in model.parameters():
        if weight.dim() == 1:
            weight += 0.1 * torch.randn_like(weight)
        else:
            weight.normal_(0, 1.5 / weight.shape[1] ** 0.5)


class TinyEncoder:
    """A checkpoint in `folder`, and the model in transformers that wrote it."""

    def __init__(self, name, folder):
        class_name, values = (ENCODERS | CLASSIFIERS | TAGGERS)[name]
        model_class = getattr(hf, class_name)
        shared = {"vocab_size": 272, "pad_token_id": PAD_ID, "bos_token_id": 1, "eos_token_id": 2}
        config = model_class.config_class(num_labels=3, **shared, **values)
        torch.manual_seed(0)
        self.folder = folder
        self.model = model_class(config).eval().requires_grad_(False)
        _randomise(self.model)
        self.model.save_pretrained(folder)
        self.tokenizer = pair_tokenizer(has_types=getattr(config, "type_vocab_size", 0) > 1)
        self.tokenizer.save_pretrained(folder)

    @torch.inference_mode()
    def states(self, token_ids):
        """Return the last hidden states of one input."""
        return self.model.base_model(torch.tensor([token_ids])).last_hidden_state[0].numpy()


def random_inputs(lengths):
    """Token ids of these lengths. Each of the longer ones has two pad tokens inside it."""
    generator = np.random.default_rng(0)
    inputs = []
    for length in lengths:
        token_ids = generator.integers(PAD_ID + 1, 256, length)
        if length > 8:
            token_ids[[0, length // 2]] = PAD_ID
        inputs.append(token_ids.tolist())
    return inputs


def cosines(left, right):
    """Return the cosine of each row of `left` with that of `right`."""
    lengths = np.linalg.norm(left, axis=-1) * np.linalg.norm(right, axis=-1)
    return (left * right).sum(axis=-1) / lengths
