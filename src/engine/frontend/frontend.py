"""Takes requests from any thread, and connects the input processor, engine core and output processor."""

import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from despina.engine.chat.reply_grammar import ReplyGrammar
from despina.engine.config.kv_events import parse_kv_events
from despina.engine.config.recipe import Recipe
from despina.engine.executor.messages import Vocabulary
from despina.engine.executor.supervisor import Supervisor, as_load_error
from despina.engine.frontend.adapters import AdapterRegistry
from despina.engine.frontend.admission import AdmissionController
from despina.engine.frontend.block_feed import BlockFeed, BlockListener
from despina.engine.frontend.description import read_description
from despina.engine.frontend.input_workers import EndRequest, InputWorkers, choose_pool, release_frames
from despina.engine.frontend.output_processor import Event, OutputProcessor
from despina.engine.frontend.request_log import log_request
from despina.engine.inputs.input_processor import InputProcessor
from despina.engine.inputs.job import InputJob
from despina.engine.inputs.prompt_builder import PromptBuilder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.inputs.tokenizer_request import answer_query
from despina.engine.models.family_summary import PromptFamily
from despina.engine.outputs.output import Output, OutputCallback, answer_output
from despina.engine.outputs.parent_request import MAX_OPEN_INPUTS, GenerationRequest
from despina.engine.outputs.prompt_scores import ScoringCallback
from despina.engine.outputs.writer import OutputWriter
from despina.engine.pooling.inputs import PoolingCall, PoolingInputs
from despina.engine.pooling.plan import abilities_of, tasks_of
from despina.engine.pooling.request import PoolingRequest
from despina.engine.transcription.request import TranscriptionRequest
from despina.errors import DespinaError, EngineUnavailable, InvalidRequest, as_despina_error

_LARGE_RESULT_BYTES = 256 << 10


def _open_model(supervisor: Supervisor) -> tuple[PromptFamily, PromptBuilder, Recipe]:
    """Take the model from the engine process's description, or else read its checkpoint here."""
    settings = supervisor.load.settings
    described = read_description(supervisor.await_description())
    if described:
        return described.family, PromptBuilder(described.family, settings), described.recipe
    # These import torch.
    from despina.engine.frontend.prompt_builders import prompt_builder
    from despina.engine.models.registry import load_family
    from despina.engine.pooling.checkpoint_recipe import read_recipe

    family = load_family(supervisor.load.checkpoint)
    return family, prompt_builder(family, settings), read_recipe(family, settings)


