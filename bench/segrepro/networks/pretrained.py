"""The one source of ImageNet weights: timm's files on the Hugging Face Hub, or a local copy.

timm takes seconds to import and the narrow networks do without it, so each function imports it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from segrepro.errors import InputError, unknown_name

TIMM_REFUSALS = (AssertionError, TypeError, RuntimeError, KeyError, AttributeError)
"""How timm's models say that they cannot be built with some options."""

_HUB_FILE = "model.safetensors"
_complete_files: set[object] = set()
"""Those found to hold every layer of a model, so that the jobs of one process check each only once."""
_random_state_after: dict[object, Tensor] = {}
"""For a file and the generator's state before its model was built, the state afterwards."""


class Uninitialised(TorchFunctionMode):
    """Within this, new layers get zeros and not random weights, which take seconds for a large trunk.

    It is for a network whose weights are about to be loaded.
    """

    _DRAWS = (Tensor.uniform_, Tensor.normal_, nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_)
    _TRUNCATION = (Tensor.erfinv_, Tensor.mul_, Tensor.add_, Tensor.clamp_)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in self._DRAWS or func in self._TRUNCATION:
            weight = args[0] if args else kwargs["tensor"]
            if isinstance(weight, nn.Parameter):
                if func in self._DRAWS:
                    weight.detach().zero_()
                return weight
        return func(*args, **kwargs or {})


@cache
def timm_names() -> list[str]:
    """Every architecture, bare and with each tag of its weights."""
    import timm

    return [*timm.list_models(), *timm.list_models(include_tags=True)]


def check_timm_name(name: str) -> None:
    if name not in (known := timm_names()):
        near = unknown_name("trunk", name, [*known, "narrow-resnet", "narrow-vgg"])
        if "Did you mean" in str(near):
            raise near
        raise InputError(
            f'unknown trunk "{name}". Choose a name from timm.list_models(), such as "resnet50".'
        )


def timm_features(name: str, *, pretrained: bool, path: str = "", **options: Any) -> Any:
    """A timm model's feature extractor. With `pretrained`, its weights come from `path` or the Hub."""
    import timm

    def create(**weights: Any) -> nn.Module:
        return timm.create_model(name, **{"features_only": True} | options, **weights)

    if not pretrained:
        return create()
    file = weights_file(name, path)
    status, random_state = file.stat(), torch.get_rng_state()
    loaded = name, repr(options), file, status.st_mtime_ns, status.st_size
    # The file replaces the random weights, but the layers built next depend on how many were drawn.
    start = loaded, hash(random_state.numpy().tobytes())
    known = loaded in _complete_files and start in _random_state_after
    with _reading(file, name), Uninitialised() if known else nullcontext():
        model = create(pretrained=True, pretrained_cfg_overlay={"file": str(file), "custom_load": False})
    torch.set_rng_state(_random_state_after.setdefault(start, torch.get_rng_state()))
    if loaded in _complete_files:
        return model
    # timm passes over a layer that the file lacks. It then equals its twin from the same random state.
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(random_state)
        untrained = create()
    for (layer, weight), twin in zip(model.named_parameters(), untrained.parameters(), strict=True):
        if weight.dim() > 1 and twin.any() and torch.equal(weight, twin):
            raise unfit(file, name, f"it has no {layer}")
    _complete_files.add(loaded)
    return model


@cache
def timm_outline(name: str, **options: Any) -> Any:
    """A feature extractor with no weights, which is quick to build and lists the model's maps."""
    with torch.device("meta"), Uninitialised():
        return timm_features(name, pretrained=False, out_indices=(-1,), **options)


def read_weights(file: Path, name: str) -> dict[str, Tensor]:
    from timm.models import load_state_dict

    with _reading(file, name):
        return dict(load_state_dict(str(file), weights_only=True))


def weights_file(name: str, path: str = "") -> Path:
    """`path` if given, else the Hub's file for a timm model, downloaded once."""
    if path:
        if not Path(path).is_file():
            raise InputError(
                f"trunk_path: no file at {path}. Give the file that holds the weights of {name}."
            )
        return Path(path)

    import huggingface_hub as hub
    import timm

    config = timm.get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id:
        raise InputError(f"timm has no weights for {name} on the Hub. Pass yours with --set trunk_path=FILE.")
    repository, filename = config.hf_hub_id, config.hf_hub_filename or _HUB_FILE
    cached = hub.try_to_load_from_cache(repository, filename)
    if isinstance(cached, str):
        return Path(cached)
    url = hub.hf_hub_url(repository, filename)
    try:
        # Offline, a download retries for a long time; this single request fails at once.
        hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        return Path(hub.hf_hub_download(repository, filename))
    except Exception as error:  # Each release of the Hub's client raises its own HTTP library's errors.
        raise InputError(
            f"Cannot download the ImageNet weights of {name} ({_first_line(error)}). "
            f"Fetch {url} on another machine and pass it with --set trunk_path=FILE."
        ) from error


def refuse_weights_for_narrow(path: str) -> None:
    if path:
        raise InputError(
            f"trunk_path is {path}, but a narrow trunk trains from scratch. "
            "Leave trunk_path out, or choose another --profile."
        )


def unfit(file: Path, name: str, reason: str) -> InputError:
    return InputError(
        f"{file} does not hold the weights of {name} ({reason}). "
        "Give timm's or torchvision's file for that trunk, or download it again."
    )


@contextmanager
def _reading(file: Path, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged file fails differently in each of timm's readers.
        raise unfit(file, name, _first_line(error)) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0][:200].rstrip(".:") or type(error).__name__
