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


def held_out_score(model: Any, held_out: Split, recipe: Recipe, hardware: Hardware) -> float | None:
    """mIU over the classes that the images hold, or a Proposer's recall, in percent. None if undefined."""
    options = EvaluationOptions(
        warp=recipe.resize if recipe.regions == "image" else None,
        oracle=bool(getattr(model, "oracle", False)),
    )
    if isinstance(model, Proposer):
        with evaluating(model, hardware):
            found = evaluate_proposals(propose_split(model, held_out, hardware), held_out, options).arrays
        score = recall(found["proposals/found"], found["proposals/objects"])
    else:
        score = summarise(evaluate_split(model, held_out, options, hardware).counts["plain"], "truth").miou
    return None if math.isnan(score) else score
