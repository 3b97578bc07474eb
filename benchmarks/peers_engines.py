"""The engines of peers.py: which are compared, by what target, and which are loaded together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.peers_models import Model

PROGRAMS = ("despina", "vllm", "openvino", "llama.cpp")
HEAT_GIB = 20
# By the name of the weights. "" stands for the checkpoint's own.
BYTES_PER_WEIGHT = {
    "": 2,
    "F16": 2,
    "BF16": 2,
    "int8": 1,
    "Q8_0": 34 / 32,
    "int4": 19 / 32,
    "Q4_0": 18 / 32,
    "Q4_K_M": 20 / 32,
}
_GGUF_TYPES = ("F16", "BF16", "Q8_0", "Q4_0", "Q4_K_M")
_PEER_WEIGHTS = {"": ("", "F16", "BF16"), "int8": ("Q8_0",), "int4": ("Q4_0",)}
# What a program holds beside its weights and its KV cache. Builds of llama.cpp hold next to nothing.
_BASE_GIB = {"despina": 1.0, "vllm": 2.3, "openvino": 0.4}
_KV_GIB = 2
_KV_TOKENS = 10_240
_KV_TOKENS_IN_USE = 4096  # OpenVINO keeps no finished request
# In the order of the heats. In each precision, the peers that tend to lead come first.
_ENGINES = (
    "despina",
    "despina:float32",
    "openvino:F16",
    "vllm",
    "llama.cpp:BF16",
    "llama.cpp:F16",
    "openvino:F16:float32",
    "vllm:float32",
    "despina:int8",
    "despina:int8:float32",
    "despina:Q8_0",
    "openvino:Q8_0",
    "openvino:Q8_0:float32",
    "llama.cpp:Q8_0",
    "despina:int4",
    "despina:int4:float32",
    "despina:Q4_0",
    "openvino:Q4_0",
    "openvino:Q4_0:float32",
    "llama.cpp:Q4_0",
    "despina:Q4_K_M",
    "llama.cpp:Q4_K_M",
)


@dataclass(frozen=True)
class Engine:
    """A program with one form of weights. Its name is `PROGRAM[:WEIGHTS][:float32]`."""

    program: str
    weights: str = ""
    is_float32: bool = False  # bfloat16 is turned off

    @classmethod
    def parse(cls, name: str) -> "Engine":
        program, _, weights = name.removesuffix(":float32").partition(":")
        return cls(program, weights, is_float32=name.endswith(":float32"))

    def __str__(self) -> str:
        name = f"{self.program}:{self.weights}" if self.weights else self.program
        return f"{name}:float32" if self.is_float32 else name

    @property
    def is_ours(self) -> bool:
        return self.program == "despina"

    @property
    def reads_gguf(self) -> bool:
        return self.weights in _GGUF_TYPES

    @property
    def is_llama_server(self) -> bool:
        return self.program == "llama.cpp" or self.program not in PROGRAMS

    @property
    def may_use_bfloat16(self) -> bool:
        if self.program == "llama.cpp":
            return self.weights == "BF16"
        if self.is_llama_server:  # another build may convert F16, as ik_llama.cpp does when it repacks
            return self.weights in ("BF16", "F16")
        return not self.is_float32

    @property
    def precision(self) -> str:
        """Return the name that engines of like precision share."""
        for ours, theirs in _PEER_WEIGHTS.items():
            if self.weights == ours or self.weights in theirs:
                return ours
        return self.weights

    @property
    def target(self) -> float:
        """Return how many times as fast as its best peer this engine of ours should be."""
        if self.reads_gguf:
            return 1.0
        return 1.3 if self.weights else 1.05

    def is_held_to(self, peer: "Engine", has_images: bool = False) -> bool:
        """Return whether `peer` is among those whose best this engine's target refers to.

        No quantised peer can run the images, so there the precision of the weights does not matter.
        """
        if not self.is_ours or peer.is_ours:
            return False
        if self.reads_gguf:
            return peer == Engine("llama.cpp", self.weights)
        if self.is_float32 and peer.may_use_bfloat16:
            return False
        return has_images or peer.precision == self.precision

    def _copies_of_weights(self, has_bfloat16: bool) -> int:
        """Return how many times the size of its weights' file the engine was seen to hold."""
        widens = self.is_float32 or not has_bfloat16
        if self.program == "openvino" and self.weights == "F16":
            return 4 if widens else 3
        if self.program == "openvino" or (self.program == "vllm" and widens):
            return 2
        return 1

    def gib(self, model: Model, has_bfloat16: bool) -> float:
        """Estimate the most memory that the engine holds in a race."""
        file_bytes = (model.layer_weights + model.head_weights) * BYTES_PER_WEIGHT[self.weights]
        weight_gib = self._copies_of_weights(has_bfloat16) * file_bytes / 2**30
        kv_tokens = _KV_TOKENS_IN_USE if self.program == "openvino" else _KV_TOKENS
        kv_gib = min(_KV_GIB, 2 * model.kv_values * kv_tokens / 2**30)
        if self.program == "vllm":
            kv_gib = _KV_GIB  # it fills its pool at the start
        return _BASE_GIB.get(self.program, 0.1) + weight_gib + kv_gib


def every_engine(has_bfloat16: bool, other_builds: Iterable[str] = ()) -> list[Engine]:
    """Return the engines that differ on this processor. Other builds of llama.cpp follow its forms."""
    engines = []
    for engine in map(Engine.parse, _ENGINES):
        if has_bfloat16 or not engine.is_float32:
            engines.append(engine)
        if engine.program == "llama.cpp" and engine.precision in _PEER_WEIGHTS:
            engines += [Engine(build, engine.weights) for build in other_builds]
    return engines


def _rivals(peer: Engine, engines: Sequence[Engine]) -> list[Engine]:
    """Return our engines that must take turns with `peer`."""
    rivals = [engine for engine in engines if engine.is_held_to(peer)]
    in_float32 = [engine for engine in rivals if engine.is_float32]
    return in_float32 if peer.is_float32 and in_float32 else rivals


def _fill_heats(engines: Sequence[Engine], model: Model, has_bfloat16: bool) -> list[list[Engine]]:
    teams = [{peer, *_rivals(peer, engines)} for peer in engines if not peer.is_ours]
    teams += [{engine} for engine in engines if not any(engine in team for team in teams)]
    heats: list[set[Engine]] = [set()]
    for team in teams:
        needed_gib = sum(engine.gib(model, has_bfloat16) for engine in heats[-1] | team)
        if heats[-1] and needed_gib > HEAT_GIB:
            heats.append(set())
        heats[-1] |= team
    return [sorted(heat, key=engines.index) for heat in heats]


def heats(engines: Sequence[Engine], model: Model, has_bfloat16: bool) -> list[list[Engine]]:
    """Divide `engines` into heats of like precision that fit in memory.

    A peer is in one heat. An engine of ours is in the heat of each of its peers.
    """
    by_precision: dict[str, list[Engine]] = {}
    for engine in engines:
        by_precision.setdefault(engine.precision, []).append(engine)
    return [heat for alike in by_precision.values() for heat in _fill_heats(alike, model, has_bfloat16)]
