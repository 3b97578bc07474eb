"""Builds a family's modules on the device, and streams its weights into them one tensor at a time."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from tqdm import tqdm
from transformers.initialization import no_init_weights

from despina.engine.layers.decoder import Decoder
from despina.engine.layers.sharded_decoder import ShardedDecoder
from despina.engine.layers.sharding import Shard
from despina.engine.layers.tower import Encoder
from despina.engine.layers.transformer import Linear
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily
from despina.engine.ops.interface import Ops
from despina.errors import LoadError

# Old checkpoints store these, though they follow from the config.
_DERIVED = re.compile(r"\.(inv_freq|position_ids)$")
_HEAD = "decoder.lm_head.weight"


class Model(nn.Module):
    def __init__(self, decoder: Decoder, encoder: Encoder | None, ops: Ops, shard: Shard) -> None:
        super().__init__()
        self.decoder, self.encoder, self.ops, self.shard = decoder, encoder, ops, shard

    @property
    def num_decoder_weights(self) -> int:
        """Of its matrices, packed or not."""
        return sum(one.in_size * one.out_size for one in self.decoder.modules() if isinstance(one, Linear))

    @cached_property
    def flops_per_token(self) -> int:
        """Roughly, in this rank's decoder."""
        return 2 * self.num_decoder_weights

    @property
    def device(self) -> torch.device:
        return self.decoder.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.decoder.norm.weight.dtype


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def build_model(
    family: Family,
    ops: Ops,
    device: torch.device,
    dtype: torch.dtype,
    stores_head: bool,
    shard: Shard | None = None,
) -> Model:
    """With empty weights. A head that the checkpoint stores is used, whatever its config says of tying."""
    shard = shard or Shard(family.decoder_spec())
    shard = replace(shard, whole=replace(shard.whole, tied_head=shard.whole.tied_head and not stores_head))
    with device, _default_dtype(dtype), no_init_weights():
        encoder = family.build_encoder(ops) if isinstance(family, MediaFamily) and shard.rank == 0 else None
        decoder = ShardedDecoder(shard, ops) if shard.num_ranks > 1 else Decoder(shard.whole, ops)
        return Model(decoder, encoder, ops, shard).eval().requires_grad_(False)


def _targets(model: Model) -> dict[str, Tensor]:
    """Where each of the checkpoint's weights goes: a parameter, or some rows of a fused one."""
    targets = dict(model.state_dict())
    for path, module in model.named_modules():
        if isinstance(module, Linear) and module.parts:
            for kind, _ in module.named_parameters():
                rows = targets.pop(f"{path}.{kind}").split(list(module.parts.values()))
                names = (f"{name}.{kind}" for name in module.stored_rows(path))
                targets.update(zip(names, rows, strict=True))
    return targets


def our_name(family: Family, name: str) -> str:
    for pattern, replacement in family.weight_renames:
        name = re.sub(pattern, replacement, name)
    return name


def listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def fill_weights(model: Model, family: Family, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Raises unless each parameter is filled exactly once and no weight is left over."""
    targets, left_over = _targets(model), []
    for stored_name, weight in weights:
        renamed = our_name(family, stored_name)
        if _DERIVED.search(stored_name) or (model.shard.rank and renamed.startswith("encoder.")):
            continue
        for name, whole in family.convert_weight(renamed, weight):
            part = model.shard.of_weight(name, whole)
            if (target := targets.pop(name, None)) is None:
                left_over.append(stored_name)
            elif target.shape != part.shape:
                shapes = f"{list(part.shape)}, but the config implies {list(target.shape)}"
                raise LoadError(f"the weight {stored_name} has the shape {shapes}")
            else:
                target.copy_(part)
    faults = {"missing": list(targets), "left over": left_over}
    if found := "; ".join(f"{fault}: {listed(names)}" for fault, names in faults.items() if names):
        raise LoadError(f"the weights of {family.checkpoint.name} do not match its config; {found}")


def _stored_names(files: list[Path]) -> dict[str, Path]:
    names = {}
    for file in files:
        try:
            with safe_open(file, "pt") as opened:
                names.update(dict.fromkeys(opened.offset_keys(), file))
        except (OSError, SafetensorError) as error:
            raise LoadError(f"cannot read {file}: {error}") from error
    return names


def _read(names: dict[str, Path]) -> Iterator[tuple[str, Tensor]]:
    for name, file in tqdm(names.items(), desc="Loading weights", unit="tensor", mininterval=1):
        # Mapped anew for each tensor, so that the pages already copied leave this process.
        with safe_open(file, "pt") as opened:
            yield name, opened.get_tensor(name)


def load_model(
    family: Family, ops: Ops, device: torch.device, dtype: torch.dtype, shard: Shard | None = None
) -> Model:
    names = _stored_names(family.checkpoint.weight_files())
    stores_head = any(our_name(family, name) == _HEAD for name in names)
    model = build_model(family, ops, device, dtype, stores_head, shard)
    fill_weights(model, family, _read(names))
    decoder = model.decoder
    if decoder.lm_head and torch.equal(decoder.lm_head.weight, decoder.embed_tokens.weight):
        decoder.lm_head = None  # a tied head that was stored all the same
    return model


def random_model(
    family: Family, ops: Ops, device: torch.device, dtype: torch.dtype, seed: int, shard: Shard | None = None
) -> Model:
    model = build_model(family, ops, device, dtype, stores_head=False, shard=shard)
    generator = torch.Generator(device).manual_seed(seed)
    for name, parameter in model.named_parameters():
        is_scale = parameter.dim() == 1 and name.endswith("weight")
        parameter.normal_(1.0 if is_scale else 0.0, 0.02, generator=generator)
    return model
