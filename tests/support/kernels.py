"""Each GPU kernel, and the module whose launcher looks it up."""

from despina.engine.ops.cuda import activation, attention, experts, matmul, norm, rotary, router, sampling

KERNELS = {
    "attention_kernel": attention,
    "merge_kernel": attention,
    "rotate_and_store_kernel": rotary,
    "norm_kernel": norm,
    "activation_kernel": activation,
    "cutoff_kernel": sampling,
    "draw_kernel": sampling,
}
EXPERT_KERNELS = {"route_kernel": router, "matmul_kernel": matmul}
EXPERT_KERNELS |= dict.fromkeys(["group_kernel", "weighted_sum_kernel"], experts)