class Frontend:
    """The side of the engine that clients call. It prepares their requests and delivers their outputs."""

    def __init__(
        self,
        supervisor: Supervisor,
        joins_tokens: bool = False,
        *,
        instance_prefix: str | None = None,
        num_instances: int = 1,
    ) -> None:
        """Finish the load that `supervisor` has begun.

        With `joins_tokens`, tokens that have piled up reach a callback as one delta. The `num_instances` of
        a model have one `instance_prefix`, by which they agree on who publishes block events where.
        """
        settings = supervisor.load.settings
        self.supervisor = supervisor
        self.admission = AdmissionController(settings)
        self.adapters = AdapterRegistry(supervisor)
        self._ids = itertools.count()
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._block_feed: BlockFeed | None = None

        try:
            events_config = parse_kv_events(settings.kv_events_config)
            if events_config.enable_kv_cache_events:
                self._block_feed = BlockFeed(self._events.put, events_config, instance_prefix, num_instances)
            post = self._block_feed.post if self._block_feed else self._events.put
            family, prompts, recipe = _open_model(supervisor)
            self.input_processor = InputProcessor(family, settings, self.adapters.numbers, prompts)
            self.pooling = PoolingInputs(family, recipe, prompts)
            end_token_ids = self.input_processor.defaults.end_token_ids
            vocabulary = Vocabulary(prompts.tokenizer.to_json(), end_token_ids, ReplyGrammar)
            self.core = supervisor.start(vocabulary, post)
        except BaseException as error:
            supervisor.close()
            if self._block_feed:
                self._block_feed.close()
            if isinstance(error, Exception) and not isinstance(error, DespinaError):
                raise as_load_error(error, settings) from error
            raise

        self._family_generates = family.generates
        if prompts.takes_media:
            prompts.decoder.start()
        self._scoring_thread = ThreadPoolExecutor(1, thread_name_prefix="despina-scores")
        self.input_workers = InputWorkers(self.admission, self._events.put)
        self.output_processor = OutputProcessor(
            events=self._events,
            core=supervisor,
            workers=self.input_workers,
            admission=self.admission,
            adapters=self.adapters,
            joins_tokens=joins_tokens,
        )

    @property
    def media_seconds(self) -> float:
        """The CPU time spent on prompts with media."""
        decoder = self.input_processor.prompts.decoder
        return self.input_workers.media_seconds + decoder.cpu_seconds

    @property
    def generates(self) -> bool:
        return self._family_generates and self.core.can_generate

    def listen_to_blocks(self, listener: BlockListener) -> None:
        """Have `listener` called with each later step's block events, in order, on a thread of its own.

        Call this before the first request. The events wait for a slow listener, and tokens do not.
        """
        if self._block_feed is None:
            raise ValueError("this model was loaded without `enable_kv_cache_events` in `kv_events_config`")
        self._block_feed.add(listener)

    def submit(
        self, raw_input: RawInput, params: SamplingParams, callback: OutputCallback, request_id: str = ""
    ) -> Callable[[], None]:
        """Start a request, and return at once a function that cancels it. A few deltas may follow that."""
        settings = self.supervisor.load.settings
        if settings.enable_log_requests:
            log_request(request_id, params)
        if not self.generates:
            raise self._no_generation()
        prompts = self.input_processor.prompts
        self.input_processor.check(params)
        may_fetch = prompts.may_fetch(raw_input)
        pool, num_bytes = choose_pool(raw_input, may_fetch, further_bytes=len(params.prediction))
        writer = OutputWriter(prompts.tokenizer, params)
        writers = [writer.for_choice(index) for index in range(params.n)]
        if params.prompt_logprobs is not None:
            callback = ScoringCallback(callback, prompts.tokenizer, self._scoring_thread)

        with self._new_parent_id() as parent_id:
            inputs = self.input_processor.process(parent_id, raw_input, params, self.core)
            self.admission.enter(parent_id, num_bytes, params.priority)
            job = InputJob(parent_id, pool, inputs, raw_input.has_ended, params.priority)
            self.adapters.hold(parent_id, params.lora_name)
            if prompts.is_transcription(raw_input, params):
                self._events.put(TranscriptionRequest(job, writers, callback, is_whisper=prompts.transcribes))
            else:
                self._events.put(GenerationRequest(job, writers, callback, settings.stream_interval))
            self.input_workers.prepare(job, MAX_OPEN_INPUTS)
        return partial(self._cancel, job)

    def pool(self, call: PoolingCall, callback: OutputCallback, request_id: str = "") -> Callable[[], None]:
        """Start a request for vectors or scores, which gives one output. Return a function to cancel it."""
        params = call.params
        if self.supervisor.load.settings.enable_log_requests:
            log_request(request_id, params)
        self.input_processor.check(params)
        if isinstance(call.request, bytes):
            whole_input = replace(call.raw, messages=call.request)
            pool, num_bytes = choose_pool(whole_input, self.input_processor.prompts.may_fetch(whole_input))
        else:  # the library's, whose inputs are its caller's memory
            pool = "text" if call.request.is_one_text else "media"
            num_bytes = 0

        with self._new_parent_id() as parent_id:
            adapter = self.input_processor.adapter_number(params.lora_name)
            inputs = self.pooling.process(parent_id, call, self.core, adapter)
            self.admission.enter(parent_id, num_bytes, params.priority)
            job = InputJob(parent_id, pool, inputs, call.raw.has_ended, params.priority)
            self.adapters.hold(parent_id, params.lora_name)
            self._events.put(PoolingRequest(job, partial(self._deliver_pooled, callback)))
            self.input_workers.prepare(job, MAX_OPEN_INPUTS)
        return partial(self._cancel, job)

    def _deliver_pooled(self, callback: OutputCallback, event: Output | DespinaError) -> None:
        """Keep a large result off the output thread: `callback` may take seconds to write it as JSON."""
        if isinstance(event, Output) and event.pooled and event.pooled.num_bytes > _LARGE_RESULT_BYTES:
            callback = ScoringCallback(callback, self.input_processor.prompts.tokenizer, self._scoring_thread)
        callback(event)

    @contextmanager
    def _new_parent_id(self) -> Iterator[int]:
        """Hold the supervisor's lock, so that a lost engine core's `Ended` is queued after the request."""
        with self.supervisor.lock:
            cause = self.supervisor.end_cause
            if cause:
                raise EngineUnavailable(cause)
            yield next(self._ids)

    def _no_generation(self) -> InvalidRequest:
        cause = "this model does not generate text"
        if self._family_generates:
            cause = "this checkpoint was saved without its `lm_head`, so it gives only embeddings"
        return InvalidRequest(f"{cause}. It can {abilities_of(self.pooling.recipe)}")

    def query(self, data: bytes, callback: OutputCallback) -> Callable[[], None]:
        """Answer the `tokenizer_request` in `data` on a worker, with one output that has an `answer`.

        Return at once a function that cancels it.
        """
        query_id = next(self._ids)
        raw_input = RawInput("", messages=data)
        answer = partial(self._answer, query_id, data, raw_input.has_ended, callback)
        if data == b"{}":  # the gateway finds a model by this one, so it neither waits nor meets an overload
            answer()
        else:
            may_fetch = self.input_processor.prompts.may_fetch(raw_input)
            pool, num_bytes = choose_pool(raw_input, may_fetch)
            self.admission.enter(query_id, num_bytes)
            self.input_workers.run(pool, answer)
        return raw_input.has_ended.set

    def close(self) -> None:
        """Stop the engine. Open requests get an error."""
        self.supervisor.close()
        self.output_processor.close()
        if self._block_feed:
            self._block_feed.close()
        self._scoring_thread.shutdown()
        self.admission.close()
        self.input_workers.close()
        self.input_processor.prompts.decoder.close()

    def _answer(
        self, query_id: int, data: bytes, has_ended: threading.Event, callback: OutputCallback
    ) -> None:
        try:
            if not has_ended.is_set():
                processor = self.input_processor
                answer = answer_query(data, processor, self.core.context_length, has_ended, self._abilities())
                callback(answer_output(answer))
        except Exception as error:
            release_frames(error)
            callback(as_despina_error(error))
        finally:
            self.admission.leave(query_id)

    def _abilities(self) -> dict[str, Any]:
        tasks = [] if self.input_processor.prompts.transcribes else tasks_of(self.pooling.recipe)
        return {
            "generates": self.generates,
            "pooling_tasks": tasks,
            "prompt_names": list(self.pooling.recipe.prompts),
            "max_input_tokens": self.pooling.max_length(self.core),
        }

    def _cancel(self, job: InputJob) -> None:
        self._events.put(EndRequest(job.parent_id))
        job.end()
        self.admission.leave(job.parent_id)
