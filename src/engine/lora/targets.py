"""Says which of a model's layers an adapter may change, and checks an adapter against them."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from despina.engine.layers.decoder import Decoder
from despina.engine.layers.linear import Linear
from despina.engine.layers.model import Model
from despina.engine.layers.transformer import Norm
from despina.engine.lora.peft_files import Adapter
from despina.engine.models.family import Family
from despina.engine.models.weight_files import format_names
from despina.errors import LoadError


@dataclass
class Targets:
    """Layers by their paths in the model."""

    embeddings: str
    head: str
    is_tied: bool  # in transformers, those two share their weight
    linears: dict[str, Linear]  # the decoder's, with the head
    tables: dict[str, nn.Module]  # the decoder's embeddings of tokens
    vectors: dict[str, int]  # its norms and other embeddings; see `num_blocks` of LayerWithCopies
    media: dict[str, nn.Module]  # all of the towers and projectors
    transposed: set[str] = field(default_factory=set)  # linear layers that store [in_size, out_size]


def _num_blocks(shape: tuple[int, ...], num_tokens: int) -> int | None:
    """Count the blocks before the tokens' axis in an output of `shape`, or return None if that is unclear."""
    if len(shape) == 2:  # the tokens, or each token's heads
        return None if shape[0] % num_tokens else 1
    if shape[:-1].count(num_tokens) != 1:
        return None
    return math.prod(shape[: shape.index(num_tokens)])


def _decoder_linears(model: Model) -> dict[str, Linear]:
    return {f"decoder.{path}": linear for path, linear in model.decoder.lora_targets().items()}


def _own_encoder(model: Model) -> dict[str, nn.Module]:
    return dict(model.encoder.named_modules(prefix="encoder")) if model.encoder else {}


def _native_targets(model: Model, family: Family) -> Targets:
    decoder: Any = model.decoder
    modules = decoder.named_modules(prefix="decoder")
    return Targets(
        embeddings="decoder.embed_tokens",
        head="decoder.lm_head",
        is_tied=decoder.lm_head is None and getattr(family.decoder_spec(), "tied_head", False),
        linears=_decoder_linears(model) | {"decoder.lm_head": decoder.head},
        tables={"decoder.embed_tokens": decoder.embed_tokens},
        vectors={path: 1 for path, module in modules if isinstance(module, Norm | nn.Embedding)},
        media=_own_encoder(model),
    )


def _hf_targets(model: Model) -> Targets:
    decoder: Any = model.decoder
    source = decoder.model
    root = "decoder.model"
    paths = {module: path for path, module in source.named_modules(prefix=root)}
    shapes = {f"{root}.{path}": shape for path, shape in decoder.traced_shapes.items()}
    language_model = set(source.get_decoder().modules())
    outside = {path: module for module, path in paths.items() if module not in language_model}
    table = source.get_input_embeddings()
    head = source.get_output_embeddings()
    linears = _decoder_linears(model)
    vectors = {}
    for module, path in paths.items():
        is_vector = isinstance(module, nn.Embedding) or "Norm" in type(module).__name__
        if is_vector and path in shapes and module in language_model and module is not table:
            vectors[path] = _num_blocks(shapes[path], decoder.num_traced_tokens) or 0
    # An encoder without a spec runs the source's own tower. A layer that works for both is neither's.
    if model.encoder and model.encoder.spec is None:
        linears = {path: linear for path, linear in linears.items() if path not in outside}
    if isinstance(head, Linear):
        linears[paths[head]] = head
    media = {
        path: module
        for path, module in outside.items()
        if not any(paths[part] in shapes for part in module.modules())
    }
    return Targets(
        embeddings=paths[table],
        head=paths.get(head, ""),
        is_tied=bool(getattr(source.config, "tie_word_embeddings", False)),
        linears=linears,
        tables={paths[table]: table},
        vectors={path: count for path, count in vectors.items() if count},
        media=media | _own_encoder(model),
        transposed={f"{root}.{path}" for path in decoder.transposed_paths},
    )


def find_targets(model: Model, family: Family) -> Targets:
    return _native_targets(model, family) if isinstance(model.decoder, Decoder) else _hf_targets(model)


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def tensor_shapes(model: Model, targets: Targets) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor that an adapter may change, as the whole model has it."""
    vectors = {path: model.get_submodule(path) for path in targets.vectors}
    shapes: dict[str, tuple[int, ...]] = {}
    for path, module in (targets.linears | targets.tables | vectors | targets.media).items():
        if not isinstance(module, Linear):
            shapes |= {f"{path}.{name}": tuple(one.shape) for name, one in own_tensors(module).items()}
            continue
        for name, matrix in module.matrices(path).items():
            shapes[f"{name}.weight"] = matrix.shape
            if module.bias is not None:
                shapes[f"{name}.bias"] = matrix.shape[:1]
    return shapes


def _linear_names(targets: Targets) -> set[str]:
    names = {path for path, module in targets.media.items() if type(module) is nn.Linear}
    for path, module in (targets.linears | targets.media).items():
        if isinstance(module, Linear):
            names.update(module.matrices(path))
    return names


def check_adapter(
    adapter: Adapter, targets: Targets, shapes: dict[str, tuple[int, ...]], max_rank: int | None
) -> None:
    misplaced = adapter.pairs.keys() - _linear_names(targets)
    misplaced |= adapter.embedding_pairs.keys() - targets.tables.keys()
    if misplaced:
        raise LoadError(f"LoRA cannot be applied to {format_names(sorted(misplaced))}")
    found = {name: tuple(tensor.shape) for name, tensor in adapter.tensors.items()}
    pairs = [(name, (len(b), a.shape[1])) for name, (a, b) in adapter.pairs.items()]
    pairs += [(name, (a.shape[1], len(b))) for name, (a, b) in adapter.embedding_pairs.items()]
    for name, shape in [*found.items(), *((f"{name}.weight", shape) for name, shape in pairs)]:
        if shape != shapes[name]:
            raise LoadError(
                f"its weights for {name} do not have this model's shape: "
                f"{list(shape)}, and not {list(shapes[name])}"
            )
    for name, bias in adapter.added_biases.items():
        if bias.shape != shapes[f"{name}.weight"][:1]:
            raise LoadError(f"its weights for {name}.bias do not have this model's shape")
    rank = max((len(a) for a, _ in (adapter.pairs | adapter.embedding_pairs).values()), default=0)
    if max_rank and rank > max_rank:
        raise LoadError(f"its rank is {rank}, over `max_lora_rank` of {max_rank}")
