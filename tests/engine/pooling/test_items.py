"""Images and messages in a chat template: Qwen3-VL's embedder and reranker, and chat models."""

import io
from queue import SimpleQueue

import msgspec
import numpy as np
import pypdfium2
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image
from tokenizers import processors

from despina import Engine
from despina.engine.inputs.media_decoder import MediaReader
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import parse_sampling_params
from despina.engine.pooling.inputs import PoolingCall
from despina.errors import InvalidRequest
from tests.support.clients import run_client
from tests.support.image_retrievers import Retriever
from tests.support.media import file_of, picture, turn
from tests.support.pdfs import coloured_pages

pytestmark = pytest.mark.usefixtures("shared_decoders")

SETTINGS = {"dtype": "float32", "kv_cache_memory_bytes": 1 << 22}
TOLERANCE = 1e-4
WIDE = picture(90, 40)
TALL = picture(50, 70, seed=1)
PDF = coloured_pages()
PAGES = [file_of(page.render(scale=2).to_pil()) for page in pypdfium2.PdfDocument(PDF)]
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}" + IMAGE + "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
# It saves an embedder in the form in which Qwen3-VL-Embedding is published, and a CLIP.
ORACLE = """
import json, sys
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

folder = sys.argv[1]
wide, tall = Image.open(f"{folder}/wide.png"), Image.open(f"{folder}/tall.png")
base = Transformer(f"{folder}/base", processing_kwargs={"chat_template": {"add_generation_prompt": True}})
model = SentenceTransformer(
    modules=[base, Pooling(48, "lasttoken"), Normalize()],
    prompts={"default": "Represent the user's input."},
    default_prompt_name="default",
    device="cpu",
)
model.save(f"{folder}/embedder", create_model_card=False)
model = SentenceTransformer(f"{folder}/embedder", device="cpu")
inputs = ["a red cat", wide, {"image": tall, "text": "a dog"}]
results = {
    "default": [model.encode([given])[0].tolist() for given in inputs],
    "instructed": [model.encode([given], prompt="Find a pet.")[0].tolist() for given in inputs],
}
clip = SentenceTransformer(f"{folder}/clip_base", device="cpu")
clip.save(f"{folder}/clip", create_model_card=False)
results["clip"] = [clip.encode([given])[0].tolist() for given in inputs[:2]]
print(json.dumps(results))
"""


def opened(files):
    return [Image.open(io.BytesIO(file)) for file in files] or None


@pytest.fixture(scope="module")
def embedder(tiny, tmp_path_factory):
    """The folder that sentence-transformers has saved into, and its vectors."""
    folder = tmp_path_factory.mktemp("embedder")
    processor = hf.AutoProcessor.from_pretrained(tiny("qwen3_vl"))
    processor.chat_template = TEMPLATE
    # The published tokenizer also appends a token, which is the one that is pooled.
    last_token = [("<pad>", processor.tokenizer.pad_token_id)]
    ending = processors.TemplateProcessing(single="$A <pad>", special_tokens=last_token)
    processor.tokenizer.backend_tokenizer.post_processor = ending
    processor.save_pretrained(folder / "base")
    hf.AutoModelForImageTextToText.from_pretrained(tiny("qwen3_vl")).save_pretrained(folder / "base")
    Retriever("clip", folder / "clip_base")
    (folder / "wide.png").write_bytes(WIDE)
    (folder / "tall.png").write_bytes(TALL)
    return folder, run_client(ORACLE, folder, HF_HUB_OFFLINE="1")


def test_qwen3_vl_embedding_equals_sentence_transformers(embedder):
    folder, expected = embedder
    inputs = ["a red cat", WIDE, {"images": [TALL], "text": "a dog"}]
    user_turns = [turn("user", "a red cat"), turn("user", WIDE), turn("user", TALL, "a dog")]
    with Engine(str(folder / "embedder"), **SETTINGS) as engine:
        np.testing.assert_allclose(engine.embed(inputs), expected["default"], atol=TOLERANCE)
        instructed = engine.embed(inputs, prompt="Find a pet.")
        np.testing.assert_allclose(instructed, expected["instructed"], atol=TOLERANCE)

        chats = [{"messages": [user]} for user in user_turns]
        np.testing.assert_allclose(engine.embed(chats), expected["default"], atol=TOLERANCE)
        chats = [{"messages": [turn("system", "Find a pet."), user]} for user in user_turns]
        np.testing.assert_allclose(engine.embed(chats), expected["instructed"], atol=TOLERANCE)
        with pytest.raises(InvalidRequest, match="only one of `prompt` and a system message"):
            engine.embed(chats, prompt="Find a car.")

        np.testing.assert_allclose(engine.embed([PDF]), engine.embed(PAGES), atol=TOLERANCE)


