"""What decides a run's cached features, so that runs share them exactly when they may."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from segrepro.catalog.definitions import FeatureView
from segrepro.catalog.identity import model_identity
from segrepro.catalog.runs import Run
from segrepro.errors import InputError


def trunk_identity(run: Run, seed: int, identify: Callable[[Path], str]) -> dict[str, Any]:
    """The model's identity, less whatever belongs to the layers that train."""
    model = run.model
    if model.features is None or run.start_from or run.parts:
        reason = "starts from another run's weights" if model.features else "declares no [features]"
        raise InputError(
            f'"{run.name}" {reason}, so it has no trunk to cache. Use --set cache_features=false.'
        )
    deciding = {*model.features.parameters, "code_path", "factory"}
    parameters = {name: value for name, value in model.parameters.items() if name in deciding}
    identity = model_identity(model.model_copy(update={"parameters": parameters}), identify)
    identity["adapter"] = f"{model.adapter.partition(':')[0]}:{model.features.name}"
    # A narrow trunk has no pretrained weights, so each seed draws its own.
    if str(parameters.get("trunk")).startswith("narrow-") or parameters.get("width", 1) != 1:
        identity["seed"] = seed
    return identity


def evaluation_view(run: Run) -> FeatureView | None:
    """The one view of each whole image that testing needs. None if it needs several, or only some images."""
    options, parameters = run.evaluation, run.model.parameters
    if options.max_images or options.test_flip or options.window or options.test_scales != (1,):
        return None
    if "shorter_side" in parameters:  # a proposer scales images itself
        return FeatureView(shorter_side=parameters["shorter_side"], longer_side=parameters.get("longer_side"))
    return FeatureView(resize=options.warp)
