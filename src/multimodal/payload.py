"""From a tensor element to a file's bytes: base64, a data URL, or the bytes themselves."""

import binascii
import re

from despina.errors import InvalidRequest

MAX_ITEM_BYTES = 64 << 20

_DATA_URL = re.compile(rb"\s*data:[^,]{0,256};base64,", re.IGNORECASE)
_LOCATION = re.compile(rb"\s*([a-z][a-z0-9+.-]*://|[^\x00-\x1f]{1,4096}\.[a-z0-9]{3,4}\s*$)", re.IGNORECASE)
_WHITESPACE = b" \t\r\n"
_TEXT = bytes(range(0x20, 0x7F)) + _WHITESPACE
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_ITEM_BYTES:
        raise InvalidRequest(f"the file has about {num_bytes} bytes, over the limit of {MAX_ITEM_BYTES}")


def file_bytes(payload: bytes | str) -> bytes:
    data = payload.encode() if isinstance(payload, str) else payload
    # Every media format has a byte that is not text in its header.
    if isinstance(payload, str) or not data[:256].translate(None, _TEXT):
        data = _from_base64(data)
    _check_size(len(data))
    if not data:
        raise InvalidRequest("the file is empty")
    return data


def _from_base64(text: bytes) -> bytes:
    if prefix := _DATA_URL.match(text):
        text = text[prefix.end() :]
    elif _LOCATION.match(text[:8192]):
        raise InvalidRequest("this is a URL or a path; send the file's content, as base64 or as raw bytes")
    digits = text.translate(_FROM_URL_SAFE, _WHITESPACE).rstrip(b"=")
    _check_size(len(digits) * 3 // 4)
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error as error:
        raise InvalidRequest(f"this is text, but not base64 ({error})") from error
