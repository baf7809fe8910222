"""A residual trunk small enough to train from scratch in seconds."""

from torch import Tensor, nn

CHANNELS = (16, 24, 32, 48, 64)


def narrow_resnet_stages(*, dilated: bool) -> list[nn.Module]:
    """A stem and four blocks, each of which halves the map. `dilated` keeps the last two at stride 8."""
    steps = [(2, 1), (2, 1), *([(1, 2), (1, 4)] if dilated else [(2, 1), (2, 1)])]
    stem = nn.Sequential(*_normalised(3, CHANNELS[0], 3, stride=2), nn.ReLU(inplace=True))
    return [stem, *(_Block(CHANNELS[i], CHANNELS[i + 1], *step) for i, step in enumerate(steps))]


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *_normalised(inputs, outputs, 3, stride, dilation),
            nn.ReLU(inplace=True),
            *_normalised(outputs, outputs, 3, 1, dilation),
        )
        # A block that starts close to its shortcut learns far more in a hundred steps.
        nn.init.constant_(self.residual.get_parameter("4.weight"), 0.1)
        self.shortcut = nn.Sequential(*_normalised(inputs, outputs, 1, stride))

    def forward(self, features: Tensor) -> Tensor:
        return (self.residual(features) + self.shortcut(features)).relu_()


def _normalised(inputs: int, outputs: int, kernel: int, stride: int, dilation: int = 1) -> list[nn.Module]:
    padding = dilation * (kernel // 2)
    return [
        nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False),
        nn.BatchNorm2d(outputs),
    ]
