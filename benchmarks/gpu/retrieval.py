"""Embed texts with a model of BERT-base's size, through the library and with transformers' padded batches."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf

from benchmarks.gpu.report import Report
from benchmarks.gpu.timing import DEVICE, DTYPE, HAS_GPU, median_seconds
from despina import Engine

_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_TINY_SIZES = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_MIN_WORDS = 6  # which a query has
_MAX_WORDS = 510
_BATCH_SIZES = (32, 128, 512)  # of transformers; the fastest counts
_MIN_COSINE = 0.999

Embed = Callable[[list[str]], np.ndarray]


def write_encoder(folder: Path, is_tiny: bool) -> list[str]:
    """Save a BERT with random weights, for both sides to load. Return its words, which are one token each."""
    config = hf.BertConfig(**_TINY_SIZES) if is_tiny else hf.BertConfig()
    torch.manual_seed(0)
    hf.BertModel(config).to(DTYPE).save_pretrained(folder)
    words = [f"w{index}" for index in range(config.vocab_size - len(_SPECIAL_TOKENS))]
    vocabulary = {token: index for index, token in enumerate(_SPECIAL_TOKENS + words)}
    hf.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return words


def mixed_texts(words: list[str], count: int) -> list[str]:
    """Draw texts whose lengths are even on a logarithmic scale, so that most are short."""
    rng = np.random.default_rng(0)
    lengths = np.geomspace(_MIN_WORDS, _MAX_WORDS, count).round().astype(int)
    texts = []
    for length in rng.permutation(lengths):
        indices = rng.integers(len(words), size=length)
        texts.append(" ".join(words[index] for index in indices))
    return texts


class PaddedEncoder:
    """Embeds as sentence-transformers does: sorted by length, in padded batches, by mean pooling."""

    def __init__(self, folder: Path) -> None:
        # cuDNN's attention builds a plan for each new shape, so for each batch. That would flatter our ratio.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        self.model = hf.BertModel.from_pretrained(folder, dtype=DTYPE).to(DEVICE).eval()

    @torch.inference_mode()
    def embed(self, texts: list[str], batch_size: int = 1) -> np.ndarray:
        order = np.argsort([-len(text) for text in texts])
        batches = []
        for first in range(0, len(texts), batch_size):
            batch = [texts[index] for index in order[first : first + batch_size]]
            inputs = self.tokenizer(batch, padding=True, return_tensors="pt").to(DEVICE)
            hidden = self.model(**inputs).last_hidden_state.float()
            sums = (hidden * inputs["attention_mask"][..., None]).sum(dim=1)
            batches.append(F.normalize(sums, dim=1))
        return torch.cat(batches).cpu().numpy()[order.argsort()]


def check_agreement(ours: np.ndarray, theirs: np.ndarray) -> None:
    """Raise unless these unit vectors agree.

    Random weights make all vectors alike, so each must also be nearer to its own than to any other.
    """
    cosines = ours.astype(np.float64) @ theirs.T
    lowest = cosines.diagonal().min()
    if not lowest >= _MIN_COSINE:
        raise ValueError(f"a vector has a cosine of only {lowest:.5f} with transformers'")
    num_confused = np.count_nonzero(cosines.argmax(axis=1) != np.arange(len(ours)))
    if num_confused:
        raise ValueError(f"{num_confused} vectors are nearer to those of other texts than to their own")


def _time_texts(report: Report, name: str, embed: Embed, texts: list[str]) -> float:
    """Report the rates of `embed`, from strings to an array on the host. Return its seconds."""
    seconds = median_seconds(lambda: embed(texts), repeats=3)
    num_tokens = sum(len(text.split()) + 2 for text in texts)  # with [CLS] and [SEP]
    report.figure(f"{name}, {len(texts)} texts", len(texts) / seconds, "texts/s")
    report.figure(f"{name}, their tokens", num_tokens / seconds, "tok/s")
    return seconds


def _time_query(report: Report, name: str, embed: Embed, query: str) -> float:
    seconds = median_seconds(lambda: embed([query]), repeats=3 if report.is_tiny else 200)
    report.figure(f"{name}, one short query", 1000 * seconds, "ms")
    return seconds


def run(report: Report, scratch: Path) -> None:
    words = write_encoder(scratch, report.is_tiny)
    texts = mixed_texts(words, 12 if report.is_tiny else 2000)
    query = " ".join(words[:_MIN_WORDS])
    dtype = str(DTYPE).removeprefix("torch.")
    with Engine(scratch, own_process=HAS_GPU, dtype=dtype, pooler_config={"pooling_type": "MEAN"}) as engine:
        ours = engine.embed([query, *texts])
        ours[:1] = engine.embed([query])  # alone, it runs as a graph
        our_seconds = _time_texts(report, "Despina", engine.embed, texts)
        our_latency = _time_query(report, "Despina", engine.embed, query)

    peer = PaddedEncoder(scratch)
    check_agreement(ours, peer.embed([query, *texts], _BATCH_SIZES[0]))
    their_times = []
    for size in _BATCH_SIZES:
        embed = partial(peer.embed, batch_size=size)
        their_times.append(_time_texts(report, f"transformers in batches of {size}", embed, texts))
    their_latency = _time_query(report, "transformers", peer.embed, query)
    report.figure("Despina beside transformers, texts", min(their_times) / our_seconds, "times", at_least=1.5)
    report.figure("Despina beside transformers, a query", their_latency / our_latency, "times", at_least=1.5)
