"""Whether an image is whole, judged by its container and with no decoder."""

import zlib
from collections.abc import Callable

from pinfold.documents.errors import UnreadableDocument


def _png_is_whole(data: bytes) -> bool:
    start = 8
    while start + 12 <= len(data):
        end = start + 8 + int.from_bytes(data[start : start + 4])
        if zlib.crc32(data[start + 4 : end]).to_bytes(4) != data[end : end + 4]:
            return False
        if data[start + 4 : start + 8] == b"IEND":
            return True
        start = end + 4
    return False


def _jpeg_is_whole(data: bytes) -> bool:
    """The segments are passed over, since one may hold a thumbnail with an end of its own."""
    start = 2
    while data[start : start + 1] == b"\xff":
        marker = data[start + 1 : start + 2]
        if marker == b"\xda":  # The scan. A camera may append more after its end.
            return data.find(b"\xff\xd9", start) > 0
        start += 1 if marker == b"\xff" else 2 + int.from_bytes(data[start + 2 : start + 4])
    return False


_IS_WHOLE: dict[str, Callable[[bytes], bool]] = {
    "image/png": _png_is_whole,
    "image/jpeg": _jpeg_is_whole,
    "image/gif": lambda data: data.rstrip(b"\0\r\n").endswith(b";"),
    "image/webp": lambda data: len(data) >= 8 + int.from_bytes(data[4:8], "little") > 20,
}
MEDIA_TYPES = frozenset(_IS_WHOLE)


def check_whole(data: bytes, media_type: str, name: str) -> None:
    if not _IS_WHOLE[media_type](data):
        raise UnreadableDocument(f"{name}: is damaged or cut short; save or download it again")
