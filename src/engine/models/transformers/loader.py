"""Has transformers load a model, shards it by its `tp_plan`, and swaps our linear layers in."""

import logging
import re
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from despina.engine.kv_cache.spec import has_windows
from despina.engine.layers.linear import Linear
from despina.engine.layers.model import Model, building_on
from despina.engine.layers.spec import ModelSpec, Shard
from despina.engine.layers.tower import Encoder
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.native.loader import empty_encoder, fill_weights, format_names
from despina.engine.models.transformers.decoder import HfDecoder, HfSpec, traced_spec
from despina.engine.models.transformers.encoder import HfEncoder
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.fusers.experts import (
    fusable_experts,
    fuse_experts,
    report_unfused_experts,
)
from despina.engine.models.transformers.fusers.mlps import fuse_mlps
from despina.engine.models.transformers.fusers.norms import fuse_norms
from despina.engine.models.transformers.fusers.recurrent import hook_recurrent_ops
from despina.engine.models.transformers.fusers.rotary import hook_rotary, report_rotary
from despina.engine.models.transformers.media import HfMediaFamily
from despina.engine.models.transformers.quantized_loading import attach, quantize_at_load, with_stand_ins
from despina.engine.models.transformers.random_weights import fill_at_random
from despina.engine.models.transformers.sharding import (
    kept_on_host,
    path_of,
    report_whole_blocks,
    sharding_plan,
    swap_linear,
)
from despina.engine.models.transformers.trace import Trace, set_attention, trace_model
from despina.engine.models.weight_files import WeightFiles
from despina.engine.ops.interface import Ops
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.ops.slow_paths import note_fast_path
from despina.errors import LoadError, describe

logger = logging.getLogger(__name__)

PROOF_LENGTH = 10
_LAYER = re.compile(r".*?\.\d+(?=\.)")  # the start of a weight's name, up to the number of its layer


class HfModel(Model):
    """A model in transformers' code, and what that code gave by itself, for the proof."""

    proof_ids: Tensor  # [2, PROOF_LENGTH]
    proof_logits: Tensor  # [4, PROOF_LENGTH, vocabulary]; the last two from embeddings with rounding noise

    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        for layer in self.modules():
            # Models ask for a weight's dtype. One that reads it fails the proof.
            if isinstance(layer, Linear) and not hasattr(layer, "weight"):
                layer.weight = self.like.new_full((), torch.nan).expand(layer.out_size, layer.in_size)


