"""Decoding of a tensor element (base64, a data URL or raw bytes) into a file's bytes."""

import binascii
import re

from despina.errors import InvalidRequest

MAX_ITEM_BYTES = 64 << 20

_DATA_URL = re.compile(rb"data:[^,]{0,256};base64,", re.IGNORECASE)
_LOCATION = re.compile(rb"[a-z][a-z0-9+.-]{0,31}://|[^\x00-\x1f]{1,4096}\.[a-z0-9]{3,4}$", re.IGNORECASE)
_WHITESPACE = b" \t\r\n"
_TEXT = bytes(range(0x20, 0x7F)) + _WHITESPACE
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_NO_DIGITS = _WHITESPACE + b"=" + _BYTE_ORDER_MARK


def check_size(num_bytes: int, max_bytes: int, bound: str = "") -> None:
    """Refuse a file of over `max_bytes`. `bound` goes before its size in the error."""
    if num_bytes > max_bytes:
        raise InvalidRequest(
            f"the file has {bound}{num_bytes} bytes, over the limit of {max_bytes} (`max_media_bytes`)"
        )


def file_bytes(payload: bytes | str, max_bytes: int = MAX_ITEM_BYTES) -> bytes:
    """Return the file that `payload` holds, and refuse one that is empty or over `max_bytes`."""
    if len(payload) > 2 * max_bytes + 1024:  # too long in any encoding, so not worth a copy
        check_size(len(payload), max_bytes, "up to ")
    data = payload.encode(errors="replace") if isinstance(payload, str) else payload
    head = data[:8192].removeprefix(_BYTE_ORDER_MARK).strip()
    prefix = _DATA_URL.match(head)
    if not prefix and _LOCATION.match(head):
        raise InvalidRequest("this is a URL or a path; send the file's content, as base64 or as raw bytes")
    # Every media format's header has a non-text byte. SVG and PostScript pass, so the error can name them.
    is_text = isinstance(payload, str) or not head[:256].translate(None, _TEXT)
    if prefix or (is_text and not head.startswith((b"<", b"%"))):
        start = data.index(b",") + 1 if prefix else 0
        if (len(data) - start) * 3 // 4 > max_bytes:  # it may be too large: count before any copy is made
            others = sum(data.count(mark, start) for mark in _NO_DIGITS if data.find(mark, start) >= 0)
            check_size((len(data) - start - others) * 3 // 4, max_bytes)
        data = _from_base64(data[start:].removeprefix(_BYTE_ORDER_MARK))
    check_size(len(data), max_bytes)
    if not data:
        raise InvalidRequest("the file is empty")
    return data


def _from_base64(text: bytes) -> bytes:
    digits = text.translate(_FROM_URL_SAFE, _WHITESPACE).rstrip(b"=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error as error:
        raise InvalidRequest(f"this is text, but not base64 ({error})") from error
