"""The score that a training curve follows."""

import math
from typing import Any

from segrepro.catalog.definitions import EvaluationOptions, Recipe
from segrepro.evaluation.evaluator import evaluate_split
from segrepro.evaluation.predictor import evaluating
from segrepro.evaluation.proposals import evaluate_proposals, propose_split
from segrepro.hardware import Hardware
from segrepro.metrics.recall import recall
from segrepro.metrics.scores import summarise
from segrepro.protocols import Proposer
from segrepro.readers.dataset import Split
from segrepro.store.features import FeatureCache


def held_out_score(
    model: Any, held_out: Split, recipe: Recipe, hardware: Hardware, features: FeatureCache | None = None
) -> float | None:
    """mIU over the classes that the images hold, or a Proposer's recall, in percent. None if undefined."""
    options = EvaluationOptions(
        warp=recipe.resize if recipe.regions == "image" else None,
        oracle=bool(getattr(model, "oracle", False)),
    )
    sides = tuple(getattr(model, name, None) for name in ("shorter_side", "longer_side"))
    if sides != (recipe.shorter_side, recipe.longer_side) or (recipe.resize and isinstance(model, Proposer)):
        features = None  # the model is tested at another size than the cached one
    if isinstance(model, Proposer):
        with evaluating(model, hardware):
            found = evaluate_proposals(
                propose_split(model, held_out, hardware, features), held_out, options
            ).arrays
        score = recall(found["proposals/found"], found["proposals/objects"])
    else:
        evaluation = evaluate_split(model, held_out, options, hardware, features=features)
        score = summarise(evaluation.counts["plain"], "truth").miou
    return None if math.isnan(score) else score
