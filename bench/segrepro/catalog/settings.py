"""Sorts `--set KEY=VALUE`, and a run's own `set`, into the places that each key belongs."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import NonNegativeInt

from segrepro.catalog.definitions import Definition, EvaluationOptions, Precision, Recipe
from segrepro.catalog.models import ModelSpec
from segrepro.errors import unknown_name


class RunOptions(Definition):
    precision: Precision = "auto"
    seed: NonNegativeInt = 0


_SCHEMAS: dict[str, type[Definition]] = {"recipe": Recipe, "evaluation": EvaluationOptions, "run": RunOptions}


def for_model(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix("model."): value for key, value in settings.items()}


def for_scope(settings: Mapping[str, Any], scope: str) -> dict[str, Any]:
    """A bare key goes wherever that name exists; `recipe.lr` goes to the recipe alone."""
    bare = {key.removeprefix(f"{scope}."): value for key, value in settings.items()}
    return {key: value for key, value in bare.items() if key in _SCHEMAS[scope].model_fields}


def over_recipe(fields: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's fields after `settings`. A new length replaces the old one, in either unit."""
    changes = for_scope(settings, "recipe")
    cleared = {"epochs": None, "steps": None} if changes.keys() & {"epochs", "steps"} else {}
    return {**fields, **cleared, **changes}


def check_known(
    settings: Iterable[str], models: Iterable[ModelSpec], where: str, scopes: Iterable[str] = tuple(_SCHEMAS)
) -> None:
    """Refuse a key that would change nothing, such as a typo."""
    keys = known(models, scopes)
    for key in settings:
        if key not in keys:
            raise unknown_name(
                "setting", key, {each for each in keys if ("." in each) == ("." in key)}, where
            )


def known(models: Iterable[ModelSpec], scopes: Iterable[str]) -> set[str]:
    """Every key that these models and scopes take, with and without its prefix."""
    names = {scope: set(_SCHEMAS[scope].model_fields) for scope in scopes}
    names["model"] = {name for model in models for name in _parameters(model)}
    return {key for scope, fields in names.items() for name in fields for key in (name, f"{scope}.{name}")}


def _parameters(model: ModelSpec) -> set[str]:
    return set(model.parameters).union(*map(_parameters, model.parts.values()))
