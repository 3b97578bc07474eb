"""Gives a runner its graphs, or reports why it gets none."""

from despina.engine.layers.decoder import Obstacle
from despina.engine.layers.experts import FusedExperts
from despina.engine.layers.model import Model
from despina.engine.ops import reference
from despina.engine.ops.selection import report_fallback
from despina.engine.ops.slow_paths import note_fast_path, report_slow_path
from despina.engine.parallel.group import all_reduce_min
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.runner.recorder import cuda_recorder
from despina.errors import LoadError

_WITHOUT_GRAPHS = "every step launches its kernels one by one"
_NO_GRAPHS = f"There are no graphs, so {_WITHOUT_GRAPHS}"


def _ops_allow_graphs(model: Model) -> bool:
    # Experts whose kernel has failed its check run on the reference op, which reads the routing.
    for module in model.modules():
        if not isinstance(module, FusedExperts):
            continue
        if module.ops and module.ops.experts is reference.experts:
            return False
    if model.device.type == "cuda":
        return model.ops.capturable
    return model.ops.record is not None


def _graph_obstacle(model: Model) -> Obstacle | None:
    """Say why `model`'s steps cannot be graphs on its device, though its ops allow them."""
    decoder = model.decoder
    if decoder.capture_obstacle or model.device.type == "cuda":
        return decoder.capture_obstacle
    if model.shard.num_ranks > 1:
        return Obstacle("a CPU cannot replay what its ranks send each other")
    return decoder.replay_obstacle


def set_up_graphs(runner: ModelRunner, enforce_eager: bool) -> None:
    """Capture `runner`'s graphs, or report why it gets none. Every rank must call this."""
    model = runner.model
    if model.device.type == "cpu" and runner.pool.layout.is_scratch:  # a CPU replays only decodes
        return
    ops_allow_graphs = _ops_allow_graphs(model)
    obstacle = _graph_obstacle(model)
    can_record = ops_allow_graphs and obstacle is None
    all_can_record = can_record
    if model.shard.num_ranks > 1:
        all_can_record = bool(all_reduce_min(can_record))
    if not ops_allow_graphs:  # the choice of the ops has reported that
        return
    if enforce_eager:
        report_slow_path(_NO_GRAPHS, cause="`enforce_eager` is set", remedy="remove that setting")
    elif obstacle and obstacle.is_fault:
        error = LoadError(obstacle.cause)
        report_fallback("Capturing graphs", error, _WITHOUT_GRAPHS, remedy="report this as a bug")
    elif obstacle:
        report_slow_path(_NO_GRAPHS, obstacle.cause)
    elif not all_can_record:
        report_slow_path(_NO_GRAPHS, cause="another rank cannot have them", remedy="see that rank's log")
    else:
        capture_graphs(runner)


def capture_graphs(runner: ModelRunner) -> None:
    """Record `runner`'s steps as CUDA graphs or for a CPU's replay. If that fails, it goes without."""
    model = runner.model
    proof = model.proof
    if proof and not proof.has_room(runner):
        cause = "the context or the KV pool is too small for the proof that they are right"
        report_slow_path(_NO_GRAPHS, cause, remedy='raise "max_model_len" or the size of the KV pool')
        return
    tower_graphs = runner.encoder_cache.runner.graphs
    try:
        runner.capture_graphs(model.ops.record or cuda_recorder())
        if proof:  # a graph leaves out whatever the model's Python does at each step
            proof.check(runner)
    except Exception as error:
        runner.drop_graphs()
        if model.shard.num_ranks > 1:  # the others are waiting inside a collective
            raise LoadError(f"capturing CUDA graphs failed; try `enforce_eager`: {error}") from error
        remedy = 'set "enforce_eager": true'
        if model.device.type == "cuda":
            remedy = f'leave more memory free by lowering "gpu_memory_utilization", or {remedy}'
        report_fallback("Capturing graphs", error, _WITHOUT_GRAPHS, remedy)
        return
    note_fast_path("replayed decodes" if model.ops.record else "CUDA graphs of the decoder")
    if tower_graphs:
        note_fast_path("CUDA graphs of the tower")
