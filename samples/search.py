"""Indexes PDFs, finds the passages that fit a question, reranks them, and answers from the best one.

First start its three models on one Triton:  despina serve --model-repository samples/search_models
"""

import argparse
import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pypdfium2
import tritonclient.grpc.aio as grpc
from tritonclient.utils import InferenceServerException

PASSAGE_WORDS = 120  # which fit the embedder's 256 tokens
OVERLAP_WORDS = 30  # so that a sentence at the edge of one passage is whole in the next
PASSAGES_PER_REQUEST = 1000
NUM_CANDIDATES = 20  # that the reranker reads
NUM_SHOWN = 3


class Passage(NamedTuple):
    source: str  # the file and the page
    text: str


def read_passages(file: Path) -> list[Passage]:
    """Cut the text of each page of a PDF into passages."""
    try:
        document = pypdfium2.PdfDocument(file)
    except pypdfium2.PdfiumError as error:  # it is empty or broken, or needs a password
        print(f"Skipping {file.name}: {error}")
        return []
    passages = []
    with closing(document):
        for number, page in enumerate(document, start=1):
            words = page.get_textpage().get_text_bounded().split()
            if not words:
                print(f"Skipping page {number} of {file.name}, which has no text.")
                continue
            starts = range(0, max(len(words) - OVERLAP_WORDS, 1), PASSAGE_WORDS - OVERLAP_WORDS)
            for start in starts:
                text = " ".join(words[start : start + PASSAGE_WORDS])
                passages.append(Passage(f"{file.name}, page {number}", text))
    return passages


async def call(client: grpc.InferenceServerClient, model: str, **inputs: object) -> grpc.InferResult:
    """Send each of `inputs` as JSON, and return the model's one response."""
    tensors = []
    for name, value in inputs.items():
        array = np.array([json.dumps(value).encode()], object)
        tensors.append(grpc.InferInput(name, [1], "BYTES").set_data_from_numpy(array))

    async def requests() -> AsyncIterator[dict]:
        yield {"model_name": model, "inputs": tensors}

    ((result, error),) = [response async for response in client.stream_infer(requests())]
    if error:
        raise error
    return result


async def embed(client: grpc.InferenceServerClient, texts: list[str]) -> np.ndarray:
    """Return a vector of length 1 for each text."""
    parts = []
    for start in range(0, len(texts), PASSAGES_PER_REQUEST):
        request = {"input": texts[start : start + PASSAGES_PER_REQUEST], "truncate_prompt_tokens": -1}
        result = await call(client, "embedder", embedding_request=request)
        parts.append(result.as_numpy("vectors"))
    return np.concatenate(parts)


async def rerank(
    client: grpc.InferenceServerClient, question: str, passages: list[Passage]
) -> list[tuple[float, Passage]]:
    """Return the passages with their scores, the best first."""
    texts = [passage.text for passage in passages]
    request = {"query": question, "input": texts, "truncate_prompt_tokens": -1}
    result = await call(client, "reranker", embedding_request=request)
    scores = result.as_numpy("scores")[:, 0].tolist()
    return sorted(zip(scores, passages, strict=True), reverse=True)


async def answer(client: grpc.InferenceServerClient, question: str, passage: Passage) -> str:
    content = f"{passage.text}\n\nAnswer in one sentence, from the text above: {question}"
    result = await call(
        client,
        "writer",
        messages=[{"role": "user", "content": content}],
        sampling_parameters={"max_tokens": 80, "temperature": 0},
    )
    return result.as_numpy("text_output")[0].decode().strip()


async def search(url: str, question: str, pdfs: list[Path]) -> None:
    passages = [passage for file in pdfs for passage in read_passages(file)]
    if not passages:
        raise SystemExit("These PDFs have no text. ColPali or ColQwen can search scanned pages as pictures.")

    async with grpc.InferenceServerClient(url) as client:
        index = await embed(client, [passage.text for passage in passages])
        print(f"Indexed {len(passages)} passages.\n\n> {question}\n")

        (question_vector,) = await embed(client, [question])
        nearest = np.argsort(-(index @ question_vector))[:NUM_CANDIDATES]
        ranked = await rerank(client, question, [passages[row] for row in nearest])
        for score, passage in ranked[:NUM_SHOWN]:
            print(f"{score:7.2f}  {passage.source}: {passage.text[:60]}...")

        _, best = ranked[0]
        print(f"\n{await answer(client, question, best)} [{best.source}]")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="How long is the warranty on the kettle?")
    parser.add_argument(
        "--pdfs", type=Path, nargs="+", default=sorted(Path(__file__).parent.glob("documents/*.pdf"))
    )
    parser.add_argument("--url", default="127.0.0.1:8001")
    try:
        asyncio.run(search(**vars(parser.parse_args())))
    except (InferenceServerException, pypdfium2.PdfiumError, FileNotFoundError) as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from error
