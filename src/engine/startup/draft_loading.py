"""Loads the weights of a draft model or an MTP layer. They live on rank 0, unsharded."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings, parse_settings
from despina.engine.config.speculative import SpeculativeConfig
from despina.engine.kv_cache.pool import KVLayout
from despina.engine.kv_cache.spec import keeps_only_text
from despina.engine.layers.model import Model
from despina.engine.models.family import Family
from despina.engine.models.registry import load_family
from despina.engine.models.weight_files import WeightFiles
from despina.engine.spec_decode.mtp_layer import MtpDecoder
from despina.engine.startup.warm_up import warm_up
from despina.engine.startup.weights import load_weights
from despina.errors import LoadError

if TYPE_CHECKING:
    from despina.engine.spec_decode.mtp_family import MtpFamily

DRAFT_TOKEN_BUDGET = {"cpu": 512, "cuda": 2048}  # that a draft reads in one step


@dataclass(frozen=True)
class Draft:
    """A draft model or an MTP layer. It loads first, so that the target's KV pool leaves it room."""

    model: Model
    settings: Settings

    @property
    def layout(self) -> KVLayout:
        model = self.model
        return KVLayout.of(model.decoder.spec, self.settings.block_size, model.kv_dtype)


def load_draft(target: Family, settings: Settings, device: torch.device) -> Draft | None:
    """Load the draft that `speculative_config` asks for, if its method has one."""
    config = settings.speculation
    if config is None or config.method == "ngram":
        return None
    if config.method == "mtp":
        return _load_mtp(target, settings, device)
    try:
        return _load_draft_model(target, _draft_settings(settings, config), device)
    except LoadError as error:
        raise LoadError(f"the draft model {config.model} cannot be used: {error}") from error


def _draft_settings(target: Settings, config: SpeculativeConfig) -> Settings:
    values = {
        "dtype": target.dtype,
        "download_dir": target.download_dir,
        "block_size": target.block_size,
        "seed": target.seed,
        "model": config.model,
        "revision": config.revision,
        "quantization": config.quantization,
        "limit_mm_per_prompt": {"image": 0, "audio": 0},
        "task": "generate",
    }
    if target.load_format == "dummy":
        values["load_format"] = "dummy"
    return parse_settings(values)


def _load_draft_model(target: Family, settings: Settings, device: torch.device) -> Draft:
    family = load_family(Checkpoint.open(settings))
    spec = family.decoder_spec()
    if not family.generates:
        raise LoadError("it gives only vectors or scores")
    if not keeps_only_text(spec.attention_layers) or family.bidirectional_prompt:
        raise LoadError("it needs media of its own, and a draft reads only text")
    _check_vocabulary(target, family)
    model = load_weights(family, settings, device, spec)
    if not model.can_generate:
        raise LoadError("it was saved without its `lm_head`")
    model.encoder = None
    if device.type == "cuda":
        warm_up(model, family, settings, spec.max_positions)
    return Draft(model, settings)


def _check_vocabulary(target: Family, draft: Family) -> None:
    """Compare the tokenizers. The models' numbers of rows may differ, by padding."""
    ours = target.load_tokenizer().get_vocab()
    theirs = draft.load_tokenizer().get_vocab()
    if ours == theirs:
        return
    differences = ours.items() ^ theirs.items()
    token, _ = min(differences)
    raise LoadError(
        f"its vocabulary of {len(theirs)} tokens differs from the model's of {len(ours)}: "
        f"the id of {token!r} is {theirs.get(token)} in the draft and {ours.get(token)} in the model"
    )


def _load_mtp(target: Family, settings: Settings, device: torch.device) -> Draft:
    # Imported here, since transformers' model code takes seconds to import.
    from despina.engine.spec_decode.mtp_family import MtpFamily

    family = MtpFamily(target)
    weights = _read_mtp_inputs(family, settings, device)
    model = load_weights(family, settings, device, family.decoder_spec())
    for name in ("enorm", "hnorm"):
        weights[name] = weights[name].to(device).float() + family.norm_offset
    weights["eh_proj"] = weights["eh_proj"].to(model.like)
    block: Any = model.decoder
    if settings.tensor_parallel_size == 1:  # it will share the target's embeddings and head
        block.model.set_output_embeddings(torch.nn.Identity())
        block.model.set_input_embeddings(torch.nn.Identity())
    max_rows = DRAFT_TOKEN_BUDGET[device.type]
    decoder = MtpDecoder(block, weights, family.config.rms_norm_eps, max_rows)
    return Draft(Model(decoder, None, model.ops, model.like), settings)


def _read_mtp_inputs(family: "MtpFamily", settings: Settings, device: torch.device) -> dict[str, Tensor]:
    """Read the two norms and the projection that come before the MTP layer's block."""
    size = family.config.hidden_size
    shapes = {"enorm": (size,), "hnorm": (size,), "eh_proj": (size, 2 * size)}
    if settings.load_format == "dummy":
        return {name: torch.full(shape, 1 / size) for name, shape in shapes.items()}

    stored = {}
    files = WeightFiles(family, family.input_view)
    for full_name, weight in files.weights(device):
        name = full_name.removesuffix(".weight")
        if isinstance(weight, Tensor):
            stored[name] = weight
        else:
            stored[name] = weight.dequantize(torch.float32)
    for name, shape in shapes.items():
        if name not in stored or stored[name].shape != shape:
            model_name = family.checkpoint.name
            raise LoadError(f"{model_name} has no MTP layer: its `{name}` is missing or misshapen")
    return {name: stored[name] for name in shapes}
