"""Which files a model's name means, in a folder and on the hub."""

import json
import os
import shutil
import sys
from importlib.metadata import Distribution

import pytest
from huggingface_hub import constants

from despina import LoadError
from despina.cli.main import main
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.gguf_names import choose_mmproj, choose_model
from despina.engine.config.settings import parse_settings, read_model_json
from despina.engine.gguf import small_files
from despina.engine.gguf.paths import GgufPaths
from tests.support.gguf_models import answer_of, rewritten
from tests.support.gguf_tools import split
from tests.support.harness import Harness
from tests.support.hub import Hub

NAME = "org/tiny-GGUF"
PUBLISHED = [
    "Model-BF16.gguf",
    "Model-F16.gguf",
    "Model-Q4_K_M.gguf",
    "Model-Q6_K.gguf",
    "Model-Q6_K-00001-of-00002.gguf",
    "Model-Q6_K-00002-of-00002.gguf",
    "Model-Q6_K_L.gguf",
    "Model-UD-Q4_K_M.gguf",
    "Model-UD-Q8_K_XL.gguf",
    "Model.IQ4_NL.gguf",
    "Q8_0/Model-Q8_0-00001-of-00002.gguf",
    "Q8_0/Model-Q8_0-00002-of-00002.gguf",
    "imatrix.gguf",
    "mmproj-F16.gguf",
    "model_q4_0.gguf",
]


def opened(model, **settings):
    return Checkpoint.open(parse_settings({"model": str(model), **settings}))


def names_of(checkpoint):
    return [path.name for path in checkpoint.gguf.model]


@pytest.fixture(scope="module")
def whole(gguf_files):
    return gguf_files.quantized("qwen2", "Q4_K_M")


@pytest.fixture(scope="module")
def parts(whole, tmp_path_factory):
    return split(whole, tmp_path_factory.mktemp("parts") / "tiny-Q5_0", max_tensors=10)


@pytest.fixture
def hub(whole, parts, tmp_path, monkeypatch):
    files = {
        "README.md": b"",
        "config.json": b"{}",
        "tiny-Q8_0.gguf": b"",
        "tiny-Q4_K_M.gguf": whole.read_bytes(),
    }
    files |= {f"Q5_0/{part.name}": part.read_bytes() for part in parts}
    with Hub() as hub:
        hub.stand_in(monkeypatch, tmp_path / "cache")
        hub.push(NAME, files)
        yield hub


