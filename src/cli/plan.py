"""Say what a model needs of a GPU's memory, and how many requests fit. Reads no weights."""

import argparse
from typing import TYPE_CHECKING

from despina.errors import DespinaError, LoadError, describe

if TYPE_CHECKING:
    from despina.engine.config.checkpoint import Checkpoint
    from despina.engine.config.settings import Settings
    from despina.engine.models.media_family import MediaFamily
    from despina.engine.startup.sizing import Sizing

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `despina plan` to `parser`."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face model id, a folder or a GGUF file")
    add("--gpu-memory", type=float, default=80, metavar="GIB", help="of each GPU (default: 80)")
    add("--ranks", type=int, default=1, metavar="N", help="`tensor_parallel_size` (default: 1)")
    add(
        "--tokens",
        type=int,
        default=2048,
        metavar="N",
        help="of a request's text, in and out (default: 2048)",
    )
    add(
        "--utilization",
        type=float,
        default=0.9,
        metavar="SHARE",
        help="`gpu_memory_utilization` (default: 0.9)",
    )
    add("--quantization", metavar="KIND", help="`quantization`: fp8, int8 or int4")
    add("--kv-cache-dtype", metavar="TYPE", help="`kv_cache_dtype`: auto or fp8 (default: auto)")


def _weights_line(sizing: "Sizing") -> str:
    weights = f"{sizing.weights / 2**30:.1f} GiB"
    return f"Weights: {weights}, of which {sizing.rank_weights / 2**30:.1f} GiB on rank 0"


def _lines_without_cache(sizing: "Sizing", arguments: argparse.Namespace) -> list[str]:
    """Describe a model with no KV cache. It takes only what its largest step needs."""
    needed = sizing.bytes_without_cache() / 2**30
    rest = f"{arguments.gpu_memory - needed:.1f} GiB are left for other models"
    if needed > arguments.gpu_memory * arguments.utilization:
        rest = "the model does not fit"
    memory = f"{needed:.1f} of {arguments.gpu_memory:g} GiB"
    return [
        _weights_line(sizing),
        "KV cache: none, since each input is computed in one step",
        f"With a step of {sizing.max_step_rows:,} tokens: {memory}; {rest}",
    ]


def _text_lines(sizing: "Sizing", num_blocks: int, arguments: argparse.Namespace) -> list[str]:
    """Describe the weights, the KV pool and the requests of text alone that fit it."""
    layout = sizing.layout
    kv_in_window = sizing.kv_per_token(in_window=True)
    kv = f"{sizing.kv_per_token(in_window=False) / 2**10:g} KiB on each rank"
    if kv_in_window:
        kv += f", and {kv_in_window / 2**10:g} KiB more while it is in a window"
    lines = [_weights_line(sizing), f"KV for each token: {kv}"]
    states = layout.state_group
    if states:
        mebibytes = states.kind.width * layout.bytes_per_block / 2**20
        saves = f"every {states.save_interval:,} tokens, and within {states.block_tokens:,} of a turn's end"
        lines.append(f"Recurrent state: {mebibytes:.1f} MiB, saved {saves}")

    request_blocks = sizing.blocks_of(arguments.tokens)
    num_tokens = num_blocks * layout.block_size
    if kv_in_window or states:  # then the tokens that fit depend on the requests' length
        num_tokens = num_blocks * arguments.tokens // request_blocks
    pool = f"{num_tokens:,} tokens" if num_blocks else "none; the model does not fit"
    lines.append(f"KV pool on {arguments.ranks} x {arguments.gpu_memory:g} GiB: {pool}")
    lines.append(f"Requests of {arguments.tokens:,} tokens that fit: {num_blocks // request_blocks:,}")
    return lines


def _media_lines(
    family: "MediaFamily", settings: "Settings", sizing: "Sizing", num_blocks: int, num_tokens: int
) -> list[str]:
    """Describe the largest media item, and the requests of `num_tokens` that fit with one each."""
    from despina.engine.startup.memory import largest_media_prompt

    item = "image" if family.modality == "image" else "clip"
    try:
        media = largest_media_prompt(family, settings)
    except (AttributeError, OSError, TypeError, ValueError):
        return [f"Largest {item}: not known, since the checkpoint's processor files cannot be read"]
    if media.cross:
        size = f"{media.num_cross_keys:,} cross-attention keys"
    else:
        size = f"{len(media.token_ids):,} tokens"
    count = num_blocks // sizing.blocks_of(num_tokens, media)
    return [f"Largest {item}: {size}", f"Requests that fit with one each: {count:,}"]


def _has_processor(checkpoint: "Checkpoint") -> bool:
    """Say whether there is more to check than the config, which is all that a plan needs."""
    has_vocabulary = any((checkpoint.tokenizer_folder / name).is_file() for name in _VOCABULARY_FILES)
    return has_vocabulary and any(checkpoint.folder.glob("*processor_config.json"))


def _lines(arguments: argparse.Namespace) -> list[str]:
    from despina.engine.config.checkpoint import Checkpoint
    from despina.engine.config.settings import parse_settings
    from despina.engine.frontend.prompt_builders import prompt_builder
    from despina.engine.models.media_family import served_media
    from despina.engine.models.registry import load_backend, load_family
    from despina.engine.pooling.checkpoint_recipe import read_recipe
    from despina.engine.startup.encoder_settings import check_cache_settings
    from despina.engine.startup.sizing import Sizing

    settings = parse_settings(
        {
            "model": arguments.model,
            "tensor_parallel_size": arguments.ranks,
            "gpu_memory_utilization": arguments.utilization,
            "quantization": arguments.quantization,
            "kv_cache_dtype": arguments.kv_cache_dtype,
        }
    )
    family = load_family(Checkpoint.open(settings, needs_weights=False))
    read_recipe(family, settings)  # which refuses the modules and heads that we lack
    check_cache_settings(family, settings)
    sizing = Sizing.of(family, settings)
    backend = load_backend(family)
    lines = [f"Runs {backend.description}"]
    if sizing.layout.is_scratch:
        return lines + _lines_without_cache(sizing, arguments)
    num_blocks = sizing.num_blocks(int(arguments.gpu_memory * 2**30), settings.gpu_memory_utilization)
    lines += _text_lines(sizing, num_blocks, arguments)
    parts = served_media(family, settings)
    if parts and _has_processor(family.checkpoint):
        prompt_builder(family, settings)  # which refuses a processor or a chat template as a load does
        backend.check_media(parts)
    for part in parts:
        lines += _media_lines(part, settings, sizing, num_blocks, arguments.tokens)
    return lines


def run(arguments: argparse.Namespace) -> None:
    """Carry out `despina plan`."""
    if arguments.tokens < 1 or not 0 < arguments.gpu_memory < 1e6:
        raise DespinaError("--tokens and --gpu-memory must be above 0")
    try:
        print("\n".join(_lines(arguments)))
    except DespinaError:
        raise
    except Exception as error:
        raise LoadError(f"cannot read {arguments.model}: {describe(error)}") from error
