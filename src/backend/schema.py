"""The model's tensors, and the completion of a bare config.pbtxt."""

import logging
from typing import Any, NamedTuple

from despina.backend.gates import closed_gates
from despina.engine.outputs import declarations
from despina.engine.outputs.declarations import Declaration, Type

logger = logging.getLogger(__name__)

_ANY_SIZE = -1
# The other types are strings.
_DATA_TYPES = {
    Type.COUNT: "TYPE_UINT32",
    Type.COUNTS: "TYPE_UINT32",
    Type.FLOAT: "TYPE_FP32",
    Type.FLOAT_ROWS: "TYPE_FP32",
}


class TensorSpec(NamedTuple):
    """A tensor's type and shape, in the words of config.pbtxt."""

    data_type: str
    size: int  # of each dimension
    num_dims: int = 1

    def as_config(self, name: str) -> dict[str, Any]:
        return {"name": name, "data_type": self.data_type, "dims": [self.size] * self.num_dims}

    def as_text(self, name: str) -> str:
        return f'name: "{name}" data_type: {self.data_type} dims: {[self.size] * self.num_dims}'


def _spec_of(output: Declaration) -> TensorSpec:
    data_type = _DATA_TYPES.get(output.type, "TYPE_STRING")
    size = _ANY_SIZE if output.is_per_choice else 1
    return TensorSpec(data_type, size, num_dims=2 if output.type is Type.FLOAT_ROWS else 1)


_STRING = TensorSpec("TYPE_STRING", 1)
_STRINGS = TensorSpec("TYPE_STRING", _ANY_SIZE)
_BOOL = TensorSpec("TYPE_BOOL", 1)
_SWITCHES = [output.switch for output in declarations.OUTPUTS.values() if output.has_switch]

INPUTS = {
    "text_input": _STRING,
    "image": _STRINGS,
    "audio": _STRINGS,
    "video": _STRINGS,
    "messages": _STRING,
    "embedding_request": _STRING,
    "prompt_token_ids": TensorSpec("TYPE_INT32", _ANY_SIZE),
    "tokenizer_request": _STRING,
    "stream": _BOOL,
    "sampling_parameters": _STRING,
    "exclude_input_in_output": _BOOL,
    **dict.fromkeys(_SWITCHES, _BOOL),
}
OUTPUTS = {name: _spec_of(output) for name, output in declarations.OUTPUTS.items()}


def declared_tensors() -> str:
    """Return the lines of a config.pbtxt that `complete` would add to a bare one."""
    closed = _closed_inputs()
    lines = ["model_transaction_policy { decoupled: true }"]
    for name, spec in INPUTS.items():
        if name not in closed:
            lines.append(f"input {{ {spec.as_text(name)} optional: true }}")
    for name, spec in OUTPUTS.items():
        lines.append(f"output {{ {spec.as_text(name)} }}")
    return "\n".join(lines) + "\n"


def _closed_inputs() -> set[str]:
    gates = closed_gates()
    for cause in gates.values():
        logger.warning("%s; text still works", cause)
    return set(gates)


def complete(config: Any) -> Any:
    """Add to `config` only what it lacks, since Triton raises on any conflict with the user's entries."""
    given = config.as_dict()
    skipped = {tensor["name"] for tensor in given["input"] + given["output"]}
    skipped |= _closed_inputs()

    for name, spec in INPUTS.items():
        if name not in skipped:
            config.add_input(spec.as_config(name) | {"optional": True})
    for name, spec in OUTPUTS.items():
        if name not in skipped:
            config.add_output(spec.as_config(name))

    # A config that says otherwise is refused in `initialize`, with the reason.
    if "model_transaction_policy" not in given:
        config.set_model_transaction_policy({"decoupled": True})
    if not given["max_batch_size"]:
        config.set_max_batch_size(0)
    return config
