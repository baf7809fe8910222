"""The code behind a definition, found by reading its imports. Nothing is imported or run."""

import ast
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from segrepro.catalog.libraries import LIBRARIES
from segrepro.files import digest, file_digest

IMPORT_PATH = re.compile(r"(\w[\w.]*):([\w.]+)")

_HARNESS_LIBRARIES = {
    *("torch", "torchvision", "timm", "numpy", "scipy", "numba", "PIL", "safetensors"),
    *(library.module for library in LIBRARIES.values()),
}
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_IMPORTS_BY_VALUE = re.compile(
    rb"import_module|__import__|spec_from_file|run_path|sys\.path|hub\.load|\bexec\("
)
_WRITES = re.compile(r"write|save|dump|touch|unlink|FileHandler|basicConfig")
_MOST_PATH_CHARACTERS = 250
_NEVER_THE_USERS = {*sys.stdlib_module_names, "segrepro", "__main__", ""}
_WRITTEN_BY_HAND = (".py", ".yaml", ".yml", ".json", ".toml", ".ini", ".cfg")


class Code:
    """The modules that some `module:name` paths load from outside the installed libraries, the files that
    those modules name, and the libraries that they import."""

    def __init__(self) -> None:
        self.modules: dict[Path, str] = {}
        """Each Python file, with the name that it is imported under."""
        self.files: dict[Path, str] = {}
        """Configuration, weights and other files that the code names, each with its name."""
        self.libraries: set[str] = set()
        self._entries: set[Path] = set()
        self._seen: set[str] = set()
        self._search = sys.path

    def add(self, values: Any, code_path: str = "") -> "Code":
        """Follow every string in a definition's `values` that is such a path, or that names a file.

        `code_path` is a Python file that needs no installing, and that may import its neighbours.
        """
        entry, self._search, self._seen = Path(code_path), sys.path, set()
        if entry.is_file():
            self._search, self._seen = search_path(entry.parent), {entry.stem}
            self._entries.add(entry)
            self._read(entry.stem, entry)
        for match in filter(None, map(IMPORT_PATH.fullmatch, strings(values))):
            self._import(match[1])
            if match[1] in LIBRARIES:
                self.libraries.add(LIBRARIES[match[1]].module)
        for text in strings(values) if self.modules else ():
            self._note_file(text, entry.parent)
        return self

    def sources_digest(self, *, named: bool = False) -> str:
        """A digest of the user's modules, or "" if there are none. `named` adds the code and configuration
        that they name, but no weights."""
        texts = {path: name for path, name in self.files.items() if named and path.suffix in _WRITTEN_BY_HAND}
        return digest(_digests(self.modules | texts)) if self.modules else ""

    def identity(self, *, training: bool) -> list[str]:
        """What a job's key holds, beside the model's definition.

        Weights outlive an upgrade of torch or of an adapter's library, so training leaves those out. It also
        leaves out the file at `code_path`, which the definition's own identity holds.
        """
        libraries = self.libraries - (_HARNESS_LIBRARIES if training else set())
        modules = {
            path: name for path, name in self.modules.items() if not training or path not in self._entries
        }
        return [
            *_digests(modules | self.files),
            *(f"{name} {library_version(name)}" for name in sorted(libraries)),
        ]

    def _import(self, name: str) -> None:
        """Visit a module and each package above it."""
        top, *parts = name.split(".")
        if name in self._seen or top in _NEVER_THE_USERS:
            return
        self._seen.add(name)
        spec, module = _find_top(top, self._search), top
        while spec:
            folders = list(spec.submodule_search_locations or ())
            if is_installed(spec.origin or next(iter(folders), "")):
                self.libraries.add(top)
                return
            if spec.has_location:
                self._read(module, Path(os.path.normpath(str(spec.origin))))
            if not parts or not folders:
                return
            module = f"{module}.{parts[0]}"
            spec = PathFinder.find_spec(parts.pop(0), folders)

    def _read(self, module: str, path: Path) -> None:
        if path in self.modules:
            return
        self.modules[path] = module
        source = path.read_bytes() if path.suffix == ".py" else b""
        package = module if path.stem == "__init__" else module.rpartition(".")[0]
        imports, texts = _parse(source)
        homes = (path.parent, path.parent.parent, Path())
        words = (text for text in texts if re.search(r"\w", text))
        named = list(filter(os.path.isdir, (home / text for text in words for home in homes)))
        if b"sys.path" in source:  # it may add a folder that it names, or one above it
            self._search = [*self._search, *map(os.path.abspath, [*named, *list(path.parents)[:4]])]
        for name in imports:
            with suppress(ImportError):  # a relative import outside any package
                self._import(resolve_name(name, package))
        for text in texts:
            self._note_file(text, path.parent, named)
        if _IMPORTS_BY_VALUE.search(source):
            # Which module it picks is known only at run time, so every one within its reach counts.
            for folder in [path.parent, *named]:
                for file in files_under(folder, "*.py", libraries=False):
                    self._add_file(file)

    def _note_file(self, text: str, folder: Path, named: Iterable[Path] = ()) -> None:
        """`named` are the folders that the same code names, as in `HERE / "configs" / "small.yaml"`."""
        if len(text) < _MOST_PATH_CHARACTERS and Path(text).suffix not in ("", ".log"):
            for path in filter(
                os.path.isfile, (home / text for home in (folder, folder.parent, Path(), *named))
            ):
                self._add_file(path)

    def _add_file(self, path: Path) -> None:
        if path not in self.modules:
            self.files.setdefault(path.resolve(), path.name)


