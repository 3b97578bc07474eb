"""Turns a transformers model into one of ours: it is sharded, traced, and given our layers and ops."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm
from transformers.pytorch_utils import Conv1D

from despina.engine.kv_cache.spec import has_windows
from despina.engine.layers.experts import FusedExperts
from despina.engine.layers.linear import Linear
from despina.engine.layers.spec import Shard
from despina.engine.models.backend import LoadOptions
from despina.engine.models.transformers.decoder import HfDecoder
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.fusers.attention import fuse_attention, report_attention
from despina.engine.models.transformers.fusers.experts import fusable_experts, fuse_experts, report_experts
from despina.engine.models.transformers.fusers.mlps import fuse_mlps
from despina.engine.models.transformers.fusers.ngrams import hook_ngrams
from despina.engine.models.transformers.fusers.norms import fuse_norms
from despina.engine.models.transformers.fusers.recurrent import hook_recurrent_ops, report_recurrent_ops
from despina.engine.models.transformers.fusers.report import log_fusions
from despina.engine.models.transformers.fusers.rotary import hook_rotary, report_rotary
from despina.engine.models.transformers.fusers.routers import fusable_router, fuse_routers
from despina.engine.models.transformers.media import HfMediaFamily
from despina.engine.models.transformers.model import HfModel
from despina.engine.models.transformers.proof import LogitsProof, own_logits, proof_token_ids
from despina.engine.models.transformers.sharding import (
    ShardedEmbedding,
    is_tied,
    report_whole_blocks,
    sharding_plan,
    swap_linear,
    tie_sharded_head,
    vocabulary_plan,
)
from despina.engine.models.transformers.source import load_source, on_meta
from despina.engine.models.transformers.spec import HfSpec
from despina.engine.models.transformers.stored_weights import keep_on_host, read_whole_layers
from despina.engine.models.transformers.tower import build_encoder, take_tower
from despina.engine.models.transformers.trace import Trace, trace_model
from despina.engine.models.transformers.whole_pass import taking_turns
from despina.engine.models.unread_keys import cache_limits
from despina.engine.ops.quantized_weight import BrokenWeight
from despina.errors import LoadError, describe


def load_hf_model(family: HfFamily, options: LoadOptions) -> HfModel:
    """Load `family`'s model. Its ops are chosen once a trace has shown what its attention needs."""
    shard = options.shard
    like = torch.empty(0, dtype=options.dtype, device=options.device)
    spec = family.decoder_spec().sharded(shard)
    source, has_head = load_source(family, options)
    proof_ids = proof_token_ids(family.config, spec.vocab_size)
    tower = take_tower(family, source)

    # Take the model's own logits for the proof, shard it, and trace it.
    precision = proof_precision(family, options)
    with refusing_on_errors(family):
        proof_logits, experts = _run_then_shard(source, family, proof_ids, precision, shard, like)
        hook_recurrent_ops(source.to(options.device))
        hook_rotary(source)
        hook_ngrams(source)
        fuse_attention(source)
        if shard.num_ranks > 1:
            dist.all_reduce(torch.zeros(1))  # on Gloo, which notices a rank that has failed; NCCL would wait
        ordinary_token = int(proof_ids[0, 0])
        trace = trace_model(source, ordinary_token)
        text_config = source.config.get_text_config(decoder=True)
        check_window(text_config, spec, trace)

    # Choose the ops, and put them and our layers into the model.
    gate = experts[0].gate if experts else None
    spec = replace(trace.complete(spec), gate=gate, router=fusable_router(source))
    ops = options.choose_ops(spec)
    for layer in experts:
        layer.prepare(ops, layer.top_k)
    decoder = HfDecoder(source, spec, trace, ops)
    in_body = set(trace.body.modules())
    decoder.per_token_paths = swap_linear_layers(source, trace, in_body)
    traced_leaves = in_body.intersection(trace.rows_of)
    fusions = [
        fuse_norms(traced_leaves, ops, options.dtype),
        fuse_mlps(in_body, ops),
        report_rotary(source.get_decoder(), trace.rotations, trace.calls),
        report_experts(source, experts),
        report_recurrent_ops(trace.states),
        *report_attention(source),
        *fuse_routers(source, spec.router, ops),
    ]
    log_fusions(fusions)

    encoder = None
    if shard.rank == 0:
        encoder = build_encoder(family, source, tower, ops)
    model = HfModel(decoder, encoder, ops, like)
    model.is_quantized = family.quantization is not None
    model.can_generate = has_head and family.generates
    model.proof = LogitsProof(proof_ids, proof_logits)
    return model


