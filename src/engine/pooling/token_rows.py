"""Reads a few tokens' rows of a language model's head from its checkpoint, to serve as a classifier."""

from collections.abc import Sequence

import torch
from torch import Tensor

from despina.engine.models.family import Family
from despina.engine.models.weight_files import WeightFiles, check_shape
from despina.engine.quantization.stored_matrix import StoredMatrix
from despina.errors import LoadError

# What checkpoints call the two matrices. Any path may come before these names.
_HEAD = r"(.*\.)?(lm_head|embed_out)\."
_EMBEDDINGS = r"(.*\.)?(embed_tokens|wte|word_embeddings|embed_in)\."
_OUTSIDE_LANGUAGE_MODEL = r"(?!.*(vis|audio|encoder|talker|mtp|\.\d+\.))"
_VIEW = ((_OUTSIDE_LANGUAGE_MODEL + _HEAD, "head."), (_OUTSIDE_LANGUAGE_MODEL + _EMBEDDINGS, "embeddings."))


def _token_ids(family: Family, tokens: Sequence[int | str]) -> list[int]:
    has_texts = any(isinstance(token, str) for token in tokens)
    vocabulary = family.load_tokenizer().get_vocab() if has_texts else {}
    token_ids = []
    for token in tokens:
        if isinstance(token, str) and token not in vocabulary:
            raise LoadError(f"`classifier_from_token` has {token!r}, which is no token of the vocabulary")
        token_ids.append(vocabulary[token] if isinstance(token, str) else token)
    return token_ids


def read_token_rows(family: Family, tokens: Sequence[int | str]) -> tuple[Tensor, Tensor]:
    """Return the weights and the biases that give the logits of `tokens`, in float32 on the host."""
    token_ids = _token_ids(family, tokens)
    stored = dict(WeightFiles(family, _VIEW).stored(torch.device("cpu")))
    spec = family.decoder_spec()
    weight = stored.get("head.weight")
    text_config = family.config.get_text_config(decoder=True)
    is_tied = any(getattr(part, "tie_word_embeddings", False) for part in (family.config, text_config))
    if weight is None and is_tied:
        weight = stored.get("embeddings.weight")
    if weight is None:
        raise LoadError(f"{family.checkpoint.name} scores by tokens' logits, but lacks lm_head.weight")
    check_shape("lm_head.weight", weight.shape, (spec.vocab_size, family.state_size))

    matrix = StoredMatrix.of(weight)
    rows = [matrix.values(torch.float32, slice(token_id, token_id + 1)) for token_id in token_ids]
    bias = stored.get("head.bias")
    if not isinstance(bias, Tensor):
        bias = torch.zeros(spec.vocab_size)
    return torch.cat(rows), bias[token_ids].float()
