"""Documents for the shipped SmolVLM, through Triton and OpenAI's client."""

import base64

import httpx
import openai
import pytest

from tests.support.footage import document_of, file_part
from tests.support.media import CAT, turn
from tests.support.pdfs import page_copied, pdf_of, spelt_out, text_field
from tests.support.server import TIMEOUT


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=server.openai_url, api_key="unused", max_retries=0, timeout=300) as client:
        yield client


def test_a_pdfs_pages_reach_the_model(server, client):
    def ask(*parts):
        messages = [turn("user", *parts, "What animal is in the picture?")]
        return client.chat.completions.create(model="smolvlm", messages=messages, max_tokens=12)

    def count_tokens(*parts):
        body = {"model": "smolvlm", "messages": [turn("user", *parts, "What animal is in the picture?")]}
        return len(httpx.post(f"{server.gateway_url}/tokenize", json=body, timeout=TIMEOUT).json()["tokens"])

    one, two = (file_part(document_of(pages, "PDF")) for pages in ([CAT], [CAT, CAT]))
    answer = ask(one)
    assert "cat" in answer.choices[0].message.content.lower()
    assert answer.usage.prompt_tokens == count_tokens(one) < count_tokens(two) == count_tokens(one, one)
    content = [
        {"type": "input_file", **one["file"]},
        {"type": "input_text", "text": "What animal is in the picture?"},
    ]
    response = client.responses.create(
        model="smolvlm", input=[{"role": "user", "content": content}], max_output_tokens=12
    )
    assert response.output_text == answer.choices[0].message.content
    question = {"type": "text", "text": "What animal is in the picture?"}
    for kind, data in (("document", document_of([CAT], "PDF")), ("image", CAT)):
        block = {"type": kind, "source": {"type": "base64", "data": base64.b64encode(data).decode()}}
        body = {"model": "smolvlm", "messages": [{"role": "user", "content": [block, question]}]}
        reply = httpx.post(f"{server.openai_url}/messages", json=body | {"max_tokens": 12}, timeout=TIMEOUT)
        assert "cat" in reply.json()["content"][0]["text"].lower()
    with pytest.raises(openai.BadRequestError, match=r"needs `file\.file_data`"):
        ask({"type": "file", "file": {"file_id": "file-1"}})


def test_the_model_reads_a_page_that_was_copied_from_a_form(server):
    data = page_copied(pdf_of(annotations=[text_field("Marigold")], form={}))
    (answer,) = server.ask(
        "smolvlm", text_input="What is written?", image=[data], sampling={"max_tokens": 12}
    )
    assert "Marigold" in answer["text_output"]
    with pytest.raises(Exception, match="image 0: the PDF does not embed its font `Futhark`"):
        server.ask("smolvlm", text_input="Why?", image=[pdf_of(**spelt_out("ᚠᚢ", "Futhark"))])
