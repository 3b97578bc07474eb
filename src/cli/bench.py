"""Load a running Triton model or an OpenAI-compatible server, and report its speed."""

import argparse
import importlib.util
import json
import math
import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from despina.errors import DespinaError

if TYPE_CHECKING:
    from despina.bench.load import Client

_EXTRA = "install Despina with its `bench` extra"


def _number(kind: type, zero: bool = False) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
        if not math.isfinite(value) or value < 0 or not (value or zero):
            raise argparse.ArgumentTypeError(f"{text} is not {'0 or more' if zero else 'above 0'}")
        return value

    return number


def _range(least: int) -> Callable[[str], tuple[int, int]]:
    def parse(text: str) -> tuple[int, int]:
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
        if not match or not least <= int(match[1]) <= int(match[2] or match[1]):
            raise argparse.ArgumentTypeError(f"{text} is not N or LOW-HIGH, from {least} up")
        return int(match[1]), int(match[2] or match[1])

    return parse


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)x(\d+)", text)
    if not match or not all(0 < int(side) <= 65_500 for side in match.groups()):  # JPEG's limit
        raise argparse.ArgumentTypeError(f"{text} is not WIDTHxHEIGHT, each from 1 to 65500")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `despina bench` to `parser`."""

    def add(flag: str, metavar: str, kind: Any, default: str | None, text: str, to: Any = parser) -> None:
        text += f" (default: {default})" if default else ""
        to.add_argument(flag, metavar=metavar, type=kind, default=default, help=text)

    add("--url", "URL", str, "127.0.0.1:8001", "Triton's gRPC address, or an OpenAI server's http(s):// URL")
    add("--model", "NAME", str, None, "needed if the server has several")
    pace = parser.add_mutually_exclusive_group()
    add("--concurrency", "N", _number(int), "1", "requests kept open", pace)
    add("--rate", "R", _number(float), None, "requests a second, at random times", pace)
    add("--requests", "N", _number(int), None, "default: 16, or twice the concurrency if that is more")
    add("--warm-up", "N", _number(int, zero=True), "1", "earlier requests that are not measured")
    add("--input-tokens", "LOW-HIGH", _range(0), "32-128", "of text")
    add(
        "--prompts", "FILE", Path, None, "texts in place of random words: one a line, or .jsonl with `prompt`"
    )
    add("--output-tokens", "LOW-HIGH", _range(1), "32-128", "the model's end tokens are ignored")
    parser.add_argument("--media", choices=["image", "audio"], help="one new file in each request")
    parser.add_argument("--same-media", action="store_true", help="one file in all, with new prompts")
    add("--image-size", "WxH", _size, "512x512", "in pixels")
    add("--audio-seconds", "S", _number(float), "5", "of each clip")
    add("--seed", "N", _number(int, zero=True), "0", "change it to miss the caches of an earlier run")
    add("--timeout", "SECONDS", _number(float), "600", "for each request")
    add("--json", "FILE", Path, None, "write the figures")
    add("--plot", "FILE", Path, None, "draw them, as .png, .svg or .pdf")


def _check(arguments: argparse.Namespace) -> None:
    """Validate `arguments` before the run, which may be long."""
    if arguments.same_media and not arguments.media:
        raise DespinaError("--same-media needs --media")
    if not arguments.input_tokens[0] and not arguments.media:
        raise DespinaError("--input-tokens may be 0 only with --media")
    for path in filter(None, (arguments.json, arguments.plot)):
        if not path.parent.is_dir():
            raise DespinaError(f"cannot write {path}: {path.parent} is not a folder")
    if arguments.plot and arguments.plot.suffix not in (".png", ".svg", ".pdf"):
        raise DespinaError("--plot takes a .png, .svg or .pdf file")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        raise DespinaError(f"--plot needs matplotlib: {_EXTRA}")


def _client(url: str, model: str | None) -> "Client":
    if url.startswith(("http://", "https://")):
        from despina.bench.openai_client import OpenAIClient

        return OpenAIClient(url, model)
    try:
        from despina.bench.triton_client import TritonClient
    except (ImportError, RuntimeError) as error:
        raise DespinaError(f"gRPC needs tritonclient: {_EXTRA}") from error
    return TritonClient(url, model)


def run(arguments: argparse.Namespace) -> None:
    """Carry out `despina bench`."""
    from despina.bench import report
    from despina.bench.load import run_load
    from despina.bench.workload import Workload, read_prompts

    _check(arguments)
    prompts = read_prompts(arguments.prompts) if arguments.prompts else []
    client = _client(arguments.url, arguments.model)
    workload = Workload(**{name: getattr(arguments, name) for name in Workload.__dataclass_fields__})
    jobs = workload.jobs(
        arguments.warm_up + (arguments.requests or max(16, 2 * arguments.concurrency)), prompts
    )
    pace = {"rate": arguments.rate} if arguments.rate else {"concurrency": arguments.concurrency}
    load = {**pace, "warm_up": arguments.warm_up}
    result = run_load(client, jobs, **load, seed=arguments.seed, timeout=arguments.timeout, progress=True)
    summary = report.summarise(result)
    print(report.as_text(summary))
    try:
        if arguments.json:
            setup = {"url": arguments.url, "model": client.model, **load, **asdict(workload)}
            setup |= {"prompts": str(arguments.prompts)} if prompts else {}
            arguments.json.write_text(json.dumps({"setup": setup, **summary}, indent=2) + "\n")
        if arguments.plot:
            report.plot(result, arguments.plot, f"{client.model}: {summary['tokens_per_second']:,.1f} tok/s")
    except OSError as error:
        raise DespinaError(f"cannot write {error.filename}: {error.strerror}") from error
    if summary["failed"]:
        raise DespinaError(f"{summary['failed']} of {summary['requests']} requests failed")
