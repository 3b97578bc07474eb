"""The published models with experts or recurrent layers: their configs' values, and their weights' shapes.

Configs keep the published spelling, which transformers converts on reading. Listings are written out by
name, with no help from transformers. Quantised models are listed as their 16-bit releases would be.
"""

from typing import NamedTuple


class Published(NamedTuple):
    config: dict
    listing: object  # a function that returns each stored weight's shape, by name
    stored: int | None  # the number of elements in the published files, where a source states it


def under(prefix, *parts):
    return {f"{prefix}.{name}": shape for part in parts for name, shape in part.items()}


def each(prefix, count, part_at):
    return {
        name: shape for at in range(count) for name, shape in under(f"{prefix}.{at}", part_at(at)).items()
    }


def weights(bias=False, **shapes):
    """List modules by the shape of their weight. A number is a norm's size."""
    shapes = {name: shape if isinstance(shape, tuple) else (shape,) for name, shape in shapes.items()}
    biases = {f"{name}.bias": shape[:1] for name, shape in shapes.items() if bias}
    return {f"{name}.weight": shape for name, shape in shapes.items()} | biases


def mlp(hidden, size, names=("gate_proj", "up_proj", "down_proj")):
    return weights(**dict.fromkeys(names[:-1], (size, hidden)), **{names[-1]: (hidden, size)})


def experts(count, part):
    return each("experts", count, lambda _: part)


def attention(hidden, queries, keys, norm=0, bias=False, gated=False):
    part = weights(bias, q_proj=(queries * (1 + gated), hidden), k_proj=(keys, hidden), v_proj=(keys, hidden))
    return part | weights(o_proj=(hidden, queries)) | (weights(q_norm=norm, k_norm=norm) if norm else {})


def layer(hidden, **parts):
    norms = weights(input_layernorm=hidden, post_attention_layernorm=hidden)
    return norms | {name: shape for key, part in parts.items() for name, shape in under(key, part).items()}


def decoder(vocab, hidden, count, layer_at, body="model", head="lm_head"):
    own = under(body, weights(embed_tokens=(vocab, hidden), norm=hidden), each("layers", count, layer_at))
    return own | (weights(**{head: (vocab, hidden)}) if head else {})


def mixtral():
    """The names are the index's. It has no shapes, so those follow from the config."""
    moe = experts(8, mlp(4096, 14336, ("w1", "w3", "w2"))) | weights(gate=(8, 4096))
    one = layer(4096, self_attn=attention(4096, 4096, 1024), block_sparse_moe=moe)
    return decoder(32000, 4096, 32, lambda _: one)


def qwen3_moe():
    """From a sibling, Qwen3-30B-A3B-Instruct-2507."""
    moe = experts(128, mlp(2048, 768)) | weights(gate=(128, 2048))
    one = layer(2048, self_attn=attention(2048, 4096, 512, 128), mlp=moe)
    return decoder(151936, 2048, 48, lambda _: one)


def with_prediction_layer(vocab, hidden, count, num_dense, self_attn, dense_size, num_experts, size):
    """DeepSeek-V3 and GLM-4.5 store one more layer than their config has."""
    moe = experts(num_experts, mlp(hidden, size)) | under("shared_experts", mlp(hidden, size))
    moe |= weights(gate=(num_experts, hidden)) | {"gate.e_score_correction_bias": (num_experts,)}
    dense, sparse = (layer(hidden, self_attn=self_attn, mlp=one) for one in (mlp(hidden, dense_size), moe))
    extra = weights(eh_proj=(hidden, 2 * hidden), embed_tokens=(vocab, hidden), enorm=hidden, hnorm=hidden)
    extra |= under("shared_head", weights(head=(vocab, hidden), norm=hidden))
    own = decoder(vocab, hidden, count + 1, lambda at: dense if at < num_dense else sparse)
    return own | under(f"model.layers.{count}", extra)


def glm4_moe():
    """Pieced together: the names of a sibling, GLM-4.5-FP8, at the sizes in Air's config."""
    return with_prediction_layer(
        151552, 4096, 46, 1, attention(4096, 12288, 1024, bias=True), 10944, 128, 1408
    )


