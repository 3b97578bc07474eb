"""Tells OpenAI's token ids from the model's own, and turns them back into text.

LangChain's `OpenAIEmbeddings` sends each text as the ids of OpenAI's vocabulary, whatever the model, and no
header says so. Taken for the model's own, they would give the vectors of nonsense. The ids themselves tell:

- An embedder's own ids lie between its special tokens, such as `[CLS]` and `[SEP]`.
- A tokenizer's ids survive: they come out the same when their text is tokenised again. A few of another's
  often do too. Without those special tokens, that leaves a doubt, which is refused.
"""

import asyncio
import heapq
from typing import Any

import msgspec

from despina.gateway import limits
from despina.gateway.errors import ApiError
from despina.gateway.openai_vocabulary import NAME, load_vocabulary
from despina.gateway.pooling_inputs import Entries, text_entry
from despina.gateway.token_probe import EDGE_TOKENS, SAMPLE_TOKENS, TokenProbe, is_most, survives

_NUM_SAMPLES = 4  # of the longest inputs
_REMEDY = (
    "In LangChain's `OpenAIEmbeddings`, set `check_embedding_ctx_length=False`, so that it sends text. "
    "If the ids are this model's own, send `add_special_tokens: false` with them"
)


def may_be_openais(inputs: Entries, encoding_format: str, user_agent: str) -> bool:
    """Return whether the request is like LangChain's: lists of token ids, from OpenAI's Python client.

    A router may replace that client's name, but it passes on its default of base64.
    """
    is_openais_client = "OpenAI/Python" in user_agent or encoding_format == "base64"
    return is_openais_client and inputs.is_list and all(entry.is_token_ids for entry in inputs.items)


async def read_openai_tokens(
    inputs: Entries, model_name: str, probe: TokenProbe, prefers_openais: bool
) -> Entries:
    """Return `inputs` as texts if their ids are OpenAI's, or as they are if the model's.

    A doubt is refused, unless the server's operator `prefers_openais`.
    """
    longest = heapq.nlargest(_NUM_SAMPLES, inputs.items, key=lambda entry: len(entry.json))
    samples = [_ends_of(msgspec.json.decode(entry.json)) for entry in longest]
    vocabulary = await asyncio.to_thread(load_vocabulary, model_name)
    frame = await probe.frame()
    if frame.after and all(map(frame.surrounds, samples)):
        # The special tokens may be punctuation to OpenAI, with which a text can start and end.
        are_openais = vocabulary and _most_survive_openais(samples, vocabulary, edge=0)
        if are_openais and not await probe.most_survive(samples, frame):
            raise _doubt()
        return inputs
    if not vocabulary:
        raise _refusal(
            "may be of OpenAI's vocabulary and not of this model's, and this server cannot read them "
            f"without tiktoken's `{NAME}` in its TIKTOKEN_CACHE_DIR"
        )
    are_openais = _most_survive_openais(samples, vocabulary, EDGE_TOKENS)
    if are_openais and prefers_openais:
        return await _as_texts(inputs, vocabulary)
    are_own = await probe.most_survive(samples, frame)
    if are_own and are_openais:
        raise _doubt(". If all such requests are LangChain's, start the server with --openai-langchain")
    if are_own and not frame.after:
        return inputs
    if not are_openais:
        flaw = (
            "lack this model's special tokens" if frame.after else "are not as this model's tokenizer gives"
        )
        raise _refusal(f"{flaw}, and are not of OpenAI's `{NAME}` either")
    return await _as_texts(inputs, vocabulary)


def _ends_of(token_ids: list[int]) -> list[int]:
    """Leave out the middle of a long list, which no test reads."""
    del token_ids[2 * SAMPLE_TOKENS : -SAMPLE_TOKENS]
    return token_ids


def _refusal(cause: str) -> ApiError:
    return ApiError(400, f"the token ids in `input` {cause}. {_REMEDY}", "input")


def _doubt(hint: str = "") -> ApiError:
    return _refusal(f"may be of this model's vocabulary or of OpenAI's, which would be another text{hint}")


def _most_survive_openais(samples: list[list[int]], vocabulary: Any, edge: int) -> bool:
    starts = [sample[:SAMPLE_TOKENS] for sample in samples]
    survived = []
    for token_ids in starts:
        try:
            text = vocabulary.decode(token_ids)
        except KeyError:  # an id that it does not have
            return False
        # By default, LangChain encodes `<|endoftext|>` as any other text.
        readings = (vocabulary.encode_ordinary(text), vocabulary.encode(text, allowed_special="all"))
        survived.append(any(survives(token_ids, again, edge) for again in readings))
    return is_most(starts, survived)


async def _as_texts(inputs: Entries, vocabulary: Any) -> Entries:
    texts = []
    size = limits.Budget(limits.DECODED_BYTES)
    pacer = limits.Pacer()
    for index, entry in enumerate(inputs.items):
        token_ids = msgspec.json.decode(entry.json)
        limits.TOKENS_TO_DECODE.check(len(token_ids), "input")
        try:
            text = vocabulary.decode(token_ids, errors="ignore")  # a cut may have split a character
        except KeyError as error:
            raise _refusal(f"are of OpenAI's vocabulary, but not those in `input[{index}]`") from error
        size.spend(len(text))
        texts.append(text_entry(text))
        await pacer.after(1 + len(token_ids) // 32)
    return inputs._replace(items=texts)
