"""Arrays from MATLAB files. scipy reads those up to version 7; version 7.3 is HDF5."""

from pathlib import Path

import numpy as np

from segrepro.errors import InputError
from segrepro.readers.io.decode import as_ids


def read_matrix(path: Path, name: str) -> np.ndarray:
    """The 2-D whole numbers in a variable (`S`) or in a struct's field (`GTcls.Segmentation`)."""
    from scipy.io import loadmat

    variable, _, field = name.partition(".")
    try:
        with path.open("rb") as file:
            value = loadmat(file, variable_names=[variable]).get(variable)
    except Exception as error:  # scipy meets a damaged file with whatever error its parser runs into.
        reason = getattr(error, "strerror", None) or f"it is damaged, or not a version 7 MAT-file ({error})"
        raise InputError(f"Cannot read {path}: {reason}. Replace it with the dataset's own copy.") from error
    if field and value is not None:
        value = value[field].flat[0] if value.size and field in (value.dtype.names or ()) else None
    if not isinstance(value, np.ndarray):
        raise InputError(f"{path} holds no array named {name}. Replace it with the dataset's own copy.")
    return np.ascontiguousarray(as_ids(value, path))


def read_frame(path: Path, name: str, index: int) -> np.ndarray:
    """What MATLAB calls `name(:, :, index + 1)`, or the same with colours, from a version 7.3 file."""
    import h5py

    try:
        # A handle for each read is safe across threads and forks. Read-only network disks refuse locks.
        with h5py.File(path, "r", locking=False) as file:
            frames = file.get(name)
            if not isinstance(frames, h5py.Dataset) or frames.ndim < 3 or not 0 <= index < len(frames):
                raise InputError(
                    f"{path} has no frame {index + 1} of {name}. Replace it with the dataset's own copy."
                )
            # MATLAB is column-major, so HDF5 lists its axes in reverse.
            return frames[index].T
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: it is damaged, cut short or not a version 7.3 MAT-file ({error}). "
            "Replace it with the dataset's own copy."
        ) from error
