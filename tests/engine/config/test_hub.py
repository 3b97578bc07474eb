import itertools
import json
import threading
from contextlib import nullcontext

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from transformers import AutoTokenizer

from despina import LoadError
from despina.engine.chat.messages import ChatMessage
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.executor.core_client import InprocClient
from despina.engine.executor.supervisor import Supervisor
from despina.engine.startup.engine_core import load_requested_core
from tests.engine.inputs.test_prompt import new_builder
from tests.support.hub import Hub

NAME = "org/model"
SHARDS = ["model-1-of-2.safetensors", "model-2-of-2.safetensors"]
INDEX = "model.safetensors.index.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
WANTED = ["config.json", "merges.txt", TOOL_TEMPLATE, "modules.json", "1_Pooling/config.json", *SHARDS]
UNWANTED = ["onnx/config.json", "checkpoint-500/tokenizer.json", "pytorch_model.bin", "trainer_state.json"]


def version(number):
    """A repository in which every file says which version it is of."""
    files = dict.fromkeys(WANTED + UNWANTED, json.dumps({"version": number}).encode())
    pooling = {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling", "version": number}
    files["modules.json"] = json.dumps([pooling]).encode()
    index = {"version": number, "weight_map": dict(zip("ab", SHARDS, strict=True))}
    return {name: data + b" " * at for at, (name, data) in enumerate(files.items())} | {
        INDEX: json.dumps(index).encode()
    }


def version_of(file):
    content = json.loads(file.read_bytes())
    return (content[0] if isinstance(content, list) else content)["version"]


def versions_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): version_of(path) for path in files}


def whole(number):
    return dict.fromkeys([*WANTED, INDEX], number)


def load(settings=None, **values):
    checkpoint = Checkpoint.open(settings or parse_settings({"model": NAME} | values))
    assert checkpoint.weight_files() == [checkpoint.folder / name for name in SHARDS]
    return checkpoint


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        hub.stand_in(monkeypatch, tmp_path / "cache")
        hub.push(NAME, version(1))
        yield hub


def test_a_branch_that_moves_at_every_request_gives_one_commit(hub):
    numbers = itertools.count(2)
    hub.on_request = lambda request: hub.push(NAME, version(next(numbers))) and None
    found = versions_in(load().folder)
    assert found == whole(found["config.json"])


def test_ranks_restarts_and_the_draft_get_the_commits_of_the_first_look(hub):
    names = [NAME, "org/tokenizer", "org/draft"]
    for name in names:
        hub.push(name, version(1))
    settings = {"model": NAME, "tokenizer": names[1], "speculative_config": {"model": names[2]}}
    supervisor = Supervisor(InprocClient(load_requested_core))
    supervisor.begin(parse_settings(settings), "cpu", {}, 1)
    supervisor.close()
    for name in names:
        hub.push(name, version(2))
        assert versions_in(load(model=name).folder) == whole(2)  # which moves the cache's branch too

    engines, ranks = supervisor.load.checkpoint, load(supervisor.load.settings)
    assert engines.weight_files() == ranks.weight_files()
    assert versions_in(ranks.folder) == whole(1)
    assert set(versions_in(ranks.tokenizer_folder).values()) == {1}
    draft = supervisor.load.settings.speculation
    assert versions_in(load(model=draft.model, revision=draft.revision).folder) == whole(1)


def test_the_tokenizer_may_have_its_own_revision(hub):
    hub.push(NAME, version(2), branch="other")
    checkpoint = load(tokenizer_revision="other")
    assert versions_in(checkpoint.folder) == whole(1)
    assert set(versions_in(checkpoint.tokenizer_folder).values()) == {2}


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    ("failing", "num_spared"),
    [
        ("GET /api/models/org/model", 0),
        ("GET /api/models/org/model", 1),
        ("GET /api/models/org/model/tree", 0),
        ("HEAD /org/model/resolve", 0),
        ("GET /org/model/resolve", 0),
        ("GET /org/model/resolve", 6),
    ],
)
def test_one_busy_answer_does_not_stop_the_load(hub, status, failing, num_spared):
    statuses = [None] * num_spared + [status]
    hub.on_request = lambda request: statuses.pop(0) if statuses and request.startswith(failing) else None
    assert versions_in(load().folder) == whole(1)
    assert not statuses


@pytest.mark.parametrize("num_spared", [0, 1])
def test_one_busy_answer_does_not_bring_back_an_older_commit(hub, num_spared):
    load()
    hub.push(NAME, version(2))
    statuses = [None] * num_spared + [503]
    hub.on_request = lambda request: statuses.pop(0) if statuses else None
    assert versions_in(load().folder) == whole(2)


