"""Says which of a model's layers an adapter may change, and checks an adapter against them."""

import math
from collections.abc import Iterator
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

Shape = tuple[int, ...]
Shapes = dict[str, Shape]  # by the name of the tensor
_HF_ROOT = "decoder.model"  # the path of transformers' model in ours


@dataclass
class Targets:
    """The layers that an adapter may change, by their paths in the model."""

    embeddings: str
    head: str
    is_tied: bool  # in transformers, those two share their weight
    linears: dict[str, Linear]  # the decoder's, with the head
    tables: dict[str, nn.Module]  # the decoder's embeddings of tokens
    vectors: dict[str, int]  # its norms and other embeddings; see `num_blocks` of LayerWithCopies
    media: dict[str, nn.Module]  # all of the towers and projectors
    transposed: set[str] = field(default_factory=set)  # linear layers that store [in_size, out_size]


def _num_blocks(shape: Shape, num_tokens: int) -> int | None:
    """Count the blocks before the tokens' axis in an output of `shape`, or return None if that is unclear."""
    if len(shape) == 2:  # the tokens, or each token's heads
        if shape[0] % num_tokens:
            return None
        return 1
    leading_axes = shape[:-1]
    if leading_axes.count(num_tokens) != 1:
        return None
    token_axis = shape.index(num_tokens)
    return math.prod(shape[:token_axis])


def _decoder_linears(model: Model) -> dict[str, Linear]:
    linears = model.decoder.lora_targets()
    return {f"decoder.{path}": linears[path] for path in linears}


def _own_encoder(model: Model) -> dict[str, nn.Module]:
    if model.encoder is None:
        return {}
    return dict(model.encoder.named_modules(prefix="encoder"))


def _native_targets(model: Model, family: Family) -> Targets:
    decoder: Any = model.decoder
    vectors = {}
    for path, module in decoder.named_modules(prefix="decoder"):
        if isinstance(module, Norm | nn.Embedding):
            vectors[path] = 1
    is_tied_in_config = getattr(family.decoder_spec(), "tied_head", False)
    return Targets(
        embeddings="decoder.embed_tokens",
        head="decoder.lm_head",
        is_tied=decoder.lm_head is None and is_tied_in_config,
        linears=_decoder_linears(model) | {"decoder.lm_head": decoder.head},
        tables={"decoder.embed_tokens": decoder.embed_tokens},
        vectors=vectors,
        media=_own_encoder(model),
    )


def _is_vector_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or "Norm" in type(module).__name__


def _hf_targets(model: Model) -> Targets:
    """Sort the modules of a model in transformers' code, by what its trace saw of them."""
    decoder: Any = model.decoder
    source = decoder.model
    paths = {module: path for path, module in source.named_modules(prefix=_HF_ROOT)}
    output_shapes = {}
    for path, shape in decoder.traced_shapes.items():
        output_shapes[f"{_HF_ROOT}.{path}"] = shape
    language_model = set(source.get_decoder().modules())
    table = source.get_input_embeddings()
    head = source.get_output_embeddings()
    # An encoder without a spec runs the source's own tower. A layer that works for both is neither's.
    runs_own_tower = model.encoder is not None and model.encoder.spec is None

    linears = _decoder_linears(model)
    vectors = {}
    media = {}
    for module, path in paths.items():
        if module not in language_model:
            if runs_own_tower:
                linears.pop(path, None)
            runs_for_text = any(paths[part] in output_shapes for part in module.modules())
            if not runs_for_text:
                media[path] = module
        elif _is_vector_layer(module) and module is not table and path in output_shapes:
            num_blocks = _num_blocks(output_shapes[path], decoder.num_traced_tokens)
            if num_blocks:
                vectors[path] = num_blocks
    if isinstance(head, Linear):
        linears[paths[head]] = head
    return Targets(
        embeddings=paths[table],
        head=paths.get(head, ""),
        is_tied=bool(getattr(source.config, "tie_word_embeddings", False)),
        linears=linears,
        tables={paths[table]: table},
        vectors=vectors,
        media=media | _own_encoder(model),
        transposed={f"{_HF_ROOT}.{path}" for path in decoder.transposed_paths},
    )


def find_targets(model: Model, family: Family) -> Targets:
    """Return the layers of `model` that an adapter may change."""
    if isinstance(model.decoder, Decoder):
        return _native_targets(model, family)
    return _hf_targets(model)


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of `module` itself, without its children's."""
    parameters = dict(module.named_parameters(recurse=False))
    buffers = dict(module.named_buffers(recurse=False))
    return parameters | buffers


def tensor_shapes(model: Model, targets: Targets) -> Shapes:
    """Return the shape of each tensor that an adapter may change, as the whole model has it."""
    vectors = {path: model.get_submodule(path) for path in targets.vectors}
    shapes: Shapes = {}
    modules = targets.linears | targets.tables | vectors | targets.media
    for path, module in modules.items():
        if not isinstance(module, Linear):
            for name, tensor in own_tensors(module).items():
                shapes[f"{path}.{name}"] = tuple(tensor.shape)
            continue
        for name, matrix in module.matrices(path).items():
            shapes[f"{name}.weight"] = matrix.shape
            if module.bias is not None:
                shapes[f"{name}.bias"] = matrix.shape[:1]
    return shapes


def _linear_names(targets: Targets) -> set[str]:
    """Return the names of the matrices that can take LoRA."""
    names: set[str] = set()
    modules = targets.linears | targets.media
    for path, module in modules.items():
        if isinstance(module, Linear):
            names.update(module.matrices(path))
        elif type(module) is nn.Linear:  # in one of transformers' towers
            names.add(path)
    return names


def _implied_shapes(adapter: Adapter) -> Iterator[tuple[str, Shape]]:
    """Yield the name of each of the model's tensors that `adapter` changes, and the shape that it expects."""
    for name, tensor in adapter.tensors.items():
        yield name, tuple(tensor.shape)
    for name, pair in adapter.pairs.items():
        yield f"{name}.weight", (pair.out_size, pair.in_size)
    for name, pair in adapter.embedding_pairs.items():  # a table has a row for each input
        yield f"{name}.weight", (pair.in_size, pair.out_size)


def check_adapter(
    adapter: Adapter,
    targets: Targets,
    shapes: Shapes,
    max_rank: int | None,
) -> None:
    """Refuse an `adapter` with LoRA where none can go, a tensor of the wrong shape, or too high a rank."""
    misplaced = adapter.pairs.keys() - _linear_names(targets)
    misplaced |= adapter.embedding_pairs.keys() - targets.tables.keys()
    if misplaced:
        raise LoadError(f"LoRA cannot be applied to {format_names(sorted(misplaced))}")
    for name, shape in _implied_shapes(adapter):
        if shape != shapes[name]:
            raise LoadError(
                f"its weights for {name} do not have this model's shape: "
                f"{list(shape)}, and not {list(shapes[name])}"
            )
    for name, bias in adapter.added_biases.items():
        matrix_shape = shapes[f"{name}.weight"]
        if bias.shape != matrix_shape[:1]:
            raise LoadError(f"its weights for {name}.bias do not have this model's shape")
    all_pairs = adapter.pairs | adapter.embedding_pairs
    ranks = [pair.rank for pair in all_pairs.values()]
    rank = max(ranks, default=0)
    if max_rank and rank > max_rank:
        raise LoadError(f"its rank is {rank}, over `max_lora_rank` of {max_rank}")
