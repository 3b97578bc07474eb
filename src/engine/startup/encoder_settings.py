"""Refuses the settings that cannot apply to a model with no KV cache."""

from despina.engine.config.settings import Settings
from despina.engine.layers.model import Model
from despina.engine.models.family import Family
from despina.errors import LoadError


def check_cache_settings(family: Family, settings: Settings) -> None:
    """Raise if `settings` ask for what only a model with a KV cache can do."""
    if family.decoder_spec().has_kv_cache:
        return
    name = family.checkpoint.name
    if settings.speculation:
        raise LoadError(f"`speculative_config` is set, but {name} generates no text; remove it")
    if settings.kv_cache_dtype != "auto":
        raise LoadError(
            f"`kv_cache_dtype` is {settings.kv_cache_dtype}, but {name} has no KV cache; remove it"
        )


def check_takes_adapters(model: Model, family: Family) -> None:
    """Raise if `model` is an encoder with a classifier. An adapter for one has its own classifier too."""
    is_classifier = any(task.endswith("classify") for task in model.pooler.heads)
    if is_classifier and not model.decoder.spec.has_kv_cache:
        raise LoadError(
            f"{family.checkpoint.name} takes no LoRA adapters (`enable_lora`), since they cannot change its "
            "classifier; merge the adapter into the checkpoint"
        )
