"""Networks and functions that a caller passed as Python objects, under names that follow from their code.

A job names its code as `module:attribute`. These are attributes of this module for as long as the process
lives. Nothing is pickled, so another process does not have them.
"""

import dis
import hashlib
import re
import sys
import sysconfig
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from segrepro.errors import InputError
from segrepro.files import digest, file_digest

_NAME = re.compile(r"(\w+)_[0-9a-f]{16}")
_offered: dict[str, Any] = {}


def offer(value: Any, original: Any) -> str:
    """The `module:attribute` that gives `value` from now on. It changes whenever `original`'s code does.

    A network is offered through a function that copies it, and its weights are then kept apart.
    """
    title = re.sub(r"\W", "", getattr(original, "__name__", type(original).__name__))
    name = f"{title}_{fingerprint(original, weights=value is original)}"
    _offered[name] = value
    return f"{__name__}:{name}"


def __getattr__(name: str) -> Any:
    if name in _offered:
        return _offered[name]
    if match := _NAME.fullmatch(name):
        raise InputError(
            f"This run's {match[1]} was a Python object in another process, and cannot be rebuilt without "
            "unpickling. Use the run in the script that trained it, where `segrepro.train` returns it "
            "given the same starting weights. Or write a function that builds the network, and give it as "
            "`factory` in a model's TOML file, with the run's weights.safetensors as `weights`."
        )
    raise AttributeError(name)


def fingerprint(value: Any, *, weights: bool = False) -> str:
    """A hash of an object's attributes, its code, and the globals that the code reads.

    An installed library's code counts by its name. Without `weights`, a state dict counts by its shapes.
    """
    state = value.state_dict(keep_vars=True).values() if isinstance(value, nn.Module) and not weights else ()
    return digest(_Description(set(map(id, state))).of(value))


def is_users_own(value: type | FunctionType | ModuleType) -> bool:
    """Whether it comes from a script, a notebook or a project, and not from a library."""
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    if name.partition(".")[0] in (*sys.stdlib_module_names, "segrepro", "torch"):
        return False
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    installed = file.is_relative_to(sysconfig.get_path("purelib")) or "site-packages" in file.parts
    return name == "__main__" or not installed


class _Description:
    def __init__(self, weights: set[int]) -> None:
        self._weights = weights
        self._seen: dict[int, tuple[int, Any]] = {}  # Holding each object keeps its id from being reused.

    def of(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str | bytes):
            return repr(value)
        if isinstance(value, tuple):
            return [self.of(each) for each in value]
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return self._contents(value)

    def _contents(self, value: Any) -> Any:
        match value:
            case Tensor() if id(value) in self._weights:
                return [list(value.shape), str(value.dtype), value.requires_grad]
            case Tensor():
                return [
                    list(value.shape),
                    self.of(value.detach().cpu().reshape(-1).view(torch.uint8).numpy()),
                ]
            case np.ndarray():
                return [value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()]
            case list():
                return self.of(tuple(value))
            case set() | frozenset():
                return self.of(tuple(sorted(value, key=repr)))
            case Mapping():
                return self.of(tuple(value.items()))
            case CodeType():
                return self.of((value.co_code, value.co_consts, value.co_names))
            case partial():
                return self.of((value.func, value.args, value.keywords))
            case MethodType():
                return self.of((value.__func__, value.__self__))
            case property() | staticmethod() | classmethod():
                return self.of(value.fget if isinstance(value, property) else value.__func__)
            case ModuleType():
                file = is_users_own(value) and getattr(value, "__file__", None)
                return file_digest(Path(file)) if file and Path(file).is_file() else value.__name__
            case FunctionType() if is_users_own(value):
                read = {name: value.__globals__.get(name) for name in sorted(_globals_in(value.__code__))}
                captured = tuple(cell.cell_contents for cell in value.__closure__ or () if cell != CellType())
                return self.of((value.__code__, value.__defaults__, value.__kwdefaults__, captured, read))
            case type() if is_users_own(value):
                own = {name: each for name, each in vars(value).items() if callable(each) or name[:2] != "__"}
                return self.of((value.__name__, value.__bases__, own))
            case type() | FunctionType():
                return f"{value.__module__}:{value.__qualname__}"
        if attributes := getattr(value, "__dict__", None):
            return self.of(
                (type(value), {name: each for name, each in attributes.items() if name != "training"})
            )
        return self.of((type(value), re.sub(r" at 0x\w+", "", repr(value))))


def _globals_in(code: CodeType) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    inner = (_globals_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return own.union(*inner) - {"__name__", "__file__"}
