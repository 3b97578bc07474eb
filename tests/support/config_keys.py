"""Changes the keys of a tiny checkpoint's config, and compares what we and transformers then compute.

`python -m tests.support.config_keys [NAME ...]` tries each key alone, in every family of ours. That takes ten
minutes, so the tests try only the keys that we do not read, and all at once.
"""

import json
import re
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import contextmanager
from copy import copy, deepcopy
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
import transformers as hf
from safetensors.torch import save_file

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.frontend.prompt_builders import prompt_builder
from despina.engine.models.native.loader import load_model
from despina.engine.models.registry import load_family
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.system.lifetime import freeze_gc
from tests.support.cases import CASES, MIXER_CASES
from tests.support.checkpoints import save_checkpoint
from tests.support.harness import SMALL, Harness
from tests.support.oracle import Oracle, logprob_errors

OWN_FAMILIES = [
    *(name for name in CASES if name not in ("pixtral_mistral", "llama3")),  # formats and sizes
    *("mixtral", "qwen3_moe", "glm4_moe", "qwen3_vl", "qwen3_vl_moe"),
    *("qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gpt_oss", "gemma4", "gemma4_text", "gemma4_unified"),
]
STEPS, TOLERANCE = 2, 1e-3  # the second step reads the cache
# Values for the keys that a config may lack, where a boolean would not do.
PROBES = {
    "attention_chunk_size": [3],
    "attn_logit_softcapping": [0.7],
    "final_logit_softcapping": [0.7],
    "head_dim": [4],
    "intermediate_layers_indices": [[2]],  # the oracle cannot take the first layer's input
    "is_causal": [False, True],
    "partial_rotary_factor": [0.5],
    "per_layer_config": [{"1": {"skip": ["mlp"]}}, {"1": {"sliding_window": 3}}],
    "rope_scaling": [{"rope_type": "linear", "factor": 3.0, "rope_theta": 7.0}],
    "rope_theta": [7.0],
    "sliding_window": [3],
    "transformers_weights": ["other.safetensors"],
    "use_bidirectional_attention": [False, True],
    "vision_feature_select_strategy": ["default", "full"],
}
SCALING = {"factor": 4.0, "original_max_position_embeddings": 8}
ROPE_PROBES = [
    {"partial_rotary_factor": 0.25},
    {"mrope_interleaved": True},
    {"mrope_section": [2, 2, 2]},
    {"rope_theta": 7.0},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 3.0, "alpha": 9.0, "original_max_position_embeddings": 8},
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALING},
    {"rope_type": "yarn", "attention_factor": 1.5, "beta_fast": 4.0, "truncate": False, **SCALING},
    {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5, **SCALING},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
]
OLD_KEYS = {
    "partial_rotary_factor",
    "per_layer_config",
    "rope_scaling",
    "rope_theta",
}  # which a class converts
# Another value of these contradicts the weights or the processor, so transformers fails. They go alone.
FIXED_KEYS = {"head_dim", "hidden_size", "in_channels", "num_channels", "out_hidden_size", "vision_use_head"}
FIXED_KEYS |= {"tie_word_embeddings", "audio_token_index", "image_token_id", "image_token_index"}
CONFIG_CODE = re.compile(r"configuration_|dataclasses|modeling_rope_utils|/copy\.py")
# These choose the class, the precision, or how transformers calls the model. Quantisation has its own tests.
NOT_TRIED = {
    "architectures",
    "auto_map",
    "model_type",
    "transformers_version",
    "dtype",
    "quantization_config",
}
NOT_TRIED |= {"fusion_config", "is_encoder_decoder", "output_attentions", "return_dict"}


class Change(NamedTuple):
    part: str  # the key of a sub-config, or "" for the top level
    key: str
    value: object


