"""The GPU kernels as one set of ops."""

from despina.engine.ops.cuda.activation import activate
from despina.engine.ops.cuda.attention import attend
from despina.engine.ops.cuda.attention_plan import SplitKVPlanner
from despina.engine.ops.cuda.chosen_attention import attend_chosen
from despina.engine.ops.cuda.convolution import convolve
from despina.engine.ops.cuda.expanded_attention import attend_expanded
from despina.engine.ops.cuda.experts import experts
from despina.engine.ops.cuda.gates import gated_norm, sigmoid_gate
from despina.engine.ops.cuda.indexer import NoPlanner, choose_keys, store_index_keys
from despina.engine.ops.cuda.latent_attention import attend_latents
from despina.engine.ops.cuda.latent_plan import LatentPlanner
from despina.engine.ops.cuda.latent_store import store_latents
from despina.engine.ops.cuda.matmul import fuse_gate, pack_quantized
from despina.engine.ops.cuda.norm import norm
from despina.engine.ops.cuda.packing import pack_experts
from despina.engine.ops.cuda.rotary import rotate_and_store
from despina.engine.ops.cuda.router import route
from despina.engine.ops.cuda.sampling import sample
from despina.engine.ops.cuda.sandwich import sandwich_norm
from despina.engine.ops.cuda.scaled_grouped_mm import SCALED_GROUPED_MM
from despina.engine.ops.cuda.scaled_mm import SCALED_MM
from despina.engine.ops.cuda.scan import delta_rule, scan
from despina.engine.ops.interface import AttentionPlanner, Ops, OpShapes


def _planner(shapes: OpShapes) -> AttentionPlanner:
    if shapes.indexer:
        return NoPlanner(shapes.device)
    if shapes.latent:
        return LatentPlanner(shapes)
    return SplitKVPlanner(shapes)


KERNEL_OPS = Ops(
    norm=norm,
    sandwich_norm=sandwich_norm,
    activate=activate,
    rotate_and_store=rotate_and_store,
    attend=attend,
    store_latents=store_latents,
    attend_latents=attend_latents,
    attend_expanded=attend_expanded,
    store_index_keys=store_index_keys,
    choose_keys=choose_keys,
    attend_chosen=attend_chosen,
    sample=sample,
    route=route,
    experts=experts,
    convolve=convolve,
    scan=scan,
    delta_rule=delta_rule,
    gated_norm=gated_norm,
    sigmoid_gate=sigmoid_gate,
    pack_quantized=pack_quantized,
    fuse_gate=fuse_gate,
    outside_products=(SCALED_MM,),
    outside_experts=(SCALED_GROUPED_MM,),
    pack_experts=pack_experts,
    capturable=True,
    attention_planner=_planner,
)
