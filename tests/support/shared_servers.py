"""The servers that the `server` fixture gives. tests.support.groups says which files share each."""

import json
import os
import shutil
from contextlib import contextmanager

import torch
import transformers as hf

from despina.engine.chat.formats import CALL_FORMATS
from tests.support.adapters import adapted_oracle
from tests.support.checkpoints import edited_copy
from tests.support.harness import SMALL
from tests.support.media import ROOT
from tests.support.metrics import parameter
from tests.support.server import Server, add_model, serve_with, with_gateway
from tests.support.tool_models import new_tokenizer

EXPLICIT = "--model-control-mode=explicit"
LOAD_ALL = "--load-model=*"
API_KEYS = ["first-key", "second-key"]
RELEASED_MODELS = ROOT / "tests/released/version_1/model_repository"
LIMITS = {
    "max_media_bytes": 200_000,
    "max_image_pixels": 13_000_000,
    "max_text_bytes": 100_000,
    "max_parameter_bytes": 50_000,
    "max_parameter_depth": 8,
    "max_logprobs": 10,
    "num_gpu_blocks_override": 60,
    "limit_mm_per_prompt": {"image": 3},
}
RETRIEVAL_MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "e5": "intfloat/e5-small-v2",
    "marco": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
SMALL_TEXT_BYTES = 1000
ROOMY_BATCH = 48  # requests, which is more than Triton has threads for BLS
ENSEMBLE = """
platform: "ensemble"
input [{ name: "speech", data_type: TYPE_STRING, dims: [1] }]
output [{ name: "reply", data_type: TYPE_STRING, dims: [-1] }]
ensemble_scheduling { step [
  { model_name: "whisper", model_version: -1
    input_map { key: "audio" value: "speech" } output_map { key: "text_output" value: "words" } },
  { model_name: "smollm2", model_version: -1
    input_map { key: "text_input" value: "words" } output_map { key: "text_output" value: "reply" } }
] }
"""


def with_tiktoken_cache(folder):
    """An environment in which a gateway has OpenAI's vocabulary only once a test puts it into `folder`."""
    return os.environ | {"TIKTOKEN_CACHE_DIR": str(folder)}


def no_models(repository, tiny):
    return Server(repository, EXPLICIT)


@contextmanager
def shipped_models(repository, tiny):
    """The models that ship and an ensemble of two of them, behind a gateway.

    They ask for float32, which a GPU would not choose by itself.
    """
    shutil.copytree(ROOT / "model_repository", repository, dirs_exist_ok=True)
    for path in repository.glob("*/1/model.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": "float32"}))
    with (repository / "smollm2/config.pbtxt").open("a") as config:
        config.write(parameter("REPORT_CUSTOM_METRICS"))
    # Now, since a later load of an ensemble would load its models again.
    (repository / "pipeline/1").mkdir(parents=True)
    (repository / "pipeline/config.pbtxt").write_text(ENSEMBLE)
    with with_gateway(repository, EXPLICIT, LOAD_ALL, env=with_tiktoken_cache(repository)) as server:
        yield server
    assert server.process.returncode == 0 and "Traceback" not in server.log


@contextmanager
def limited_vision_model(repository, tiny):
    """`tiny`, with low limits.

    Its model.json is as Windows saves it, and its path is not ASCII. One token has no embedding.
    """
    add_model(repository, "tiny", {})
    version = repository / "tiny/1"
    added = json.loads((tiny("idefics3") / "tokenizer.json").read_text())["added_tokens"]
    added.append(added[-1] | {"id": added[-1]["id"] + 1, "content": "<stray>"})
    edited_copy(tiny("idefics3"), version / "modèles 猫", "tokenizer.json", added_tokens=added)
    shutil.copy(tiny("idefics3") / "chat_template.jinja", version / "schéma.jinja")
    settings = {key: json.dumps(value).strip('"') for key, value in (SMALL | LIMITS).items()}
    settings |= {
        "model": "modèles 猫",
        "chat_template": "schéma.jinja",
        "allowed_media_domains": ["127.0.0.1"],
    }
    text = json.dumps(settings, indent="\t", ensure_ascii=False)
    (version / "model.json").write_text(text, "utf-8-sig", newline="\r\n")
    with Server(repository) as server:
        yield server
    assert "successfully unloaded 'tiny'" in server.log  # no refusal and no open stream has held it back


