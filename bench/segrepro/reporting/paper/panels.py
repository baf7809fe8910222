"""What one panel of a figure shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from segrepro.reporting.paper.cells import Block
from segrepro.reporting.paper.sweep import Sweep


@dataclass(frozen=True)
class Surface:
    title: str
    sweep: Sweep


@dataclass(frozen=True)
class Sheet:
    """Finished pictures, set out in a grid."""

    title: str
    pictures: Sequence[Path]


@dataclass(frozen=True)
class Example:
    name: str
    image: Path
    masks: Sequence[Path]


@dataclass(frozen=True)
class Gallery:
    headings: Sequence[str]
    """One for each of an example's masks."""
    classes: Sequence[str]
    examples: Sequence[Example]


Panel = Surface | Block | Gallery | Sheet
