"""One model instance: passes Triton's requests to the engine, and the engine's outputs to the sender."""

import logging
import sys
import threading
from dataclasses import replace
from functools import partial
from typing import Any

import triton_python_backend_utils as pb_utils

from despina.backend.adapters import AdapterChanges
from despina.backend.control import Controls, Handler
from despina.backend.instance import Instance
from despina.backend.metric_reporter import open_reporter
from despina.backend.metric_snapshot import Snapshot
from despina.backend.metrics import Metrics
from despina.backend.requests import read_caller, read_query, read_request
from despina.backend.sender import Reply, Sender
from despina.backend.siblings import name_prefix
from despina.backend.stub import may_unload_models
from despina.engine.executor.supervisor import Supervisor
from despina.engine.frontend.frontend import Frontend
from despina.engine.outputs.elements import ReplyFormat
from despina.engine.pooling.inputs import PoolingCall

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1


class Service:
    """Owns an instance's frontend, sender and metrics, from the end of its load until it is unloaded."""

    def __init__(self, instance: Instance, supervisor: Supervisor) -> None:
        self._instance = instance
        self._frontend = Frontend(
            supervisor,
            joins_tokens=True,
            instance_prefix=name_prefix(instance.name),
            num_instances=instance.num_instances,
        )
        if self._frontend.input_processor.prompts.limits.media:
            import torch  # a text model does without it

            torch.set_num_threads(1)  # for the media processors here; the engine core needs the CPUs
        # The sender gives up the GIL in each call to Triton, and would wait 5 ms to get it back.
        sys.setswitchinterval(0.0005)
        self._sender = Sender()
        self._metrics: Metrics | None = None
        if not instance.settings.disable_log_stats:
            self._metrics = Metrics(instance, self._frontend)
        self._reporter = open_reporter(instance, self._metrics)

        adapters = AdapterChanges(
            self._frontend.adapters, instance.name, instance.settings, instance.adapters
        )
        handlers: dict[str, Handler] = {
            "abort": self._sender.abort,
            "metrics": self._answer_metrics,
            "status": self._answer_status,
            **adapters.handlers(),
        }
        self._controls = Controls(instance.name, handlers)
        adapters.catch_up()

        self._is_closing = threading.Event()
        self._monitor = threading.Thread(target=self._watch, name="despina-monitor", daemon=True)
        self._monitor.start()

    @property
    def is_healthy(self) -> bool:
        return self._frontend.supervisor.end_cause is None

    @property
    def holds_requests(self) -> bool:
        return self._sender.has_open_replies

    def accept(self, request: Any) -> None:
        """Submit `request` to the engine. Never raises, as that would fail all of `execute`'s requests."""
        reply = Reply(request.get_response_sender())
        try:
            caller = read_caller(request)
            reply.is_for_proxy = caller.is_proxy
            reply.wants_error_kind = caller.is_gateway or caller.is_proxy
            if caller.is_gateway and request.request_id():
                self._sender.allow_abort(reply, request.request_id())
            if caller.control_message is not None:
                self._start_control(request, reply, caller.control_message)
                return
            self._start_request(request, reply, caller.is_gateway)
        except Exception as error:
            if self._metrics:
                self._metrics.requests.note_error(error)
            self._sender.put(reply, error)
        else:
            self._sender.put(reply)

    def close(self) -> None:
        self._is_closing.set()
        self._monitor.join()
        self._controls.close()
        self._frontend.close()
        self._sender.close()
        if self._reporter:
            self._reporter.close()

    def _start_control(self, request: Any, reply: Reply, message: bytes) -> None:
        passed_on = frozenset(request.requested_output_names())
        reply.format = ReplyFormat(outputs=passed_on & {"text_output"})
        self._controls.submit(message, partial(self._sender.put, reply))

    def _start_request(self, request: Any, reply: Reply, is_from_gateway: bool) -> None:
        parsed = read_request(request, self._instance.settings, is_from_gateway)
        raw_input, params, reply_format, embedding_request = parsed
        callback = partial(self._sender.put, reply)
        query = read_query(request)
        if query is not None:
            reply.format = ReplyFormat(outputs=reply_format.outputs)
            reply.stop_work = self._frontend.query(query, callback)
            return

        if is_from_gateway:
            tokenizer = self._frontend.input_processor.prompts.tokenizer
            reply_format = replace(reply_format, tokenizer=tokenizer)
        reply.format = reply_format
        reply.expect(params.n)
        if embedding_request is None:
            submit = partial(self._frontend.submit, raw_input, params, request_id=request.request_id())
        else:
            call = PoolingCall(embedding_request, raw_input, params)
            submit = partial(self._frontend.pool, call, request_id=request.request_id())
        if self._metrics:
            reply.stop_work = self._metrics.requests.track(submit, params, callback)
        else:
            reply.stop_work = submit(callback)

    def _answer_metrics(self, _body: Any) -> Snapshot | None:
        if self._metrics is None:
            return None
        return self._metrics.snapshot()

    def _answer_status(self, _body: Any) -> str | None:
        """Return why the engine has failed for good, or None if it serves."""
        return self._frontend.supervisor.end_cause

    def _watch(self) -> None:
        unloads_when_dead = self._instance.is_on("ENABLE_VLLM_HEALTH_CHECK")
        while not self._is_closing.wait(_TICK_SECONDS):
            if self._reporter:
                self._reporter.publish()
            if unloads_when_dead and not self.is_healthy:
                unloads_when_dead = False
                # On a thread of its own, since unloading waits for this one.
                threading.Thread(target=self._unload, daemon=True).start()

    def _unload(self) -> None:
        logger.error("Unloading %s, whose engine cannot be restarted", self._instance.name)
        refusal = "Triton did not unload it, as it does only in explicit model control mode"
        if not may_unload_models():
            logger.error(refusal)
            return
        try:
            pb_utils.unload_model(self._instance.name)
        except pb_utils.TritonModelException as error:
            logger.error("%s: %s", refusal, error)
