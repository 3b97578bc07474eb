"""Tensors on the emulated GPU. They are CPU tensors with a marked storage, and claim to be on `cuda:0`.

PyTorch's functions run on the CPU, under the rules of a GPU: devices do not mix, some functions wait for the
device, and a capture records the work.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
import torch.utils._device as default_device
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.support.emulated_gpu.kernel import GpuFault
from tests.support.emulated_gpu.scaled_mm import STAND_INS
from tests.support.emulated_gpu.stream import POISON, Stream

CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")
_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
# These look only at shapes and types, so they take tensors of any device.
_DEVICE_BLIND = {
    *("view_as", "expand_as", "reshape_as", "is_set_to", "device", "result_type"),
    *("__set__", "_parse_to", "_has_compatible_shallow_copy_type"),
}
# The host needs values for these, or for the shapes of their results.
_WAITING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal", "allclose"),
    *("nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount", "new_tensor"),
}
_FROM_HOST_DATA = {"tensor", "as_tensor", "asarray"}
_IN_PLACE_OPERATORS = {
    f"__{name}__"
    for name in ("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "iand", "ior", "ixor")
}
# A GPU sums these in float32, and many CPUs are very slow at them in 16 bits.
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm"}
_MAX_POISONED_BYTES = 64 << 20


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def _placed(tensor: Tensor, place: str) -> Tensor:
    _storage(tensor).place = place
    return tensor


def is_on_gpu(tensor: Tensor) -> bool:
    return getattr(_storage(tensor), "place", None) == "gpu"


class Runtime:
    """Stands in for `torch.cuda.cudart()`. Its functions return CUDA's status."""

    registered: ClassVar[dict[int, range]] = {}  # pinned in place, by the first address

    def cudaHostRegister(self, address: int, num_bytes: int, flags: int) -> int:
        self.registered[address] = range(address, address + num_bytes)
        return 0

    def cudaHostUnregister(self, address: int) -> int:
        del self.registered[address]
        return 0


