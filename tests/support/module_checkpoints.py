"""Has sentence-transformers save tiny models and record what it computes for them, all in one subprocess."""

import json
import shutil

import numpy as np

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.models.registry import load_family
from despina.engine.pooling.checkpoint_recipe import read_recipe
from tests.support.clients import run_client
from tests.support.image_retrievers import Retriever
from tests.support.text_encoders import TinyEncoder

TEXTS = ["The Cat is in", "a", "What is THAT in the hat?"]
QUERY = "Where is it?"
PAIR_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>answer:{% endif %}"
)
PARTS_TEMPLATE = PAIR_TEMPLATE.replace("message.content", "message.content[0].text")

_SCRIPT = """
import json, sys
import torch
from torch import nn
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from sentence_transformers.sentence_transformer.modules import Dropout, LayerNorm, Pooling

given = json.loads(sys.argv[1])
texts, query, bases = given["texts"], given["query"], given["bases"]
pairs = [(query, text) for text in texts]
results = {}
torch.manual_seed(0)

def start(base, template=None, **options):
    if template:
        options["processor_kwargs"] = {"chat_template": given[template]}
    return Transformer(bases[base], **options)

def saved(name, model, **options):
    folder = f"{given['folder']}/{name}"
    model.save(folder, create_model_card=False, **options)
    return type(model)(folder, device="cpu")

def embedder(name, modules, safe_serialization=True, **options):
    model = SentenceTransformer(modules=modules, device="cpu", **options)
    model = saved(name, model, safe_serialization=safe_serialization)
    documents, queries = model.encode_document(texts), model.encode_query([query])
    results[name] = {
        "plain": model.encode(texts).tolist(),
        "queries": model.encode_query(texts).tolist(),
        "scores": model.similarity(queries, documents)[0].tolist(),
    }

def reranker(name, modules, prompt=None, **options):
    model = saved(name, CrossEncoder(modules=modules, device="cpu", **options))
    results[name] = {"scores": model.predict(pairs).tolist()}
    if prompt:
        results[name]["prompted"] = model.predict(pairs, prompt=prompt).tolist()

prompts = {"query": "Ask: ", "document": "It is: "}
modes = ["lasttoken", "weightedmean", "cls", "max", "mean_sqrt_len_tokens", "mean"]
modules = [start("decoder", max_seq_length=60), Pooling(48, modes)]
embedder("all_modes", modules, similarity_fn_name="manhattan")
embedder(
    "prompts",
    [start("decoder"), Pooling(48, ["mean", "weightedmean", "cls"], include_prompt=False), Normalize()],
    prompts=prompts,
    default_prompt_name="document",
)
norm = LayerNorm(32)
nn.init.normal_(norm.norm.weight)
nn.init.normal_(norm.norm.bias)
activations = [nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Sigmoid]
steps = [Dense(48, 32, use_residual=True), Dropout(), norm]
steps += [Dense(32, 32, activation_function=kind(), use_residual=True) for kind in activations]
steps += [Normalize(), Dense(32, 24, bias=False, activation_function=None)]
embedder("steps", [start("decoder"), Pooling(48), *steps], similarity_fn_name="dot")
embedder(
    "truncated",
    [start("decoder"), Pooling(48, "lasttoken"), Dense(48, 32), Normalize()],
    safe_serialization=False,
    truncate_dim=8,
    similarity_fn_name="euclidean",
)
generation_prompt = {"chat_template": {"add_generation_prompt": True}}
embedder(
    "template",
    [start("decoder", "parts", processing_kwargs=generation_prompt), Pooling(48, include_prompt=False)],
    prompts=prompts,
)

# The layout of versions before 2, which this one still reads.
model = SentenceTransformer(given["early"], device="cpu")
results["early"] = {"plain": model.encode(texts).tolist()}

embedder("towers", [start("clip")])

on_tokens = {"module_input_name": "token_embeddings"}
modules = [start("decoder"), Dense(48, 16, **on_tokens), MultiVectorMask(), Normalize(**on_tokens)]
model = saved("multi_vector", MultiVectorEncoder(modules=modules, device="cpu"))
documents, queries = model.encode_document(texts), model.encode_query([query])
results["multi_vector"] = {
    "rows": torch.cat([torch.as_tensor(rows) for rows in documents]).tolist(),
    "scores": model.similarity(queries, documents)[0].tolist(),
}

writes = {"transformer_task": "text-generation"}
reranker("logit_score", [start("decoder", "flat", **writes), LogitScore(7, 9)], prompt="Be kind")
reranker("capped_logit", [start("capped", **writes), LogitScore(7)], activation_fn=nn.Identity())
classifier = start("decoder", transformer_task="sequence-classification")
nn.init.normal_(classifier.model.score.weight)
reranker("classifier", [classifier], activation_fn=nn.Identity())
reranker("encoder", [start("bert", transformer_task="sequence-classification")])
last = Dense(48, 1, activation_function=None, module_output_name="scores")
reranker("pooled_score", [start("decoder"), Pooling(48, "mean"), Dense(48, 48), last])
print(json.dumps(results))
"""


def write_files(folder, files):
    """Write each of `files` as JSON. None removes the file."""
    for name, content in files.items():
        path = folder / name
        if content is None:
            path.unlink(missing_ok=True)
            continue
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_text(json.dumps(content))
    return folder


def module_list(*names):
    """Return a modules.json as versions 2 to 5 wrote it. A name with a dot is another library's class."""
    modules = []
    for index, name in enumerate(names):
        path = f"{index}_{name.rpartition('.')[2]}" if index else ""
        kind = name if "." in name else f"sentence_transformers.models.{name}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": kind})
    return modules


def switches(*modes):
    """Return a Pooling module's config as those versions wrote it."""
    names = ["lasttoken", "mean_tokens", "cls_token", "max_tokens", "mean_sqrt_len_tokens"]
    return {"word_embedding_dimension": 48} | {f"pooling_mode_{name}": name in modes for name in names}


def early_layout(base, folder):
    """Lay `base` out as the first versions did, with the model in a folder of its own."""
    shutil.copytree(base, folder / "0_Transformer")
    modules = module_list("Transformer", "Pooling")
    modules[0]["path"] = "0_Transformer"
    files = {
        "config.json": {"__version__": "0.3.0"},
        "modules.json": modules,
        "0_Transformer/sentence_bert_config.json": {"max_seq_length": 50, "do_lower_case": True},
        "1_Pooling/config.json": switches("lasttoken", "mean_tokens", "max_tokens"),
    }
    return write_files(folder, files)


def save_with_library(tiny, folder):
    """Save the checkpoints into `folder`, and return the library's results for each by its name."""
    bases = {
        "decoder": tiny("qwen3"),
        "capped": tiny("gemma3_text"),
        "clip": Retriever("clip", folder / "clip").folder,
        "bert": TinyEncoder("bert", folder / "bert").folder,
    }
    given = {
        "folder": str(folder),
        "bases": {name: str(base) for name, base in bases.items()},
        "early": str(early_layout(tiny("qwen3"), folder / "early")),
        "texts": TEXTS,
        "query": QUERY,
        "flat": PAIR_TEMPLATE,
        "parts": PARTS_TEMPLATE,
    }
    return run_client(_SCRIPT, json.dumps(given), HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")


def recipe_of(folder, **values):
    settings = parse_settings({"model": str(folder), **values})
    return read_recipe(load_family(Checkpoint.open(settings)), settings)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.asarray(expected), atol=1e-4, rtol=1e-4)
