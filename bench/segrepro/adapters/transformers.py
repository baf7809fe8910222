"""Hugging Face's SegFormer and Mask2Former, from the Hub or a folder. Neither source can bring code."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.adapters.support.libraries import first_line, require
from segrepro.adapters.support.parameters import checked
from segrepro.adapters.support.wrapped import Fitted, Wrapped
from segrepro.errors import InputError
from segrepro.files import read_text

CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"
ADAPTERS = {"segformer": f"{__name__}:SegFormer", "mask2former": f"{__name__}:Mask2Former"}
"""By a config's `model_type`."""

_PREPROCESSING = {"do_resize", "size", "max_size", "size_divisor", "resample"}
_PREPROCESSING |= {"do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"}
_NOT_ARCHITECTURE = {"id2label", "label2id", "dtype", "architectures", "transformers_version", "return_dict"}
_COARSEST_STRIDE = 32


class _Transformer(Fitted):
    """`hub` or `path` gives the weights, and also the architecture and preprocessing unless `config` does.

    new_head: the source's head may be absent or for other classes, and the model is to be trained.
    preprocessor: settings of the library's image processor, over the source's.
    """

    model_type: ClassVar[str]
    network_class: ClassVar[str]
    processor_class: ClassVar[str]
    trunk_name: ClassVar[str]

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
            config = _settings(library, source, CONFIG, download=pretrained)
            if not (preprocessor and path) or (Path(path) / PREPROCESSOR).is_file():
                processing = _settings(library, source, PREPROCESSOR, download=pretrained)
        if new_head or not (processing or preprocessor):
            processing["do_resize"] = False  # the recipe sets the scale that it will be trained at
        processing = {key: value for key, value in processing.items() if key in _PREPROCESSING}
        processing |= {key: value for key, value in (preprocessor or {}).items() if key in _PREPROCESSING}
        if (found := config.get("model_type", self.model_type)) != self.model_type:
            fix = f'Use adapter = "{ADAPTERS[found]}".' if found in ADAPTERS else "Wrap it in a factory."
            raise InputError(f"{source or 'config'} is a {found} model, not a {self.model_type}. {fix}")
        with _explained(source or "config"):
            architecture = _architecture(library, config | {"model_type": self.model_type})
            settings = library.AutoConfig.for_model(
                **json.loads(json.dumps(architecture)), num_labels=classes
            )
            processor = getattr(library, self.processor_class)(**processing)
            if pretrained and source:
                network = self._load(library, source, settings, new_head)
            else:
                network = getattr(library, self.network_class)(settings)
        mean, std = _statistics(processor)
        super().__init__(network.train(), classes, mean=mean, std=std, min_side=_COARSEST_STRIDE)
        self._processor = processor
        self.resolved = {"hub": "", "path": "", "config": architecture, "preprocessor": processing}
        if pretrained and source and not new_head:
            self.class_names = _class_names(config)

    def trunks(self) -> list[nn.Module]:
        return [self.network.get_submodule(self.trunk_name)]

    def resized(self, images: Tensor) -> Tensor:
        if not self._processor.do_resize:
            return images
        options = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_first"}
        return self._processor(list(images), return_tensors="pt", **options).pixel_values.to(images.device)

    def _load(self, library: Any, source: str, settings: Any, new_head: bool) -> nn.Module:
        verbosity = library.logging.get_verbosity()
        library.logging.set_verbosity_error()  # what it would warn of is either intended or refused below
        try:
            network, loading = getattr(library, self.network_class).from_pretrained(
                source,
                config=settings,
                dtype=torch.float32,
                trust_remote_code=False,
                weights_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        finally:
            library.logging.set_verbosity(verbosity)
        unloaded = sorted([*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])])
        for name in [*unloaded, *sorted(loading["unexpected_keys"])]:
            if name.startswith(f"{self.trunk_name}."):
                raise InputError(
                    f"{source} does not fit this architecture, at {name}. "
                    "To take the source's own architecture, leave config out, or use --set 'config={}'."
                )
        if unloaded and not new_head:
            raise InputError(
                f"{source} has no trained {unloaded[0]} for {settings.num_labels} classes. Use the classes "
                'that it was trained on, or set new_head = true and recipe = "default", and train it.'
            )
        return network


class SegFormer(_Transformer, Wrapped):
    model_type, trunk_name = "segformer", "segformer"
    network_class, processor_class = "SegformerForSemanticSegmentation", "SegformerImageProcessor"

    def logits(self, pixels: Tensor) -> Tensor:
        return self.network(pixel_values=pixels).logits


class Mask2Former(_Transformer):
    """It learns by matching masks and not from logits, so it is only evaluated here."""

    model_type, trunk_name = "mask2former", "model.pixel_level_module.encoder"
    network_class, processor_class = "Mask2FormerForUniversalSegmentation", "Mask2FormerImageProcessor"

    _MASK_SIZE = (384, 384)
    """The library's post-processing works at this size, whatever the image's."""
    _SHARPNESS = 8
    """The votes lie near 0..1. A logarithm would move the library's boundaries. A factor does not, and
    leaves a softmax of them, as the CRF and test-time views take, about as sure as they are."""

    def logits(self, pixels: Tensor) -> Tensor:
        queries = self.network(pixel_values=pixels)
        masks = F.interpolate(queries.masks_queries_logits, self._MASK_SIZE, mode="bilinear").sigmoid()
        classes = queries.class_queries_logits.softmax(dim=-1)[..., :-1]
        return self._SHARPNESS * torch.einsum("nqc,nqhw->nchw", classes, masks)


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except (json.JSONDecodeError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object ({error}). Copy or save it again.") from error


def _settings(library: Any, source: str, file: str, download: bool) -> dict[str, Any]:
    if Path(source).is_dir() and not (Path(source) / file).is_file():
        raise InputError(f"There is no {file} in {source}. Save it there, or give `preprocessor`.")
    with _explained(source):
        return read_settings(Path(library.utils.cached_file(source, file, local_files_only=not download)))


def _architecture(library: Any, config: dict[str, Any]) -> dict[str, Any]:
    """Only the fields that the library's own class declares. Others can name code for it to fetch."""
    declared = library.AutoConfig.for_model(config["model_type"]).to_dict().keys() - _NOT_ARCHITECTURE
    return {
        key: _architecture(library, value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key in declared and not key.startswith("_") and not key.endswith("_implementation")
    }


def _statistics(processor: Any) -> tuple[list[float], list[float]]:
    """The processor's mean and std, for pixels from 0 to 1."""
    full_scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    both = (torch.tensor(values, dtype=torch.float64, device="cpu").expand(3) for values in (mean, std))
    mean, std = ((values / full_scale).tolist() for values in both)
    return mean, std


def _class_names(config: dict[str, Any]) -> tuple[str, ...]:
    """None for the library's placeholders, which say nothing about the classes."""
    names = dict(sorted((int(index), name) for index, name in config.get("id2label", {}).items()))
    return () if all(name == f"LABEL_{index}" for index, name in names.items()) else tuple(names.values())


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The library, the Hub's client and each file format have their own errors.
        raise InputError(
            f"transformers cannot load {source} ({first_line(error)}). "
            "Check the name or the files. A copy from another machine goes in the parameter `path`."
        ) from error
