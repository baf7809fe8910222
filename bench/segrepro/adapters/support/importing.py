"""The one place where a model's definition turns into code."""

import importlib.util
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from segrepro.adapters.support.neighbours import Neighbours
from segrepro.catalog.code import IMPORT_PATH, Code
from segrepro.errors import InputError
from segrepro.files import digest, file_digest

_executed: dict[Path, str] = {}
"""The digest of each of the user's files when this process last imported it."""
_homes: dict[str, Neighbours] = {}


def resolve(name: object, code_path: str, where: str) -> Any:
    """What `module:attribute` names. The module may be the file at `code_path`."""
    match = IMPORT_PATH.fullmatch(str(name))
    if not match:
        raise InputError(f'{where}: "{name}" is not of the form "package.module:name".')
    module, attributes = match.groups()
    code = Code().add(name, code_path)
    _forget_edited(code)
    try:
        home = _run(Path(code_path), code, module, where) if code_path else importlib.import_module(module)
        return reduce(getattr, attributes.split("."), home)
    except (ImportError, AttributeError, SyntaxError) as error:
        fix = "Install its package, or correct the name."
        if isinstance(error, ImportError) and error.name == module and "." not in module:
            fix = f'If it is beside the definition, add code_path = "{module}.py" under [parameters].'
        raise InputError(f"{where}: cannot import {name} ({error}). {fix}") from error


def _forget_edited(code: Code) -> None:
    """Make the next import run the source as it is now, which is what jobs' keys hash.

    Python keeps modules for the life of a process, and trusts bytecode whose source has the same length and
    was written in the same second.
    """
    started, edited = psutil.Process().create_time(), False
    for path in code.modules:
        changed, now = path.stat().st_ctime, file_digest(path)
        edited |= _executed[path] != now if path in _executed else changed > started
        _executed[path] = now
        with suppress(OSError):
            if (bytecode := Path(importlib.util.cache_from_source(str(path)))).stat().st_mtime <= changed:
                bytecode.unlink()
    for path, name in code.modules.items():
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if loaded and edited and Path(loaded).resolve() == path.resolve():
            del sys.modules[name]
    importlib.invalidate_caches()


def neighbours_of(name: object, code_path: str) -> AbstractContextManager[None]:
    """Within this, what `resolve` returned may also import its neighbours by value, through `importlib`."""
    if not code_path:
        return nullcontext()
    return _home(Path(code_path), Code().add(name, code_path))[1].visible()


def _home(path: Path, code: Code) -> tuple[str, Neighbours]:
    # Two models may each bring a `model.py`, so neither takes that name.
    name = f"{path.stem}_{digest([str(path), code.identity(training=False)])}"
    return name, _homes.setdefault(name, Neighbours(path.parent, code))


def _run(path: Path, code: Code, module: str, where: str) -> ModuleType:
    """Run the file at `code_path`, and return `module`, which is usually that file."""
    if path.suffix != ".py" or not path.is_file():
        raise InputError(f"{where}, code_path: no Python file at {path}. Check the path.")
    name, neighbours = _home(path, code)
    with neighbours.visible():
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec is not None and spec.loader is not None
            vars(spec.loader)["create_module"] = neighbours.new_module
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name] if module == path.stem else importlib.import_module(module)