def deepseek_v3():
    latent = weights(q_a_proj=(1536, 7168), q_a_layernorm=1536, q_b_proj=(24576, 1536), o_proj=(7168, 16384))
    latent |= weights(kv_a_proj_with_mqa=(576, 7168), kv_a_layernorm=512, kv_b_proj=(32768, 512))
    return with_prediction_layer(129280, 7168, 61, 3, latent, 18432, 256, 2048)


def gpt_oss():
    """From a 16-bit release by a third party. Experts are stacked as [experts, inputs, outputs]."""
    self_attn = attention(2880, 4096, 512, bias=True) | {"o_proj.bias": (2880,), "sinks": (64,)}
    stacks = {"gate_up_proj": (32, 2880, 5760), "down_proj": (32, 2880, 2880)}
    stacks |= {"gate_up_proj_bias": (32, 5760), "down_proj_bias": (32, 2880)}
    one = layer(2880, self_attn=self_attn, mlp=under("experts", stacks) | weights(True, router=(32, 2880)))
    return decoder(201088, 2880, 24, lambda _: one)


def phi3():
    """The names are the index's. It has no shapes, so those follow from the config."""
    self_attn = weights(qkv_proj=(9216, 3072), o_proj=(3072, 3072))
    one = layer(3072, self_attn=self_attn, mlp=weights(gate_up_proj=(16384, 3072), down_proj=(3072, 8192)))
    return decoder(32064, 3072, 32, lambda _: one)


LFM2_ATTENDING = [2, 5, 8, 10, 12, 14]


def lfm2():
    """From a sibling with the same counts, LFM2.5-1.2B-Thinking."""
    conv = under("conv", weights(conv=(2048, 1, 3), in_proj=(6144, 2048), out_proj=(2048, 2048)))
    heads = weights(q_proj=(2048, 2048), k_proj=(512, 2048), v_proj=(512, 2048), out_proj=(2048, 2048))
    heads = under("self_attn", heads, weights(q_layernorm=64, k_layernorm=64))
    rest = under("feed_forward", mlp(2048, 8192, ("w1", "w3", "w2")))
    rest |= weights(ffn_norm=2048, operator_norm=2048)
    layers = each("layers", 16, lambda at: rest | (heads if at in LFM2_ATTENDING else conv))
    return under("model", layers, weights(embed_tokens=(65536, 2048), embedding_norm=2048))


NEMOTRON_PATTERN = "MEMEM*E" * 5 + "MEMEMEM*E" + "MEMEMEME"


def nemotron_h():
    """From a quantised sibling, Nemotron-3.5-Lightning-30B-A3B, less its `mtp` weights."""
    mamba = weights(in_proj=(10304, 2688), out_proj=(2688, 4096), norm=4096)
    mamba |= weights(True, conv1d=(6144, 1, 4)) | dict.fromkeys(["A_log", "D", "dt_bias"], (64,))
    routed, shared = (mlp(2688, size, ("up_proj", "down_proj")) for size in (1856, 3712))
    moe = experts(128, routed) | under("shared_experts", shared)
    moe |= weights(gate=(128, 2688)) | {"gate.e_score_correction_bias": (128,)}
    mixers = {"M": mamba, "E": moe, "*": attention(2688, 4096, 256)}
    layers = each("layers", 52, lambda at: under("mixer", mixers[NEMOTRON_PATTERN[at]]) | weights(norm=2688))
    body = under("backbone", layers, weights(embeddings=(131072, 2688), norm_f=2688))
    return body | weights(lm_head=(131072, 2688))


def qwen_tower(depth, width, size, output, num_deepstack=0):
    block = under("attn", weights(True, qkv=(3 * width, width), proj=(width, width)))
    block |= under("mlp", weights(True, linear_fc1=(size, width), linear_fc2=(width, size)))
    block |= weights(True, norm1=width, norm2=width)
    merger = weights(True, linear_fc1=(4 * width, 4 * width), linear_fc2=(output, 4 * width))
    return under(
        "model.visual",
        each("blocks", depth, lambda _: block),
        each("deepstack_merger_list", num_deepstack, lambda _: merger | weights(True, norm=4 * width)),
        under("merger", merger, weights(True, norm=width)),
        under("patch_embed", weights(True, proj=(width, 3, 2, 16, 16))),
        weights(pos_embed=(2304, width)),
    )


