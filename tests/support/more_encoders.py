"""Tiny encoders of any of transformers' classes, and a check of their states."""

import numpy as np
import torch
import transformers as hf

from tests.support.checkpoints import randomise
from tests.support.text_encoders import PAD_ID, TinyEncoder, pair_tokenizer

SIZES = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 44,
    "pad_token_id": PAD_ID,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "num_labels": 3,
}


class AnyEncoder(TinyEncoder):
    """A checkpoint of the class `class_name`, whose config has these `changes`."""

    def __init__(self, class_name, folder, **changes):
        model_class = getattr(hf, class_name)
        config = model_class.config_class(**SIZES | changes)
        torch.manual_seed(0)
        self.folder = folder
        self.model = model_class(config).eval().requires_grad_(False)
        randomise(self.model)
        self.model.save_pretrained(folder)
        self.tokenizer = pair_tokenizer(has_types=getattr(config, "type_vocab_size", 0) > 1)
        self.tokenizer.save_pretrained(folder)


def both_states(engine, tiny, inputs):
    """Return the states of all the tokens of `inputs`: the engine's, and those of transformers."""
    actual = engine.embed_tokens(inputs, use_activation=False)
    expected = [tiny.states(token_ids) for token_ids in inputs]
    return np.concatenate(actual), np.concatenate(expected)


def check_pairs(engine, tiny):
    query = "Why is it?"
    documents = ["x", "It is the light.", "Because of that thing"]
    actual = engine.classify(documents, query, use_activation=False)
    for document, logits in zip(documents, actual, strict=True):
        pair = tiny.tokenizer(query, document, return_tensors="pt")
        np.testing.assert_allclose(logits, tiny.model(**pair).logits[0], atol=1e-4)


def check_tags(engine, tiny, inputs):
    actual = engine.classify_tokens(inputs, use_activation=False)
    for token_ids, logits in zip(inputs, actual, strict=True):
        np.testing.assert_allclose(logits, tiny.model(torch.tensor([token_ids])).logits[0], atol=1e-4)
