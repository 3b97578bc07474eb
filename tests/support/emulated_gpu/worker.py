"""The engine's process, with an emulated GPU. It logs what each step has launched."""

import logging
from unittest.mock import patch

from despina.engine import worker
from despina.engine.executor.core import EngineCore
from tests.support.emulated_gpu import emulated_gpu

logger = logging.getLogger("despina.emulated_gpu")


def main() -> None:
    step = EngineCore.step

    def logged_step(core: EngineCore) -> object:
        gpu.launches.clear()
        gpu.stream.num_replays = 0
        outputs = step(core)
        logger.info(
            "A step replayed %d graphs and ran %d kernels", gpu.stream.num_replays, gpu.launches.total()
        )
        return outputs

    with emulated_gpu() as gpu, patch.object(EngineCore, "step", logged_step):
        worker.main()


if __name__ == "__main__":
    main()
