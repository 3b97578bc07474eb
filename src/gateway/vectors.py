"""Writes vectors and scores for a reply: as JSON's numbers, as base64 or as bytes."""

import binascii
from collections.abc import Sequence
from typing import Literal, NamedTuple

import ml_dtypes
import msgspec
import numpy as np

from despina.gateway import limits
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields

_DTYPES = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
}
_Dtype = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
_DIGITS = 9  # give back any float32 exactly
_SMALLEST_EXPONENT = -46  # of a float32, in decimal. The largest is 38
_SCALES = np.array([float(f"1e{_DIGITS - 1 - exponent}") for exponent in range(_SMALLEST_EXPONENT, 39)])
_FLOATS_IN_A_BLOCK = 1 << 14
_FLOATS_IN_A_STEP = 32  # of a `Pacer`
_ENCODER = msgspec.json.Encoder()


def with_few_digits(values: np.ndarray) -> np.ndarray:
    """Return float32 `values` as doubles that JSON writes in nine digits, where it would take seventeen."""
    wide = values.astype(np.float64)
    magnitudes = np.maximum(np.abs(wide), 2 * 10.0**_SMALLEST_EXPONENT)
    exponents = np.floor(np.log10(magnitudes)).astype(np.intp)
    scales = _SCALES[exponents - _SMALLEST_EXPONENT]
    return np.rint(wide * scales) / scales


class Encoding(NamedTuple):
    """How a client wants its vectors."""

    format: str = "float"
    dtype: str = "float32"
    endianness: str = "native"

    @property
    def is_json(self) -> bool:
        return self.format in ("float", "base64")


def take_encoding(fields: Fields) -> Encoding:
    """Take `encoding_format`, `embed_dtype` and `endianness`."""
    name = fields.take("encoding_format", Literal["float", "base64", "bytes", "bytes_only"], "float")
    if name == "float":
        fields.refuse("embed_dtype", ["float32"], "set `encoding_format` to `base64` or `bytes`")
    dtype = fields.take("embed_dtype", _Dtype, "float32")
    return Encoding(name, dtype, fields.take("endianness", Literal["native", "little", "big"], "native"))


class VectorWriter:
    """Writes the vectors of one reply, and refuses to pass its limit."""

    def __init__(self) -> None:
        self._size = limits.Budget(limits.REPLY_BYTES)
        self._pacer = limits.Pacer()

    async def write(self, arrays: Sequence[np.ndarray], encoding: Encoding, is_flat: bool) -> list[bytes]:
        """Write each of `arrays`, as JSON if `encoding` is for that. If `is_flat`, each has a single row."""
        if encoding.format != "float":
            return [await self._binary(array, encoding) for array in arrays]
        if is_flat:
            return await self._json_rows([array[0] for array in arrays])
        return [b"[%b]" % b",".join(await self._json_rows(list(array))) for array in arrays]

    async def _json_rows(self, rows: list[np.ndarray]) -> list[bytes]:
        written = []
        buffer = bytearray()  # since `encode` would leave room to spare in each row's bytes
        rows_in_block = max(1, _FLOATS_IN_A_BLOCK // len(rows[0]))
        for start in range(0, len(rows), rows_in_block):
            block = with_few_digits(np.array(rows[start : start + rows_in_block]))
            for row in block.tolist():
                _ENCODER.encode_into(row, buffer)
                self._size.spend(len(buffer))
                written.append(bytes(buffer))
            await self._pacer.after(block.size // _FLOATS_IN_A_STEP)
        return written

    async def _binary(self, array: np.ndarray, encoding: Encoding) -> bytes:
        converted = _converted(array, encoding.dtype)
        is_base64 = encoding.format == "base64"
        self._size.spend(converted.nbytes * 4 // 3 if is_base64 else converted.nbytes)
        if encoding.endianness == "big":
            converted = converted.view(f"u{converted.itemsize}").byteswap()
        data = converted.tobytes()
        await self._pacer.after(1 + len(data) // 2048)
        return b'"%b"' % binascii.b2a_base64(data, newline=False) if is_base64 else data


def _converted(array: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "float32":
        return array
    with np.errstate(over="ignore"):
        converted = array.astype(_DTYPES[dtype])
    if not np.isfinite(converted).all():
        raise ApiError(400, f"the result has values that are too large for `{dtype}`", "embed_dtype")
    return converted
