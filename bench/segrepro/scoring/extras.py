"""What is measured, on request, on an image's two whole label maps."""

from typing import NamedTuple

import numpy as np

from segrepro.metrics.counts import HD95, THUMBNAIL, entries_of_image
from segrepro.scoring.thumbnails import encoded


class Extras(NamedTuple):
    boundary: bool = False
    hd95: bool = False
    thumbnails: bool = False

    def measure(
        self, truth: np.ndarray, prediction: np.ndarray, classes: int, photo: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """For `Tally.keep`, from (H, W) int16 class indices. scipy loads only if it is needed."""
        measured = {THUMBNAIL: encoded(truth, prediction, photo)} if self.thumbnails else {}
        if self.boundary:
            from segrepro.metrics.boundary import boundary_counts

            measured["boundary"] = entries_of_image(boundary_counts(truth, prediction, classes))
        if self.hd95:
            from segrepro.metrics.hausdorff import hd95_by_class

            measured[HD95] = hd95_by_class(truth, prediction)
        return measured


NO_EXTRAS = Extras()
