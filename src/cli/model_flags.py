"""Reads the flags of `vllm serve` with argparse. There is one for each field of `Settings` and each old key.

Values stay as they were typed. `parse_settings` converts and checks them, as it does those of a model.json.
"""

import argparse
import re
from typing import Any

from despina.engine.config.settings import Settings
from despina.engine.config.vllm_settings import (
    FIXED_KEYS,
    FLAG_KEYS,
    IGNORED_KEYS,
    TRANSLATED_KEYS,
    from_json,
)

_OWN_KEYS = ("lora_modules", "port")
_KEYS = {*Settings.__struct_fields__, *FIXED_KEYS, *FLAG_KEYS, *IGNORED_KEYS, *TRANSLATED_KEYS, *_OWN_KEYS}
_LIST_KEYS = ("allowed_media_domains", "lora_modules", "served_model_name")
_FLAG = re.compile(r"--?[A-Za-z]")  # any other word is a value, even -1e-5
_VALUE_MARK = " "  # ahead of each value, so that argparse takes none for a flag
_SHORT_FLAGS = {
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-O": "optimization_level",
    "-pcp": "prefill_context_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-q": "quantization",
    "-r": "node_rank",
    "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
}


def _with_entry(earlier: Any, path: list[str], value: Any) -> dict[str, Any]:
    """Return the JSON object `earlier`, with `value` under the nested keys in `path`."""
    entries = earlier if isinstance(earlier, dict) else {}
    key, *inner_path = path
    if inner_path:
        value = _with_entry(entries.get(key), inner_path, value)
    return entries | {key: value}


class _Store(argparse.Action):
    """Stores a flag's words as a setting. With none, the flag is a switch."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, marked: Any, flag: Any = None) -> None:
        words = [word.removeprefix(_VALUE_MARK) for word in marked]
        settings = vars(namespace)
        key, *path = self.dest.split(".")
        if key in _LIST_KEYS or len(words) > 1:
            settings[key] = words
        elif not words:
            settings[key] = True
        elif path:  # as in --limit-mm-per-prompt.image 4
            settings[key] = _with_entry(from_json(settings.get(key)), path, from_json(words[0]))
        else:
            settings[key] = words[0]


def _split_flag(word: str) -> tuple[str, list[str]]:
    """Return the flag in `word`, and the value that is joined to it, as in `--seed=1` or `-O3`, if any."""
    if re.fullmatch(r"-O\d", word):
        return "-O", [word.removeprefix("-O")]
    flag, *values = word.split("=", 1)
    return flag, values


def _add_flag(parser: argparse.ArgumentParser, flag: str) -> bool:
    """Add `flag` to `parser`, spelled as it is, and return whether it is one of vLLM's."""
    name, dot, path = flag.partition(".")
    key = _SHORT_FLAGS.get(name, name.removeprefix("--").replace("-", "_"))
    negated_key = key.removeprefix("no_")
    if key in _KEYS:
        parser.add_argument(flag, dest=key + dot + path, action=_Store, nargs="*")
    elif negated_key in _KEYS:
        parser.add_argument(flag, dest=negated_key, action="store_false")
    else:
        return False
    return True


def read_model_flags(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the settings that vLLM's flags among `words` give, and the other words, which are Triton's.

    The model may come first, with no flag. vLLM takes dashes or underscores in a flag, and after a dot any
    entry of a JSON object. So the parser gets the spellings that `words` use.
    """
    if words and not _FLAG.match(words[0]):
        words = ["--model", *words]
    parser = argparse.ArgumentParser(
        prog="despina serve",
        add_help=False,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        conflict_handler="resolve",
    )
    vllms_words = []
    tritons_words = []
    is_vllms = False  # the latest flag, to which the values after it belong
    for word in words:
        values = [word]
        if _FLAG.match(word):
            flag, values = _split_flag(word)
            is_vllms = _add_flag(parser, flag)
            if is_vllms:
                vllms_words.append(flag)
        if is_vllms:
            vllms_words += [_VALUE_MARK + value for value in values]
        else:
            tritons_words.append(word)
    settings = parser.parse_args(vllms_words)
    return vars(settings), tritons_words
