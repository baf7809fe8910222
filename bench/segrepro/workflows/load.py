"""`load`: a trained model as a plain `nn.Module`."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.errors import InputError
from segrepro.protocols import Prediction, Segmenter
from segrepro.workflows.models import Model, ModelOrRun, resolve_model
from segrepro.workflows.request import Request


class Network(nn.Module):
    """From (N, 3, H, W) float RGB between 0 and 1 to (N, C, H, W) logits.

    With a `pixel_range`, it takes those bands, or one repeated as RGB, each scaled from its range to 0..1.
    """

    def __init__(self, adapter: Segmenter, class_names: tuple[str, ...]) -> None:
        super().__init__()
        self.adapter, self.class_names = adapter, class_names
        self.trained_on = getattr(adapter, "trained_on", None)
        self.pixel_range = getattr(adapter, "pixel_range", None)

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or not images.is_floating_point():
            raise InputError(
                f"The images are {images.dtype} of shape {tuple(images.shape)}. Give a batch of floats from "
                "0 to 1, as (N, channels, H, W)."
            )
        return self.logits(255 * images)

    def predict(self, images: Tensor) -> Prediction:
        """So that `evaluate` takes this as an adapter, which normalises its own input."""
        return self.adapter.predict(images)

    def logits(self, pixels: Tensor) -> Tensor:
        """For pixels from 0 to 255. On uint8, their argmax is the mask that `predict` writes."""
        scores = next(iter(self.predict(pixels).scores.values()))
        return F.interpolate(scores, pixels.shape[2:], mode="bilinear", align_corners=False)


def build_trained(model: Model) -> tuple[Any, tuple[str, ...]]:
    """A model's adapter with its weights, and its class names."""
    classes = model.known_classes()
    if not classes:
        raise InputError(f"{model.name} has no class list. Give it as class_names=[...].")
    return model.load(len(classes)), classes


def load(model: ModelOrRun, **options: Any) -> Network:
    """A run's network on the CPU, in evaluation mode. `options` are `store`, `profile` and `catalogs`."""
    found = resolve_model(Request.parse(**options), model, accepted=frozenset()).first_seed()
    adapter, classes = build_trained(found)
    if not isinstance(adapter, Segmenter):
        raise InputError(
            f"{found.name} gives no scores for pixels, so it is no network from images to logits."
        )
    return Network(adapter, classes).eval()
