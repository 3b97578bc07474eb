"""The model that Triton's Python backend loads.

A `model.py` of one line is enough to use it:

    from despina.model import TritonPythonModel
"""

import gc
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from despina.backend import schema, stub
from despina.backend.lifeline import Lifeline

stub.use_utf8()


class TritonPythonModel:
    """One instance of a model. Triton finds this class and its methods by their names."""

    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        stub.forward_logs()
        return schema.complete(config)

    def initialize(self, args: dict[str, str]) -> None:
        stub.forward_logs()
        self._lifeline = Lifeline(args["model_name"])
        with self._lifeline.loading():
            self._load(args)

    def _load(self, args: dict[str, str]) -> None:
        stub.check_numpy()
        # Not at the top: auto-complete runs in an interpreter of its own, which needs none of these.
        from despina.backend.instance import Instance
        from despina.engine.executor.core_client import MPClient
        from despina.engine.executor.supervisor import Supervisor
        from despina.engine.system.lifetime import freeze_gc

        gc.disable()  # for a faster load; `freeze_gc` turns it on again
        instance = Instance(args)
        supervisor = Supervisor(MPClient())  # first, so that the two processes import side by side
        with ThreadPoolExecutor(1) as pool:
            begun = pool.submit(
                supervisor.begin,
                instance.settings,
                instance.device,
                instance.adapters,
                instance.num_on_device,
                for_server=True,
            )
            # While the hub answers.
            from despina.backend.service import Service
            from despina.engine.models.transformers.compat import import_transformers, skip_unused_imports
        begun.result()
        if supervisor.load.asks_description:
            import_transformers()  # for the tokenizer, while the engine process starts
        else:
            skip_unused_imports(supervisor.load.checkpoint)

        self._service = Service(instance, supervisor)
        unloads_itself = instance.is_on("ENABLE_VLLM_HEALTH_CHECK")
        self._lifeline.watch_engine(lambda: supervisor.end_cause, unloads_itself)
        self._lifeline.watch_requests(lambda: self._service.holds_requests)
        freeze_gc()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._service.accept(request)

    def is_ready(self) -> bool:
        return self._service.is_healthy

    def finalize(self) -> None:
        if hasattr(self, "_service"):  # Triton also calls this after a failed load
            self._lifeline.close()
            self._service.close()
