"""The store: one folder per job key, and an index from runs to keys."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeVar
from urllib.parse import quote, unquote
from zipfile import BadZipFile

from segrepro.errors import InputError
from segrepro.files import read_text, write_text
from segrepro.store.results import Binding, Evaluation, JobKind, JobRecord, Record, Size, Training

FORMAT = 1
MARKER = "store.json"
WEIGHTS = "weights.safetensors"
CHECKPOINT = "checkpoint.safetensors"
PROPOSALS = "proposals.npz"
TRAINED_HERE = "trained-here"
"""Marks weights whose definition came from this user, and may name code. It holds the paths of that
definition's files, relative to the store, and is never exported."""

BINDINGS = "index/*/*/[!.]*.json"
"""Hidden files are the system's, such as the `._` copies that macOS leaves on shared drives."""

Cache = Literal["decoded", "fingerprints", "objects", "readable"]
State = Literal["done", "failed", "pending"]

REDO = "`segrepro reproduce` finds it and redoes it."

Stored = TypeVar("Stored", bound=Record)


class Store:
    """Opening a store never writes to it."""

    def __init__(self, root: Path) -> None:
        self.root = Path(root)
        self._marker = self.root / MARKER
        if self._marker.exists():
            self._check_format()

    def create(self) -> None:
        if not self._marker.exists():
            write_text(self._marker, json.dumps({"format": FORMAT}))

    def folder(self, key: str) -> Path:
        return self.root / "jobs" / key

    def cache(self, name: Cache) -> Path:
        """A place for what can be rebuilt from the data."""
        return self.root / "cache" / name

    def keys(self) -> list[str]:
        return sorted(folder.name for folder in self.root.glob("jobs/*") if folder.is_dir())

    def state(self, key: str) -> State:
        if (self.folder(key) / "done.json").exists():
            return "done"
        return "failed" if (self.folder(key) / "failed.txt").exists() else "pending"

    def finish(self, record: JobRecord) -> None:
        write_text(self.folder(record.key) / "done.json", record.model_dump_json(indent=1))
        self.forget_failure(record.key)

    def fail(self, key: str, reason: str) -> None:
        write_text(self.folder(key) / "failed.txt", reason)

    def forget_failure(self, key: str) -> None:
        (self.folder(key) / "failed.txt").unlink(missing_ok=True)

    def failure(self, key: str) -> str:
        return read_text(self.folder(key) / "failed.txt")

    def record(self, key: str) -> JobRecord:
        return _read(JobRecord, self.folder(key) / "done.json")

    def records(self) -> Iterator[JobRecord]:
        return (self.record(key) for key in self.keys() if self.state(key) == "done")

    def evaluation(self, key: str) -> Evaluation:
        with _noticing_damage(self.folder(key)):
            return Evaluation.load(self.folder(key))

    def training(self, key: str) -> Training:
        return self._result(Training, key)

    def size(self, key: str) -> Size:
        return self._result(Size, key)

    def bind(self, binding: Binding) -> None:
        path = self._binding_path(binding.profile, binding.paper, binding.run, binding.variant)
        text = binding.model_dump_json(indent=1)
        if not path.exists() or read_text(path) != text:
            write_text(path, text)

    def unbind(self, binding: Binding) -> None:
        self._binding_path(binding.profile, binding.paper, binding.run, binding.variant).unlink(
            missing_ok=True
        )

    def binding(self, profile: str, paper: str, run: str) -> Binding | None:
        path = self._binding_path(profile, paper, run)
        return _read(Binding, path) if path.exists() else None

    def bindings(self) -> list[Binding]:
        paths = sorted(self.root.glob(BINDINGS))
        return [_read(Binding, path) for path in paths]

    def name(self, name: str, kind: JobKind, key: str | None) -> None:
        """Let users call a job by name. None removes the name."""
        path = self.root / "names" / kind / _file_name(name)
        if key:
            write_text(path, key)
        else:
            path.unlink(missing_ok=True)

    def names(self, kind: JobKind) -> dict[str, str]:
        paths = sorted(self.root.glob(f"names/{kind}/[!.]*"))
        return {unquote(path.name): read_text(path).strip() for path in paths}

    def _result(self, schema: type[Stored], key: str) -> Stored:
        result = self.record(key).result
        with _noticing_damage(self.folder(key)):
            return schema.model_validate(result)

    def _binding_path(self, profile: str, paper: str, run: str, variant: str = "") -> Path:
        name = _file_name("+".join(filter(None, [run, variant])))
        return self.root / "index" / _file_name(profile) / _file_name(paper) / f"{name}.json"

    def _check_format(self) -> None:
        try:
            found = int(json.loads(read_text(self._marker))["format"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self._marker} is not a store's marker. Choose another --store.") from error
        if found > FORMAT:
            raise InputError(
                f"{self.root} has store format {found}, and this segrepro reads up to {FORMAT}. "
                "Upgrade segrepro, or choose another --store."
            )


@contextmanager
def _noticing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, FileNotFoundError, BadZipFile, zlib.error) as error:
        cause = str(error).partition("\n")[0].removesuffix(".")
        raise InputError(f"{path} is damaged ({cause}). {REDO}") from error


def _read(schema: type[Stored], path: Path) -> Stored:
    with _noticing_damage(path):
        return schema.model_validate_json(path.read_bytes())


def _file_name(name: str) -> str:
    """One visible path component, whatever the name holds."""
    escaped = quote(name, safe="@+")
    return f"%2E{escaped[1:]}" if escaped.startswith(".") else escaped


def size_bytes(path: Path) -> int:
    """Links count as themselves."""
    if path.is_symlink() or not path.is_dir():
        return path.lstat().st_size
    return sum(map(size_bytes, path.iterdir()))