def search_path(folder: Path) -> list[str]:
    """Where a file in `folder` finds modules. Its neighbours hide no installed library, and no other folder
    of the user's, such as the current one, hides them."""
    own = module_names(folder)
    rivals = [entry for entry in sys.path if not is_installed(entry) and own & module_names(entry)]
    return [*(entry for entry in sys.path if entry not in rivals), str(folder), *rivals]


def module_names(folder: Path | str) -> set[str]:
    packages = (path.parent for path in Path(folder).glob("*/__init__.py"))
    return {path.stem for path in (*Path(folder).glob("*.py"), *packages)} - _NEVER_THE_USERS


def is_installed(path: str) -> bool:
    return bool(_INSTALL_FOLDERS & set(Path(path).parts)) or path.startswith(str(Path(os.__file__).parent))


def file_beside(name: str, folders: Iterable[Path]) -> str:
    """The Python file of `module:attribute` in the first of the folders that has it. Empty if none does."""
    files = (folder / f"{name.partition(':')[0]}.py" for folder in folders)
    return next((str(file.resolve()) for file in files if file.is_file()), "")


def strings(value: Any) -> Iterator[str]:
    """Every string within nested lists and tables."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)
    elif isinstance(value, str):
        yield value


def files_under(folder: Path, pattern: str, *, libraries: bool = True) -> Iterator[Path]:
    """The files under a folder. Links are followed, except those that lead back to a folder above."""

    def visit(here: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        if (real := here.resolve()) in above:
            return
        for path in sorted(here.iterdir()):
            if path.is_file() and path.match(pattern):
                yield path
            elif path.is_dir() and (libraries or not (path.name[0] == "." or path.name in _INSTALL_FOLDERS)):
                yield from visit(path, (*above, real))

    return visit(folder, ())


def _digests(files: dict[Path, str]) -> list[str]:
    return sorted(f"{name} {file_digest(path)}" for path, name in files.items())


def _find_top(name: str, search: list[str]) -> ModuleSpec | None:
    """Find a top-level module. An editable install may be found only by a finder of its own."""
    spec = PathFinder.find_spec(name, search)
    others = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not PathFinder)
    return spec if spec and spec.has_location else next(filter(None, others), spec)


@cache
def _parse(source: bytes) -> tuple[list[str], list[str]]:
    """The modules that a file may import, in functions too, and its strings that may name an input."""
    try:
        nodes = list(_running([ast.parse(source)]))
    except (SyntaxError, ValueError):  # building the model reports it
        return [], []
    imports = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            home = "." * node.level + (f"{node.module}." if node.module else "")
            imports += [home + alias.name for alias in node.names]
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return imports, list(dict.fromkeys(texts))


def _running(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node, less a script's own `__main__` block and the calls that write files."""
    for node in nodes:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            continue
        if isinstance(node, ast.Call):
            called = getattr(node.func, "attr", getattr(node.func, "id", ""))
            modes = {each.value for each in node.args if isinstance(each, ast.Constant)}
            if _WRITES.match(called) or (called == "open" and modes & {"w", "wb", "a", "ab", "x"}):
                continue
        yield node
        yield from _running(ast.iter_child_nodes(node))


@cache
def library_version(module: str) -> str:
    """A library's version and, if it was installed from a folder or repository, a digest of its files."""
    found = list(metadata.distributions(name=module)) or [
        metadata.distribution(name) for name in _providers().get(module, ())
    ]
    local = (each.read_text("RECORD") for each in found[:1] if each.read_text("direct_url.json"))
    return " ".join([*(each.version for each in found[:1]), *map(digest, local)])


_providers = cache(metadata.packages_distributions)