def test_a_cache_that_lacks_a_template_gets_it_though_the_listing_fails(hub):
    for file in ["config.json", INDEX, *SHARDS]:
        hf_hub_download(NAME, file)
    hub.on_request = lambda request: 429 if "/tree/" in request else None
    assert versions_in(load().folder) == whole(1)


def test_a_file_that_the_hub_never_sends_fails_the_load(hub):
    hub.on_request = lambda request: 503 if request.endswith(TOOL_TEMPLATE) else None
    with pytest.raises(LoadError, match="cannot download the files of org/model"):
        load()


def test_an_unknown_revision_fails_the_load(hub):
    load()
    with pytest.raises(LoadError, match=r"is no folder, and the hub did not provide it.*404"):
        load(revision="typo")


@pytest.mark.parametrize("trouble", ["offline", "busy", "forbidden", "mute"])
def test_a_warm_cache_needs_no_hub(hub, monkeypatch, trouble):
    load()
    hub.push(NAME, version(2))
    has_ended = threading.Event()
    answers = {"busy": lambda _: 503, "forbidden": lambda _: 401, "mute": lambda _: has_ended.wait() and 503}
    hub.on_request = answers.get(trouble, hub.on_request)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")
    monkeypatch.setattr("despina.engine.config.hub._ANSWER_SECONDS", 0.2)
    assert versions_in(load().folder) == whole(1)
    has_ended.set()


def test_a_cache_that_was_filled_file_by_file_loads_offline(hub, monkeypatch):
    for file in ["config.json", INDEX, *SHARDS]:
        hf_hub_download(NAME, file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    load()


def test_offline_a_cache_may_lack_a_spare_file_but_not_a_template(hub, monkeypatch, tmp_path):
    snapshot_download(NAME, ignore_patterns="merges.txt", cache_dir=tmp_path / "enough")
    snapshot_download(NAME, ignore_patterns=TOOL_TEMPLATE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    load(download_dir=str(tmp_path / "enough"))
    with pytest.raises(LoadError, match=TOOL_TEMPLATE):
        load()


@pytest.mark.parametrize(
    ("config", "file", "is_needed"),
    [
        ({}, "params.json", False),
        ({"quantization_config": {"quant_algo": "FP8"}}, "hf_quant_config.json", False),
        ({}, "hf_quant_config.json", True),
    ],
)
def test_offline_a_cache_may_lack_what_the_config_stands_in_for(hub, monkeypatch, config, file, is_needed):
    hub.push(NAME, version(1) | {"config.json": json.dumps(config).encode(), file: b"[]"})
    snapshot_download(NAME, ignore_patterns=file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LoadError, match=file) if is_needed else nullcontext():
        load()


def test_additional_templates_are_used_as_transformers_uses_them(hub, tiny):
    files = {path.name: path.read_bytes() for path in tiny("llama").iterdir()}
    files["chat_template.jinja"] = b"Plain: {{ messages[0].content }}"
    files[TOOL_TEMPLATE] = b"With {{ tools[0].function.name }}: {{ messages[0].content }}"
    hub.push(NAME, files)
    template, theirs = new_builder(NAME).template, AutoTokenizer.from_pretrained(NAME)
    tools = [{"type": "function", "function": {"name": "clock", "parameters": {}}}]
    for options, start in [({}, "Plain"), ({"tools": tools}, "With clock")]:
        expected = theirs.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False, **options)
        assert template.render([ChatMessage("user", "Hi")], **options) == expected == f"{start}: Hi"


def test_a_model_in_a_subfolder_and_a_modules_weights_are_fetched_and_then_read_offline(hub, monkeypatch):
    library = "sentence_transformers.models"
    modules = [
        {"type": f"{library}.Transformer", "path": "body"},
        {"type": f"{library}.Dense", "path": "top"},
    ]
    wanted = ["body/config.json", "body/vocab.txt", "body/model.safetensors", "top/config.json"]
    wanted.append("top/pytorch_model.bin")
    files = dict.fromkeys([*wanted, "body/pytorch_model.bin", "onnx/config.json"], b'{"version": 1}')
    hub.push("org/early", files | {"modules.json": json.dumps(modules).encode()})
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        checkpoint = Checkpoint.open(parse_settings({"model": "org/early"}))
        root = checkpoint.root
        assert checkpoint.tokenizer_folder == root / "body"
        assert checkpoint.weight_files() == [root / "body/model.safetensors"]
        assert checkpoint.module_weight_file("top") == root / "top/pytorch_model.bin"
        held = {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}
        assert held == {"modules.json", *wanted}
        with pytest.raises(LoadError, match=r"lacks other/model\.safetensors, and also other/pytorch_model"):
            checkpoint.module_weight_file("other")
