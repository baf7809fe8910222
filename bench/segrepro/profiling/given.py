"""Profiles a caller's own object: an adapter, or a plain network."""

import math
from typing import Any

import torch
from torch import nn

from segrepro.adapters.module import Module
from segrepro.adapters.support.user_module import as_adapter, borrowed, is_plain_module
from segrepro.catalog.definitions import Recipe
from segrepro.catalog.settings import Settings
from segrepro.evaluation.predictor import evaluating
from segrepro.hardware import Hardware
from segrepro.profiling.conditions import DEFAULT_CLASSES, Conditions
from segrepro.profiling.measure import Subject, profile_model
from segrepro.profiling.rows import Row
from segrepro.profiling.size import size_of
from segrepro.protocols import CHANNELS, Modality, Segmenter
from segrepro.readers.dataset import Dataset


def profile_given(
    model: Any,
    classes: int | None,
    modality: Modality,
    settings: Settings,
    recipe: Recipe,
    dataset: Dataset | None,
    conditions: Conditions | None,
) -> list[Row]:
    """`settings` fit a plain network to its images. Without conditions, only its size."""
    name = type(model).__name__
    if conditions is None:
        return [Row(model=name, classes=classes, **dict(size_of(model) or ()))]
    settings = Settings.parse({"probabilities": False} if is_plain_module(model) else {}) | settings
    model = as_adapter(model, classes or DEFAULT_CLASSES, settings, frozenset())
    with borrowed(model):
        # Training steps run on copies: even at a rate of 0, a gradient of NaN would ruin the weights.
        for parameter in model.parameters() if isinstance(model, nn.Module) else ():
            parameter.data = parameter.data.clone()
        classes = classes or _classes_scored(model, modality, conditions)
        if isinstance(model, Module):
            model.classes = classes
        return profile_model(Subject(model, name, classes, modality, recipe), conditions, dataset)


def _classes_scored(model: Any, modality: Modality, conditions: Conditions) -> int:
    """The number of classes that one small forward pass scores."""
    if not isinstance(model, Segmenter) or getattr(model, "oracle", False):
        return getattr(model, "classes", DEFAULT_CLASSES)
    hardware, size = Hardware.choose(conditions.device), min(conditions.size, key=math.prod)
    if isinstance(model, Module):
        height, width = (
            math.ceil(max(side, model.min_side) / model.size_multiple) * model.size_multiple
            for side in model.input_size or size
        )
        size = height, width
    images = torch.zeros((1, CHANNELS[modality], *size), dtype=torch.uint8, device=hardware.device)
    with evaluating(model, hardware):
        if isinstance(model, Module):
            # A single channel stands for two classes.
            return max(2, model.logits(model.normalise(images)).shape[1])
        return next(iter(model.predict(images).scores.values())).shape[1]
