"""Makes the recipe that a sentence-transformers checkpoint's files describe."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast, get_args

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.modules import MODEL_MODULES, Module, broken, lacking
from despina.engine.config.recipe import Normalize, Recipe, Similarity
from despina.engine.models.family import Family
from despina.engine.pooling.module_chain import ModuleChain
from despina.engine.pooling.module_files import ModelFile, TransformerFile, read_file

# Early versions named the Transformer module's file after the model.
_FILE_KINDS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# Arguments for transformers that change no result here, or that `_max_length` reads.
_HARMLESS_ARGUMENTS = {
    "add_pooling_layer",
    "attn_implementation",
    "device_map",
    "dtype",
    "logits_to_keep",
    "low_cpu_mem_usage",
    "max_length",
    "model_max_length",
    "padding",
    "padding_side",
    "pad_to_multiple_of",
    "restore_suffix",
    "return_tensors",
    "safe_serialization",
    "torch_dtype",
    "truncation",
    "trust_remote_code",
    "use_cache",
    "use_fast",
    "use_safetensors",
}
# The groups of arguments whose lengths are a text's, in the library's order of preference.
_TEXT_GROUPS = (
    "processing_kwargs.chat_template",
    "processing_kwargs.text",
    "processing_kwargs.common",
    "tokenizer_args",
    "processor_kwargs",
)
_ANY_LENGTH = 2**31  # more than any model's positions


def read_model_file(checkpoint: Checkpoint) -> ModelFile:
    """Read what the checkpoint says about all its modules together."""
    return read_file(checkpoint.root, "config_sentence_transformers.json", ModelFile, is_optional=True)


def _read_transformer_file(checkpoint: Checkpoint) -> TransformerFile:
    for kind in _FILE_KINDS:
        name = posixpath.join(checkpoint.subfolder, f"sentence_{kind}_config.json")
        if (checkpoint.root / name).is_file():
            return read_file(checkpoint.root, name, TransformerFile)
    return TransformerFile()


def _arguments(transformer: TransformerFile) -> dict[str, Mapping[str, Any]]:
    """Return the groups of arguments that the library hands to transformers, by their place in the file."""
    groups: dict[str, Mapping[str, Any]] = {}
    for name, group in (transformer.processing_kwargs or {}).items():
        groups[f"processing_kwargs.{name}"] = group or {}
    for name in TransformerFile.__struct_fields__:
        if name.endswith(("_kwargs", "_args")) and name != "processing_kwargs":
            groups[name] = getattr(transformer, name)
    return groups


def _refuse_options(transformer: TransformerFile) -> None:
    for key in ("query_expansion", "query_length", "document_length"):
        if getattr(transformer, key):
            raise lacking(f"the option `{key}`")
    for place, group in _arguments(transformer).items():
        unknown = sorted(group.keys() - _HARMLESS_ARGUMENTS)
        if unknown and place != "processing_kwargs.chat_template":
            raise lacking(f"the option `{place}.{unknown[0]}`")
    if transformer.do_lower_case and "message" in transformer.modality_config:
        raise lacking("`do_lower_case` beside a chat template")


def _max_length(transformer: TransformerFile) -> int | None:
    """Return the longest sequence, if the module's file has it. Newer versions leave it to the tokenizer."""
    arguments = _arguments(transformer)
    groups = [arguments.get(place, {}) for place in _TEXT_GROUPS]
    lengths = [group.get(key) for key in ("max_length", "model_max_length") for group in groups]
    for length in (*lengths, transformer.max_seq_length):
        if isinstance(length, int | float) and length >= 1:
            return int(min(length, _ANY_LENGTH))
    return None


def _refuse_remote_decoder(family: Family, transformer: TransformerFile) -> None:
    """The configs of Stella and the first gte-Qwen2 name a usual decoder, but their code sees both ways."""
    config = family.checkpoint.read_config()
    remote_class = (config.get("auto_map") or {}).get("AutoModel")
    runs_it = transformer.transformer_task == "feature-extraction"
    if remote_class and runs_it and family.generates and "is_causal" not in config:
        raise broken(
            f"its model is remote code ({remote_class}), which is never run. If that code is "
            f"{family.config.model_type}'s but for the attention mask, set `is_causal` in `hf_overrides`: "
            "false if a token attends to later ones, as in Stella and gte-Qwen2, and else true"
        )


def _template_options(transformer: TransformerFile) -> dict[str, Any]:
    options = _arguments(transformer).get("processing_kwargs.chat_template", {})
    return {key: value for key, value in options.items() if key not in _HARMLESS_ARGUMENTS}


def _prompts(model: ModelFile) -> dict[str, str]:
    prompts = {name: text or "" for name, text in (model.prompts or {}).items()}
    name = model.default_prompt_name
    if name is not None and name not in prompts:
        raise lacking(f"a `default_prompt_name`, {name!r}, that is not among its prompts")
    return prompts


def _similarity(model: ModelFile, has_one_vector: bool) -> Similarity:
    name = model.similarity_fn_name
    if name is None or (name == "maxsim" and not has_one_vector):  # which is our late interaction
        return "cosine"
    if name == "dot_product":
        return "dot"
    if name not in get_args(Similarity):
        raise lacking(f"the `similarity_fn_name` {name!r}")
    return cast(Similarity, name)


def _truncated(recipe: Recipe, size: int) -> Recipe:
    """Apply `truncate_dim`. The library cuts a vector after its last module, and does not normalise again."""
    head = recipe.heads.get("embed")
    if head is None:
        raise lacking("`truncate_dim` but no pooled vector")
    if head.is_activated and size < head.size:
        head = replace(head, steps=(*head.steps, Normalize()), is_activated=False)
    return replace(recipe, heads={**recipe.heads, "embed": head}, default_size=size)


def recipe_of_modules(family: Family, own: Recipe, modules: list[Module]) -> Recipe:
    """Complete `own`, the family's recipe, from the files of `modules`. Raise an Obstacle if we cannot."""
    checkpoint = family.checkpoint
    first, *others = modules
    if first.name not in MODEL_MODULES:
        raise lacking(f"a {first.name} module in the first place")
    model = read_model_file(checkpoint)
    transformer = _read_transformer_file(checkpoint)
    _refuse_options(transformer)
    _refuse_remote_decoder(family, transformer)

    chain = ModuleChain(family, dict(own.heads))
    chain.start(first, transformer)
    for module in others:
        chain.add(module)
    heads = chain.heads()

    has_template = "message" in transformer.modality_config
    # A family's own way to write a text holds, unless the files are of a version that would say otherwise.
    keeps_own_template = own.uses_chat_template and not transformer.modality_config
    prompts = _prompts(model)
    has_prompts = any(prompts.values())
    recipe = replace(
        own,
        heads=heads,
        similarity=_similarity(model, has_one_vector="embed" in heads),
        prompts=prompts if has_prompts else prompts | dict(own.prompts),
        default_prompt_name=model.default_prompt_name if has_prompts else own.default_prompt_name,
        pools_prompt=chain.pools_prompt or has_template,  # the library cannot find it in a template
        max_length=_max_length(transformer),
        lowers_case=transformer.do_lower_case or own.lowers_case,
        uses_chat_template=has_template or keeps_own_template,
        template_options=own.template_options if keeps_own_template else _template_options(transformer),
    )
    return _truncated(recipe, model.truncate_dim) if model.truncate_dim else recipe