NESTED = "model.language_model"


def qwen3_vl():
    one = layer(4096, self_attn=attention(4096, 4096, 1024, 128), mlp=mlp(4096, 12288))
    return decoder(151936, 4096, 36, lambda _: one, NESTED) | qwen_tower(27, 1152, 4304, 4096, 3)


def qwen3_vl_moe():
    """Experts are stacked as [experts, inputs, outputs]: the transpose of Qwen3.5's."""
    moe = {"experts.gate_up_proj": (128, 2048, 1536), "experts.down_proj": (128, 768, 2048)}
    one = layer(2048, self_attn=attention(2048, 4096, 512, 128), mlp=moe | weights(gate=(128, 2048)))
    return decoder(151936, 2048, 48, lambda _: one, NESTED) | qwen_tower(27, 1152, 4304, 2048, 3)


def delta_net(hidden, num_heads, queries, inputs, feed, mtp_feed):
    """Return a function that lists a layer of Qwen3-Next or Qwen3.5, and their `mtp` weights."""
    values = 128 * num_heads
    linear = weights(conv1d=(4096 + values, 1, 4), norm=128, out_proj=(hidden, values))
    linear |= weights(**{f"in_proj_{name}": (size, hidden) for name, size in inputs.items()})
    linear |= dict.fromkeys(["A_log", "dt_bias"], (num_heads,))
    full = attention(hidden, queries, 512, 256, gated=True)
    layers = [layer(hidden, linear_attn=linear, mlp=feed)] * 3 + [layer(hidden, self_attn=full, mlp=feed)]
    mtp = weights(
        fc=(hidden, 2 * hidden), norm=hidden, pre_fc_norm_embedding=hidden, pre_fc_norm_hidden=hidden
    )
    mtp |= under("layers.0", layer(hidden, self_attn=full, mlp=mtp_feed))
    return lambda at: layers[at % 4], under("mtp", mtp)


def router_and_shared(count):
    return under("shared_expert", mlp(2048, 512)) | weights(gate=(count, 2048), shared_expert_gate=(1, 2048))


def qwen3_next():
    moe = experts(512, mlp(2048, 512)) | router_and_shared(512)
    layer_at, mtp = delta_net(2048, 32, 4096, {"qkvz": 12288, "ba": 64}, moe, moe)
    return decoder(151936, 2048, 48, layer_at) | mtp


def qwen3_5():
    inputs = {"qkv": 6144, "z": 2048, "a": 16, "b": 16}
    layer_at, mtp = delta_net(1024, 16, 2048, inputs, mlp(1024, 3584), mlp(1024, 3584))
    return decoder(248320, 1024, 24, layer_at, NESTED, None) | mtp | qwen_tower(12, 768, 3072, 1024)


def qwen3_5_moe():
    """Experts are stacked, except in the `mtp` layer."""
    stacks = {"experts.gate_up_proj": (256, 1024, 2048), "experts.down_proj": (256, 2048, 512)}
    feeds = (one | router_and_shared(256) for one in (stacks, experts(256, mlp(2048, 512))))
    layer_at, mtp = delta_net(2048, 32, 4096, {"qkv": 8192, "z": 4096, "a": 32, "b": 32}, *feeds)
    return decoder(248320, 2048, 40, layer_at, NESTED) | mtp | qwen_tower(27, 1152, 4304, 2048)


def gemma_layer(hidden, self_attn, feed):
    norms = weights(pre_feedforward_layernorm=hidden, post_feedforward_layernorm=hidden)
    return layer(hidden, self_attn=self_attn, mlp=feed) | norms


