"""The picture of a confusion matrix."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from segrepro.reporting.render.figure import as_png, class_label, styled

MOST_DRAWN = 40
_SMALLEST_WRITTEN = 5


@styled
def draw_confusion(confusion: np.ndarray, true: np.ndarray, names: Sequence[str]) -> bytes:
    """Draw the confusion matrix, each row as shares of its class's `true` pixels."""
    pixels = true + confusion.sum(axis=0)
    drawn = np.sort(np.argsort(-pixels, kind="stable")[: min(MOST_DRAWN, np.count_nonzero(pixels))])
    if not len(drawn):
        drawn = np.arange(1)
    with np.errstate(invalid="ignore"):
        shares = 100 * confusion[np.ix_(drawn, drawn)] / true[drawn, None]

    side = 3.5 + 0.24 * len(drawn)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.add_subplot(facecolor="0.85")
    axes.spines[:].set_visible(True)
    # A square root lets confusions of a few percent show beside the diagonal.
    picture = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 100))
    figure.colorbar(picture, label="% of the true class's pixels", ticks=[0, 5, 25, 50, 100], shrink=0.7)
    labels = [class_label(index, names[index]) for index in drawn]
    axes.set_xticks(range(len(drawn)), labels, rotation=90)
    axes.set_yticks(range(len(drawn)), labels)
    axes.set(xlabel="Prediction", ylabel="Truth (grey: never true)" if np.isnan(shares).any() else "Truth")
    if len(drawn) < np.count_nonzero(pixels):
        axes.set_title(f"The {len(drawn)} largest of {len(names):,} classes")
    for row, column in np.argwhere(shares >= _SMALLEST_WRITTEN):
        share = shares[row, column]
        colour = "white" if share > 40 else "black"
        axes.text(column, row, f"{share:.0f}", ha="center", va="center", size=7, color=colour)
    return as_png(figure)
