"""llama.cpp's own tools, which write the tests' GGUF files. ci/llama_cpp.sh installs them."""

import logging
import runpy
import subprocess
import sys
from pathlib import Path

from tests.support.ranks import FORKS

_INSTALLED = Path(sys.prefix, "llama.cpp")
LLAMA_CPP = _INSTALLED / "source"  # the converter, and in `models` the vocabularies of published models


def tool(name):
    return _INSTALLED / "tools/bin" / name


def run_tool(name, *arguments):
    result = subprocess.run(
        [tool(name), *map(str, arguments)], capture_output=True, text=True, errors="replace"
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def _run_converter(arguments, pre_tokenizer):
    """It has a newer copy of the `gguf` library, and so needs a process of its own."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    sys.path[:0] = map(str, (LLAMA_CPP, LLAMA_CPP / "gguf-py", _INSTALLED / "libraries"))
    logging.disable(logging.WARNING)
    if pre_tokenizer:
        import conversion.base

        text_model = conversion.base.TextModel
        text_model.get_vocab_base_pre = lambda *_: pre_tokenizer
        prepare = text_model.prepare_metadata

        def with_byte_level_vocabulary(self, vocab_only):
            self.set_vocab = self._set_vocab_gpt2
            prepare(self, vocab_only)

        text_model.prepare_metadata = with_byte_level_vocabulary
    sys.argv = ["convert_hf_to_gguf.py", *map(str, arguments)]
    runpy.run_path(str(LLAMA_CPP / "convert_hf_to_gguf.py"), run_name="__main__")


def convert(folder, out, outtype="f32", *flags, mmproj=False, pre_tokenizer=None):
    """Convert the checkpoint in `folder`.

    The converter knows only published tokenizers. With `pre_tokenizer`, such as "gpt-2", it takes any
    byte-level one for that.
    """
    arguments = [folder, "--outfile", out, "--outtype", outtype, *flags]
    if mmproj:
        arguments.append("--mmproj")
    process = FORKS.Process(target=_run_converter, args=(arguments, pre_tokenizer))
    process.start()
    process.join()
    assert process.exitcode == 0
    return Path(out)


def quantize(source, out, type_name, *flags):
    run_tool("llama-quantize", *flags, source, out, type_name, 1)
    return Path(out)


def split(source, prefix, max_tensors):
    """Return the parts, whose paths start with `prefix`."""
    run_tool("llama-gguf-split", "--split-max-tensors", max_tensors, source, prefix)
    return sorted(prefix.parent.glob(f"{prefix.name}-0*.gguf"))
