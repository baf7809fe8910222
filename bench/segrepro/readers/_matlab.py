"""Arrays from MATLAB files of version 7 or earlier."""

from pathlib import Path

import numpy as np

from segrepro.errors import InputError
from segrepro.readers.decode import as_ids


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
