"""The catalog's models, as `models list` shows them. Nothing is built or imported."""

from typing import Any

from segrepro.catalog.catalog import Catalog
from segrepro.catalog.definitions import Profile
from segrepro.catalog.libraries import missing_library
from segrepro.catalog.models import specify


def list_models(catalog: Catalog, profile: Profile) -> list[dict[str, Any]]:
    listed = []
    for name in sorted(catalog.model_files):
        model = catalog.model(name)
        library = missing_library(model.adapter)
        listed.append(
            {
                "name": name,
                "description": model.description,
                "adapter": model.adapter,
                "version": model.version,
                "modality": model.modality,
                "recipe": model.own_recipe(),
                "parameters": specify(catalog, model, profile).parameters,
                "parts": model.parts,
                "source": str(model.source),
                "install": library and library.install,
            }
        )
    return listed


def describe_models(models: list[dict[str, Any]]) -> str:
    width = max(len(model["name"]) for model in models)
    lines = []
    for model in models:
        needs = f" (needs: {model['install']})" if model["install"] else ""
        lines.append(f"{model['name']:{width}}  {' '.join(model['description'].split())}{needs}".rstrip())
    return "\n".join(lines)
