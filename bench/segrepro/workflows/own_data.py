"""A caller's torch Dataset or DataLoader, as a dataset that the rest of the package can open."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import nn

from segrepro.adapters.support.user_module import is_plain_module
from segrepro.catalog.settings import NO_SETTINGS, Settings
from segrepro.errors import InputError
from segrepro.files import digest, file_digest
from segrepro.progress import say
from segrepro.protocols import MAX_CLASSES
from segrepro.readers.float_images import UNIT, USUAL, FloatSurvey, Scaling
from segrepro.readers.io.lookup import default_void
from segrepro.readers.packed import INDEX, PIXELS, pack
from segrepro.workflows.torch_data import Pair, pairs

Classes = int | Sequence[str] | None

_NAME = "dataset"


@dataclass(frozen=True)
class Consumer:
    """What is known of the model that will see the images."""

    classes: Sequence[str] = ()
    takes_floats: bool = False
    """It is the caller's own network, made for whatever floats the caller's dataset gives."""
    scaling: Scaling | None = None
    """The `mean` and `std` that were asked for, or that a run's network has."""

    @classmethod
    def of(cls, model: object, settings: Settings) -> "Consumer":
        """For a Python object, or a model that is yet to be trained."""
        scaling = scaling_in(settings.over("model", dict.fromkeys(("mean", "std"))))
        return cls(getattr(model, "class_names", None) or (), is_plain_module(model), scaling)


def require_samples(source: object) -> None:
    has_samples = isinstance(source, Iterable) or hasattr(source, "__getitem__")
    if not has_samples or isinstance(source, Mapping | nn.Module):
        raise InputError(
            f"The dataset is a {type(source).__name__}. Give the model first, and then a catalog name, "
            "a TOML file, a folder, or a torch Dataset or DataLoader of (image, mask)."
        )


def scaling_in(parameters: Mapping[str, Any]) -> Scaling | None:
    if parameters.get("mean") is None and parameters.get("std") is None:
        return None
    default = USUAL[2]
    mean, std = (
        np.ravel(getattr(default, name) if parameters.get(name) is None else parameters[name]).tolist()
        for name in ("mean", "std")
    )
    if {len(mean), len(std)} - {1, 3}:
        raise InputError("Give mean and std one value, or one for each of 3 channels.")
    return Scaling("RGB normalised by the model's mean and std", mean, std)


def as_dataset(
    source: Any, home: Path, split: str, classes: Classes, void: int | None, model: Consumer
) -> tuple[Path, Settings]:
    """Copy the samples under `home`. Returns their folder, and the settings that undo the copy's scaling."""
    if split not in ("train", "val", "test"):
        raise InputError(f'A torch dataset is one split. Call it "train", "val" or "test", not {split!r}.')
    names = _class_names(source, classes, model.classes)
    samples = _Bytes(pairs(source, len(names), default_void(len(names)) if void is None else void), model)
    home.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=".", dir=home) as draft,
        tempfile.TemporaryFile(dir=home) as spool,
    ):
        (folder := Path(draft, _NAME)).mkdir()
        pack(samples.through(spool), folder, split, names)
        place = home / digest([file_digest(folder / name) for name in (PIXELS, INDEX)]) / _NAME
        place.mkdir(parents=True, exist_ok=True)
        for file in folder.iterdir():
            file.replace(place / file.name)
    return place.resolve(), samples.settings


def _class_names(source: Any, classes: Classes, of_model: Sequence[str]) -> tuple[str, ...]:
    while not hasattr(source, "classes") and hasattr(source, "dataset"):  # a loader or a Subset
        source = source.dataset
    own = getattr(source, "classes", None)
    known = [each for each in (own, of_model) if isinstance(each, list | tuple) and each]
    known = [each for each in known if all(isinstance(name, str) for name in each)]
    if classes is None and known:
        return tuple(known[0])
    if isinstance(classes, int | np.integer) and 0 < classes <= MAX_CLASSES:
        fitting = [each for each in known if len(each) == classes]
        return tuple(fitting[0] if fitting else map(str, range(classes)))
    if isinstance(classes, list | tuple) and classes and all(isinstance(name, str) for name in classes):
        return tuple(classes)
    raise InputError(
        f"A torch dataset needs classes: their number, up to {MAX_CLASSES:,}, or a list of their names"
        + ("." if classes is None else f", not {classes!r:.100}.")
    )


class _Bytes:
    """The samples with uint8 images. Floats wait on disk until all have been seen."""

    def __init__(self, samples: Iterator[Pair], model: Consumer) -> None:
        self._samples, self._model = samples, model
        self.settings = NO_SETTINGS

    def through(self, spool: IO[bytes]) -> Iterator[Pair]:
        survey, count = FloatSurvey([*USUAL[:2], *filter(None, [self._model.scaling]), *USUAL[2:]]), 0
        for image, labels in self._samples:
            if image.dtype == np.uint8:
                yield image, labels
                continue
            survey.see(image)
            np.save(spool, image)
            np.save(spool, labels)
            count += 1
        if count:
            scaling = self._scaling(survey)
            spool.seek(0)
            yield from ((scaling.to_bytes(np.load(spool)), np.load(spool)) for _ in range(count))

    def _scaling(self, survey: FloatSurvey) -> Scaling:
        model, exact = self._model, next(iter(survey.exact), None)
        rounded = "" if exact else ", rounded to 256 levels"
        if model.takes_floats and not model.scaling:
            scaling = exact or survey.spanning()
            self.settings = Settings.parse({"model.mean": scaling.mean, "model.std": scaling.std})
            say(f"The network gets the dataset's floats as they are ({scaling.name}{rounded}).")
            return scaling
        found = exact or (UNIT if survey.within_unit else model.scaling)
        extremes = np.array([[survey.low], [survey.high]])
        if found and not exact:  # A bicubic resize overshoots a little, and another scaling by far.
            levels = found.levels(extremes)
            found = found if levels[0].max() > -64 and levels[1].min() < 320 else None
        if not found:
            raise InputError(
                f"The dataset's images are floats from {survey.low:.3g} to {survey.high:.3g}, which does not "
                "show how they were scaled. This model prepares its own input: give it uint8 RGB, or floats "
                "from 0 to 1."
            )
        say(f"Reading the dataset's floats as {found.name}{rounded}. The model then normalises them itself.")
        return found
