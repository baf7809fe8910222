"""Hugging Face's models for semantic and universal segmentation, through the library's Auto classes."""

import copy
import math
import re
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.adapters.support import hub as checkpoints
from segrepro.adapters.support.hub import CONFIG, explained, read_settings
from segrepro.adapters.support.parameters import checked
from segrepro.adapters.support.resize import warp
from segrepro.adapters.support.wrapped import Fitted, Wrapped
from segrepro.catalog.libraries import require
from segrepro.errors import InputError, unknown_name

__all__ = ["CONFIG", "Mask2Former", "SegFormer", "Semantic", "Universal", "adapter_for", "read_settings"]

ADAPTERS = {"segformer": f"{__name__}:SegFormer", "mask2former": f"{__name__}:Mask2Former"}
"""The model types that have an adapter of their own name, which users' weights and keys hold."""

_COARSEST_STRIDE = 32
_ONE_SIZE = {"beit", "data2vec-vision", "dpt"}
"""The model types whose position embeddings or heads assume the config's `image_size`."""
_TRUNK = re.compile(r"(^|\.)(backbone|pixel_level_module\.encoder)$")
_SPARE = re.compile(r"relative_position_index|attn_mask|position_ids|num_batches_tracked|mask_token|pooler")
"""What older checkpoints and classifiers keep in a trunk, and a segmenter computes or does without."""