def test_a_remote_requests_conversations_and_images_share_its_limits_on_time(embedder, monkeypatch):
    readers = []
    read = MediaReader.read

    def recording(self, payload):
        readers.append(self)
        return read(self, payload)

    monkeypatch.setattr(MediaReader, "read", recording)
    folder, _ = embedder
    inputs = [{"messages": [turn("user", WIDE)]}, {"messages": [turn("user", TALL)]}]
    request = msgspec.json.encode({"input": inputs})
    outputs = SimpleQueue()
    with Engine(str(folder / "embedder"), **SETTINGS) as engine:
        engine._frontend.pool(
            PoolingCall(request, RawInput("", [WIDE]), parse_sampling_params({})), outputs.put
        )
        assert len(outputs.get().pooled.rows) == len(readers) == 3
    assert len(set(readers)) == 1


def test_a_clip_of_sentence_transformers_is_not_normalised(embedder):
    folder, expected = embedder
    with Engine(str(folder / "clip"), dtype="float32") as engine:
        np.testing.assert_allclose(engine.embed(["a red cat", WIDE]), expected["clip"], atol=TOLERANCE)


@torch.no_grad()
def test_qwen3_vl_reranker_scores_pairs_with_images(tiny, tmp_path):
    processor = hf.AutoProcessor.from_pretrained(tiny("qwen3_vl"))
    model = hf.AutoModelForImageTextToText.from_pretrained(tiny("qwen3_vl"))
    false_id, true_id = processor.tokenizer.convert_tokens_to_ids(["n", "y"])

    def expected(query, document, files):
        text = f"<|im_start|>query\n{query}<|im_end|>\n<|im_start|>document\n{document}<|im_end|>\n"
        logits = model(**processor(text=[text], images=opened(files), return_tensors="pt")).logits[0, -1]
        return float(torch.sigmoid(logits[true_id] - logits[false_id]))

    overrides = {"classifier_from_token": ["n", "y"], "is_original_qwen3_reranker": True}
    with Engine(str(tiny("qwen3_vl")), hf_overrides=overrides, chat_template=TEMPLATE, **SETTINGS) as engine:
        scores = engine.score("a pet", ["a cat", {"images": [TALL], "text": "a dog"}, PDF])
        wanted = [expected("a pet", "a cat", []), expected("a pet", f"{IMAGE}a dog", [TALL])]
        wanted += [expected("a pet", IMAGE, [page]) for page in PAGES]
        np.testing.assert_allclose(scores, wanted, atol=TOLERANCE)

        wanted = [expected(IMAGE, "a cat", [WIDE]), *(expected(IMAGE, IMAGE, [WIDE, page]) for page in PAGES)]
        np.testing.assert_allclose(engine.score(WIDE, ["a cat", PDF]), wanted, atol=TOLERANCE)


@torch.no_grad()
def test_a_conversation_opens_no_reply_unless_it_asks_to(tiny):
    template = "{% for m in messages %}{{ m.role }}{{ mark }}{{ m.content }}{% endfor %}"
    template += "{% if add_generation_prompt %}assistant{% endif %}"
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny("llama"))
    model = hf.AutoModel.from_pretrained(tiny("llama"))
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    choices = [{}, {"add_generation_prompt": True}, {"chat_template_kwargs": {"mark": ": "}}]
    wanted = []
    for choice in choices:
        variables = choice.get("chat_template_kwargs", choice)
        inputs = tokenizer.apply_chat_template(
            messages, chat_template=template, return_tensors="pt", **variables
        )
        wanted.append(F.normalize(model(inputs["input_ids"]).last_hidden_state[0])[-1])
    with Engine(str(tiny("llama")), chat_template=template, **SETTINGS) as engine:
        vectors = engine.embed([{"messages": messages} | choice for choice in choices])
        np.testing.assert_allclose(vectors, np.stack(wanted), atol=TOLERANCE)
        with pytest.raises(InvalidRequest, match="takes no `image`"):
            engine.embed([WIDE])
        with pytest.raises(InvalidRequest, match="cannot follow the prompt"):
            engine.embed([{"messages": messages}], prompt="query: ")


@pytest.mark.parametrize("name", ["llava", "mllama"])
@torch.no_grad()
def test_any_vision_model_embeds_images_in_the_prompt_that_it_would_answer(name, tiny, oracle):
    processor = hf.AutoProcessor.from_pretrained(tiny(name))
    model = oracle(name).model.model
    content = [
        *({"type": "image", "image": image} for image in opened([WIDE, TALL])),
        {"type": "text", "text": "pets"},
    ]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=True, return_dict=True, return_tensors="pt"
    )
    wanted = F.normalize(model(**inputs).last_hidden_state[0])[-1]
    with Engine(str(tiny(name)), **SETTINGS) as engine:
        (vector,) = engine.embed([{"images": [WIDE, TALL], "text": "pets"}])
    np.testing.assert_allclose(vector, wanted, atol=TOLERANCE)
