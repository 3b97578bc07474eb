"""Gathers the files from which Dynamo's front end makes the model's prompts and reads its answers."""

import hashlib
import os
import tempfile
from pathlib import Path

from despina.engine.frontend.frontend import Frontend
from despina.errors import LoadError

_SUFFIXES = (".json", ".jinja", ".model", ".tiktoken", ".txt")
_MODELS_OWN = ("config.json", "generation_config.json")  # and never those beside another tokenizer
_TOKENIZER_FILES = ("tokenizer.json", "tiktoken.model", "*.tiktoken")  # those that the front end reads
TEMPLATE_FILE = "despina_chat_template.jinja"


def _small_files(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix in _SUFFIXES}


def prompt_folder(frontend: Frontend) -> Path:
    """Return a folder with the config and the tokenizer, and with `TEMPLATE_FILE` if the settings have one.

    That is the checkpoint's own if it has them all. Any other is named by its contents, and stays in the
    user's cache, since front ends may read it after this worker has gone.
    """
    load = frontend.supervisor.load
    checkpoint = load.checkpoint
    prompts = frontend.input_processor.prompts
    if not (checkpoint.folder / "config.json").is_file():
        raise LoadError("Dynamo's front end needs a config.json; use this model in transformers' format")
    has_tokenizer = any(any(checkpoint.tokenizer_folder.glob(name)) for name in _TOKENIZER_FILES)
    if has_tokenizer and checkpoint.tokenizer_folder == checkpoint.folder and not load.settings.chat_template:
        return checkpoint.folder
    files = _small_files(checkpoint.tokenizer_folder)
    for name, contents in _small_files(checkpoint.folder).items():
        if name in _MODELS_OWN or name.endswith("processor_config.json"):
            files[name] = contents
    if not has_tokenizer:
        files["tokenizer.json"] = prompts.tokenizer.to_json().encode()
    if load.settings.chat_template:
        files[TEMPLATE_FILE] = (prompts.template.source_text or "").encode()

    digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(user_cache, "despina", "dynamo", digest[:32])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, contents in files.items():
            with tempfile.NamedTemporaryFile(dir=folder.parent, delete=False) as draft:
                draft.write(contents)
            os.chmod(draft.name, 0o644)
            os.replace(draft.name, folder / name)  # another worker may be doing the same
    except OSError as error:
        raise LoadError(f"cannot write the front end's files ({error}); XDG_CACHE_HOME moves them") from error
    return folder
