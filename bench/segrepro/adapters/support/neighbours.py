"""Keeps the modules that a `code_path` file imports to itself: two models may each have a `blocks.py`."""

import builtins
import importlib
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from segrepro.catalog.code import Code, is_installed, module_names, search_path

_lock = threading.RLock()


class Neighbours:
    """The modules beside a file, and those in the folders that it adds to `sys.path`.

    They are in `sys.modules` only within `visible`, which their own import statements enter by themselves.
    So does `importlib.import_module`, of which they get a copy.
    """

    def __init__(self, folder: Path, code: Code) -> None:
        self._folder = folder
        self._files = [path.resolve() for path in (*code.modules, *code.files)]
        self._modules: dict[str, ModuleType] = {}
        self._added: list[str] = []
        self._usual: list[str] | None = None
        self._imported: dict[object, ModuleType] = {}
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            import_module=self._import_module, __getattr__=partial(getattr, importlib)
        )

    def new_module(self, spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        vars(module)["__builtins__"] = self._builtins
        return module

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """As a finder on `sys.meta_path`, it loads the neighbours through `new_module`."""
        spec = None if name.partition(".")[0] in sys.stdlib_module_names else PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader) and self._holds(name, spec.origin):
            vars(spec.loader)["create_module"] = self.new_module
            return spec
        return None

    @contextmanager
    def visible(self) -> Iterator[None]:
        with _lock:
            if self._usual is not None:
                yield
                return
            outer, self._usual = list(sys.path), search_path(self._folder)
            sys.path[:] = [*self._added, *self._usual]
            hidden = _take(self._rivals() | _tops(self._modules))
            known = set(sys.modules)
            sys.modules.update(self._modules)
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
            try:
                yield
            finally:
                sys.meta_path.remove(self)
                new = set(sys.modules) - known
                self._modules = _take(_tops([name for name in new if self._holds(name, _file_of(name))]))
                sys.modules.update(hidden)
                self._added = self._own_entries()
                # A library may have added a folder of its own.
                sys.path[:] = outer + [each for each in sys.path if each not in self._usual + self._added]
                self._usual = None

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        statement = name, level and globals["__package__"], tuple(fromlist or ()), level
        if statement not in self._imported:  # `forward` may repeat one at every step
            with self.visible():
                self._imported[statement] = builtins.__import__(name, globals, locals, fromlist, level)
        return self._importlib if self._imported[statement] is importlib else self._imported[statement]

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        if (name, package) not in self._imported:
            with self.visible():
                self._imported[name, package] = importlib.import_module(name, package)
        return self._imported[name, package]

    def _own_entries(self) -> list[str]:
        new = (entry for entry in sys.path if entry not in (self._usual or ()))
        return [
            each for each in new if any(file.is_relative_to(Path(each).resolve()) for file in self._files)
        ]

    def _holds(self, name: str, file: str | None) -> bool:
        if not file or is_installed(file):
            return False
        tops = (
            Path(home, name.partition(".")[0]).absolute()
            for home in (str(self._folder), *self._own_entries())
        )
        return any(Path(file) == top.with_suffix(".py") or Path(file).is_relative_to(top) for top in tops)

    def _rivals(self) -> set[str]:
        """The user's modules from other folders that are loaded under a neighbour's name."""
        files = {name: _file_of(name) for name in module_names(self._folder)}
        return {
            name
            for name, file in files.items()
            if file and not (is_installed(file) or self._holds(name, file))
        }


def _file_of(name: str) -> str | None:
    return getattr(sys.modules.get(name), "__dict__", {}).get("__file__")


def _tops(names: Any) -> set[str]:
    return {name.partition(".")[0] for name in names}


def _take(tops: set[str]) -> dict[str, ModuleType]:
    """Remove these packages from `sys.modules`, and return them."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}
