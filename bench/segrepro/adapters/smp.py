"""The models of segmentation_models.pytorch."""

import inspect
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from segrepro.adapters.base import IMAGENET_MEAN, IMAGENET_STD
from segrepro.adapters.support.parameters import checked
from segrepro.adapters.support.weights import load_trunk, read_tensors
from segrepro.adapters.support.wrapped import Deviations, Means, Wrapped
from segrepro.catalog.libraries import first_line, require
from segrepro.errors import InputError, unknown_name
from segrepro.networks.pretrained import timm_features, timm_names

_TIMM = "tu-"
_TIMM_SIZE_OPTIONS = ("img_size", "dynamic_img_size", "strict_img_size")
_PAN_HALVINGS = 8
"""PAN's attention pools its deepest features three more times."""


class SMP(Wrapped):
    """smp upsamples with aligned corners, which the evaluator does not, so scores come at full size.

    imagenet: start the encoder from ImageNet's weights, or from those at `trunk_path`.
    decoder_width: scales the decoder's default channel counts.
    arguments: further keywords of the architecture's class.
    """

    network: Any

    @checked
    def __init__(
        self,
        classes: int,
        pretrained: bool,
        *,
        architecture: str = "unet",
        encoder: str = "resnet34",
        imagenet: bool = True,
        trunk_path: str = "",
        decoder_width: PositiveFloat = 1.0,
        arguments: dict[str, Any] | None = None,
        mean: Means | None = None,
        std: Deviations | None = None,
        input_size: tuple[PositiveInt, PositiveInt] | None = None,
    ) -> None:
        smp = require(__name__)
        kind = _architecture(smp, architecture)
        _check_encoder(smp, encoder)
        if trunk_path and not imagenet:
            raise InputError(f"trunk_path is {trunk_path}, but imagenet is false. Add --set imagenet=true.")
        keywords = {"classes": classes} | _decoder_channels(kind, decoder_width) | (arguments or {})
        if keywords.get("activation"):
            raise InputError(
                "Leave activation out of `arguments`: it has no weights, and segrepro takes logits."
            )
        if kind is smp.DPT and not encoder.startswith(_TIMM):
            raise InputError("DPT takes a timm transformer, such as encoder=tu-vit_small_patch16_224.")
        try:
            network = kind(encoder_name=encoder, encoder_weights=None, **keywords)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"smp cannot build {kind.__name__} on {encoder} ({first_line(error)}). "
                "Choose another encoder, or correct `arguments`."
            ) from error
        statistics = getattr(getattr(network.encoder, "model", None), "pretrained_cfg", {})
        input_size = input_size or _fixed_size(statistics, keywords)
        if pretrained and imagenet:
            timm_options = {name: keywords[name] for name in _TIMM_SIZE_OPTIONS if name in keywords}
            timm_options |= {"features_only": False} if kind is smp.DPT else {}
            statistics = _load_imagenet(smp, network.encoder, encoder, trunk_path, timm_options) or statistics
        stride = network.encoder.output_stride
        if kind is smp.DPT:  # Its decoder halves the grid of patches once more.
            stride = max(network.encoder.output_strides) * (1 if input_size else 2)
        divisible = network.requires_divisible_input_shape or (
            encoder.startswith(_TIMM) and not input_size and not _takes_odd_sizes(network)
        )
        super().__init__(
            network,
            classes,
            mean=mean or statistics.get("mean", IMAGENET_MEAN),
            std=std or statistics.get("std", IMAGENET_STD),
            input_size=input_size,
            size_multiple=stride if divisible else 1,
            min_side=stride * (_PAN_HALVINGS if kind is smp.PAN else 1),
            probabilities=False,
        )

    def trunks(self) -> list[nn.Module]:
        return [self.network.encoder]

    def logits(self, pixels: Tensor) -> Tensor:
        returned = self.network(pixels)
        return returned[0] if isinstance(returned, tuple) else returned


def _architecture(smp: Any, name: str) -> Any:
    spelled = name.lower().replace("+", "plus").replace("-", "").replace("_", "")
    if spelled not in smp.MODEL_ARCHITECTURES_MAPPING:
        raise unknown_name("architecture", name, smp.MODEL_ARCHITECTURES_MAPPING)
    return smp.MODEL_ARCHITECTURES_MAPPING[spelled]


def _check_encoder(smp: Any, name: str) -> None:
    """timm would also take an address, and fetch whatever it points to."""
    known = [*smp.encoders.get_encoder_names(), *(_TIMM + model for model in timm_names())]
    if name not in known:
        near = unknown_name("encoder", name, known)
        if "Did you mean" in str(near):
            raise near
        raise InputError(
            f'unknown encoder "{name}". Choose one of smp\'s, or "tu-" and a timm model\'s name.'
        )


def _decoder_channels(kind: type, width: float) -> dict[str, Any]:
    def scaled(channels: int, multiple: int) -> int:
        return max(1, round(channels * width / multiple)) * multiple

    narrowed: dict[str, Any] = {}
    for name, parameter in inspect.signature(kind.__init__).parameters.items():  # type: ignore[misc]
        if width != 1 and name.endswith("_channels") and name != "in_channels":
            own = parameter.default
            # A decoder with a single count may normalise it in 32 groups, of two channels at least.
            narrowed[name] = scaled(own, 64) if isinstance(own, int) else [scaled(each, 8) for each in own]
    return narrowed


def _fixed_size(timm_config: dict[str, Any], keywords: dict[str, Any]) -> tuple[int, int] | None:
    """The one size that a timm transformer takes, unless `arguments` has freed it."""
    freed = keywords.get("dynamic_img_size") or not keywords.get("strict_img_size", True)
    if freed or not timm_config.get("fixed_input_size"):
        return None
    size = keywords.get("img_size") or timm_config["input_size"][1:]
    return (size, size) if isinstance(size, int) else tuple(size)


@torch.no_grad()
def _takes_odd_sizes(network: Any) -> bool:
    """smp's U-Net takes any size, but an encoder that sums maps of several scales, as HRNet does, may not."""
    weight = next(network.parameters())
    try:
        network.eval()(weight.new_zeros(1, network.encoder.out_channels[0], 37, 53))
    except (RuntimeError, AssertionError):
        return False
    finally:
        network.train()
    return True


def _load_imagenet(
    smp: Any, encoder: Any, name: str, path: str, timm_options: dict[str, Any]
) -> dict[str, Any]:
    """Returns the input's mean and std, if a download brought them."""
    if name.startswith(_TIMM):
        source = timm_features(name.removeprefix(_TIMM), pretrained=True, path=path, **timm_options)
        load_trunk(encoder.model, source.state_dict(), path or name)
    elif path:
        load_trunk(encoder, read_tensors(Path(path)), path)
    else:
        try:
            source = smp.encoders.get_encoder(name, weights="imagenet")
            statistics = smp.encoders.get_preprocessing_params(name)
        except Exception as error:  # Each release of the Hub's client raises its own HTTP library's errors.
            raise InputError(
                f"Cannot download smp's ImageNet weights of {name} ({first_line(error)}). Pass them with "
                "--set trunk_path=FILE, or choose a timm encoder such as tu-resnet18.a1_in1k."
            ) from error
        load_trunk(encoder, source.state_dict(), name)
        return statistics
    return {}
