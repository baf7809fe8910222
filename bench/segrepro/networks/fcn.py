"""FCN-32s, FCN-16s and FCN-8s (Long et al.)."""

from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.networks.grids import fuse, pad_small, span_image
from segrepro.networks.layers import Scorer
from segrepro.networks.vgg import VGG16, FullyConnected, halve

_SPARE_PADDING = 3
"""With fc6's margin of 96 and conv1_1's own 1, this makes the 100 pixels of the released networks."""


class FCN(nn.Module):
    """`stride` is 32, 16 or 8. A finer network has every weight of a coarser one, under the same name.

    An unpadded fc6 shrinks the map, so the image is then padded by 100 pixels, as released.
    """

    def __init__(self, trunk: VGG16, fully_connected: FullyConnected, classes: int, stride: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.fully_connected = fully_connected
        self.stride = stride
        inputs = {8: trunk.channels[2], 16: trunk.channels[3], 32: fully_connected.channels}
        self.scorers = nn.ModuleDict({str(s): Scorer(inputs[s], classes) for s in inputs if s >= stride})

    def forward(self, images: Tensor) -> Tensor:
        margin = 32 * self.fully_connected.lost_cells
        padding = margin + _SPARE_PADDING if margin else 0
        features = F.pad(pad_small(images), (padding,) * 4)
        skips = {}
        for depth, stage in enumerate(self.trunk.stages, start=1):
            features = halve(stage(features))
            if self.stride <= 2**depth < 32:
                skips[2**depth] = features
        coarse = self.scorers["32"](self.fully_connected(features))
        finer = [self.scorers[str(s)](_under(coarse, skip, s, margin)) for s, skip in skips.items()]
        return span_image(fuse([*finer, coarse]), images.shape[-2:], self.stride, origin=margin - padding)


def _under(coarse: Tensor, skip: Tensor, stride: int, margin: int) -> Tensor:
    """The cells of `skip` that cover the same pixels as the map at stride 32."""
    first = margin // stride
    height, width = (cells * 32 // stride for cells in coarse.shape[-2:])
    return skip[..., first : first + height, first : first + width]
