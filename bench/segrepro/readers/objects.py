"""Objects and their boxes, from an instance map or from the labels alone."""

import numpy as np

_BACKGROUND_NAMES = ("background", "bg")
_SMALLEST_SHARE = 1 / 2000
"""Of the image. VOC's void rims cut off stray pixels, which outnumber its real objects."""


def background_of(classes: tuple[str, ...]) -> int | None:
    names = [name.strip("_").lower() for name in classes]
    return next((index for index, name in enumerate(names) if name in _BACKGROUND_NAMES), None)


def components(labels: np.ndarray, background: int | None) -> np.ndarray:
    """Number the 8-connected regions of each class other than the background, leaving out specks."""
    from scipy import ndimage

    instances = np.zeros(labels.shape, np.int32)
    total = 0
    for index, window in enumerate(ndimage.find_objects(labels + 1)):
        if window is not None and index != background:
            regions, count = ndimage.label(labels[window] == index, np.ones((3, 3)))
            instances[window] += np.where(regions, regions + total, 0)
            total += count
    specks = np.bincount(instances.ravel()) < _SMALLEST_SHARE * labels.size
    return np.where(specks[instances], 0, instances)


def with_boxes(instances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The instances renumbered 1..M, and the (M, 4) x0, y0, x1, y1 of their pixels' outer edges."""
    from scipy import ndimage

    instances = np.maximum(instances, 0).astype(np.int32)
    windows = ndimage.find_objects(instances)
    numbers = np.cumsum([False, *(window is not None for window in windows)], dtype=np.int32)
    boxes = [(across.start, down.start, across.stop, down.stop) for down, across in filter(None, windows)]
    return numbers[instances], np.array(boxes, np.float32).reshape(-1, 4)
