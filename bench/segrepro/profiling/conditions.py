"""What to measure a model under."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, field_validator

from segrepro.catalog.definitions import Definition, Size
from segrepro.profiling.rows import Mode
from segrepro.progress import say
from segrepro.protocols import MAX_PIXELS

Measure = Literal["forward", "file_to_mask", "train"]

DEFAULT_CLASSES = 21
_MOST_IMAGES_IN_A_BATCH = 65_536


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple | range) else [value]


def _height_and_width(value: Any) -> Any:
    if isinstance(value, str):
        if not (match := re.fullmatch(r"\s*(\d+)\s*(?:[xX×,]\s*(\d+)\s*)?", value)):
            raise ValueError("give a side, as in 512, or HEIGHTxWIDTH, as in 512x1024")
        return int(match[1]), int(match[2] or match[1])
    return (value, value) if isinstance(value, int) else value


def _sizes(value: Any) -> Any:
    """Parse image sizes. As in torch, a tuple of two numbers is one (height, width)."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and all(isinstance(side, int) for side in value)
    return [_height_and_width(each) for each in ([value] if is_pair else _listed(value))]


_ONE_OR_MORE = BeforeValidator(_listed)
_BatchSize = Annotated[int, Field(ge=1, le=_MOST_IMAGES_IN_A_BATCH)]
_Precision = Literal["auto", "float32", "bfloat16", "float16", "int8"]


@dataclass(frozen=True)
class Case:
    batch_size: int
    size: tuple[int, int]
    precision: str
    mode: Mode


class Conditions(Definition):
    """Each of the first five takes one value or several. A profile has a row for each combination of four."""

    batch_size: Annotated[tuple[_BatchSize, ...], Field(min_length=1), _ONE_OR_MORE] = (1,)
    size: Annotated[tuple[Size, ...], Field(min_length=1), BeforeValidator(_sizes)] = ((224, 224),)
    precision: Annotated[tuple[_Precision, ...], Field(min_length=1), _ONE_OR_MORE] = ("auto",)
    mode: Annotated[tuple[Mode, ...], Field(min_length=1), _ONE_OR_MORE] = ("eager",)
    measure: Annotated[tuple[Measure, ...], _ONE_OR_MORE] = ("forward", "file_to_mask", "train")
    """The forward pass is always among them."""
    seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 0.5
    """The budget of each measure in each row."""
    baseline: Path | None = None
    """Deprecated: it is only kept from being overwritten."""
    patience: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """For how many seconds each measure may be repeated. The quickest attempt is kept."""
    device: str = "auto"
    workers: NonNegativeInt | None = None
    trace: Path | None = None
    """The folder for torch profiler traces."""

    @field_validator("size")
    @classmethod
    def _fit(cls, sizes: tuple[Size, ...]) -> tuple[Size, ...]:
        if any(height * width > MAX_PIXELS for height, width in sizes):
            raise ValueError(f"an image may have {MAX_PIXELS:,} pixels at most")
        return sizes

    @field_validator("baseline")
    @classmethod
    def _deprecated(cls, baseline: Path | None) -> Path | None:
        if baseline:
            say("--baseline no longer repeats slow timings. Give --patience, or see docs/ci.md#speed.")
        return baseline

    def cases(self, auto: str) -> Iterator[Case]:
        """Every distinct combination of conditions. `auto` is the device's own precision."""
        precisions = [auto if each == "auto" else each for each in self.precision]
        every = product(self.size, self.batch_size, precisions, self.mode)
        return (Case(batch, size, precision, mode) for size, batch, precision, mode in dict.fromkeys(every))
