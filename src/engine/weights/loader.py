"""Builds a family's modules on the device, and streams its weights into them one tensor at a time."""

import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from pickle import UnpicklingError
from typing import cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from tqdm import tqdm
from transformers.initialization import no_init_weights

from despina.engine.layers.decoder import Decoder, PagedDecoder
from despina.engine.layers.linear import Linear, WeightSlot
from despina.engine.layers.spec import DecoderSpec, Shard
from despina.engine.layers.tower import Encoder
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily
from despina.engine.ops.interface import Ops
from despina.errors import LoadError

# Old checkpoints store these, though they follow from the config.
_DERIVED = re.compile(r"\.(inv_freq|position_ids)$")
_HEAD = "decoder.lm_head.weight"


class Model(nn.Module):
    def __init__(self, decoder: PagedDecoder, encoder: Encoder | None, ops: Ops, like: Tensor) -> None:
        super().__init__()
        self.like = like.detach()  # any tensor on the model's device and of its dtype
        self.decoder, self.encoder, self.ops, self.shard = decoder, encoder, ops, decoder.spec.shard
        self.can_generate = True  # not without a head; the model then gives only embeddings

    @property
    def num_decoder_weights(self) -> int:
        """Count the weights in the decoder's linear layers, packed or not."""
        return sum(one.in_size * one.out_size for one in self.decoder.modules() if isinstance(one, Linear))

    @cached_property
    def flops_per_token(self) -> int:
        """Estimate the FLOPs that one token costs this rank's decoder."""
        layers = (one for one in self.decoder.modules() if isinstance(one, Linear))
        return int(2 * sum(one.in_size * one.out_size * one.active_share for one in layers))

    def process_weights_after_loading(self) -> None:
        """Let each linear layer repack its weights. The embeddings are also looked up, so theirs stay."""
        for layer in self.modules():
            if isinstance(layer, Linear):
                is_table = self.decoder.is_looked_up(layer)
                if not (is_table and self.decoder.lm_head):
                    layer.method.process_weights_after_loading(layer, self.ops, keeps_weight=is_table)

    @property
    def device(self) -> torch.device:
        return self.like.device

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype


