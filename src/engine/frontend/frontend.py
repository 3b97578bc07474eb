"""Takes requests from any thread, and connects the input processor, engine core and output processor."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

from despina.engine.chat.reply_grammar import ReplyGrammar
from despina.engine.executor.messages import Vocabulary
from despina.engine.executor.supervisor import Supervisor
from despina.engine.frontend.adapters import AdapterRegistry
from despina.engine.frontend.admission import AdmissionController
from despina.engine.frontend.input_workers import EndRequest, InputWorkers, choose_pool, release_frames
from despina.engine.frontend.output_processor import Event, OutputProcessor
from despina.engine.frontend.prompt_builders import prompt_builder
from despina.engine.frontend.request_log import log_request
from despina.engine.inputs.input_processor import InputProcessor
from despina.engine.inputs.job import InputJob
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.inputs.tokenizer_request import answer_query
from despina.engine.models.registry import load_family
from despina.engine.outputs.output import OutputCallback, answer_output
from despina.engine.outputs.parent_request import MAX_OPEN_INPUTS, GenerationRequest
from despina.engine.outputs.prompt_scores import ScoringCallback
from despina.engine.outputs.writer import OutputWriter
from despina.engine.transcription.request import TranscriptionRequest
from despina.errors import DespinaError, EngineUnavailable, LoadError, as_despina_error, describe


class Frontend:
    """The side of the engine that clients call. It prepares their requests and delivers their outputs."""

    def __init__(self, supervisor: Supervisor, joins_tokens: bool = False) -> None:
        """Finish the load that `supervisor` has begun.

        With `joins_tokens`, tokens that have piled up reach a callback as one delta.
        """
        settings = supervisor.load.settings
        self.supervisor = supervisor
        self.admission = AdmissionController(settings)
        self.adapters = AdapterRegistry(supervisor)
        self._ids = itertools.count()
        self._events: SimpleQueue[Event] = SimpleQueue()

        try:
            family = load_family(supervisor.load.checkpoint)
            prompts = prompt_builder(family, settings)
            self.input_processor = InputProcessor(family, settings, self.adapters.numbers, prompts)
            end_token_ids = self.input_processor.defaults.end_token_ids
            vocabulary = Vocabulary(prompts.tokenizer.to_json(), end_token_ids, ReplyGrammar)
            self.core = supervisor.start(vocabulary, self._events.put)
        except BaseException as error:
            supervisor.close()
            if isinstance(error, Exception) and not isinstance(error, DespinaError):
                raise LoadError(f"cannot load {settings.model}: {describe(error)}") from error
            raise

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

    def submit(
        self, raw_input: RawInput, params: SamplingParams, callback: OutputCallback, request_id: str = ""
    ) -> Callable[[], None]:
        """Start a request, and return at once a function that cancels it. A few deltas may follow that."""
        settings = self.supervisor.load.settings
        if settings.enable_log_requests:
            log_request(request_id, params)
        prompts = self.input_processor.prompts
        self.input_processor.check(params)
        may_fetch = prompts.may_fetch(raw_input)
        pool, num_bytes = choose_pool(raw_input, may_fetch, further_bytes=len(params.prediction))
        writer = OutputWriter(prompts.tokenizer, params)
        writers = [writer.for_choice(index) for index in range(params.n)]
        if params.prompt_logprobs is not None:
            callback = ScoringCallback(callback, prompts.tokenizer, self._scoring_thread)

        with self.supervisor.lock:  # so that a lost engine core's `Ended` is queued after this request
            cause = self.supervisor.end_cause
            if cause:
                raise EngineUnavailable(cause)
            parent_id = next(self._ids)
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
        self._scoring_thread.shutdown()
        self.admission.close()
        self.input_workers.close()
        self.input_processor.prompts.decoder.close()

    def _answer(
        self, query_id: int, data: bytes, has_ended: threading.Event, callback: OutputCallback
    ) -> None:
        try:
            if not has_ended.is_set():
                answer = answer_query(data, self.input_processor, self.core.context_length, has_ended)
                callback(answer_output(answer))
        except Exception as error:
            release_frames(error)
            callback(as_despina_error(error))
        finally:
            self.admission.leave(query_id)

    def _cancel(self, job: InputJob) -> None:
        self._events.put(EndRequest(job.parent_id))
        job.end()
        self.admission.leave(job.parent_id)
