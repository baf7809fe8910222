"""Opens picture files within the size limit, and turns a library's errors into ones that name the file."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile

from segrepro.errors import InputError
from segrepro.protocols import MAX_PIXELS
from segrepro.readers.io.pillow_limit import raised_limit


def check_size(height: int, width: int, where: object) -> None:
    if height * width > MAX_PIXELS:
        raise _too_large(where)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise _too_large(path) from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path} is damaged, or is not an image. Copy or export it again.") from error
    except (
        OSError,
        SyntaxError,
        ValueError,
        EOFError,
        TypeError,
        RuntimeError,
        IndexError,
        struct.error,
    ) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        raise InputError(f"{path} is damaged or truncated ({error}). Copy or export it again.") from error


@contextmanager
def opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    with reading(path), raised_limit(), Image.open(path) as image:
        check_size(image.height, image.width, path)
        yield image


def in_native_order(values: np.ndarray) -> np.ndarray:
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _too_large(where: object) -> InputError:
    return InputError(f"{where} has more pixels than the limit of {MAX_PIXELS:,}. Cut it into tiles.")