def wrapped(part, is_clipped=True):
    """Gemma 4's towers wrap their linear layers. The small models add bounds on inputs and outputs."""
    bounds = dict.fromkeys(["input_min", "input_max", "output_min", "output_max"] * is_clipped, ())
    listing = {}
    for name, shape in part.items():
        inner = weights(linear=shape) | bounds
        listing |= under(name.removesuffix(".weight"), inner) if len(shape) == 2 else {name: shape}
    return listing


def gemma_tower(depth, width, size, head_size, output, is_small):
    parts = (attention(width, width, width, head_size), mlp(width, size))
    one = wrapped(gemma_layer(width, *parts), is_small)
    patches = weights(input_proj=(width, 768)) | {"position_embedding_table": (2, 10240, width)}
    tower = each("encoder.layers", depth, lambda _: one) | under("patch_embedder", patches)
    tower |= {} if is_small else dict.fromkeys(["std_bias", "std_scale"], (width,))
    projection = weights(embedding_projection=(output, width))
    return under("model.vision_tower", tower) | under("model.embed_vision", projection)


def gemma_audio():
    feed = weights(
        ffw_layer_1=(4096, 1024), ffw_layer_2=(1024, 4096), pre_layer_norm=1024, post_layer_norm=1024
    )
    conv = weights(linear_start=(2048, 1024), linear_end=(1024, 1024), depthwise_conv1d=(1024, 1, 5))
    heads = weights(**dict.fromkeys(["q_proj", "k_proj", "v_proj", "post"], (1024, 1024)))
    one = under("feed_forward1", feed) | under("feed_forward2", feed) | under("self_attn", heads)
    one = wrapped(one | under("lconv1d", conv, weights(conv_norm=1024, pre_layer_norm=1024)))
    one |= under("self_attn", weights(relative_k_proj=(1024, 1024)), {"per_dim_scale": (128,)})
    one |= weights(norm_out=1024, norm_pre_attn=1024, norm_post_attn=1024)
    first = under("layer0", weights(conv=(128, 1, 3, 3), norm=128)) | weights(input_proj_linear=(1024, 1024))
    first |= under("layer1", weights(conv=(32, 128, 3, 3), norm=32))
    tower = each("layers", 12, lambda _: one) | under("subsample_conv_projection", first)
    projection = under("model.embed_audio", weights(embedding_projection=(1536, 1536)))
    return under("model.audio_tower", tower, weights(True, output_proj=(1536, 1024))) | projection


def gemma4_e2b():
    """The last 20 layers share earlier layers' KV, but still store weights for their own."""

    def layer_at(at):
        size = 512 if at % 5 == 4 else 256
        own = gemma_layer(1536, attention(1536, 8 * size, size, size), mlp(1536, 6144 if at < 15 else 12288))
        own |= weights(per_layer_input_gate=(256, 1536), per_layer_projection=(1536, 256))
        return own | weights(post_per_layer_input_norm=1536) | {"layer_scalar": (1,)}

    by_layer = weights(embed_tokens_per_layer=(262144, 8960), per_layer_model_projection=(8960, 1536))
    text = decoder(262144, 1536, 35, layer_at, NESTED, None)
    text |= under(NESTED, by_layer, weights(per_layer_projection_norm=256))
    return text | gemma_tower(16, 768, 3072, 64, 1536, True) | gemma_audio()


def gemma4_large(hidden, count, num_heads, size, more):
    """The full-attention layers have no `v_proj`."""
    sliding = attention(hidden, 256 * num_heads, 128 * num_heads, 256)
    full = attention(hidden, 512 * num_heads, 64 * num_heads, 512)
    del full["v_proj.weight"]
    layers = [gemma_layer(hidden, one, mlp(hidden, size)) | more for one in [sliding] * 5 + [full]]
    text = decoder(262144, hidden, count, lambda at: layers[at % 6] | {"layer_scalar": (1,)}, NESTED, None)
    return text | gemma_tower(27, 1152, 4304, 72, hidden, False)


def gemma4_31b():
    return gemma4_large(5376, 60, 32, 21504, {})


