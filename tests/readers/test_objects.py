import numpy as np

from segrepro.protocols import VOID
from segrepro.readers.objects import components, with_boxes


def test_stray_pixels_in_a_void_rim_are_not_objects():
    labels = np.zeros((100, 200), np.int16)
    labels[10:50, 10:50] = VOID
    labels[15:45, 15:45] = 1
    labels[12, 12] = labels[47, 20:29] = 1
    labels[80:82, 100:105] = 2  # ten pixels, the smallest object of this image
    instances, boxes = with_boxes(components(labels, background=0))
    assert boxes.tolist() == [[15, 15, 45, 45], [100, 80, 105, 82]]
    assert np.bincount(instances.ravel())[1:].tolist() == [900, 10]
