"""`load`: a trained model as a plain `nn.Module`."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.errors import InputError
from segrepro.protocols import Segmenter
from segrepro.workflows.models import ModelOrRun, resolve_model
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
        scores = next(iter(self.adapter.predict(255 * images).scores.values()))
        return F.interpolate(scores, images.shape[2:], mode="bilinear", align_corners=False)


def load(model: ModelOrRun, **options: Any) -> Network:
    """A run's network on the CPU, in evaluation mode. `options` are `store`, `profile` and `catalogs`."""
    found = resolve_model(Request.parse(**options), model, accepted=frozenset()).first_seed()
    if not (classes := found.known_classes()):
        raise InputError(f"{found.name} has no class list. Give it as class_names=[...].")
    adapter = found.load(len(classes))
    if not isinstance(adapter, Segmenter):
        raise InputError(
            f"{found.name} gives no scores for pixels, so it is no network from images to logits."
        )
    return Network(adapter, classes).eval()
