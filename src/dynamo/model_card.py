"""Tells Dynamo's front end of the model: its names, its limits and the files that make its prompts."""

import json
from pathlib import Path

from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model

from despina.dynamo.flags import Options
from despina.engine.frontend.frontend import Frontend
from despina.errors import LoadError

_ENDPOINT_TYPES = {"chat": ModelType.Chat, "completions": ModelType.Completions}
# Each mode's type of worker, and the types that it cannot serve without.
_ROLES = {
    "agg": (WorkerType.Aggregated, []),
    "prefill": (WorkerType.Prefill, [[WorkerType.Decode]]),
    "decode": (WorkerType.Decode, [[WorkerType.Prefill]]),
}


def _model_type(options: Options) -> ModelType:
    if options.mode == "prefill":
        return ModelType.Prefill
    model_type = ModelType.Empty
    for name in options.runtime.endpoint_types.split(","):
        if name.strip() not in _ENDPOINT_TYPES:
            raise LoadError(f"--endpoint-types takes chat and completions, not {name!r}")
        model_type |= _ENDPOINT_TYPES[name.strip()]
    return model_type


class ModelCard:
    """Registers the model, and each LoRA adapter as a model of its own."""

    def __init__(self, frontend: Frontend, options: Options, endpoint: "object") -> None:
        self._frontend = frontend
        self._options = options
        self._endpoint = endpoint
        settings = frontend.supervisor.load.settings
        names = settings.served_model_name
        self.names = [names] if isinstance(names, str) else names
        self._folder = str(Path(frontend.supervisor.load.checkpoint.folder))

    async def register(self) -> None:
        worker_type, needs = _ROLES[self._options.mode]
        await register_model(
            ModelInput.Tokens,
            _model_type(self._options),
            self._endpoint,
            self._folder,
            self.names[0],
            model_aliases=self.names[1:],
            worker_type=worker_type,
            needs=needs,
            kv_cache_block_size=self._frontend.core.limits.block_size,
            runtime_config=self._runtime_config(),
            custom_template_path=self._options.runtime.custom_jinja_template,
            ignore_weights=True,
        )

    def _runtime_config(self) -> ModelRuntimeConfig:
        core = self._frontend.core
        flags = self._options.runtime
        config = ModelRuntimeConfig()
        config.context_length = core.context_length
        config.total_kv_blocks = core.limits.num_blocks
        config.max_num_seqs = core.limits.max_num_reqs
        config.max_num_batched_tokens = core.limits.token_budget
        config.tool_call_parser = flags.dyn_tool_call_parser
        config.reasoning_parser = flags.dyn_reasoning_parser
        config.exclude_tools_when_tool_choice_none = flags.exclude_tools_when_tool_choice_none
        config.set_structural_tag(flags.structural_tag)
        if flags.dyn_default_thinking_mode:
            config.set_engine_specific("default_thinking_mode", json.dumps(flags.dyn_default_thinking_mode))
        return config
