"""The one place where a model's definition turns into code."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from segrepro.catalog.code import IMPORT_PATH, Code
from segrepro.errors import InputError
from segrepro.files import digest, file_digest

_executed: dict[Path, str] = {}
"""The digest of each of the user's files when this process last imported it."""


def resolve(name: object, code_path: str, where: str) -> Any:
    """What `module:attribute` names. The module may be the file at `code_path`."""
    match = IMPORT_PATH.fullmatch(str(name))
    if not match:
        raise InputError(f'{where}: "{name}" is not of the form "package.module:name".')
    module, attributes = match.groups()
    code = Code().add(name, code_path)
    _forget_edited(code)
    try:
        own = _run(Path(code_path), code, where) if code_path else None
        home = own if own and module == Path(code_path).stem else importlib.import_module(module)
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


def _run(path: Path, code: Code, where: str) -> ModuleType:
    if path.suffix != ".py" or not path.is_file():
        raise InputError(f"{where}, code_path: no Python file at {path}. Check the path.")
    # Two models may each bring a `model.py`, so neither takes that name.
    name = f"{path.stem}_{digest([str(path), code.identity(training=False)])}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            with _neighbours(path.parent):
                spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def _neighbours(folder: Path) -> Iterator[None]:
    """Let a file import those beside it, and then forget them, so that no other model gets them instead."""
    known = set(sys.modules)
    sys.path.append(str(folder))  # last, so that they hide no installed package
    try:
        yield
    finally:
        for name in set(sys.modules) - known:
            own, file = folder / name.partition(".")[0], getattr(sys.modules[name], "__file__", None)
            if file and (Path(file) == own.with_suffix(".py") or Path(file).is_relative_to(own)):
                del sys.modules[name]
        sys.path.remove(str(folder))
