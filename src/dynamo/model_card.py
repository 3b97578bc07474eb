"""Tells Dynamo's front end of the model: its names, its limits and the files that make its prompts."""

import json
import logging
from typing import Any

from dynamo.common.utils.topology import apply_topology_config
from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model, unregister_model

from despina.dynamo.flags import Options
from despina.dynamo.prompt_files import TEMPLATE_FILE, prompt_folder
from despina.dynamo.routing import FollowedGroup
from despina.engine.config.settings import Settings
from despina.engine.frontend.frontend import Frontend
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import LoadError, describe

logger = logging.getLogger(__name__)

_ENDPOINT_TYPES = {"chat": ModelType.Chat, "completions": ModelType.Completions}
# Each mode's type of worker, and the types that it cannot serve without.
_ROLES = {
    "agg": (WorkerType.Aggregated, []),
    "prefill": (WorkerType.Prefill, [[WorkerType.Decode]]),
    "decode": (WorkerType.Decode, [[WorkerType.Prefill]]),
}


def served_names(settings: Settings) -> list[str]:
    """Return the base model's name, and then its aliases."""
    names = settings.served_model_name
    return [names] if isinstance(names, str) else names


def _model_type(options: Options, has_template: bool) -> ModelType:
    if options.mode == "prefill":
        return ModelType.Prefill
    names = {name.strip() for name in options.runtime.endpoint_types.split(",")}
    if not names <= _ENDPOINT_TYPES.keys():
        raise LoadError(f"--endpoint-types takes chat and completions, not {options.runtime.endpoint_types}")
    if "chat" in names and not has_template:
        lack = "the model has no chat template for Dynamo's front end; give one with --chat-template"
        if "completions" not in names:
            raise LoadError(lack)
        logger.warning("Only completions are served, since %s", lack)
        names.remove("chat")
    model_type = ModelType.Empty
    for name in names:
        model_type |= _ENDPOINT_TYPES[name]
    return model_type


def _warn_of_missing_tokens(tokenizer: Tokenizer) -> None:
    """The worker cannot add them itself, since it cannot tell a text from a chat or from a client's ids."""
    token_ids = tokenizer.encode("", add_special_tokens=True)
    if token_ids:
        logger.warning(
            "This model's tokenizer adds %s to a text, and Dynamo's front end does not. "
            "Write that into each `prompt` for /v1/completions, or the answers will be worse",
            "".join(map(tokenizer.token_text, token_ids)),
        )


class ModelCard:
    """Registers the model, and each LoRA adapter as a model of its own."""

    def __init__(self, frontend: Frontend, endpoint: Any, options: Options) -> None:
        settings = frontend.supervisor.load.settings
        self.names = served_names(settings)
        self._core = frontend.core
        self._group = FollowedGroup(frontend.core.limits)
        self._endpoint = endpoint
        self._options = options
        self._folder = prompt_folder(frontend)
        self._template_path = options.runtime.custom_jinja_template
        if settings.chat_template:
            self._template_path = str(self._folder / TEMPLATE_FILE)
        prompts = frontend.input_processor.prompts
        has_template = bool(self._template_path or prompts.template.source_text)
        self._model_type = _model_type(options, has_template)
        if "completions" in options.runtime.endpoint_types:
            _warn_of_missing_tokens(prompts.tokenizer)

    async def register(self) -> None:
        await self._register(model_name=self.names[0], model_aliases=self.names[1:])

    async def register_adapter(self, name: str, number: int) -> None:
        user_data = {"lora_adapter": True, "lora_id": number}
        await self._register(lora_name=name, base_model_path=str(self._folder), user_data=user_data)

    async def unregister_adapter(self, name: str) -> None:
        await unregister_model(self._endpoint, lora_name=name)

    async def _register(self, **identity: Any) -> None:
        worker_type, needs = _ROLES[self._options.mode]
        try:
            await register_model(
                ModelInput.Tokens,
                self._model_type,
                self._endpoint,
                str(self._folder),
                worker_type=worker_type,
                needs=needs,
                kv_cache_block_size=self._group.summary.block_size,
                runtime_config=self._runtime_config(),
                custom_template_path=self._template_path,
                max_gpu_lora_count=self._core.limits.num_adapter_slots or None,
                ignore_weights=True,
                **identity,
            )
        except Exception as error:
            raise LoadError(f"Dynamo cannot register the model: {describe(error)}") from error

    def _runtime_config(self) -> ModelRuntimeConfig:
        limits = self._core.limits
        flags = self._options.runtime
        config = ModelRuntimeConfig()
        config.context_length = self._core.context_length
        config.total_kv_blocks = self._group.num_blocks
        config.max_num_seqs = limits.max_num_reqs
        config.max_num_batched_tokens = limits.token_budget
        config.kv_event_publishing_enabled = True
        config.enable_local_indexer = self._options.has_local_indexer
        config.kv_state_endpoint = flags.kv_state_endpoint
        apply_topology_config(config)

        config.tool_call_parser = flags.dyn_tool_call_parser
        config.reasoning_parser = flags.dyn_reasoning_parser
        config.exclude_tools_when_tool_choice_none = flags.exclude_tools_when_tool_choice_none
        config.set_structural_tag(flags.structural_tag)
        # The engine puts the thought ahead of any grammar.
        config.set_engine_specific("tool_call_structural_tag_excludes_reasoning", "true")
        if flags.dyn_default_thinking_mode:
            config.set_engine_specific("default_thinking_mode", json.dumps(flags.dyn_default_thinking_mode))
        return config