def gemma4_moe():
    """Pieced together: the names in its first layer, and the rest as in the 31B model."""
    moe = {"experts.gate_up_proj": (128, 1408, 2816), "experts.down_proj": (128, 2816, 704)}
    moe |= under("router", weights(proj=(128, 2816)), {"scale": (2816,), "per_expert_scale": (128,)})
    norms = ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]
    return gemma4_large(2816, 30, 16, 2112, moe | weights(**dict.fromkeys(norms, 2816)))


def llama4():
    """Pieced together from secondary sources. Most shapes follow from the config."""
    moe = {"experts.gate_up_proj": (16, 5120, 16384), "experts.down_proj": (16, 8192, 5120)}
    moe |= under("shared_expert", mlp(5120, 8192)) | weights(router=(16, 5120))
    one = layer(5120, self_attn=attention(5120, 5120, 1024), feed_forward=moe)
    block = under("self_attn", weights(True, **{f"{name}_proj": (1408, 1408) for name in "qkvo"}))
    block |= under("mlp", weights(True, fc1=(5632, 1408), fc2=(1408, 5632)))
    block |= weights(True, input_layernorm=1408, post_attention_layernorm=1408)
    tower = each("model.layers", 34, lambda _: block) | weights(True, layernorm_pre=1408, layernorm_post=1408)
    tower |= {"class_embedding": (1408,), "positional_embedding_vlm": (577, 1408)}
    tower |= under("patch_embedding", weights(linear=(1408, 588)))
    tower |= under("vision_adapter.mlp", weights(fc1=(4096, 5632), fc2=(4096, 4096)))
    text = under("language_model", decoder(202048, 5120, 48, lambda _: one))
    return (
        text | under("vision_model", tower) | under("multi_modal_projector", weights(linear_1=(5120, 4096)))
    )


