"""Unpacks a Label Studio brush stroke: the values of an RGBA canvas, run-length coded into a stream of bits.

The stream starts with the number of values (32 bits), their width (5) and four widths of counts (4 each).
Each block then has a flag, the choice of a width (2), a count, and either one value to repeat or that many
values. Widths and counts are stored less one. A coloured pixel has no repeats, so the loop is compiled.
It is not cached, since numba then fails on import where no folder can be written.
"""

import numba
import numpy as np

_HEADER_BITS = 53


def decode_brush(packed: bytes, size: tuple[int, int]) -> np.ndarray:
    """The canvas's (H, W) alpha. Raises ValueError for a stream that does not fill it exactly."""
    if (pixels := int.from_bytes(packed[:4]) // 4) != size[0] * size[1]:
        raise ValueError(f"a brush stroke has {pixels:,} pixels in an image of {size[1]}×{size[0]}")
    alpha = np.zeros(pixels, np.uint8)
    # The padding lets a block's header be read before its end is checked.
    if not _fill(np.frombuffer(packed + bytes(16), np.uint8), 8 * len(packed), alpha):
        raise ValueError("a brush stroke is cut short")
    return alpha.reshape(size)


@numba.njit(nogil=True)
def _bits(stream: np.ndarray, start: int, width: int) -> int:
    window = 0
    for place in range(start // 8, start // 8 + 5):
        window = window << 8 | stream[place]
    return window >> (40 - start % 8 - width) & ((1 << width) - 1)


@numba.njit(nogil=True)
def _fill(stream: np.ndarray, length: int, alpha: np.ndarray) -> bool:
    width, position, done = _bits(stream, 32, 5) + 1, _HEADER_BITS, 0
    while done < 4 * len(alpha):
        repeats, count_width = (
            _bits(stream, position, 1),
            _bits(stream, 37 + 4 * _bits(stream, position + 1, 2), 4) + 1,
        )
        count = _bits(stream, position + 3, count_width) + 1
        first = position + 3 + count_width
        position = first + width * (1 if repeats else count)
        if position > length:
            return False
        # Every fourth value is an alpha, and the rest are passed over.
        start, end = done // 4, min((done + count) // 4, len(alpha))
        if repeats:
            alpha[start:end] = _bits(stream, first, width)
        else:
            for pixel in range(start, end):
                alpha[pixel] = _bits(stream, first + width * (4 * pixel + 3 - done), width)
        done += count
    return True
