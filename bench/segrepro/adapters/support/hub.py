"""Reads a transformers checkpoint, from the Hub or a folder. Neither source can bring code."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from segrepro.catalog.libraries import first_line
from segrepro.errors import InputError
from segrepro.files import read_json

CONFIG, PREPROCESSOR, PROCESSOR = "config.json", "preprocessor_config.json", "processor_config.json"

_PREPROCESSING = {"do_resize", "size", "max_size", "size_divisor", "resample"}
_PREPROCESSING |= {"keep_aspect_ratio", "ensure_multiple_of", "do_flip_channel_order", "task_inputs"}
_PREPROCESSING |= {"do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"}
_NOT_ARCHITECTURE = {"id2label", "label2id", "dtype", "architectures", "transformers_version", "return_dict"}
_NAMED_BACKBONE = {"backbone", "use_timm_backbone", "backbone_kwargs"}
"""How transformers 4 described a backbone that has no config of its own."""
_TASK, _TASK_TOKENS = "the task is semantic", 77


def read_settings(path: Path) -> dict[str, Any]:
    if not isinstance(settings := read_json(path), dict):
        raise InputError(f"{path} is not a JSON object. Copy or save it again.")
    return settings


def source_settings(library: Any, source: str, file: str, download: bool) -> dict[str, Any]:
    with explained(source):
        return read_settings(Path(library.utils.cached_file(source, file, local_files_only=not download)))


def source_preprocessing(library: Any, source: str, download: bool, required: bool) -> dict[str, Any]:
    if Path(source).is_dir() and not (Path(source) / PREPROCESSOR).is_file():
        if (Path(source) / PROCESSOR).is_file():  # saved together with a tokenizer
            return read_settings(Path(source) / PROCESSOR).get("image_processor", {})
        if required:
            raise InputError(
                f"There is no {PREPROCESSOR} in {source}. Save it there, or give `preprocessor`."
            )
        return {}
    return source_settings(library, source, PREPROCESSOR, download)


def whole_image_settings(processing: dict[str, Any]) -> dict[str, Any]:
    """An image processor's resizing and normalisation. A centre crop would leave pixels unscored."""
    kept = {key: value for key, value in processing.items() if key in _PREPROCESSING}
    keeps_shape = isinstance(kept.get("size"), dict) and "shortest_edge" in kept["size"]
    if processing.get("do_center_crop") and processing.get("crop_size") and not keeps_shape:
        kept["size"] = processing["crop_size"]
    return kept


def image_processor(library: Any, model_type: str, processing: dict[str, Any]) -> Any:
    # The Auto class reads only from files, and these hold none of the fields that can name code.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps({"model_type": model_type}))
        Path(folder, PREPROCESSOR).write_text(json.dumps(processing))
        processor = library.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    processor.do_center_crop = processor.do_pad = processor.do_split_image = False
    return processor


def task_tokens(library: Any, source: str, download: bool) -> list[int]:
    """OneFormer is told its task in words."""
    with explained(source):
        tokenizer = library.AutoTokenizer.from_pretrained(
            source, trust_remote_code=False, local_files_only=not download
        )
    tokens = tokenizer(_TASK)["input_ids"]
    if not set(tokens) - set(tokenizer.all_special_ids):
        raise InputError(f"{source} has no tokenizer, which OneFormer needs. Save its whole processor there.")
    return tokens + [0] * (_TASK_TOKENS - len(tokens))


def architecture_of(library: Any, config: dict[str, Any]) -> dict[str, Any]:
    """Only the fields that the library's own classes declare. Others can name code for it to fetch."""
    declared = set(config)
    if "model_type" in config:
        declared = library.AutoConfig.for_model(config["model_type"]).to_dict().keys() - _NOT_ARCHITECTURE
    if config.get("backbone") and not config.get("backbone_config"):
        if not re.fullmatch(r"[\w.]+", config["backbone"]):
            raise InputError(
                f'The backbone "{config["backbone"]}" is an address. Load the model in transformers and call '
                "save_pretrained(), which writes the backbone's own config."
            )
        declared |= _NAMED_BACKBONE
    return {
        key: architecture_of(library, value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key in declared and not key.startswith("_") and not key.endswith("_implementation")
    }


def statistics_of(processor: Any) -> tuple[list[float], list[float]]:
    """The processor's mean and std, for pixels from 0 to 1."""
    full_scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    both = (torch.tensor(values, dtype=torch.float64, device="cpu").expand(3) for values in (mean, std))
    mean, std = ((values / full_scale).tolist() for values in both)
    return mean, std


def class_names_of(config: dict[str, Any]) -> tuple[str, ...]:
    """Empty for the library's placeholders, which say nothing about the classes."""
    names = dict(sorted((int(index), name) for index, name in config.get("id2label", {}).items()))
    return () if all(name == f"LABEL_{index}" for index, name in names.items()) else tuple(names.values())


def from_pretrained(
    library: Any, kind: Any, source: str | None, **options: Any
) -> tuple[Any, list[str], list[str]]:
    """The network, its tensors that the source did not fill, and the source's that it has no place for."""
    verbosity = library.logging.get_verbosity()
    library.logging.set_verbosity_error()  # what it would warn of is for the caller to judge
    try:
        network, loading = kind.from_pretrained(
            source,
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    finally:
        library.logging.set_verbosity(verbosity)
    unfilled = [*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])]
    return network, sorted(unfilled), sorted(loading["unexpected_keys"])


@contextmanager
def explained(source: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The library, the Hub's client and each file format have their own errors.
        raise InputError(
            f"transformers cannot load {source} ({first_line(error)}). "
            "Check the name or the files. A copy from another machine goes in the parameter `path`."
        ) from error
