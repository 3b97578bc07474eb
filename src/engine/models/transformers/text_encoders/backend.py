"""The back end that runs a text encoder in transformers' own code."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from despina.engine.layers.model import Model
from despina.engine.layers.spec import Shard
from despina.engine.models.backend import Backend, LoadOptions, ModelSize, saved_bytes
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.transformers.fusers.mlps import fuse_mlps
from despina.engine.models.transformers.fusers.norms import fuse_norms
from despina.engine.models.transformers.fusers.report import log_fusions
from despina.engine.models.transformers.fusers.rotary import hook_rotary, report_rotary
from despina.engine.models.transformers.loader import proof_precision, refusing_on_errors, swap_linear_layers
from despina.engine.models.transformers.model import HfModel
from despina.engine.models.transformers.source import load_source, on_meta
from despina.engine.models.transformers.stored_weights import read_whole_layers
from despina.engine.models.transformers.text_encoders.decoder import HfEncoderDecoder
from despina.engine.models.transformers.text_encoders.family import HfEncoderFamily
from despina.engine.models.transformers.text_encoders.masks import one_step_kind
from despina.engine.models.transformers.text_encoders.proof import StatesProof, prove_encoder
from despina.engine.models.transformers.trace import trace_base_model
from despina.errors import LoadError, describe

logger = logging.getLogger(__name__)


def _drop_pooler(model: Any) -> None:
    """Remove the layer that reads the first token. A recipe that needs it loads its weights apart."""
    if hasattr(model, "pooler"):
        model.pooler = None


class HfEncoderBackend(Backend[HfEncoderFamily]):
    """Runs an encoder's base model, with our attention and linear layers put into it."""

    description = "in transformers' code, if it passes the proof at load"

    def load(self, options: LoadOptions) -> Model:
        family = self.family
        self._check_ranks(options.shard)
        options.wait_for_device()
        source = load_source(family, options).model
        _drop_pooler(source)

        # Take the model's own hidden states for the proof, and trace it.
        with refusing_on_errors(family):
            read_whole_layers(source.to(options.device), sharded=(), device=options.device)
            proof = StatesProof.take(source, family.num_segments, proof_precision(family, options))
            hook_rotary(source)
            ordinary_token = int(proof.texts[0][0])
            trace = trace_base_model(source, ordinary_token, one_step_kind)

        # Choose the ops, and put them and our layers into the model.
        spec = trace.complete(family.decoder_spec())
        ops = options.choose_ops(spec)
        decoder = HfEncoderDecoder(source, spec, trace, ops, family.padding_id)
        modules = set(source.modules())
        decoder.per_token_paths = swap_linear_layers(source, trace, modules)
        fusions = [
            fuse_norms(modules.intersection(trace.rows_of), ops, options.dtype),
            fuse_mlps(modules, ops),
            report_rotary(source, trace.rotations, trace.calls),
        ]
        log_fusions(fusions)

        like = torch.empty(0, dtype=options.dtype, device=options.device)
        model = HfModel(decoder, None, ops, like)
        model.is_quantized = family.quantization is not None
        model.can_generate = False
        model.proof = proof
        model.process_weights_after_loading()
        return model

    def size(self, dtype: torch.dtype, shard: Shard) -> ModelSize:
        family = self.family
        self._check_ranks(shard)
        model = on_meta(family, dtype).eval()
        _drop_pooler(model)
        try:
            trace_base_model(model, 0, one_step_kind)
        except LoadError as error:
            raise family.refusal(describe(error)) from error
        except Exception as error:
            logger.debug("The model reads its tensors' values, so only a load can tell: %s", describe(error))
        total = sum(parameter.nbytes for parameter in model.parameters())
        for path, layer in model.named_modules():
            scheme = family.quantization.expected_scheme(path) if family.quantization else None
            if scheme and isinstance(layer, torch.nn.Linear):
                total -= saved_bytes(layer, dtype, scheme)
        layers = family.decoder_spec().attention_layers
        return ModelSize(weight_bytes=total, rank_weight_bytes=total, layers=layers, states=())

    def prove(self, model: Model, block_size: int, media: Sequence[MediaFamily]) -> None:
        with refusing_on_errors(self.family):
            prove_encoder(model, block_size)

    def _check_ranks(self, shard: Shard) -> None:
        if shard.num_ranks > 1:
            raise self.family.refusal("an encoder is not sharded there; set `tensor_parallel_size` to 1")