def _on_meta(family: HfFamily, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        return family.model_class._from_config(deepcopy(family.config), dtype=dtype)


def _left_over(model: Any, unexpected: Iterable[str], is_quantized: bool) -> list[str]:
    """Return the `unexpected` weights that a layer was trained with, and would run without.

    Those outside the layers are other heads or further layers, such as MTP's. Old checkpoints store masks
    under the name `bias`, and GPTQ gives every linear layer a bias of zeros.
    """
    # A base model's weights are reported without the prefix that it has inside the model with a head.
    modules = dict(model.base_model.named_modules()) | dict(model.named_modules())

    def is_needed(name: str) -> bool:
        if not (layer := _LAYER.match(name)) or layer[0] not in modules:
            return False
        owner, _, kind = name.rpartition(".")
        if kind == "bias":
            return isinstance(modules.get(owner), nn.Linear) and not is_quantized
        return kind == "weight"

    return sorted(filter(is_needed, unexpected))


def _read(family: HfFamily, dtype: torch.dtype, device: torch.device) -> tuple[Any, bool]:
    """Load the model on the CPU, and say whether it has a head. Codes are unpacked on `device`."""
    files = WeightFiles(family)
    codes = dict[str, Any]()
    source: Any = family.checkpoint.weight_files()[0].parent
    options = dict[str, Any]()
    if family.weight_view or (family.quantization and family.quantization.method):
        state_dict, codes = with_stand_ins(_on_meta(family, dtype), files.weights(device))
        source = None
        options = {"state_dict": state_dict}
    else:
        files.refuse_any_codes()
    # Left unset, `use_kernels` fails where imports.py has hidden that package.
    model, report = family.model_class.from_pretrained(
        source, config=family.config, dtype=dtype, output_loading_info=True, use_kernels=False, **options
    )
    for path, own in codes.items():
        attach(model, path, own, dtype)
    head = path_of(model, model.get_output_embeddings() or model)
    # transformers would fill them with random numbers.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(f"{head}.")):
        raise LoadError(
            f"the weights of {family.checkpoint.name} do not match its config; "
            f"missing: {format_names(missing)}"
        )
    if left_over := _left_over(model, report["unexpected_keys"], is_quantized=bool(codes)):
        raise LoadError(
            f"the weights of {family.checkpoint.name} do not match its config; "
            f"left over: {format_names(left_over)}"
        )
    if not (has_head := not report["missing_keys"]):
        logger.warning(
            "%s has no weights for `%s`, so it gives only embeddings", family.checkpoint.name, head
        )
    return model, has_head


def _source(
    family: HfFamily,
    dtype: torch.dtype,
    precision: torch.dtype | None,
    device: torch.device,
    seed: int | None,
) -> tuple[Any, bool]:
    """Read the model, or with a `seed` make a random one, rounded to `precision`. Then quantise it."""
    quantization = family.quantization
    is_due = quantization and quantization.schemes and not quantization.method
    if seed is not None and quantization and quantization.schemes and quantization.method:
        model = _on_meta(family, precision or dtype)
        has_head = True
        fill_at_random(model, quantization, device, dtype, seed)
    elif seed is not None:
        torch.manual_seed(seed)
        model = family.model_class._from_config(deepcopy(family.config), dtype=precision or dtype)
        has_head = True
    else:  # weights that stay in the checkpoint's dtype stay in its file, until they are quantised
        stays = is_due and dtype == torch.float32 and family.config.dtype
        model, has_head = _read(family, stays or precision or dtype, device)
    if quantization and is_due:
        quantize_at_load(model, quantization.schemes[0], device, dtype)
    return model.float() if dtype == torch.float32 else model, has_head


def empty_hf_model(family: HfFamily, dtype: torch.dtype, shard: Shard) -> nn.Module:
    """Build a rank's share of the model on the meta device."""
    model = _on_meta(family, dtype)
    for path, kind in sharding_plan(model, shard.num_ranks).items():
        swap_linear(model, path, kind, shard)
    fuse_experts(model, fusable_experts(model), shard, model.get_input_embeddings().weight)
    hook_recurrent_ops(model)
    return model.eval()


def _proof_ids(family: HfFamily, spec: ModelSpec) -> Tensor:
    """Choose two rows of ordinary tokens."""
    configs = (family.config, family.config.get_text_config(decoder=True))
    named = [value for config in configs for key, value in vars(config).items() if "token_i" in key]
    drawn = torch.randint(
        spec.vocab_size // 8, spec.vocab_size * 3 // 4, (99,), generator=torch.Generator().manual_seed(0)
    )
    return torch.tensor([id_ for id_ in drawn.tolist() if id_ not in named][: 2 * PROOF_LENGTH]).view(2, -1)


def _own_logits(model: Any, token_ids: Tensor, precision: torch.dtype) -> Tensor:
    """Return the logits of `token_ids`, and then of the same with their embeddings' last bits changed."""

    def add_noise(_: object, __: object, rows: Tensor) -> None:
        noise = torch.randn(rows[2:].shape, generator=torch.Generator().manual_seed(0)).to(rows)
        rows[2:] += rows[2:] * noise * torch.finfo(precision).eps

    set_attention(model, "eager")  # the one implementation that every model has, with all its options
    with model.get_input_embeddings().register_forward_hook(add_noise):
        return model(input_ids=token_ids.repeat(2, 1).to(model.device), use_cache=False).logits.cpu()


def _check_window(config: Any, spec: HfSpec, trace: Trace) -> None:
    """Refuse a window or chunks that the model's masks lack, and only transformers' cache would apply."""
    if has_windows(trace.layers):
        return
    layer_types = getattr(config, "layer_types", None)
    for key, kind in (("sliding_window", "sliding_attention"), ("attention_chunk_size", "chunked_attention")):
        size = getattr(config, key, None) if not layer_types or kind in layer_types else None
        if size and size < spec.max_positions:
            remedy = "for full attention, set that to null in `hf_overrides`"
            raise LoadError(f"it leaves its `{key}` to transformers' cache; {remedy}")


def _take_tower(family: HfFamily, model: nn.Module) -> dict[str, Tensor]:
    """Remove the tower from `model` if `family` has one of its own, and return its weights."""
    if not (path := family.replaced_tower):
        return {}
    weights = (tower := model.get_submodule(path)).state_dict(prefix=f"{path}.")
    weights |= {
        f"{name}.weight": one.quantized
        for name, one in tower.named_modules(prefix=path)
        if hasattr(one, "quantized")
    }
    model.set_submodule(path, nn.Identity())
    return weights


def _encoder(family: HfFamily, source: Any, tower: dict[str, Tensor], ops: Ops) -> Encoder | None:
    if isinstance(family, HfMediaFamily):
        return HfEncoder(source, family.media_token_ids, family.handles)
    if not isinstance(family, MediaFamily):
        return None
    with building_on(source.device, source.dtype):
        encoder = empty_encoder(family, ops).requires_grad_(False)
    fill_weights(nn.ModuleDict({"encoder": encoder}), family, tower.items())
    return encoder


def load_hf_model(
    family: HfFamily,
    choose_ops: Callable[[ModelSpec], Ops],
    device: torch.device,
    dtype: torch.dtype,
    shard: Shard,
    seed: int | None = None,
    precision: torch.dtype | None = None,
) -> HfModel:
    """Load `family`'s model. Its ops are chosen once a trace has shown what its attention needs."""
    spec: HfSpec = family.decoder_spec().sharded(shard)
    source, has_head = _source(family, dtype, precision, device, seed)
    like = torch.empty(0, dtype=dtype, device=device)
    source.eval().requires_grad_(False)
    proof_ids = _proof_ids(family, spec)
    tower = _take_tower(family, source)
    try:
        plan = sharding_plan(source, shard.num_ranks)
        experts = fusable_experts(source)
        sharded = [*plan, *experts] if shard.num_ranks > 1 else []
        if shard.num_ranks > 1 and not sharded:
            raise LoadError("its `tp_plan` has no layer that we can shard; set `tensor_parallel_size` to 1")
        if sharded:
            report_whole_blocks(source, plan)
        coded = {
            path: experts.pop(path) for path in [*experts] if hasattr(source.get_submodule(path), "quantized")
        }
        fused = fuse_experts(source, coded, shard, like)
        for one in fused:  # transformers' code cannot run these
            one.ops = REFERENCE_OPS
        if family.quantization and device.type == "cpu":  # whose kernels round the inputs about as much
            precision = torch.bfloat16
        # So that the proof covers the sharding.
        with kept_on_host(source, [path for path in sharded if path not in coded]):
            proof_logits = _own_logits(source.to(device), proof_ids, precision or dtype)
        for one in fused:
            one.ops = None
        for path, kind in plan.items():
            swap_linear(source, path, kind, shard)
        fused += fuse_experts(source, experts, shard, like)
        hook_recurrent_ops(source.to(device))
        hook_rotary(source)
        if sharded:
            dist.all_reduce(torch.zeros(1))  # on Gloo, which notices a rank that has failed; NCCL would wait
        trace = trace_model(source, int(proof_ids[0, 0]))
        _check_window(source.config.get_text_config(decoder=True), spec, trace)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise family.refusal(describe(error)) from error
    ops = choose_ops(spec := replace(traced_spec(spec, trace), gate=fused[0].gate if fused else None))
    for one in fused:
        one.prepare(ops, one.top_k)
    decoder = HfDecoder(source, spec, trace, ops)
    in_body = set(trace.body.modules())
    for path, module in list(source.named_modules()):
        if (rows := trace.rows_of.get(module) or hasattr(module, "quantized")) and (
            type(module) in (nn.Linear, Conv1D) or isinstance(module, Linear)
        ):
            if not isinstance(module, Linear):
                swap_linear(source, path)
            if rows == trace.output.last_hidden_state.shape[1] and module in in_body:
                decoder.per_token_paths.append(path)
    fuse_norms(in_body.intersection(trace.rows_of), ops, dtype)
    fuse_mlps(in_body, ops)
    report_rotary(source.get_decoder(), trace.rotations, trace.calls)
    if not fused:
        report_unfused_experts(source)
    if trace.states:  # the trace refuses a recurrent layer that does not run as our ops
        note_fast_path("fused recurrent layers")
    encoder = None if shard.rank else _encoder(family, source, tower, ops)
    model = HfModel(decoder, encoder, ops, like)
    model.is_quantized = family.quantization is not None
    model.can_generate = has_head
    model.proof_ids = proof_ids
    model.proof_logits = proof_logits
    return model
