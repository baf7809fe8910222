"""A model with every choice made: what it takes to build its adapter."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from segrepro.catalog.catalog import Catalog
from segrepro.catalog.definitions import Definition, FeatureDefinition, ModelDefinition, Profile
from segrepro.errors import InputError
from segrepro.protocols import Modality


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


def specify(
    catalog: Catalog,
    model: ModelDefinition,
    profile: Profile,
    settings: Mapping[str, Any] | None = None,
    _within: tuple[Path | None, ...] = (),
) -> ModelSpec:
    """The model in one profile. Each of `settings` replaces that parameter wherever it is declared."""
    if model.source in _within:
        raise InputError(f"{model.source}, parts: the model is a part of itself.")
    parameters = model.parameters | model.profiles.get(profile, {})
    parameters = {name: (settings or {}).get(name, value) for name, value in parameters.items()}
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
