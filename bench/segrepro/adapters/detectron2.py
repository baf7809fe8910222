"""Detectron2's semantic segmentors: Semantic FPN, DeepLabV3 and DeepLabV3+."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from segrepro.adapters.support.parameters import checked
from segrepro.adapters.support.wrapped import Wrapped
from segrepro.catalog.libraries import first_line, require
from segrepro.errors import InputError
from segrepro.files import read_text

_HEADS = ("SemSegFPNHead", "DeepLabV3Head", "DeepLabV3PlusHead")


class Detectron2(Wrapped):
    """Built from Detectron2's defaults, then the YAML file at `config_path`, then the table `config`."""

    upsamples_to_input = True
    network: Any

    @checked
    def __init__(
        self, classes: int, pretrained: bool, *, config_path: str = "", config: dict[str, Any] | None = None
    ) -> None:
        require(__name__)
        import yaml  # type: ignore[import-untyped]
        from detectron2.modeling import SemanticSegmentor

        where = config_path or "config"
        try:
            settings = _settings(config_path, config or {})
            _check(settings, where, pretrained)
            settings.MODEL.SEM_SEG_HEAD.NUM_CLASSES = classes
            network = SemanticSegmentor(settings)
        except InputError:
            raise
        except (yaml.YAMLError, KeyError, ValueError, TypeError, AssertionError, RecursionError) as error:
            raise InputError(
                f"Cannot build a model from {where} ({first_line(error)}). "
                "It must be plain YAML, with Detectron2's own keys and no Python tags."
            ) from error
        self._is_bgr = settings.INPUT.FORMAT == "BGR"
        mean, std = (
            [value / 255 for value in (values[::-1] if self._is_bgr else values)]
            for values in (settings.MODEL.PIXEL_MEAN, settings.MODEL.PIXEL_STD)
        )
        super().__init__(network, classes, mean=mean, std=std, size_multiple=_multiple(network, settings))
        self.stride = network.sem_seg_head.common_stride
        self._test_sides = settings.INPUT.MIN_SIZE_TEST, settings.INPUT.MAX_SIZE_TEST
        self.resolved = {"config_path": "", "config": yaml.safe_load(settings.dump())}

    def trunks(self) -> list[nn.Module]:
        return [getattr(self.network.backbone, "bottom_up", self.network.backbone)]

    def resized(self, images: Tensor) -> Tensor:
        from detectron2.data.transforms import ResizeShortestEdge, ResizeTransform

        if self.training or not self._test_sides[0]:
            return images
        own = images.shape[2:]
        height, width = ResizeShortestEdge.get_output_shape(*own, *self._test_sides)
        # Detectron2 resizes with Pillow, which rounds differently from torch.
        resize = ResizeTransform(*own, max(1, height), max(1, width)).apply_image
        arrays = np.stack([resize(image) for image in images.permute(0, 2, 3, 1).cpu().numpy()])
        return torch.from_numpy(arrays).to(images.device).permute(0, 3, 1, 2)

    def logits(self, pixels: Tensor) -> Tensor:
        head = self.network.sem_seg_head
        features = self.network.backbone(pixels.flip(1) if self._is_bgr else pixels)
        if not hasattr(head, "layers"):  # DeepLabV3
            return head.predictor(head.aspp(features[head.in_features[0]]))
        return head.layers(features)


def _settings(path: str, overrides: dict[str, Any]) -> Any:
    from detectron2.config import CfgNode, get_cfg
    from detectron2.projects.deeplab import add_deeplab_config

    class LocalFiles(CfgNode):
        @classmethod
        def _open_cfg(cls, filename: str) -> io.StringIO:
            """Detectron2 would also download a `_BASE_` that is an address."""
            return io.StringIO(read_text(Path(filename)))

    settings = get_cfg()
    add_deeplab_config(settings)
    if path:
        settings.merge_from_other_cfg(CfgNode(LocalFiles.load_yaml_with_base(path, allow_unsafe=False)))
    settings.merge_from_other_cfg(CfgNode(overrides))
    return settings


def _check(settings: Any, where: str, pretrained: bool) -> None:
    model = settings.MODEL
    if model.META_ARCHITECTURE != "SemanticSegmentor" or model.SEM_SEG_HEAD.NAME not in _HEADS:
        raise InputError(
            f"{where} describes a {model.META_ARCHITECTURE} with a {model.SEM_SEG_HEAD.NAME}. "
            f"Choose a SemanticSegmentor with one of: {', '.join(_HEADS)}."
        )
    if settings.INPUT.FORMAT not in ("RGB", "BGR"):
        raise InputError(f"{where}: INPUT.FORMAT is {settings.INPUT.FORMAT}. Choose RGB or BGR.")
    if pretrained and model.WEIGHTS:
        raise InputError(
            f"{where} starts from {model.WEIGHTS}, which is not loaded: Detectron2 would unpickle it. "
            'Name a .pth checkpoint as `weights`, or train from scratch with config.MODEL.WEIGHTS = "".'
        )


def _multiple(network: Any, settings: Any) -> int:
    """DeepLab pools over windows the size of its training crop, and takes only whole ones."""
    pools = settings.MODEL.SEM_SEG_HEAD.NAME.startswith("DeepLab") and settings.INPUT.CROP.ENABLED
    return math.lcm(network.backbone.size_divisibility or 1, *(settings.INPUT.CROP.SIZE if pools else ()))