def sizes(vocab, hidden, layers, heads, kv_heads, mlp_size, positions, **more):
    names = ["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    values = dict(zip(names, (vocab, hidden, layers, heads, kv_heads), strict=True))
    values |= {"intermediate_size": mlp_size} if mlp_size else {}
    return values | {"max_position_embeddings": positions} | more


def text_only(prefix, model_type, *parts, **more):
    values = {key: value for part in parts for key, value in part.items()}
    return {"architectures": [f"{prefix}ForCausalLM"], "model_type": model_type, **values, **more}


def with_towers(prefix, model_type, text, vision, **more):
    own = {"architectures": [f"{prefix}ForConditionalGeneration"], "model_type": model_type}
    return own | {
        "text_config": {"model_type": f"{model_type}_text", **text},
        "vision_config": vision,
        **more,
    }


def routing(key, count, chosen, size, **more):
    return {key: count, "num_experts_per_tok": chosen, "moe_intermediate_size": size, **more}


def qwen_vl_config(prefix, model_type, text, tower=(27, 1152, 16, 4304), deepstack=(), tied=False):
    """The tower's config has the model type of the whole, and only the text's names an end token."""
    vision = dict(zip(["depth", "hidden_size", "num_heads", "intermediate_size"], tower, strict=True))
    vision |= {"model_type": model_type, "out_hidden_size": text["hidden_size"]}
    vision |= {"deepstack_visual_indexes": list(deepstack)}
    return with_towers(prefix, model_type, text, vision, tie_word_embeddings=tied)


def gemma_config(text, period, is_small, **more):
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    text |= {"layer_types": kinds * (text["num_hidden_layers"] // period), "eos_token_id": 1}
    text |= {"head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0}
    names = ["num_hidden_layers", "hidden_size", "intermediate_size", "head_dim", "num_attention_heads"]
    tower = (16, 768, 3072, 64, 12) if is_small else (27, 1152, 4304, 72, 16)
    vision = dict(zip(names, tower, strict=True)) | {"num_key_value_heads": tower[-1]}
    vision |= {"standardize": not is_small, "use_clipped_linears": is_small}
    audio = {"model_type": "gemma4_audio", "output_proj_dims": 1536} if is_small else None
    return with_towers("Gemma4", "gemma4", text, vision, audio_config=audio, **more)


def remote_code(name, prefix):
    """These configs name code of their own, though transformers has the model."""
    return {"auto_map": {"AutoConfig": f"configuration_{name}.{prefix}Config"}}


def yarn(key, factor, **more):
    return {"rope_scaling": {key: "yarn", "factor": factor, "original_max_position_embeddings": 4096, **more}}


QWEN3 = {"head_dim": 128, "eos_token_id": 151645}
QWEN3_EXPERTS = routing("num_experts", 128, 8, 768, norm_topk_prob=True)
MROPE = {"rope_type": "default", "mrope_interleaved": True}
QWEN3_VL = QWEN3 | {"rope_theta": 5_000_000, "rope_scaling": MROPE | {"mrope_section": [24, 20, 20]}}
DELTA_NET = {"head_dim": 256, "full_attention_interval": 4, "linear_num_key_heads": 16}
WIDE_DELTA_NET = {"linear_num_value_heads": 32, "shared_expert_intermediate_size": 512}
QWEN3_5_ROPE = {"mrope_section": [11, 11, 10], "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
QWEN3_5 = DELTA_NET | {"rope_parameters": MROPE | QWEN3_5_ROPE, "eos_token_id": 248044}
GEMMA_SMALL = {"sliding_window": 512, "hidden_size_per_layer_input": 256}
GEMMA_SMALL |= {"num_kv_shared_layers": 20, "use_double_wide_mlp": True}
GEMMA_LARGE = {"sliding_window": 1024, "hidden_size_per_layer_input": 0}
GEMMA_LARGE |= {"attention_k_eq_v": True, "use_bidirectional_attention": "vision"}
GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
LLAMA4 = {"intermediate_size_mlp": 16384, "num_local_experts": 16, "attention_chunk_size": 8192}
LLAMA4 |= {"no_rope_layers": [], "eos_token_id": [200001, 200007, 200008]}
LLAMA4_TOWER = {"hidden_size": 1408, "image_size": 336, "num_hidden_layers": 34, "vision_output_dim": 4096}

CONFIGS = {
    "mixtral": text_only(
        "Mixtral", "mixtral", sizes(32000, 4096, 32, 32, 8, 14336, 32768), num_local_experts=8, eos_token_id=2
    ),
    "qwen3_moe": text_only(
        "Qwen3Moe", "qwen3_moe", sizes(151936, 2048, 48, 32, 4, 6144, 40960), QWEN3, QWEN3_EXPERTS
    ),
    "glm4_moe": text_only(
        "Glm4Moe",
        "glm4_moe",
        sizes(151552, 4096, 46, 96, 8, 10944, 131072, head_dim=128, attention_bias=True, use_qk_norm=False),
        routing("n_routed_experts", 128, 8, 1408, first_k_dense_replace=1, num_nextn_predict_layers=1),
        partial_rotary_factor=0.5,
        eos_token_id=[151329, 151336, 151338],
    ),
    "deepseek_v3": text_only(
        "DeepseekV3",
        "deepseek_v3",
        sizes(129280, 7168, 61, 128, 128, 18432, 163840, eos_token_id=1),
        routing("n_routed_experts", 256, 8, 2048, first_k_dense_replace=3, num_nextn_predict_layers=1),
        yarn("type", 40, beta_fast=32, beta_slow=1, mscale=1.0, mscale_all_dim=1.0),
        remote_code("deepseek", "DeepseekV3"),
    ),
    "gpt_oss": text_only(
        "GptOss",
        "gpt_oss",
        sizes(201088, 2880, 24, 64, 8, 2880, 131072, head_dim=64, sliding_window=128, eos_token_id=200002),
        yarn("rope_type", 32.0, beta_fast=32.0, beta_slow=1.0, truncate=False),
        num_local_experts=32,
        swiglu_limit=7.0,
    ),
    "phi3": text_only(
        "Phi3",
        "phi3",
        sizes(32064, 3072, 32, 32, 32, 8192, 4096, sliding_window=2047, eos_token_id=32000),
        remote_code("phi3", "Phi3"),
    ),
    "lfm2": text_only(
        "Lfm2",
        "lfm2",
        sizes(65536, 2048, 16, 32, 8, None, 128000, block_ff_dim=12288, block_auto_adjust_ff_dim=True),
        full_attn_idxs=LFM2_ATTENDING,
        eos_token_id=7,
    ),
    "nemotron_h": text_only(
        "NemotronH",
        "nemotron_h",
        sizes(131072, 2688, 52, 32, 2, 1856, 262144, head_dim=128, hybrid_override_pattern=NEMOTRON_PATTERN),
        routing("n_routed_experts", 128, 6, 1856, moe_shared_expert_intermediate_size=3712),
        {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8},
        remote_code("nemotron_h", "NemotronH"),
        eos_token_id=2,
    ),
    "qwen3_next": text_only(
        "Qwen3Next",
        "qwen3_next",
        sizes(151936, 2048, 48, 16, 2, 5120, 262144, partial_rotary_factor=0.25, eos_token_id=151645),
        routing("num_experts", 512, 10, 512, **DELTA_NET, **WIDE_DELTA_NET),
    ),
    "qwen3_vl": qwen_vl_config(
        "Qwen3VL",
        "qwen3_vl",
        sizes(151936, 4096, 36, 32, 8, 12288, 262144, **QWEN3_VL),
        deepstack=(8, 16, 24),
    ),
    "qwen3_vl_moe": qwen_vl_config(
        "Qwen3VLMoe",
        "qwen3_vl_moe",
        sizes(151936, 2048, 48, 32, 4, 6144, 262144, **QWEN3_VL, **QWEN3_EXPERTS),
        deepstack=(8, 16, 24),
    ),
    "qwen3_5": qwen_vl_config(
        "Qwen3_5",
        "qwen3_5",
        sizes(248320, 1024, 24, 8, 2, 3584, 262144, **QWEN3_5, linear_num_value_heads=16),
        tower=(12, 768, 12, 3072),
        tied=True,
    ),
    "qwen3_5_moe": qwen_vl_config(
        "Qwen3_5Moe",
        "qwen3_5_moe",
        sizes(248320, 2048, 40, 16, 2, None, 262144, **QWEN3_5, **WIDE_DELTA_NET)
        | routing("num_experts", 256, 8, 512),
    ),
    "gemma4_e2b": gemma_config(
        sizes(262144, 1536, 35, 8, 1, 6144, 131072, **GEMMA_SMALL), 5, True, eos_token_id=[1, 106]
    ),
    "gemma4_31b": gemma_config(
        sizes(262144, 5376, 60, 32, 16, 21504, 262144, **GEMMA_LARGE, num_global_key_value_heads=4),
        6,
        False,
        eos_token_id=[1, 106],
    ),
    "gemma4_moe": gemma_config(
        sizes(262144, 2816, 30, 16, 8, 2112, 262144, **GEMMA_LARGE, num_global_key_value_heads=2)
        | GEMMA_EXPERTS,
        6,
        False,
    ),
    "llama4": with_towers(
        "Llama4", "llama4", sizes(202048, 5120, 48, 40, 8, 8192, 10485760, **LLAMA4), LLAMA4_TOWER
    ),
}
_LISTINGS = [
    (mixtral, 46_702_792_704),
    (qwen3_moe, None),
    (glm4_moe, None),
    (deepseek_v3, None),
    (gpt_oss, 20_914_757_184),
    (phi3, 3_821_079_552),
    (lfm2, 1_170_340_608),
    (nemotron_h, None),
    (qwen3_next, 81_324_862_720),
    (qwen3_vl, 8_767_123_696),
    (qwen3_vl_moe, 31_070_754_032),
    (qwen3_5, 873_438_784),
    (qwen3_5_moe, 35_951_822_704),
    (gemma4_e2b, 5_123_178_979),
    (gemma4_31b, 31_273_088_876),
    (gemma4_moe, None),
    (llama4, None),
]
PUBLISHED = {one.__name__: Published(CONFIGS[one.__name__], one, stored) for one, stored in _LISTINGS}
