"""A model with every choice made: what it takes to build its adapter."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from segrepro.catalog.catalog import Catalog
from segrepro.catalog.definitions import Definition, FeatureDefinition, ModelDefinition, Profile, validated
from segrepro.catalog.settings import NO_SETTINGS, Names, Settings, merged, names
from segrepro.errors import InputError
from segrepro.protocols import Modality, PixelRange

FITTING = ("mean", "std", "input_size", "size_multiple", "min_side", "output", "probabilities", "margin")
"""The parameters that fit images to another program's network, and its output to them."""

_UNLISTED_PARAMETERS = {
    "segrepro.adapters.module:Module": (*FITTING, "arguments", "trunk", "class_names", "pixel_range"),
    "segrepro.adapters.onnx:Onnx": (
        *(name for name in FITTING if name != "min_side"),
        "class_names",
        "pixel_range",
    ),
}
"""Those that a setting may give even where the definition leaves them at their defaults."""


class _Ranges(Definition):
    pixel_range: PixelRange


class ModelSpec(Definition):
    name: str
    adapter: str
    version: int = 1
    modality: Modality = "rgb"
    parameters: dict[str, Any] = {}
    parts: dict[str, "ModelSpec"] = {}
    weights: Path | None = None
    gflop_per_megapixel: float | None = None
    features: FeatureDefinition | None = None
    measured_range: PixelRange | None = None
    """Of the images that it trains on, where they are not 8-bit RGB."""

    @property
    def pixel_range(self) -> PixelRange | None:
        """The values of each band that the model takes: the parameter, or else what was measured."""
        if (given := self.parameters.get("pixel_range")) is None:
            return self.measured_range
        pairs = validated(_Ranges, {"pixel_range": given}, f'Model "{self.name}"').pixel_range
        if not pairs or any(low >= high for low, high in pairs):
            raise InputError(
                f'Model "{self.name}": give pixel_range a [low, high] for each band, as in [[0, 4095]].'
            )
        return pairs

    def with_parts(self) -> Iterator["ModelSpec"]:
        yield self
        for part in self.parts.values():
            yield from part.with_parts()


def parameter_names(*models: ModelSpec) -> Names:
    """What settings can change in these models and their parts."""
    every = [each for model in models for each in model.with_parts()]
    own = (name for each in every for name in (*each.parameters, *_UNLISTED_PARAMETERS.get(each.adapter, ())))
    return names("model", own)


def with_settings(adapter: str, parameters: dict[str, Any], settings: Settings) -> dict[str, Any]:
    given = settings.only(names("model", _UNLISTED_PARAMETERS.get(adapter, ()))).entries
    return settings.over("model", dict.fromkeys(entry.path[0] for entry in given) | parameters)


def specify(
    catalog: Catalog,
    model: ModelDefinition,
    profile: Profile,
    settings: Settings = NO_SETTINGS,
    _within: tuple[Path | None, ...] = (),
) -> ModelSpec:
    """The model in one profile. A setting changes its parameter wherever that is declared."""
    if model.source in _within:
        raise InputError(f"{model.source}, parts: the model is a part of itself.")
    parameters = with_settings(
        model.adapter, merged(model.parameters, model.profiles.get(profile, {})), settings
    )
    trunk = str(parameters.get("trunk")).partition(".")[0]
    cost_keys = f"{trunk}-{profile}", trunk, profile, "default"
    beside = model.source and model.source.parent
    parts = {key: catalog.model(name, f"{model.source}, parts", beside) for key, name in model.parts.items()}
    return ModelSpec(
        name=model.name,
        adapter=model.adapter,
        version=model.version,
        modality=model.modality,
        parameters=parameters,
        parts={
            key: specify(catalog, part, profile, settings, (*_within, model.source))
            for key, part in parts.items()
        },
        weights=model.weights,
        gflop_per_megapixel=next((model.costs[k] for k in cost_keys if k in model.costs), None),
        features=model.features,
    )
