"""Which models' latent attention we run, and how each differs from DeepSeek-V3's.

They are listed, and not probed, since a layer may change its results only at positions that no probe reaches.
"""

from typing import Any, NamedTuple

from despina.engine.kv_cache.kinds.latent import LatentAttention
from despina.engine.kv_cache.spec import AttentionSpec


class LatentForm(NamedTuple):
    """How one model type rotates and scales its queries."""

    is_interleaved: bool | None = None  # None if the config's `rope_interleave` says
    grows_queries: bool = False  # with their position, as Llama 4 does


_FORMS = {
    "axk1": LatentForm(),
    "deepseek_v2": LatentForm(is_interleaved=True),
    "deepseek_v3": LatentForm(),
    "glm4_moe_lite": LatentForm(),
    "minicpm3": LatentForm(is_interleaved=False),
    "mistral4": LatentForm(grows_queries=True),
    "youtu": LatentForm(),
}


def latent_form(config: Any) -> LatentForm | None:
    """Return the form of a language model's attention, if it is latent and we run it so."""
    form = _FORMS.get(type(config).model_type)
    if form and form.is_interleaved is None:
        return form._replace(is_interleaved=bool(config.rope_interleave))
    return form


def latent_spec(config: Any, num_heads: int) -> AttentionSpec:
    """Describe a layer of latent attention, of which a rank has `num_heads`."""
    kind = LatentAttention(config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim)
    return AttentionSpec(num_heads, 1, config.kv_lora_rank + config.qk_rope_head_dim, kind)
