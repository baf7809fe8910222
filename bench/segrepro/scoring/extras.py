"""What is measured, on request, on an image's two whole label maps."""

from typing import NamedTuple

import numpy as np

from segrepro.metrics.counts import entries_of_image


class Extras(NamedTuple):
    boundary: bool = False

    def measure(self, truth: np.ndarray, prediction: np.ndarray, classes: int) -> dict[str, np.ndarray]:
        """For `Tally.keep`, from (H, W) int16 class indices."""
        from segrepro.metrics.boundary import boundary_counts

        return {"boundary": entries_of_image(boundary_counts(truth, prediction, classes))}