def _is_pinned(tensor: Tensor) -> bool:
    is_registered = any(tensor.data_ptr() in addresses for addresses in Runtime.registered.values())
    return is_registered or getattr(_storage(tensor), "place", None) == "pinned"


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def _in_float32(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def multiply(*arguments: Any, **options: Any) -> Tensor:
        dtypes = {tensor.dtype for tensor in tensors_in([arguments, options])}
        if options or dtypes not in ({torch.bfloat16}, {torch.float16}):
            return product(*arguments, **options)
        widened = [None if argument is None else argument.float() for argument in arguments]
        return product(*widened).to(*dtypes)

    return multiply


def _destination(name: str, arguments: tuple, options: dict) -> tuple[torch.device | None, Any, bool]:
    """Return the device and the dtype that a conversion asks for, if it does, and `non_blocking`."""
    if name in ("cpu", "cuda"):
        return torch.device(name), None, options.get("non_blocking", False)
    if arguments and isinstance(arguments[0], Tensor):
        like = arguments[0]
        return CUDA if is_on_gpu(like) else like.device, like.dtype, options.get("non_blocking", False)
    return torch._C._nn._parse_to(*arguments, **options)[:3]


class Generator(torch.Generator):
    """Stands in for `torch.Generator`. It draws on the CPU, and knows which device it was made for."""

    def __new__(cls, device: torch.device | str = "cpu") -> "Generator":
        return super().__new__(cls)

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.is_cuda = torch.device(device).type == "cuda"

    @property
    def device(self) -> torch.device:
        return CUDA if self.is_cuda else CPU


class GpuTensors(TorchFunctionMode):
    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._stream = stream

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        # `with torch.device(...)` puts its mode under this one, where it would come too late.
        if default_device.CURRENT_DEVICE and function in default_device._device_constructors():
            options["device"] = options.get("device") or default_device.CURRENT_DEVICE
        with torch._C.DisableTorchFunction():
            return self._call(function, args, options)

    def _call(self, function: Any, arguments: tuple, options: dict) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in _PROPERTIES and is_on_gpu(arguments[0]):
                return _PROPERTIES[attribute]
            return function(*arguments)
        if name in _DEVICE_BLIND:
            return function(*arguments, **options)
        if name == "pin_memory":
            return _placed(arguments[0].clone(), "pinned")
        if name == "is_pinned":
            return _is_pinned(arguments[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._convert(name, arguments[0], arguments[1:], options)
        if options.pop("pin_memory", False):
            return _placed(function(*arguments, **options), "pinned")
        if options.get("device") is not None:
            return self._create(name, function, arguments, options)
        if not any(map(is_on_gpu, tensors_in([arguments, options]))):
            return function(*arguments, **options)
        if name == "arange" or (name == "expand" and not is_on_gpu(arguments[0])):
            self._stream.wait(f"a tensor as a size in {name}")  # which is read, for a result on the host
            return function(*arguments, **options)
        if name == "copy_":
            return self._copy(*arguments, **options)
        self._check(name, arguments, options)
        function = STAND_INS.get(name, function)
        return self._run(name, _in_float32(function) if name in _PRODUCTS else function, arguments, options)

    def _create(self, name: str, function: Any, arguments: tuple, options: dict) -> Any:
        """Run a function that names the device of its result."""
        if name in _FROM_HOST_DATA and isinstance(arguments[0], Tensor):
            options["copy"] = name == "tensor"
            return self._convert("to", arguments[0], (), options)
        if torch.device(options["device"]).type != "cuda":
            return function(*arguments, **options)
        options["device"] = CPU
        if name in _FROM_HOST_DATA:
            self._stream.wait(f"torch.{name} on the device")
            return _placed(function(*arguments, **options).clone(), "gpu")
        return self._run(name, function, arguments, options)

    def _convert(self, name: str, source: Tensor, arguments: tuple, options: dict) -> Tensor:
        must_copy = options.pop("copy", False)
        device, dtype, non_blocking = _destination(name, arguments, options)
        layout = {"memory_format": options.get("memory_format", torch.preserve_format)}
        goes_to_gpu = is_on_gpu(source) if device is None else device.type == "cuda"
        if goes_to_gpu and is_on_gpu(source):
            return self._run("to", Tensor.to, (source,), {"dtype": dtype, "copy": must_copy, **layout})
        if not (goes_to_gpu or is_on_gpu(source)) or device.type == "meta":
            return source.to(device=device, dtype=dtype, copy=must_copy, **layout)
        target = source.to(device=CPU, dtype=dtype, copy=True, **layout)
        if goes_to_gpu or non_blocking:
            _placed(target, "gpu" if goes_to_gpu else "pinned")
        self._cross(source, target, non_blocking)
        return target

    def _copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        if not isinstance(source, Tensor) or is_on_gpu(target) == is_on_gpu(source):
            return self._run("copy_", Tensor.copy_, (target, source), {})
        if is_on_gpu(target):
            self._stream.finish_downloads_to(source)
        self._cross(source, target.copy_(source), non_blocking)
        return target

    def _cross(self, source: Tensor, target: Tensor, non_blocking: bool) -> None:
        """Note a copy between the host and the device."""
        if not source.numel():
            return
        if non_blocking and _is_pinned(target):
            self._stream.download(target)
        elif non_blocking and is_on_gpu(target):
            # CUDA stages pageable memory before the call returns, so that may change afterwards.
            self._stream.upload(source if _is_pinned(source) else source.new_empty(0))
        else:
            self._stream.wait("a copy between the host and the device")

    def _check(self, name: str, arguments: tuple, options: dict) -> None:
        """Raise if the call mixes devices, and note if it waits for the device."""
        inputs = tensors_in([arguments, options])
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in ("__getitem__", "__setitem__"):
            self._check_indexing(*arguments)
            return
        finds_true = name == "where" and len(inputs) == len(arguments) == 1
        counts_repeats = name == "repeat_interleave" and len(inputs) > 1 and "output_size" not in options
        if name in _WAITING or finds_true or counts_repeats:
            self._stream.wait(name)
        if any(tensor.dim() and not is_on_gpu(tensor) for tensor in inputs):
            raise GpuFault(f"Expected all tensors to be on the same device, in {name}")

    def _check_indexing(self, tensor: Tensor, index: Any, value: Any = None) -> None:
        indices = tensors_in(index)
        if not is_on_gpu(tensor) and any(map(is_on_gpu, indices)):
            raise GpuFault(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        parts = index if isinstance(index, tuple) else (index,)
        is_on_host = any(isinstance(part, list | np.ndarray) for part in parts) or not all(
            map(is_on_gpu, indices)
        )
        needs_values = any(part.dtype == torch.bool or not part.dim() for part in indices)
        # torch turns `tensor[mask] = number` into `masked_fill_`.
        only_fills = (
            isinstance(value, int | float) and isinstance(index, Tensor) and index.dtype == torch.bool
        )
        if is_on_host or (needs_values and not only_fills):
            self._stream.wait("indexing")
        if isinstance(value, Tensor) and value.dim() and is_on_gpu(value) != is_on_gpu(tensor):
            if indices:
                raise GpuFault("Expected all tensors to be on the same device, in an indexed assignment")
            self._stream.wait("a copy between the host and the device")

    def _run(self, name: str, function: Any, arguments: tuple, options: dict) -> Any:
        """Run `function` on the GPU. Under a capture, it runs once for the shapes, and at each replay."""
        if options.get("generator") is not None and not getattr(options["generator"], "is_cuda", False):
            raise GpuFault("Expected a 'cuda' device type for generator")
        result = function(*arguments, **options)
        old = {_storage(tensor)._cdata for tensor in tensors_in([arguments, options])}
        outputs = tensors_in(result)
        new = [index for index, output in enumerate(outputs) if _storage(output)._cdata not in old]
        for index in new:
            _placed(outputs[index], "gpu")
        if "empty" in name:
            if _storage(result).nbytes() <= _MAX_POISONED_BYTES:
                _storage(result).fill_(POISON)  # as a block that the allocator reuses may be
            return result

        def repeat() -> None:
            fresh = tensors_in(function(*arguments, **options))
            for index in new:
                outputs[index].copy_(fresh[index])

        is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        if self._stream.captured is not None and (
            new or is_in_place or "out" in options or options.get("inplace")
        ):
            self._stream.captured.append(repeat)
        return result