def downloaded(tmp_path):
    return sorted(path.name for path in tmp_path.glob("cache/*/snapshots/**/*") if path.is_file())


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (None, "Model-Q4_K_M.gguf"),
        ("q4_k_m", "Model-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "Model-UD-Q4_K_M.gguf"),
        ("Q8_K_XL", "Model-UD-Q8_K_XL.gguf"),
        ("F16", "Model-F16.gguf"),
        ("Q6_K", "Model-Q6_K.gguf"),
        ("Model-Q6_K-00002-of-00002.gguf", "Model-Q6_K-00001-of-00002.gguf"),
        ("IQ4_NL", "Model.IQ4_NL.gguf"),
        ("Q4_0", "model_q4_0.gguf"),
        ("Q8_0", "Q8_0/Model-Q8_0-00001-of-00002.gguf"),
        ("Q8_0/Model-Q8_0-00002-of-00002.gguf", "Q8_0/Model-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_tag_is_a_whole_word_of_one_file(choice, expected):
    assert choose_model(NAME, PUBLISHED, choice, has_default=True) == expected


@pytest.mark.parametrize(
    ("choice", "message"),
    [("Q4_K", "no GGUF model for Q4_K; it has Model-BF16"), ("Model", "several"), (None, "several")],
)
def test_a_choice_of_no_model_or_of_several_is_refused(choice, message):
    with pytest.raises(LoadError, match=message):
        choose_model(NAME, PUBLISHED, choice, has_default=False)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["mmproj-F32.gguf", "mmproj-F16.gguf", "mmproj-BF16.gguf", "a-2B-Q8_0.gguf"], "mmproj-BF16.gguf"),
        (["mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        (["b-2B-Q8_0.gguf", "mmproj-b-2B-f16.gguf", "a-2B.mmproj-Q8_0.gguf"], "a-2B.mmproj-Q8_0.gguf"),
        (["b-2B-Q8_0.gguf", "mmproj-F16.gguf"], None),
        (["mmproj-b-2B-f16.gguf"], None),
        (["below/mmproj-a-2B-f16.gguf"], None),
    ],
)
def test_in_a_folder_an_mmproj_serves_only_the_model_that_it_must_belong_to(others, expected):
    model = "a-2B-Q4_K_M.gguf"
    assert choose_mmproj([model, *others], model, is_one_model=False) == expected


def test_split_files_are_one_model_by_any_of_their_names(whole, parts):
    assert len(parts) == 3
    folder = parts[0].parent
    for name in (*parts, folder, f"{folder}:Q5_0", f"{folder.parent}:{folder.name}/{parts[0].name}"):
        assert opened(name).gguf.model == tuple(parts)
    assert answer_of(Harness(parts[1])) == answer_of(Harness(whole))


def test_split_files_must_all_be_there_and_in_their_places(parts, tmp_path):
    first, second, third = (tmp_path / part.name for part in parts)
    shutil.copy(parts[0], first)
    with pytest.raises(LoadError, match=f"lacks {second.name}, {third.name}"):
        opened(first)
    shutil.copy(parts[1], third)
    shutil.copy(parts[2], second)
    with pytest.raises(LoadError, match="is part 3 of 3, but its name makes it part 2 of 3"):
        opened(first)
    with pytest.raises(LoadError, match="is part 1 of 3, but its name makes it part 1 of 1"):
        opened(first.rename(tmp_path / "renamed.gguf"))


def test_a_checkpoint_comes_before_a_file_beside_it_unless_a_setting_asks(whole, gguf_files, tmp_path):
    folder = shutil.copytree(gguf_files.checkpoint("qwen2"), tmp_path / "both")
    with pytest.raises(LoadError, match="has no GGUF model"):
        opened(folder, load_format="gguf")
    shutil.copy(whole, folder)
    assert opened(folder).gguf is None
    assert names_of(opened(folder, load_format="gguf")) == [whole.name]
    assert names_of(opened(folder, quantization="gguf")) == [whole.name]
    with pytest.raises(LoadError, match="`mmproj` is only for GGUF"):
        opened(folder, mmproj="mmproj.gguf")


@pytest.mark.parametrize(
    "name", ["/no/such/model.gguf", "model.gguf", "models/model.gguf", "./a/b/model.gguf"]
)
def test_a_missing_file_is_not_looked_for_on_the_hub(name):
    with pytest.raises(LoadError, match=f"there is no file {name}"):
        opened(name)


@pytest.mark.parametrize("name", ["files/tiny-Q4_K_M.gguf", "files:Q4_K_M", "files", "files/no-ending"])
def test_model_json_finds_files_beside_itself(name, whole, tmp_path):
    (tmp_path / "files").mkdir()
    for file in ("tiny-Q4_K_M.gguf", "no-ending"):
        (tmp_path / "files" / file).symlink_to(whole)
    (tmp_path / "model.json").write_text(json.dumps({"model": name}))
    (path,) = opened(**read_model_json(tmp_path / "model.json")).gguf.model
    assert path.samefile(whole)


def test_a_folder_may_have_any_name_and_what_macos_leaves_in_it(whole, tmp_path):
    folder = tmp_path / "my models: [new]"
    folder.mkdir()
    path = shutil.copy(whole, folder / "a b-Q4_K_M.gguf")
    for name in (path.name, "mmproj-a b-F16.gguf"):
        (folder / f"._{name}").touch()
    for name in (path, folder, f"{folder}:Q4_K_M"):
        assert opened(name).gguf == GgufPaths((path,))


def test_the_package_need_not_be_installed(whole, monkeypatch):
    find = Distribution.from_name
    monkeypatch.setattr(Distribution, "from_name", lambda name: find(name.replace("despina", "absent")))
    assert opened(whole).gguf


def test_the_metadata_are_read_once_for_each_version_of_a_file(whole, tmp_path, monkeypatch):
    path = shutil.copy(whole, tmp_path)
    folder = opened(path).folder
    with monkeypatch.context() as patch:
        patch.delattr(small_files, "small_files")
        assert opened(path).folder == folder
    rewritten(whole, path, {"qwen2.context_length": 77})
    assert opened(path).read_config()["max_position_embeddings"] == 77


def test_a_cache_that_cannot_be_written_is_no_obstacle(whole, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a file"))
    assert opened(whole).read_config()["model_type"] == "qwen2"


@pytest.mark.parametrize("ending", ["", ":Q4_K_M", ":tiny-Q4_K_M.gguf", "/tiny-Q4_K_M.gguf"])
def test_only_the_named_file_is_downloaded(ending, hub, whole, tmp_path):
    (path,) = opened(NAME + ending).gguf.model
    assert path.read_bytes() == whole.read_bytes()
    assert downloaded(tmp_path) == ["tiny-Q4_K_M.gguf"]


def test_split_files_are_downloaded_together_and_then_serve_offline(hub, parts, tmp_path, monkeypatch):
    online = opened(f"{NAME}:Q5_0")
    assert downloaded(tmp_path) == [part.name for part in parts]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened(f"{NAME}:Q5_0").gguf == online.gguf
    with pytest.raises(LoadError, match=f"the cached copy of {NAME} has no GGUF model for Q4_K_M"):
        opened(f"{NAME}:Q4_K_M")
    os.remove(online.gguf.model[2])
    with pytest.raises(LoadError, match=f"lacks Q5_0/{parts[2].name}"):
        opened(f"{NAME}:Q5_0")


def test_ranks_and_a_draft_keep_their_commit_when_the_branch_moves(hub, gguf_files):
    draft = {"model": f"{NAME}:Q5_0", "num_speculative_tokens": 2}
    settings = parse_settings({"model": NAME, "speculative_config": draft})
    first = Checkpoint.open(settings)
    pinned = first.pin(settings)
    hub.push(NAME, {"tiny-Q4_K_M.gguf": gguf_files.converted("llama").read_bytes()})
    assert Checkpoint.open(pinned).gguf == first.gguf
    assert pinned.speculation.revision == first.snapshot.commit
    assert Checkpoint.open(settings).read_config()["model_type"] == "llama"


def test_the_hubs_refusals_are_named(hub):
    with pytest.raises(LoadError, match="RevisionNotFound"):
        opened(f"{NAME}:Q4_K_M", revision="other")
    hub.on_request = lambda request: 403 if "/resolve/" in request else None
    with pytest.raises(LoadError, match=f"(?s)cannot download the files of {NAME}.*403"):
        opened(f"{NAME}:Q4_K_M")


def test_a_model_is_refused_before_its_weights_are_downloaded(hub, whole, tmp_path):
    other = rewritten(whole, tmp_path / "other.gguf", {"general.architecture": "mamba"})
    hub.push(NAME, {"other.gguf": other.read_bytes()})
    with pytest.raises(LoadError, match="has the architecture mamba"):
        opened(NAME)
    assert downloaded(tmp_path) == []


def test_a_plan_fetches_only_headers_and_counts_the_files_bytes(
    hub, gguf_files, tmp_path, monkeypatch, capsys
):
    path = gguf_files.quantized("llama3", "Q4_K_M")
    hub.push(NAME, {path.name: path.read_bytes()})
    remote = Checkpoint.open(parse_settings({"model": NAME}), needs_weights=False)
    assert remote.read_config() == opened(path).read_config()
    assert sum(last - first for _, first, last in hub.ranges) < path.stat().st_size / 4

    monkeypatch.setattr(sys, "argv", ["despina", "plan", f"{NAME}:Q4_K_M", "--ranks=2"])
    main()
    assert "KV for each token: 0.5 KiB" in capsys.readouterr().out
    assert downloaded(tmp_path) == []
