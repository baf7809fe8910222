"""A caller's `nn.Module` and functions, as a definition and settings that jobs can be planned from."""

import ast
import copy
import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import nn

from segrepro.adapters import live
from segrepro.adapters.module import CLASS_COUNT_KEYWORDS, call_factory
from segrepro.adapters.support.importing import resolve
from segrepro.adapters.support.user_module import is_plain_module
from segrepro.adapters.support.weights import save_tensors, weights_digest
from segrepro.catalog.catalog import MODULE_ADAPTER
from segrepro.catalog.definitions import ModelDefinition
from segrepro.errors import InputError
from segrepro.files import digest
from segrepro.workflows.load import Network


def as_definition(model: Any, classes: int, home: Path) -> ModelDefinition:
    """The network as it is now: its code, and its weights, which are saved under `home`."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is a {type(model).__name__}. Give a name, a TOML file or an nn.Module.")
    model = model.adapter if isinstance(model, Network) and isinstance(model.adapter, nn.Module) else model
    model = model.module if isinstance(model, nn.DataParallel) else getattr(model, "_orig_mod", model)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError(f"{type(model).__name__} has no weights that require gradients, so it cannot learn.")
    network, plain = copy.deepcopy(model).cpu().float(), is_plain_module(model)
    network.zero_grad()
    draft = home / f".{uuid4().hex}.safetensors"
    save_tensors(network.state_dict(), draft, None)
    weights = draft.replace(home / f"{weights_digest(draft)}.safetensors")
    fields: dict[str, Any] = {"name": type(model).__name__, "weights": weights.resolve()}
    if plain and (parameters := _how_to_rebuild(network, classes)):
        return ModelDefinition(adapter=MODULE_ADAPTER, parameters=parameters, **fields)
    copier = live.offer(lambda classes, pretrained: copy.deepcopy(network), network)
    if plain:
        return ModelDefinition(adapter=MODULE_ADAPTER, parameters={"factory": copier}, **fields)
    return ModelDefinition(adapter=copier, **fields)


def with_named_hooks(options: Mapping[str, Any]) -> dict[str, Any]:
    """`loss` and `augment`, with a name in place of each function or transform."""

    def named(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {named(key): weight for key, weight in value.items()}
        if isinstance(value, list | tuple):
            return [named(each) for each in value]
        return live.offer(value, value) if callable(value) else value

    return {key: named(value) if key in ("loss", "augment") else value for key, value in options.items()}


def _how_to_rebuild(network: nn.Module, classes: int) -> dict[str, Any] | None:
    """The parameters under which any process builds this very network, if calling its class does that.

    The class is given the class count, and each argument that the network keeps under the same name.
    """
    kind = type(network)
    module = sys.modules.get(kind.__module__)
    file = Path(getattr(module, "__file__", None) or "")
    # A library's constructor may download weights.
    if not (live.is_users_own(kind) and file.suffix == ".py" and file.is_file()) or "<" in kind.__qualname__:
        return None
    if _would_train_on_import(file):
        return None
    parameters: dict[str, Any] = {"factory": f"{kind.__module__}:{kind.__qualname__}"}
    if "." not in kind.__module__ and file.stem != "__init__":
        parameters = {"factory": f"{file.stem}:{kind.__qualname__}", "code_path": str(file.resolve())}
    names = inspect.signature(kind).parameters.keys() - {*CLASS_COUNT_KEYWORDS, "pretrained"}
    kept = {name: each for name, each in vars(network).items() if name in names}
    arguments = {
        name: each for name, each in kept.items() if isinstance(each, bool | int | float | str | list)
    }
    with suppress(Exception), torch.random.fork_rng(devices=[]):
        digest(arguments)  # It refuses what JSON cannot hold.
        factory = resolve(parameters["factory"], parameters.get("code_path", ""), kind.__name__)
        if live.fingerprint(call_factory(factory, classes, False, arguments)) == live.fingerprint(network):
            return parameters | ({"arguments": arguments} if arguments else {})
    return None


def _would_train_on_import(file: Path) -> bool:
    """Whether the present call comes from the file's top level, outside `if __name__ == "__main__"`."""
    lines = [
        call.lineno
        for call in inspect.stack(0)
        if call.function == "<module>" and Path(call.filename).resolve() == file.resolve()
    ]
    guards = [
        range(node.lineno, (node.end_lineno or 0) + 1)
        for node in ast.parse(file.read_bytes()).body
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
    ]
    return any(all(line not in guard for guard in guards) for line in lines)
