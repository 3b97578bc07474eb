"""The families that embed images, on the emulated GPU."""

from contextlib import closing

import numpy as np
import pytest
import torch
import triton

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.frontend.prompt_builders import prompt_builder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.registry import load_family
from despina.engine.request import Pooling, Request
from despina.engine.startup.engine_core import load_engine_core
from tests.support.image_retrievers import TWO_TOWERS, Retriever
from tests.support.media import picture

pytestmark = pytest.mark.usefixtures("short_loads")

SETTINGS = {"max_num_seqs": 4, "max_num_batched_tokens": 64}
CONTEXT_LENGTH = 128


def pooled(core, prompts, task):
    pooling = Pooling(task, reads_all_tokens=task == "token_embed")
    for request_id, prompt in enumerate(prompts):
        core.scheduler.add(
            Request(request_id, prompt, max_tokens=1, pooling=pooling, reads_prefix_cache=False)
        )
    results = {}
    while core.scheduler.has_work:
        outputs = core.step()
        assert not outputs.failures
        results |= {row[0]: row[-1] for row in outputs.rows}
    return np.concatenate([results[request_id] for request_id in range(len(prompts))])


@pytest.mark.parametrize("name", ["clip", "siglip", "colpali", "colqwen2"])
def test_texts_and_images_get_transformers_vectors_in_graphs(name, gpu, tmp_path):
    reference = Retriever(name, tmp_path)
    has_one_vector = name in TWO_TOWERS
    limits = {} if has_one_vector else {"max_model_len": CONTEXT_LENGTH, "num_gpu_blocks_override": 32}
    settings = parse_settings({"model": str(tmp_path), **SETTINGS, **limits})
    family = load_family(Checkpoint.open(settings))
    builder = prompt_builder(family, settings)
    core = load_engine_core(family, settings, "auto")
    assert core.runner.model.device.type == "cuda"
    assert core.stats().num_fallbacks == (name == "colqwen2")  # a tower for any size of image has no graphs

    def prompt_of(given):
        if isinstance(given, str):
            token_ids = builder.tokenizer.encode(family.pooling_text(given, True), add_special_tokens=True)
            return builder.of_tokens(family.pooling_tokens(token_ids))
        (child,) = builder.build(
            RawInput(family.lone_image_prompt, [given]), SamplingParams(), CONTEXT_LENGTH
        )
        return child.prompt

    new_kernels = []
    with closing(builder.decoder), triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = lambda repr, **_: new_kernels.append(repr)
        # CLIP's lone image is a step of one token, and a text then takes its row.
        for inputs in ([picture(50, 70)], ["a cat", picture(70, 40, seed=1)]):
            prompts = [prompt_of(given) for given in inputs]
            num_replays = gpu.stream.num_replays
            vectors = pooled(core, prompts, "embed" if has_one_vector else "token_embed")
            assert gpu.stream.num_replays > num_replays
            compute = reference.vector if has_one_vector else reference.token_vectors
            expected = torch.vstack([compute(given) for given in inputs]).numpy()
            assert (vectors * expected).sum(axis=1).min() > 0.995
    assert new_kernels == []