class _Transformer(Fitted):
    """`hub` or `path` gives the weights, and also the architecture and preprocessing unless `config` does.

    new_head: the source's head may be absent or for other classes, and the model is to be trained.
    preprocessor: settings of the library's image processor, over the source's.
    """

    auto_class: ClassVar[str]
    mapping: ClassVar[str]
    """The library's table of the model types that `auto_class` builds."""
    default_type: ClassVar[str] = ""
    """For a `config` that names no `model_type`."""
    network: Any

    @checked
    def __init__(
        self,
        classes: int,
        pretrained: bool,
        *,
        hub: str = "",
        path: str = "",
        new_head: bool = False,
        config: dict[str, Any] | None = None,
        preprocessor: dict[str, Any] | None = None,
    ) -> None:
        library, source = require(__name__), path or hub
        if path and not (Path(path) / CONFIG).is_file():
            raise InputError(f"There is no {CONFIG} in {path}. Give the folder that save_pretrained() wrote.")
        if not (source or config):
            raise InputError(f"{type(self).__name__} needs one of the parameters hub, path and config.")
        processing: dict[str, Any] = {}
        if not config:
            config = checkpoints.source_settings(library, source, CONFIG, pretrained)
            processing = checkpoints.source_preprocessing(library, source, pretrained, not preprocessor)
        if new_head or not (processing or preprocessor):
            processing["do_resize"] = False  # the recipe sets the scale that it will be trained at
        processing = checkpoints.whole_image_settings(processing | (preprocessor or {}))
        model_type = config.get("model_type", self.default_type)
        if model_type not in self.model_types(library):
            fitting = adapter_for(model_type, source or "config")
            raise InputError(f'{source or "config"} is a {model_type} model. Use adapter = "{fitting}".')
        if model_type == "oneformer" and "task_inputs" not in processing:
            processing["task_inputs"] = checkpoints.task_tokens(library, source, pretrained)
        with explained(source or "config"):
            architecture = checkpoints.architecture_of(library, config | {"model_type": model_type})
            settings = library.AutoConfig.for_model(**copy.deepcopy(architecture), num_labels=classes)
            processor = checkpoints.image_processor(library, model_type, processing)
            kind = getattr(library, self.auto_class)
            unfilled: list[str] = []
            unplaced: list[str] = []
            if pretrained and source:
                network, unfilled, unplaced = checkpoints.from_pretrained(
                    library, kind, source, config=settings
                )
            else:
                network = kind.from_config(settings, trust_remote_code=False, dtype=torch.float32)
        mean, std = checkpoints.statistics_of(processor)
        super().__init__(network, classes, mean=mean, std=std, min_side=_COARSEST_STRIDE)
        self._processor = processor
        self.resolved = {"hub": "", "path": "", "config": architecture, "preprocessor": processing}
        if model_type in _ONE_SIZE:
            side = getattr(getattr(settings, "backbone_config", None) or settings, "image_size", None)
            side = settings.image_size or side
            self.input_size = (side, side) if isinstance(side, int) else side and tuple(side)
        elif model_type.startswith("eomt"):
            self.min_side = settings.image_size
        self._require_trained(source, unfilled, unplaced, new_head)
        network.train().register_load_state_dict_pre_hook(self._rename_older_weights)
        if pretrained and source and not new_head:
            self.class_names = checkpoints.class_names_of(config)

    @classmethod
    def model_types(cls, library: Any) -> list[str]:
        # VidEoMT takes clips.
        return [name for name in getattr(library.models.auto.modeling_auto, cls.mapping) if name != "videomt"]

    def trunks(self) -> list[nn.Module]:
        return [self.network.get_submodule(self._trunk_name)] if self._trunk_name else []

    def resized(self, images: Tensor) -> Tensor:
        processor = self._processor
        if processor.do_resize and not (self._warps_to and torch.compiler.is_exporting()):
            options = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_first"}
            return processor(list(images), return_tensors="pt", **options).pixel_values.to(images.device)
        images = images.flip(1) if getattr(processor, "do_flip_channel_order", False) else images
        # The processor's own code would tie an exported graph to one size.
        return warp(images, self._warps_to) if self._warps_to else super().resized(images)

    @property
    def _warps_to(self) -> tuple[int, int] | None:
        """The size to which the processor resizes every image bilinearly, if it does."""
        processor, size = self._processor, dict(self._processor.size)
        plain = processor.do_resize and processor.resample == Image.Resampling.BILINEAR and size.get("height")
        if not plain or getattr(processor, "keep_aspect_ratio", False):
            return None
        step = getattr(processor, "size_divisor", None) or 1
        return math.ceil(size["height"] / step) * step, math.ceil(size["width"] / step) * step

    @property
    def _trunk_name(self) -> str:
        names = [name for name, _ in self.network.named_modules()]
        base = [self.network.base_model_prefix] if isinstance(self, Wrapped) else []
        return next((name for name in (*base, *filter(_TRUNK.search, names)) if name in names), "")

    def _require_trained(self, source: str, unfilled: list[str], unplaced: list[str], new_head: bool) -> None:
        trunk = f"{self._trunk_name}."
        misfits = [name for name in unplaced if name.startswith(trunk) and not _SPARE.search(name)]
        if misfit := next(iter(misfits), "") or self._first_used(
            [n for n in unfilled if n.startswith(trunk)]
        ):
            raise InputError(
                f"{source} does not fit this architecture, at {misfit}. "
                "To take the source's own architecture, leave config out, or use --set 'config={}'."
            )
        if not new_head and (name := self._first_used([n for n in unfilled if not n.startswith(trunk)])):
            fix = ', or set new_head = true and recipe = "default", and train it' * isinstance(self, Wrapped)
            raise InputError(
                f"{source} has no trained {name} for {self.classes} classes. "
                f"Use the classes that it was trained on{fix}."
            )

    @torch.no_grad()
    def _first_used(self, names: list[str]) -> str | None:
        """The first of these tensors that reaches the scores. Checkpoints may lack those that do not."""
        state = self.network.state_dict()
        names = [name for name in names if state[name].is_floating_point()]
        if not names:
            return None
        image = torch.arange(3 * 64 * 64, device=self.pixel_mean.device).view(1, 3, 64, 64).to(torch.uint8)
        training = self.network.training

        def scores_without(spoilt: list[str]) -> Tensor:
            originals = {name: state[name].clone() for name in spoilt}
            for name in spoilt:
                state[name].fill_(torch.nan)
            self.network.eval()
            scores = self.scores(image)
            self.network.train(training)
            for name, original in originals.items():
                state[name].copy_(original)
            return scores

        intact = scores_without([])
        if torch.equal(intact, scores_without(names)):
            return None
        return next(name for name in names if not torch.equal(intact, scores_without([name])))

    def _rename_older_weights(self, network: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """The library renames parameters between releases, and only from_pretrained knows the old names."""
        given = {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}
        if given.keys() == network.state_dict().keys():
            return
        with explained("these weights"), torch.random.fork_rng(devices=[]):
            renamed, unfilled, unplaced = checkpoints.from_pretrained(
                require(__name__), type(network), None, config=network.config, state_dict=given
            )
        if all(map(_SPARE.search, unplaced)) and not self._first_used(unfilled):
            for name in given:
                del state[prefix + name]
            state.update(renamed.state_dict(prefix=prefix))


class Semantic(_Transformer, Wrapped):
    """A model that gives logits: SegFormer, UPerNet, BEiT, DPT, MobileViT and the like."""

    auto_class = "AutoModelForSemanticSegmentation"
    mapping = "MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES"

    def logits(self, pixels: Tensor) -> Tensor:
        return self.network(pixel_values=pixels).logits


class Universal(_Transformer):
    """A model whose queries each give a class and a mask: Mask2Former, MaskFormer, OneFormer, EoMT, DETR.

    It learns by matching masks and not from logits, so it is only evaluated here.
    """

    auto_class = "AutoModelForUniversalSegmentation"
    mapping = "MODEL_FOR_UNIVERSAL_SEGMENTATION_MAPPING_NAMES"

    _MASK2FORMER_SIZE = (384, 384)
    """The library's post-processing works at this size, whatever the image's."""
    _SHARPNESS = 8
    """The votes lie near 0..1. A logarithm would move the library's boundaries. A factor does not, and
    leaves a softmax of them, as the CRF and test-time views take, about as sure as they are."""

    def logits(self, pixels: Tensor) -> Tensor:
        model_type = self.network.config.model_type
        if model_type.startswith("eomt"):
            return self._votes_by_window(pixels)
        return self._votes(pixels, self._MASK2FORMER_SIZE if model_type == "mask2former" else None)

    def _votes(self, pixels: Tensor, size: tuple[int, int] | None) -> Tensor:
        inputs = {"pixel_values": pixels}
        if tokens := getattr(self._processor, "task_inputs", None):
            inputs["task_inputs"] = torch.tensor(tokens, device=pixels.device).expand(len(pixels), -1)
        queries = self.network(**inputs)
        is_detr = "pred_masks" in queries
        masks = queries.pred_masks if is_detr else queries.masks_queries_logits
        masks = F.interpolate(masks, size, mode="bilinear") if size else masks
        classes = (queries.logits if is_detr else queries.class_queries_logits).softmax(dim=-1)[..., :-1]
        return self._SHARPNESS * torch.einsum("nqc,nqhw->nchw", classes, masks.sigmoid())

    def _votes_by_window(self, pixels: Tensor) -> Tensor:
        """EoMT takes squares of one size. As in the library, they overlap evenly and are averaged."""
        side, size = self.network.config.image_size, pixels.shape[2:]
        total, count = pixels.new_zeros(len(pixels), self.classes, *size), pixels.new_zeros(size)
        for top, left in product(*(_window_starts(length, side) for length in size)):
            window = ..., slice(top, top + side), slice(left, left + side)
            total[window] += self._votes(pixels[window], (side, side))
            count[window] += 1
        return total / count


class SegFormer(Semantic):
    default_type = "segformer"


class Mask2Former(Universal):
    default_type = "mask2former"


def adapter_for(model_type: str, where: str) -> str:
    """The import path of the adapter for a config's `model_type`."""
    if model_type in ADAPTERS:
        return ADAPTERS[model_type]
    library = require(__name__)
    kinds = {name: kind for kind in (Semantic, Universal) for name in kind.model_types(library)}
    if model_type not in kinds:
        error = unknown_name("segmentation model_type", str(model_type), kinds, where)
        raise InputError(f"{error} Any other model goes through a factory, as docs/add-a-model.md shows.")
    return f"{__name__}:{kinds[model_type].__name__}"


def source_classes(parameters: dict[str, Any]) -> tuple[str, ...]:
    """The classes that a definition's folder or Hub name was trained on, placeholders included."""
    source = parameters.get("path") or parameters.get("hub")
    if not source or parameters.get("new_head"):
        return ()
    config = checkpoints.source_settings(require(__name__), source, CONFIG, download=True)
    return tuple(name for _, name in sorted((int(n), name) for n, name in config.get("id2label", {}).items()))


def _window_starts(length: int, side: int) -> list[int]:
    steps = math.ceil(length / side) - 1
    return [index * (length - side) // max(steps, 1) for index in range(steps + 1)]
