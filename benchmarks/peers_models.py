"""The models of peers.py, and the facts about them from which limits and memory are reckoned."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks import peers_hybrid

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@dataclass(frozen=True)
class Model:
    title: str
    layer_weights: float
    head_weights: float
    kv_values: int  # for each token, in all layers

    @property
    def is_large(self) -> bool:
        return self.layer_weights > 200e6


MODELS = {
    "135M": Model("SmolLM2-135M", layer_weights=106.2e6, head_weights=28.3e6, kv_values=11_520),
    "1.7B": Model("SmolLM2-1.7B", layer_weights=1610.6e6, head_weights=100.7e6, kv_values=98_304),
    "hybrid": Model(peers_hybrid.NAME, layer_weights=498.1e6, head_weights=254.3e6, kv_values=6_144),
}


def model_of(size: str, folder: Path) -> str:
    """Return the model's name on the hub, or its folder."""
    if size == "hybrid":
        return str(peers_hybrid.write_checkpoint(folder))
    return f"HuggingFaceTB/{MODELS[size].title}-Instruct"
