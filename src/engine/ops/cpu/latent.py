"""Latent attention on the C kernels. The arguments of a kernel are in the order of its C function's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.cpu.bindings import Kernels
from despina.engine.ops.cpu.packing import STORAGES
from despina.engine.ops.cpu.prompt_attention import attend_prompts
from despina.engine.ops.interface import AttentionBatch, PagedKV, PartialAttention
from despina.engine.ops.reference import add_to_partial


def _widened(heads: Tensor, size: int) -> Tensor:
    """Pad `heads` with zeros to `size`, since the kernel's keys and values have one width."""
    return F.pad(heads, (0, size - heads.shape[2])).contiguous()


class LatentKernels:
    """The three ops of latent attention. `interface.py` says what each does."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def store_latents(
        self,
        rotary_queries: Tensor,
        latents: Tensor,
        rotary_keys: Tensor,
        cos_sin: Tensor,
        is_interleaved: bool,
        slots: Tensor,
        pool: Tensor,
    ) -> Tensor:
        num_tokens, num_heads, rotary_size = rotary_queries.shape
        rotated = rotary_queries.new_empty(rotary_queries.shape)
        self._kernels.store_latents(
            num_tokens,
            rotated.data_ptr(),
            pool.data_ptr(),
            rotary_queries.data_ptr(),
            latents.data_ptr(),
            rotary_keys.data_ptr(),
            cos_sin.data_ptr(),
            slots.data_ptr(),
            rotary_queries.stride(0),
            rotary_queries.stride(1),
            latents.stride(0),
            rotary_keys.stride(0),
            num_heads,
            latents.shape[1],
            rotary_size,
            is_interleaved,
            STORAGES.index(pool.dtype),
        )
        return rotated

    def attend_latents(
        self,
        latent_queries: Tensor,
        rotary_queries: Tensor,
        pool: Tensor,
        batch: AttentionBatch,
        scale: float,
    ) -> Tensor:
        """Run the decodes with their contexts split among the threads, and the rest as usual prompts."""
        queries = torch.cat([latent_queries, rotary_queries], dim=2)
        _, num_heads, size = queries.shape
        output = torch.empty_like(queries)
        self._kernels.attend_latent_decodes(
            batch.num_decodes,
            output.data_ptr(),
            queries.data_ptr(),
            pool.data_ptr(),
            batch.key_starts.data_ptr(),
            batch.key_ends.data_ptr(),
            batch.block_ids.data_ptr(),
            batch.table_starts.data_ptr(),
            num_heads,
            size,
            pool.shape[1],
            scale,
            STORAGES.index(pool.dtype),
        )
        if batch.num_seqs > batch.num_decodes:
            cache = PagedKV(pool, pool)
            attend_prompts(
                self._kernels, output, queries, cache, batch, scale, first_sequence=batch.num_decodes
            )
        return output[..., : latent_queries.shape[2]]

    def attend_expanded(
        self,
        queries: Tensor,
        rotary_queries: Tensor,
        expanded: Tensor,
        rotary_keys: Tensor,
        key_ends: Tensor,
        scale: float,
        partial: PartialAttention,
        precision: torch.dtype = torch.float32,
    ) -> None:
        """Give the kernel for prompts these keys as a pool of one block, in `precision`."""
        num_queries, num_heads, key_size = queries.shape
        num_keys = len(expanded)
        value_size = expanded.shape[2] - key_size
        size = max(key_size + rotary_keys.shape[1], value_size)
        whole_queries = _widened(torch.cat([queries, rotary_queries], dim=2), size)
        for_each_head = rotary_keys[:, None].expand(-1, num_heads, -1)
        keys = torch.cat([expanded[..., :key_size], for_each_head], dim=2).to(precision)
        values = expanded[..., key_size:].to(precision)
        cache = PagedKV(_widened(keys, size)[None], _widened(values, size)[None])
        zero = key_ends.new_zeros(1)
        batch = AttentionBatch(
            query_starts=key_ends.new_tensor([0, num_queries]),
            key_starts=torch.zeros_like(key_ends),
            key_ends=key_ends.clamp(0, num_keys),
            block_ids=zero,
            table_starts=zero,
            num_decodes=0,
            max_queries=num_queries,
            max_keys=num_keys,
        )
        output = torch.empty_like(whole_queries)
        log_sums = torch.empty_like(partial.log_sums)
        attend_prompts(
            self._kernels,
            output,
            whole_queries,
            cache,
            batch,
            scale,
            first_sequence=batch.num_decodes,
            log_sums=log_sums,
        )
        add_to_partial(partial, output[..., :value_size], log_sums)
