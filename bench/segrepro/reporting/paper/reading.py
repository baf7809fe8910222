"""One number from one run, with the conditions under which it may be compared."""

from dataclasses import dataclass

from segrepro.protocols import MeanRule
from segrepro.reporting.paper.bootstrap import Counted


@dataclass(frozen=True)
class Paired:
    """How to resample a reading together with another."""

    counted: Counted
    metric: str
    average: MeanRule


@dataclass(frozen=True)
class Reading:
    value: float | None
    """The mean over seeds. None when the run never got there, which `unmet` puts into words."""
    protocol: str
    scope: str
    """Readings are compared or ranked only within one scope."""
    device: str = ""
    stand_in: str | None = None
    oracle: bool = False
    """The model was told each image's classes."""
    seeds: tuple[float, ...] = ()
    lower_bounds: tuple[float, ...] = ()
    """For each seed, where the value is `unmet`."""
    interval: tuple[float, float] | None = None
    """95%, over images."""
    bounds: tuple[float, float] | None = None
    """What a claim may take the value to lie between, where there is no such interval."""
    paired: Paired | None = None
    unmet: str = ""
    note: str = ""
    spec: str = ".2f"
    lower_is_better: bool = False
    of_size: bool = False
    """It counts the full-width network, whatever the profile trained."""
    of_speed: bool = False
