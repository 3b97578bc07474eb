"""One instance's metrics, as the gateway gets them in answer to the control message `metrics`."""

import msgspec


class Distribution(msgspec.Struct):
    """The values that a histogram has observed."""

    counts: list[int]  # of each bucket alone. The last bucket has no upper edge
    sum: float


class Totals(msgspec.Struct):
    """The figures that only grow, from the instance's load on."""

    counters: dict[str, float]
    finished: dict[str, int]  # choices, by their finish reason
    histograms: dict[str, Distribution]


class CacheConfig(msgspec.Struct):
    """The labels of vLLM's `cache_config_info`."""

    block_size: int
    num_gpu_blocks: int
    enable_prefix_caching: bool
    cache_dtype: str
    gpu_memory_utilization: float


class AdapterUse(msgspec.Struct):
    """The LoRA adapters that the open requests use."""

    num_slots: int
    running: list[str]
    waiting: list[str]


class Snapshot(msgspec.Struct):
    """All the figures of one instance at one time."""

    instance_id: str  # a new one for each load
    model_name: str
    context_length: int
    totals: Totals
    gauges: dict[str, float]
    cache: CacheConfig
    adapters: AdapterUse | None  # None without `enable_lora`
