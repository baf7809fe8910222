"""Two controls for a proposal network: boxes that ignore the image, and the true boxes."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from segrepro.adapters.support.parameters import checked
from segrepro.errors import InputError
from segrepro.hardware import upload
from segrepro.metrics.recall import MIN_IOU
from segrepro.protocols import Batch


class FixedBoxes(nn.Module):
    """The same boxes for every image, in shares of its sides, fitted to the training objects.

    Each object pulls the box that overlaps it best, as in k-means. Boxes that found more objects come first.
    """

    finds: Tensor

    @checked
    def __init__(
        self, classes: int, pretrained: bool, *, count: Annotated[int, Field(ge=1, le=2000)] = 20
    ) -> None:
        super().__init__()
        sides = 0.15 + 0.8 * torch.rand(count, 2)
        centres = sides / 2 + (1 - sides) * torch.rand(count, 2)
        self.shapes = nn.Parameter(torch.cat([centres, sides.log()], dim=1))
        self.register_buffer("finds", torch.zeros(count))

    def propose(self, images: Tensor) -> list[Tensor]:
        order = self.finds.argsort(descending=True, stable=True)
        return [self._boxes(images)[order].detach()] * len(images)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        from torchvision.ops import box_iou  # its import takes seconds, which every command would pay

        assert batch.boxes is not None
        overlaps, nearest = box_iou(self._boxes(batch.images), torch.cat(batch.boxes)).max(dim=0)
        self.finds.index_add_(0, nearest, (overlaps >= MIN_IOU).float())
        return {"overlap": (1 - overlaps).sum() / max(1, len(overlaps))}

    def _boxes(self, images: Tensor) -> Tensor:
        centres, halves = self.shapes[:, :2], self.shapes[:, 2:].exp() / 2
        shares = torch.cat([centres - halves, centres + halves], dim=1).clamp(0, 1)
        return shares * upload(torch.tensor(images.shape[:-3:-1] * 2, dtype=shares.dtype), shares.device)


class TrueBoxes(nn.Module):
    """The ceiling: `propose_split` gives it each image's own objects, largest first."""

    def __init__(self, classes: int, pretrained: bool) -> None:
        super().__init__()

    def propose(self, images: Tensor) -> list[Tensor]:
        raise InputError(
            "The true boxes come from labels, so this model runs only in a study, on a labelled split."
        )