def empty_hf_model(family: HfFamily, dtype: torch.dtype, shard: Shard) -> nn.Module:
    """Build a rank's share of the model on the meta device."""
    model = on_meta(family, dtype)
    has_tied_head = is_tied(model)
    for path, kind in _layers_to_shard(model, family, shard).items():
        swap_linear(model, path, kind, shard)
    if has_tied_head:
        tie_sharded_head(model)
    like = model.get_input_embeddings().weight
    fuse_experts(model, fusable_experts(model), shard, like)
    hook_recurrent_ops(model)
    hook_ngrams(model)
    fuse_attention(model)
    return model.eval()


def proof_precision(family: HfFamily, options: LoadOptions) -> torch.dtype:
    """Return the dtype whose rounding the proof must allow for."""
    if family.quantization and options.device.type == "cpu":
        return torch.bfloat16  # the CPU's quantised kernels round their inputs about as much
    return options.precision or options.dtype


@contextmanager
def refusing_on_errors(family: HfFamily) -> Iterator[None]:
    """Take whatever the model's code raises as the cause why we cannot run it, unless it is not its fault."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError, BrokenWeight):
        raise
    except Exception as error:
        raise family.refusal(describe(error)) from error


def _layers_to_shard(source: Any, family: HfFamily, shard: Shard) -> dict[str, Any]:
    """Return the kind of each linear layer to shard, the head and the embeddings among them, by path."""
    runs_own_tower = isinstance(family, HfMediaFamily)
    return sharding_plan(source, shard.num_ranks) | vocabulary_plan(source, shard.num_ranks, runs_own_tower)


def _check_sharding(source: Any, shard: Shard) -> None:
    if shard.num_ranks == 1:
        return
    plan = sharding_plan(source, shard.num_ranks)
    if not (plan or fusable_experts(source)):
        raise LoadError("its `tp_plan` has no layer that we can shard; set `tensor_parallel_size` to 1")
    report_whole_blocks(source, plan)


def _run_then_shard(
    source: Any, family: HfFamily, proof_ids: Tensor, precision: torch.dtype, shard: Shard, like: Tensor
) -> tuple[Tensor, list[FusedExperts]]:
    """Return the whole model's logits for `proof_ids`, and its experts once this rank has read its share.

    The logits come first, so that the proof covers the sharding and the fused experts too.
    """
    _check_sharding(source, shard)
    plan = _layers_to_shard(source, family, shard)
    forms = fusable_experts(source)
    has_tied_head = is_tied(source)
    for path in [*plan, *forms]:
        keep_on_host(source.get_submodule(path), forms.get(path))
    read_whole_layers(source.to(like.device), plan, like.device)
    with taking_turns(source, plan, forms, shard):
        logits = own_logits(source, proof_ids, precision, like.device)

    experts = []
    for path in tqdm([*plan, *forms], "Loading this rank's shares", unit="layer", mininterval=1):
        if path in plan:
            swap_linear(source, path, plan[path], shard, like.device)
        else:
            experts += fuse_experts(source, {path: forms[path]}, shard, like)
    if has_tied_head:
        tie_sharded_head(source)
    return logits, experts


def check_window(config: Any, spec: HfSpec, trace: Trace) -> None:
    """Refuse a window or chunks that the model's masks lack, and only transformers' cache would apply."""
    if has_windows(trace.layers):
        return
    for limit in cache_limits(config).values():
        if limit.size < spec.max_positions:
            remedy = "for full attention, set that to null in `hf_overrides`"
            raise LoadError(f"it leaves its `{limit.key}` to transformers' cache; {remedy}")


def swap_linear_layers(source: Any, trace: Trace, in_body: set[nn.Module]) -> list[str]:
    """Put our layers in place of the linear layers that text goes through, and of all quantised ones.

    Return the paths of those in the body that have a row for each token, which are what LoRA can adapt.
    """
    num_tokens = trace.output.last_hidden_state.shape[1]
    per_token_paths = []
    for path, module in list(source.named_modules()):
        num_rows = trace.rows_of.get(module)
        if not num_rows and not hasattr(module, "stored"):
            continue
        if type(module) in (nn.Linear, Conv1D):
            swap_linear(source, path)
        elif not isinstance(module, Linear) or isinstance(module, ShardedEmbedding):
            continue
        if num_rows == num_tokens and module in in_body:
            per_token_paths.append(path)
    return per_token_paths