def other_values(key, part):
    """Values for `key` that differ from the one in `part` by enough to show."""
    value = part.get(key)
    if key == "rope_parameters" and value:
        if "rope_type" in value:
            return [value | probe for probe in ROPE_PROBES]
        return [{kind: rope | probe for kind, rope in value.items()} for probe in ROPE_PROBES]
    if key == "layer_types":
        count = part.get("num_hidden_layers", 2)
        return [[kind] * count for kind in ("sliding_attention", "full_attention", "chunked_attention")]
    if key in PROBES:
        return [probe for probe in PROBES[key] if probe != value]
    match value:
        case bool():
            return [not value]
        case int():
            return [value // 2 if value > 1 else value + 1]
        case float():
            return [value / 2 + 0.3]
        case str():
            return [{"default": "full", "full": "default", "relu": "gelu"}.get(value, "relu")]
        case list():
            return [[one - 1 for one in value] if value and isinstance(value[0], int) else [0]]
    return [True, 3]


@contextmanager
def noting_reads():
    """Collect the keys that are read from each class of config, present or not.

    What a config class derives is the same for us as for transformers, so its own reads are left out.
    """
    reads, read = defaultdict(set), hf.PreTrainedConfig.__getattribute__

    def noting(config, key):
        if not CONFIG_CODE.search(sys._getframe(1).f_code.co_filename):
            reads[type(config)].add(type(config).attribute_map.get(key, key))
        return read(config, key)

    with patch.object(hf.PreTrainedConfig, "__getattribute__", noting):
        yield reads


def quick_configs():
    """transformers formats each config for a log line that nobody sees, which takes a quarter of a trial."""
    return patch.object(hf.PreTrainedConfig, "to_json_string", lambda *_, **__: "")


class _Ours(Harness):
    """Our own family, with nothing of a load but its weights. `earlier` lends its processor."""

    def __init__(self, folder, earlier=None):
        self.settings = parse_settings({"model": str(folder), "model_impl": "despina", **SMALL})
        self.family = family = load_family(Checkpoint.open(self.settings))
        self.model, self.adapters = (
            load_model(family, REFERENCE_OPS, torch.device("cpu"), torch.float32),
            None,
        )
        self.tokenizer = earlier.tokenizer if earlier else family.load_tokenizer()
        family.load_tokenizer = lambda: self.tokenizer
        if earlier and "processor" in vars(earlier.family):
            family.processor = earlier.family.processor
        self.builder = prompt_builder(family, self.settings)


class Bench:
    """A copy of the checkpoint `source`, in `folder`, whose config is rewritten for each trial."""

    def __init__(self, name, source, oracle, folder):
        self.folder, self.case = shutil.copytree(source, folder), (CASES | MIXER_CASES)[name][0]
        self._stored = json.loads((source / "config.json").read_text())
        self._oracle, self._ours = copy(oracle), None
        config = oracle.model.config
        parts = {key: getattr(config, key) for key in config.sub_configs}
        self._parts = {"": config} | {key: part for key, part in parts.items() if part}
        weights = {name: -weight for name, weight in oracle.model.state_dict().items()}
        save_file(weights, folder / "other.safetensors")
        with quick_configs():
            with noting_reads() as self._their_reads:
                self._their_answer()
            with noting_reads() as self._our_reads:
                self._our_answer()

    def _their_answer(self):
        if missing := self._oracle.load_model(self.folder):
            raise RuntimeError(f"transformers makes up {missing}")
        return self._oracle.generate(self.case, STEPS, eos_token_id=None)

    def _our_answer(self):
        self._ours = ours = _Ours(self.folder, self._ours)
        if not ours.model.can_generate:
            raise RuntimeError("it has no head")
        (answer,) = ours.run(ours.new_core(num_blocks=32, overlaps=False), [self.case], STEPS)
        if answer.failure:
            raise RuntimeError(answer.failure)
        return answer

    def _changes(self, choose_keys):
        for name, config in self._parts.items():
            values = config.to_dict()
            theirs, ours = (
                {key for key in reads[type(config)] if key in values or not hasattr(config, key)}
                for reads in (self._their_reads, self._our_reads)
            )
            for key in sorted(choose_keys(theirs, ours) - {*NOT_TRIED, *self._parts}):
                if key in values or not key.startswith("_"):
                    yield from (Change(name, key, one) for one in other_values(key, values))

    def all_changes(self):
        """Change each key that transformers or we read."""
        return list(self._changes(lambda theirs, ours: theirs | ours | OLD_KEYS))

    def unread_changes(self):
        """Change each key that transformers reads and we do not, once, so that all can be tried together."""
        first_changes = {}
        for change in self._changes(lambda theirs, ours: theirs - ours - FIXED_KEYS):
            first_changes.setdefault((change.part, change.key), change)
        return list(first_changes.values())

    def try_out(self, changes):
        """Return "refused", "equal", "wrong", or "no oracle" if transformers fails."""
        config = deepcopy(self._stored)
        for part, key, value in changes:
            (config[part] if part else config)[key] = value
        (self.folder / "config.json").write_text(json.dumps(config))
        with quick_configs():
            try:
                answer = self._our_answer()
            except Exception:
                return "refused"
            try:
                expected = self._their_answer()
            except Exception:
                return "no oracle"
        is_equal = (
            answer.token_ids == expected.token_ids and logprob_errors(answer, expected).max() < TOLERANCE
        )
        return "equal" if is_equal else "wrong"

    def wrong_among(self, changes):
        """Return those of `changes` that make us wrong. They are tried together, and in halves if need be."""
        if not changes or (outcome := self.try_out(changes)) == "equal":
            return []
        if len(changes) == 1:
            return changes if outcome == "wrong" else []
        half = len(changes) // 2
        return self.wrong_among(changes[:half]) + self.wrong_among(changes[half:])


def main(names):
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    hf.logging.disable_progress_bar()
    freeze_gc()
    total = Counter()
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            source = save_checkpoint(name, Path(folder, "source"))
            bench = Bench(name, source, Oracle(source), Path(folder, "copy"))
            outcomes = [(bench.try_out([change]), change) for change in bench.all_changes()]
        counts = Counter(outcome for outcome, _ in outcomes)
        total += counts
        print(name, dict(counts), flush=True)
        for outcome, change in outcomes:
            if outcome == "wrong":
                print("   ", outcome, *change, flush=True)
    print(dict(total))
    return total["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or OWN_FAMILIES))
