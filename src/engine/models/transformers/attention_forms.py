"""Which models' latent and indexed attention we run, and how their forms differ.

They are listed, and not probed, since a layer may change its results only at positions that no probe reaches.
"""

from typing import Any, NamedTuple

from despina.engine.kv_cache.kinds.indexed import IndexedAttention, IndexedLatentAttention, Indexer
from despina.engine.kv_cache.kinds.latent import LatentAttention
from despina.engine.kv_cache.spec import AttentionLayer, AttentionSpec


class LatentForm(NamedTuple):
    """How one model type's latent attention differs from DeepSeek-V3's."""

    is_interleaved: bool | None = None  # its RoPE; None if the config's `rope_interleave` says
    grows_queries: bool = False  # with their position, as Llama 4 does
    is_indexed: bool = False
    is_indexer_interleaved: bool = False
    shares_choices: bool = False  # a layer may have no indexer, and is passed the last one's choice


_LATENT_FORMS = {
    "axk1": LatentForm(),
    "deepseek_v2": LatentForm(is_interleaved=True),
    "deepseek_v3": LatentForm(),
    "deepseek_v32": LatentForm(is_interleaved=True, is_indexed=True),
    "glm4_moe_lite": LatentForm(),
    "glm_moe_dsa": LatentForm(
        is_interleaved=True, is_indexed=True, is_indexer_interleaved=True, shares_choices=True
    ),
    "minicpm3": LatentForm(is_interleaved=False),
    "mistral4": LatentForm(grows_queries=True),
    "youtu": LatentForm(),
}
# These keep usual keys and values, and an index key for each pool of tokens.
_POOLED_TYPES = ("qwen4_text", "qwen4_exp_text", "qwen4_moe_text")
# The values of `layer_types` for indexed attention. transformers 5.17 has the last two.
INDEXED_TYPES = {"indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention"}


def latent_form(config: Any) -> LatentForm | None:
    """Return the form of a language model's attention, if it is latent and we run it so."""
    form = _LATENT_FORMS.get(type(config).model_type)
    if form and form.is_interleaved is None:
        return form._replace(is_interleaved=bool(config.rope_interleave))
    return form


def is_pooled(config: Any) -> bool:
    """Say whether a language model has Qwen4's indexed attention."""
    return type(config).model_type in _POOLED_TYPES


def is_indexed(config: Any) -> bool:
    """Say whether a language model has indexed attention of a form that we run."""
    form = latent_form(config)
    return form.is_indexed if form else is_pooled(config)


def latent_layer(config: Any, form: LatentForm, number: int, num_heads: int) -> AttentionLayer:
    """Describe the model's layer `number`, of whose heads a rank has `num_heads`."""
    row_size = config.kv_lora_rank + config.qk_rope_head_dim
    sizes = {
        "latent_size": config.kv_lora_rank,
        "key_size": config.qk_nope_head_dim,
        "value_size": config.v_head_dim,
    }
    if not form.is_indexed:
        return AttentionLayer(AttentionSpec(num_heads, 1, row_size, LatentAttention(**sizes)))
    indexer = Indexer(
        top_k=config.index_topk,
        pool_size=1,
        num_heads=config.index_n_heads,
        size=config.index_head_dim,
        rotary_size=config.qk_rope_head_dim,
        is_interleaved=form.is_indexer_interleaved,
    )
    spec = AttentionSpec(num_heads, 1, row_size, IndexedLatentAttention(indexer=indexer, **sizes))
    is_shared = form.shares_choices and config.indexer_types[number] == "shared"
    return AttentionLayer(spec, has_indexer=not is_shared)


def pooled_layer(config: Any, num_heads: int, num_kv_heads: int) -> AttentionLayer:
    """Describe a layer of Qwen4's attention, of which a rank has these numbers of heads."""
    rotated_share = config.rope_parameters.get("partial_rotary_factor", 1.0)
    indexer = Indexer(
        top_k=config.indexer_budget // config.indexer_compress_ratio,
        pool_size=config.indexer_compress_ratio,
        num_heads=config.indexer_n_heads,
        size=config.indexer_head_dim,
        rotary_size=int(config.head_dim * rotated_share),
        is_interleaved=False,
    )
    spec = AttentionSpec(num_heads, num_kv_heads, config.head_dim, IndexedAttention(indexer))
    return AttentionLayer(spec, has_indexer=True)


def listed_layers(config: Any) -> list[AttentionLayer] | None:
    """Describe a language model's attention layers, if they have one of these forms."""
    num_heads = config.num_attention_heads
    form = latent_form(config)
    if form:
        return [latent_layer(config, form, number, num_heads) for number in range(config.num_hidden_layers)]
    if is_pooled(config):
        layer = pooled_layer(config, num_heads, config.num_key_value_heads)
        return [layer for layer_type in config.layer_types if layer_type in INDEXED_TYPES]
    return None