def with_long_context(checkpoint, folder):
    """A copy of a vision model, whose answers can outlast any test."""
    text_config = json.loads((checkpoint / "config.json").read_text())["text_config"]
    longer = text_config | {"max_position_embeddings": 100_000}
    return edited_copy(checkpoint, folder, "config.json", text_config=longer)


def roomy_vision_model(folder, tiny):
    """`roomy`, which has room for many endless requests."""
    checkpoint = with_long_context(tiny("idefics3"), folder / "checkpoint")
    own = (checkpoint / "chat_template.jinja").read_text()
    # Just enough to pass for Qwen3-Coder's template, whose arguments get their types from the schema.
    tagged = "{{ tools[0].function.description }}" + CALL_FORMATS["qwen3_coder"].sign
    settings = SMALL | {
        "model": checkpoint,
        "max_num_seqs": ROOMY_BATCH,
        "num_gpu_blocks_override": 8192,
        "max_grammar_seconds": 2,
        "allowed_media_domains": ["127.0.0.1"],
        "max_decode_bytes": 128 << 20,
        "chat_template": "{% if tools %}" + tagged + "{% else %}" + own + "{% endif %}",
    }
    add_model(folder / "models", "roomy", settings, config=parameter("REPORT_CUSTOM_METRICS"))
    return Server(folder / "models", EXPLICIT, LOAD_ALL)


def save_reasoning_model(folder, tiny, context_length):
    """Save a tiny model in Qwen3.5's format."""
    tokenizer = new_tokenizer("qwen3_5_think")
    tokenizer.save_pretrained(folder)
    config = hf.AutoConfig.from_pretrained(
        tiny("llama"),
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        max_position_embeddings=context_length,
    )
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@contextmanager
def reasoning_model(folder, tiny):
    """`tiny`, with further names and an adapter, behind a gateway that has keys."""
    checkpoint = save_reasoning_model(folder / "checkpoint", tiny, context_length=8192)
    adapted_oracle(checkpoint, folder / "doll", 0)
    settings = SMALL | {
        "model": checkpoint,
        "served_model_name": ["org/thinker", "other"],
        "enable_lora": True,
        "num_gpu_blocks_override": 1024,
        "scheduling_policy": "priority",
    }
    repository = folder / "models"
    add_model(repository, "tiny", settings)
    (repository / "tiny/1/multi_lora.json").write_text(json.dumps({"doll": str(folder / "doll")}))
    # A stream that was cut off keeps its model from unloading, which is not worth waiting for.
    command = serve_with("despina.cli.supervision", _UNLOAD_SECONDS=1)
    with with_gateway(repository, EXPLICIT, LOAD_ALL, "--api-key", *API_KEYS, command=command) as server:
        yield server
        assert "Traceback" not in server.log


@contextmanager
def retrieval_models(folder, tiny):
    """Real embedders and a real reranker, behind a gateway that has keys.

    `chat` is a tiny decoder with the adapter `doll`, and a low `max_text_bytes`.
    """
    repository = folder / "models"
    for name, model in RETRIEVAL_MODELS.items():
        settings = {"model": model, "dtype": "float32"}
        add_model(repository, name, settings, config=parameter("REPORT_CUSTOM_METRICS"))
    settings = SMALL | {
        "model": tiny("llama"),
        "chat_template": "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ end }}{% endfor %}",
        "enable_lora": True,
        "max_text_bytes": SMALL_TEXT_BYTES,
        "convert": "embed",
    }
    add_model(repository, "chat", settings)
    adapted_oracle(tiny("llama"), folder / "doll", 0)
    (repository / "chat/1/multi_lora.json").write_text(json.dumps({"doll": str(folder / "doll")}))
    flags = [EXPLICIT, LOAD_ALL, "--api-key", *API_KEYS]
    with with_gateway(repository, *flags, env=with_tiktoken_cache(folder)) as server:
        server.tiktoken_cache = folder
        yield server
    assert "Traceback" not in server.log


@contextmanager
def stored_models(repository, tiny):
    """The first release's folders, behind a gateway. Only `smolvlm` is loaded, with tiny weights."""
    shutil.copytree(RELEASED_MODELS, repository, dirs_exist_ok=True)
    organisation = repository / "smolvlm/1/HuggingFaceTB"  # a folder comes before the hub
    organisation.mkdir()
    (organisation / "SmolVLM-256M-Instruct").symlink_to(tiny("smolvlm"))
    with with_gateway(repository, EXPLICIT, "--load-model=smolvlm") as server:
        yield server
    assert "successfully unloaded 'smolvlm'" in server.log  # no call of its proxy has held it back