@contextmanager
def building_on(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Make new modules' weights on `device` and in `dtype`, and leave them empty."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with device, no_init_weights():
            yield
    finally:
        torch.set_default_dtype(previous)


def build_model(
    family: Family,
    ops: Ops,
    device: torch.device,
    dtype: torch.dtype,
    stores_head: bool,
    shard: Shard = Shard(),
) -> Model:
    """Build the modules, with empty weights. A stored head is used, whatever the config says of tying."""
    spec = family.decoder_spec().sharded(shard)
    assert isinstance(spec, DecoderSpec)
    with building_on(device, dtype):
        encoder = family.build_encoder(ops) if isinstance(family, MediaFamily) and shard.rank == 0 else None
        decoder = Decoder(replace(spec, tied_head=spec.tied_head and not stores_head), ops)
        model = Model(decoder, encoder, ops, decoder.norm.weight)
        for path, module in list(model.named_modules()):
            if type(module) is nn.Linear:  # in one of transformers' projectors
                linear = Linear(module.in_features, module.out_features, module.bias is not None)
                model.set_submodule(path, linear)
        return model.eval().requires_grad_(False)


def _weight_slots(model: nn.Module) -> dict[str, WeightSlot]:
    """Say where each of the checkpoint's tensors goes. Outside the linear layers, all are replicated."""
    linears = {path: module for path, module in model.named_modules() if isinstance(module, Linear)}
    others = (item for item in model.state_dict().items() if item[0].rpartition(".")[0] not in linears)
    slots = {name: WeightSlot(tensor, tensor.shape) for name, tensor in others}
    return slots | {name: slot for path in linears for name, slot in linears[path].weight_slots(path).items()}


def rename_weight(family: Family, name: str) -> str:
    for pattern, replacement in family.weight_renames:
        name = re.sub(pattern, replacement, name)
    return name


def format_names(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def fill_weights(model: Model | nn.ModuleDict, family: Family, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Load `weights` into `model`. Raise unless they fill each parameter exactly once, with none extra."""
    slots, left_over, lacks_encoder = (
        _weight_slots(model),
        [],
        isinstance(model, Model) and model.shard.rank > 0,
    )
    for stored_name, weight in weights:
        renamed = rename_weight(family, stored_name)
        if _DERIVED.search(stored_name) or (lacks_encoder and renamed.startswith("encoder.")):
            continue
        for name, tensor in family.convert_weight(renamed, weight):
            if (slot := slots.pop(name, None)) is None:
                left_over.append(stored_name)
            elif tensor.shape != slot.stored_shape:
                shapes = f"{list(tensor.shape)}, but the config implies {list(slot.stored_shape)}"
                raise LoadError(f"the weight {stored_name} has the shape {shapes}")
            else:
                slot.load(tensor)
    faults = {"missing": list(slots), "left over": left_over}
    if found := "; ".join(f"{fault}: {format_names(names)}" for fault, names in faults.items() if names):
        raise LoadError(f"the weights of {family.checkpoint.name} do not match its config; {found}")


def _unpickled(file: Path) -> dict[str, Tensor]:
    """Read a pytorch_model.bin. With `weights_only`, it cannot run code."""
    return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))


def _stored_names(files: list[Path]) -> dict[str, Path]:
    names = {}
    for file in files:
        try:
            if file.suffix == ".bin":
                names.update(dict.fromkeys(_unpickled(file), file))
                continue
            with safe_open(file, "pt") as opened:
                names.update(dict.fromkeys(opened.offset_keys(), file))
        except UnpicklingError as error:  # whose own words advise an unsafe load
            raise LoadError(f"cannot read {file}: it is broken, or holds more than tensors") from error
        except (OSError, EOFError, RuntimeError, SafetensorError) as error:
            raise LoadError(f"cannot read {file}: {error}") from error
    return names


def _read(names: dict[str, Path]) -> Iterator[tuple[str, Tensor]]:
    unpickled = lru_cache(1)(_unpickled)
    for name, file in tqdm(names.items(), desc="Loading weights", unit="tensor", mininterval=1):
        if file.suffix == ".bin":
            yield name, unpickled(file)[name]
            continue
        # Mapped anew for each tensor, so that the pages already copied leave this process.
        with safe_open(file, "pt") as opened:
            yield name, opened.get_tensor(name)


def load_model(
    family: Family, ops: Ops, device: torch.device, dtype: torch.dtype, shard: Shard = Shard()
) -> Model:
    names = _stored_names(family.checkpoint.weight_files())
    # A base model is saved without the prefix that it has inside the model with a head.
    has_prefix = family.checkpoint.is_mistral_format or any(name.startswith("model.") for name in names)
    full_names = {
        name: name if has_prefix or name.startswith("lm_head.") else f"model.{name}" for name in names
    }
    stores_head = any(rename_weight(family, name) == _HEAD for name in full_names.values())
    model = build_model(family, ops, device, dtype, stores_head, shard)
    decoder = cast(Decoder, model.decoder)
    if decoder.lm_head and not (stores_head or has_prefix):
        decoder.lm_head, model.can_generate = None, False
    fill_weights(model, family, ((full_names[name], weight) for name, weight in _read(names)))
    if decoder.lm_head and torch.equal(decoder.lm_head.weight, decoder.embed_tokens.weight):
        decoder.lm_head = None  # a tied head that was stored all the same
    return model


def random_model(
    family: Family, ops: Ops, device: torch.device, dtype: torch.dtype, seed: int, shard: Shard = Shard()
) -> Model:
    model = build_model(family, ops, device, dtype, stores_head=False, shard=shard)
    generator = torch.Generator(device).manual_seed(seed)
    for name, parameter in model.named_parameters():
        is_scale = parameter.dim() == 1 and name.endswith("weight")
        parameter.normal_(1.0 if is_scale else 0.0, 0.02, generator=generator)
    return model
