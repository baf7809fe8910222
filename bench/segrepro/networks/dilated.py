"""VGG-16 held at stride 8 by dilation: DilatedNet (Yu and Koltun) and DeepLab-LargeFOV (Chen et al.)."""

from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.networks.grids import pad_small, span_image
from segrepro.networks.layers import Scorer
from segrepro.networks.vgg import VGG16, FullyConnected, halve

STRIDE = 8


class DilatedNet(nn.Module):
    """The form released with ADE20K: no pool4 or pool5, and no context module."""

    origin = 0.0

    def __init__(self, trunk: VGG16, fully_connected: FullyConnected, classes: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.fully_connected = fully_connected
        self.scorer = Scorer(fully_connected.channels, classes)

    def pool(self, features: Tensor, stage: int) -> Tensor:
        return halve(features) if stage <= 3 else features

    def forward(self, images: Tensor) -> Tensor:
        features = pad_small(images)
        for number, stage in enumerate(self.trunk.stages, start=1):
            features = self.pool(stage(features), number)
        return span_image(self.scorer(self.fully_connected(features)), images.shape[-2:], STRIDE, self.origin)


class LargeFOV(DilatedNet):
    origin = -3.5
    """Padded 3×3 pooling centres cell j on pixel 8j."""

    def pool(self, features: Tensor, stage: int) -> Tensor:
        features = F.max_pool2d(features, 3, stride=2 if stage <= 3 else 1, padding=1, ceil_mode=True)
        return F.avg_pool2d(features, 3, stride=1, padding=1) if stage == 5 else features
