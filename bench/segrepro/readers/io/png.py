"""The usual mask, a one-channel PNG, decoded straight into its array.

`Image.open` spends about as long parsing and copying, under the GIL, as inflating. This hands the compressed
rows to Pillow's own decoder, which releases it. Unfiltered rows go to libdeflate, which is twice as quick.
"""

import struct
import zlib
from dataclasses import dataclass

import numpy as np
from PIL import Image

HEADER_BYTES = 29
PALETTE_BYTES = 1024

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_GREY, _PALETTE = 0, 3
_MODES = {
    (_GREY, 8): ("L", "L"),
    (_PALETTE, 8): ("P", "P"),
    (_PALETTE, 4): ("P", "P;4"),
    (_PALETTE, 2): ("P", "P;2"),
    (_PALETTE, 1): ("P", "P;1"),
}


@dataclass(frozen=True)
class PlainPng:
    width: int
    height: int
    mode: str
    packing: str

    def decode(self, contents: bytes) -> np.ndarray | None:
        """The (H, W) uint8 values, or None for an animation. Raises ValueError for a damaged file."""
        rows, start, view = [], 8, memoryview(contents)
        while start + 12 <= len(contents):
            length, kind = struct.unpack_from(">I4s", contents, start)
            end = start + 8 + length
            if kind == b"IEND":
                break
            if kind == b"acTL":
                return None
            if kind in (b"IHDR", b"IDAT") and view[end : end + 4] != zlib.crc32(
                view[start + 4 : end]
            ).to_bytes(4):
                raise ValueError("a checksum fails")
            if kind == b"IDAT":
                rows.append(view[start + 8 : end])
            start = end + 4
        compressed = b"".join(rows)
        if self.packing == "P" and (values := self._unfiltered(compressed)) is not None:
            return values
        values = np.zeros((self.height, self.width), np.uint8)
        image = Image.frombuffer(self.mode, (self.width, self.height), values, "raw", self.mode, 0, 1)
        image.readonly = 0
        image.frombytes(compressed, "zip", self.packing)
        return values

    def _unfiltered(self, compressed: bytes) -> np.ndarray | None:
        """None unless the rows are whole and none has a filter, which is how palette masks are written."""
        import imagecodecs

        try:
            inflated = imagecodecs.deflate_decode(compressed, out=self.height * (self.width + 1))
            rows = np.frombuffer(inflated, np.uint8).reshape(self.height, self.width + 1)
        except (imagecodecs.DeflateError, ValueError):
            return None
        return None if rows[:, 0].any() else np.ascontiguousarray(rows[:, 1:])


def plain_png(header: bytes) -> PlainPng | None:
    if len(header) < HEADER_BYTES or not header.startswith(_START):
        return None
    width, height, bits, kind, _, _, interlaced = struct.unpack_from(">IIBBBBB", header, len(_START))
    if interlaced or not width or not height or (kind, bits) not in _MODES:
        return None
    return PlainPng(width, height, *_MODES[kind, bits])


def png_palette(start: bytes) -> bytes | None:
    """The palette, which may be empty, from a file's first bytes. None if they do not show it."""
    if len(start) < HEADER_BYTES or not start.startswith(_START):
        return None
    if start[25] != _PALETTE:
        return b""
    before, found, after = start.partition(b"PLTE")
    length = int.from_bytes(before[-4:])
    return after[:length] if found and length <= len(after) else None
