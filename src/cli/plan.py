"""Say what a model needs of a GPU's memory, and how many requests fit. Reads no weights."""

import argparse

from despina.errors import DespinaError, LoadError, describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `despina plan` to `parser`."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face model id or a folder")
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


def _lines(arguments: argparse.Namespace) -> list[str]:
    from despina.engine.config.checkpoint import Checkpoint
    from despina.engine.config.settings import parse_settings
    from despina.engine.models.media_family import MediaFamily
    from despina.engine.models.registry import load_backend, load_family
    from despina.engine.startup.memory import largest_media_prompt
    from despina.engine.startup.sizing import Sizing

    given = {"tensor_parallel_size": arguments.ranks, "gpu_memory_utilization": arguments.utilization}
    given |= {"quantization": arguments.quantization, "kv_cache_dtype": arguments.kv_cache_dtype}
    settings = parse_settings({"model": arguments.model, **given})
    family = load_family(Checkpoint.open(settings))
    sizing = Sizing.of(family, settings)
    num_blocks = sizing.num_blocks(int(arguments.gpu_memory * 2**30), settings.gpu_memory_utilization)
    weights, own = (f"{size / 2**30:.1f} GiB" for size in (sizing.weights, sizing.rank_weights))
    num_tokens = num_blocks * sizing.layout.block_size
    in_window = sizing.kv_per_token(in_window=True)
    states = sizing.layout.state_group
    if in_window or states:
        num_tokens = num_blocks * arguments.tokens // sizing.blocks_of(arguments.tokens)
    window = f", and {in_window / 2**10:g} KiB more while it is in a window" if in_window else ""
    pool = f"{num_tokens:,} tokens" if num_blocks else "none; the model does not fit"
    count = num_blocks // sizing.blocks_of(arguments.tokens)
    lines = [
        f"Runs {load_backend(family).description}",
        f"Weights: {weights}, of which {own} on rank 0",
        f"KV for each token: {sizing.kv_per_token(in_window=False) / 2**10:g} KiB on each rank{window}",
        f"KV pool on {arguments.ranks} x {arguments.gpu_memory:g} GiB: {pool}",
        f"Requests of {arguments.tokens:,} tokens that fit: {count:,}",
    ]
    if states:
        mebibytes = states.kind.width * sizing.layout.bytes_per_block / 2**20
        lines.insert(3, f"Recurrent state: {mebibytes:.1f} MiB, saved every {states.block_tokens:,} tokens")
    if not isinstance(family, MediaFamily):
        return lines
    item = "image" if family.modality == "image" else "clip"
    try:
        media = largest_media_prompt(family, settings)
    except (AttributeError, OSError, TypeError, ValueError):
        return [*lines, f"Largest {item}: not known, since the checkpoint's processor files cannot be read"]
    if media.cross:
        size = f"{media.num_cross_keys:,} cross-attention keys"
    else:
        size = f"{len(media.token_ids):,} tokens"
    count = num_blocks // sizing.blocks_of(arguments.tokens, media)
    return [*lines, f"Largest {item}: {size}", f"Requests that fit with one each: {count:,}"]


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
