"""Weights on disk, with the model's definition and class list beside them. Nothing is unpickled."""

import json
import pickle
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from segrepro.catalog.models import ModelSpec
from segrepro.errors import InputError
from segrepro.files import replacing

_METADATA_KEY = "segrepro"


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: object) -> None:
    # safetensors refuses channels-last and shared storage, so each tensor is copied.
    plain = {
        name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, t in tensors.items()
    }
    with replacing(path) as draft:
        save_file(plain, draft, {_METADATA_KEY: json.dumps(metadata)})


def save_weights(model: nn.Module, path: Path, spec: ModelSpec, classes: Sequence[str]) -> None:
    save_tensors(model.state_dict(), path, {"model": spec.model_dump(mode="json"), "classes": list(classes)})


def read_metadata(path: Path) -> dict | None:
    """What `save_tensors` stored beside the tensors; None for another program's file."""
    if path.suffix != ".safetensors":
        return None
    try:
        with safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
    except (SafetensorError, OSError) as error:
        raise _unreadable(path, error) from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """A safetensors file, or a torch file that holds nothing but tensors and plain values."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a plain state dict, and loading it could run code. "
            "Save the model's state_dict() with safetensors or torch.save."
        ) from error
    except (SafetensorError, OSError, RuntimeError, EOFError) as error:
        raise _unreadable(path, error) from error
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(stored, dict) and isinstance(stored.get(wrapper), dict):
            stored = stored[wrapper]
    if not isinstance(stored, dict):
        raise InputError(f"{path} holds no state dict. Save the model's state_dict().")
    return stored


def load_weights(model: nn.Module, path: Path) -> None:
    """Load a segrepro checkpoint into the adapter, or another program's into the adapter's `network`."""
    tensors = read_tensors(path)
    metadata = read_metadata(path)
    try:
        (model if metadata else getattr(model, "network", model)).load_state_dict(tensors)
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:400]
        raise InputError(
            f"{path} does not fit this model. Check the model's parameters and class count. {detail}"
        ) from error
    if metadata:
        vars(model)["class_names"] = tuple(metadata["classes"])


def _unreadable(path: Path, error: Exception) -> InputError:
    if not path.exists():
        return InputError(f"No weights at {path}. Check the path.")
    return InputError(f"Cannot read the weights in {path} ({error}). Copy or download the file again.")
