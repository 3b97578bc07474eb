"""Adapters that load and unload while the library's engine serves, against PEFT."""

import os
import shutil
import tempfile
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from despina import Engine, InvalidRequest, LoadError
from despina.backend.adapters import AdapterChanges
from despina.engine.config.settings import parse_settings
from despina.engine.lora.manager import LoRAManager
from despina.engine.system import memory
from tests.support.adapters import adapted_oracle
from tests.support.cases import CASES, TEXT_CASES
from tests.support.harness import SMALL
from tests.support.oracle import assert_matches
from tests.support.server import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
PICTURE = CASES["gemma3"][0]
LONG = 120  # tokens; eight such outputs do not fit the KV pool together
VARIANTS = {
    "doll": {"target_modules": "all-linear"},
    "sheep": {"target_modules": ["q_proj", "v_proj", "embed_tokens", "lm_head"], "r": 8},
    "large": {"r": 9},
    "copies": {"modules_to_save": ["lm_head"]},
    "biased": {"lora_bias": True},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def oracles(tiny, root):
    return {
        name: adapted_oracle(tiny("gemma3"), root / name, seed, **config)
        for seed, (name, config) in enumerate(VARIANTS.items())
    }


@pytest.fixture(scope="module")
def engine(tiny, root, oracles):
    settings = SMALL | {"runtime_lora_dir": str(root), "max_loras": 1, "max_lora_rank": 8, "block_size": 4}
    settings |= {"num_gpu_blocks_override": 64}
    with Engine(tiny("gemma3"), **settings) as engine:
        yield engine


def core_of(engine):
    return engine._frontend.supervisor._client._server.core


def start(engine, name, case=PICTURE, steps=4):
    sampling = {"max_tokens": steps, "logprobs": 5, "ignore_eos": True, "temperature": 0, **case.sampling}
    return engine.stream(case.text, images=case.images, lora_name=name, **sampling)


def check(stream, oracle, case=PICTURE, steps=4):
    output = stream.result()
    logprobs = [{token_id: entry.logprob for token_id, entry in step.items()} for step in output.logprobs]
    assert_matches(output.token_ids, logprobs, oracle.answer(case, steps))
    return output


def wait_until_all_is_freed(engine):
    manager = core_of(engine).runner.adapters
    wait_for(lambda: not manager.variants and not any(slots.stored for slots in manager._slots.values()))
    assert not engine._frontend.supervisor.load.commands


def test_a_name_that_gets_other_weights_finds_nothing_in_the_caches(engine, oracles, oracle, root):
    check(start(engine, None), oracle("gemma3"))
    engine.load_lora_adapter("pet", "doll")
    assert check(start(engine, "pet"), oracles["doll"]).num_cached_tokens == 0
    assert check(start(engine, "pet"), oracles["doll"]).num_cached_tokens > 0
    with pytest.raises(InvalidRequest, match="already been loaded"):
        engine.load_lora_adapter("pet", "sheep")
    engine.load_lora_adapter("pet", root / "sheep", load_inplace=True)
    assert check(start(engine, "pet"), oracles["sheep"]).num_cached_tokens == 0
    engine.unload_lora_adapter("pet")
    with pytest.raises(InvalidRequest, match="LoRA pet is not supported"):
        start(engine, "pet")
    engine.load_lora_adapter("pet", "doll")
    check(start(engine, "pet"), oracles["doll"])
    engine.unload_lora_adapter("pet")
    check(start(engine, None), oracle("gemma3"))
    wait_until_all_is_freed(engine)


def test_open_and_waiting_requests_keep_their_weights(engine, oracles, root, monkeypatch):
    """The requests are held before the engine core, and then wait there for the one slot."""
    prompts = engine._frontend.input_processor.prompts
    is_changed = threading.Event()
    build = prompts.build

    def build_later(*arguments):
        assert is_changed.wait(120)
        return build(*arguments)

    monkeypatch.setattr(prompts, "build", build_later)
    shutil.copytree(root / "doll", root / "passing")
    engine.load_lora_adapter("pet", "passing")
    shutil.rmtree(root / "passing")
    first = start(engine, "pet")
    engine.load_lora_adapter("pet", "sheep", load_inplace=True)
    second = start(engine, "pet")
    dropped = start(engine, "pet")
    engine.unload_lora_adapter("pet")
    dropped.cancel()
    is_changed.set()
    check(first, oracles["doll"])
    check(second, oracles["sheep"])
    wait_until_all_is_freed(engine)


def test_a_request_that_is_preempted_after_the_unload_keeps_its_weights(engine, oracles):
    counts = core_of(engine).scheduler.counts
    num_preemptions = counts.num_preemptions
    engine.load_lora_adapter("pet", "doll")
    streams = [start(engine, "pet", TEXT_CASES[0], steps=LONG) for _ in range(8)]
    engine.unload_lora_adapter("pet")
    for stream in streams:
        check(stream, oracles["doll"], TEXT_CASES[0], steps=LONG)
    assert counts.num_preemptions > num_preemptions
    wait_until_all_is_freed(engine)


def test_requests_are_served_while_an_adapter_is_read(engine, oracles, oracle, monkeypatch):
    prepare = LoRAManager.prepare

    def prepare_beside_a_request(*arguments):
        check(start(engine, None, TEXT_CASES[0]), oracle("gemma3"), TEXT_CASES[0])
        return prepare(*arguments)

    monkeypatch.setattr(LoRAManager, "prepare", prepare_beside_a_request)
    engine.load_lora_adapter("pet", "doll")
    engine.unload_lora_adapter("pet")


def test_a_replacement_that_is_cancelled_leaves_the_old_weights(engine, oracles):
    registry = engine._frontend.adapters
    engine.load_lora_adapter("pet", "doll")
    registry.prepare("ticket", "pet", "sheep", may_replace=True)
    with pytest.raises(InvalidRequest, match="is being loaded"):
        engine.unload_lora_adapter("pet")
    registry.cancel("ticket")
    assert not registry.commit("ticket")
    check(start(engine, "pet"), oracles["doll"])
    engine.unload_lora_adapter("pet")
    wait_until_all_is_freed(engine)


@pytest.fixture
def new_instance(engine, tmp_path, monkeypatch):
    """Puts the engine's adapters back to the `listed` ones, and catches up as a new instance does."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    registry = engine._frontend.adapters

    def unload_all():
        for name in list(registry.numbers):
            registry.unload(name)

    def start_instance(**listed):
        unload_all()
        for name, folder in listed.items():
            engine.load_lora_adapter(name, folder)
        changes = AdapterChanges(registry, "model", engine._frontend.supervisor.load.settings, listed)
        changes.catch_up()
        return changes.handlers()

    yield start_instance
    unload_all()
    wait_until_all_is_freed(engine)


def prepare_pet(handlers, path):
    """Returns the message that commits the load."""
    load = {"ticket": "ticket", "name": "pet", "path": path}
    return load | {"digest": handlers["prepare_adapter"](load | {"may_replace": True})["result"]}


def test_a_new_instance_serves_the_last_weights_of_a_name_or_none(
    engine, oracles, root, new_instance, caplog
):
    shutil.copytree(root / "sheep", root / "changing")
    handlers = new_instance(pet="doll", other="doll")
    handlers["commit_adapter"](prepare_pet(handlers, "changing"))
    handlers["unload_adapter"]("other")
    new_instance(pet="doll", other="doll")
    assert list(engine._frontend.adapters.numbers) == ["pet"]
    check(start(engine, "pet"), oracles["sheep"])

    new_instance(pet="./doll")  # multi_lora.json was edited
    check(start(engine, "pet"), oracles["doll"])

    shutil.copytree(root / "doll", root / "changing", dirs_exist_ok=True)
    new_instance(pet="doll")
    assert "does not serve the LoRA adapter 'pet'" in caplog.text
    with pytest.raises(InvalidRequest, match="LoRA pet is not supported"):
        start(engine, "pet")


def test_a_prepared_load_expires_and_a_late_commit_still_works(engine, oracles, new_instance, monkeypatch):
    handlers = new_instance(pet="doll")
    with monkeypatch.context() as patch:
        patch.setattr("despina.engine.frontend.adapters._CHANGE_SECONDS", 0)
        commit = prepare_pet(handlers, "sheep")
    wait_for(lambda: not engine._frontend.adapters._changes)
    check(start(engine, "pet"), oracles["doll"])
    handlers["commit_adapter"](commit)
    check(start(engine, "pet"), oracles["sheep"])


def test_a_load_is_refused_near_the_containers_memory_limit(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("1000020000\n")
    (tmp_path / "memory.stat").write_text("anon 1000000000\nfile 5\nshmem 0\n")
    with pytest.raises(InvalidRequest, match="too little free memory for adapter_model"):
        engine.load_lora_adapter("pet", "doll")
    (tmp_path / "memory.max").write_text("max\n")
    engine.load_lora_adapter("pet", "doll")
    engine.unload_lora_adapter("pet")


def test_a_bad_adapter_or_path_is_refused_and_the_old_one_serves_on(engine, oracles, root, tmp_path):
    weights = "adapter_model.safetensors"
    outside = shutil.copytree(root / "doll", tmp_path / "outside")
    (root / "linked").symlink_to(outside)
    for name in ("linked_file", "cut", "pipe", "empty", "nan"):
        shutil.copytree(root / "doll", root / name, ignore=shutil.ignore_patterns(weights))
    (root / "linked_file" / weights).symlink_to(outside / weights)
    (root / "cut" / weights).write_bytes((outside / weights).read_bytes()[:-9])
    os.mkfifo(root / "pipe" / weights)
    diverged = {name: tensor * torch.nan for name, tensor in load_file(outside / weights).items()}
    save_file(diverged, root / "nan" / weights)
    causes = {
        str(outside): "leads outside",
        os.path.relpath(outside, root): "leads outside",
        "../no such folder": "leads outside",
        "linked": "leads outside",
        "linked_file": f"{weights} in .* leads outside",
        "org/hub-name": "No adapter found",
        "zero\0byte": "cannot read",
        "pipe": "not a plain file",
        "empty": "has neither",
        "cut": f"cannot read {weights} in cut:",
        "nan": "hold NaN",
        "large": "rank is 9, over `max_lora_rank` of 8",
        "copies": r"lm_head\.weight, and only LoRA matrices",
        "biased": r"lora_B\.bias.*only LoRA matrices",
    }
    (root / "latest").symlink_to("doll")
    engine.load_lora_adapter("pet", "latest")
    for path, cause in causes.items():
        with pytest.raises(InvalidRequest, match=cause):
            engine.load_lora_adapter("pet", path, load_inplace=True)
    check(start(engine, "pet"), oracles["doll"])
    engine.unload_lora_adapter("pet")
    with pytest.raises(InvalidRequest, match="cannot be found"):
        engine.unload_lora_adapter("pet")
    wait_until_all_is_freed(engine)


def test_vllms_variable_needs_a_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    with pytest.raises(LoadError, match="add `--runtime-lora-dir FOLDER`"):
        parse_settings({"model": "any"})
    assert not parse_settings({"model": "any", "enable_lora": False}).enable_lora
    assert parse_settings({"model": "any", "runtime_lora_dir": str(tmp_path)}).enable_lora
    with pytest.raises(LoadError, match="not a folder"):
        parse_settings({"model": "any", "runtime_lora_dir": str(tmp_path / "none")})
    with pytest.raises(LoadError, match="`enable_lora` is false"):
        parse_settings({"model": "any", "runtime_lora_dir": str(tmp_path), "enable_lora": False})
