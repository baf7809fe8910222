"""Weights on disk, with the model's definition and class list beside them. Nothing is unpickled."""

import hashlib
import json
import pickle
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from segrepro.catalog.identity import map_paths
from segrepro.catalog.models import ModelSpec
from segrepro.errors import InputError
from segrepro.files import digest, file_digest, replacing

_METADATA_KEY = "segrepro"


class _Skipped:
    """Takes the place of a value that training scripts save beside the weights, so none of its code runs."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


_SKIPPED_GLOBALS = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace"),
)


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: object) -> None:
    save_plain(tensors, path, {_METADATA_KEY: json.dumps(metadata)})


def save_plain(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    # safetensors refuses channels-last and shared storage, so each tensor is copied.
    plain = {
        name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, t in tensors.items()
    }
    with replacing(path) as draft:
        save_file(plain, draft, metadata)


def save_weights(
    model: nn.Module,
    path: Path,
    spec: ModelSpec,
    classes: Sequence[str],
    images: Iterable[str] = (),
    colours: Sequence[Sequence[int]] = (),
) -> None:
    """`images` are the digests of those it was trained on, to which those of its starting weights are added.

    `colours` are the classes', if their list gives some. The file names no folder of this machine.
    """
    definition = map_paths(stored_spec(model, spec), lambda _, value: f"…/{Path(value).name}")
    inherited = (image for layer in model.modules() for image in getattr(layer, "trained_on", None) or ())
    metadata: dict[str, object] = {"model": definition.model_dump(mode="json"), "classes": list(classes)}
    metadata |= {"colours": colours} if colours else {}
    save_tensors(model.state_dict(), path, metadata | {"trained_on": sorted({*images, *inherited})})


def images_trained_on(path: Path) -> frozenset[str]:
    """Empty for weights of format 1, and for another program's."""
    return frozenset((read_metadata(path) or {}).get("trained_on", ()))


def stored_spec(model: object, spec: ModelSpec) -> ModelSpec:
    """The definition to store: the adapter's `resolved` parameters replace the files behind them."""
    parts = {key: stored_spec(getattr(model, key, None), part) for key, part in spec.parts.items()}
    parameters = spec.parameters | getattr(model, "resolved", {})
    return spec.model_copy(update={"parameters": parameters, "parts": parts, "weights": None})


def read_metadata(path: Path) -> dict | None:
    """What `save_tensors` stored beside the tensors; None for another program's file."""
    if path.suffix != ".safetensors":
        return None
    try:
        with safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
    except (SafetensorError, OSError, json.JSONDecodeError) as error:
        raise _unreadable(path, error) from error


def weights_digest(path: Path) -> str:
    """Leaves out the definition beside our own tensors, which gains a field with each new parameter."""
    if read_metadata(path) is None:
        return file_digest(path)
    stored = {name: tensor.reshape(-1).view(torch.uint8) for name, tensor in read_tensors(path).items()}
    return digest({name: hashlib.sha256(data.numpy().data).hexdigest() for name, data in stored.items()})


def read_tensors(path: Path) -> dict[str, Tensor]:
    """A safetensors file, or a torch file that holds nothing but tensors, plain values and NumPy's."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([(_Skipped, name) for name in _SKIPPED_GLOBALS]):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a plain state dict, and loading it could run code. "
            "Save the model's state_dict() with safetensors or torch.save."
        ) from error
    except (SafetensorError, OSError, RuntimeError, EOFError) as error:
        raise _unreadable(path, error) from error
    for wrapper in ("state_dict", "model_state_dict", "model_state", "model", "net"):
        if isinstance(stored, dict) and isinstance(stored.get(wrapper), dict):
            stored = stored[wrapper]
    if not isinstance(stored, dict):
        raise InputError(f"{path} holds no state dict. Save the model's state_dict().")
    return {name: value for name, value in stored.items() if not isinstance(value, _Skipped)}


def own_state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict of the adapter's `network`, or of the whole adapter if it has parameters elsewhere."""
    network = getattr(model, "network", model)
    return (network if len([*network.parameters()]) == len([*model.parameters()]) else model).state_dict()


def load_weights(model: nn.Module, path: Path) -> None:
    """Load a segrepro checkpoint into the adapter, or another program's into the adapter's `network`."""
    tensors = read_tensors(path)
    metadata = read_metadata(path)
    is_whole = metadata or (isinstance(model, nn.Module) and tensors.keys() == model.state_dict().keys())
    target = model if is_whole else getattr(model, "network", model)
    if not isinstance(target, nn.Module):
        raise InputError(
            f"{type(model).__name__} is no torch module, so it cannot take the weights in {path}."
        )
    try:
        target.load_state_dict(_unprefixed(tensors, target))
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:400]
        raise InputError(
            f"{path} does not fit this model. Check the model's parameters and class count. {detail}"
        ) from error
    if metadata:
        vars(model).update(
            class_names=tuple(metadata["classes"]), trained_here=True, trained_on=images_trained_on(path)
        )


def load_trunk(trunk: nn.Module, tensors: dict[str, Tensor], source: object) -> None:
    """Fill the whole trunk from a network that may have more layers."""
    own = trunk.state_dict()
    for name, tensor in own.items():
        if tensor.is_floating_point() and (name not in tensors or tensors[name].shape != tensor.shape):
            raise InputError(
                f"{source} has no {name} of shape {tuple(tensor.shape)}. Give the weights of this very trunk."
            )
    trunk.load_state_dict({name: tensors.get(name, tensor) for name, tensor in own.items()})


def _unprefixed(tensors: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """The network's part of a wrapper's state: DataParallel, torch.compile and Lightning add a prefix."""
    own = list(network.state_dict())
    starts = [name.removesuffix(own[0]) for name in tensors if own and name.endswith(own[0])]
    whole = [start for start in starts if all(start + name in tensors for name in own)]
    if len(whole) != 1:
        return tensors
    return {name.removeprefix(whole[0]): t for name, t in tensors.items() if name.startswith(whole[0])}


def _unreadable(path: Path, error: Exception) -> InputError:
    if not path.exists():
        return InputError(f"No weights at {path}. Check the path.")
    return InputError(f"Cannot read the weights in {path} ({error}). Copy or download the file again.")
