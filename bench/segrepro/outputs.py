"""The output guard: segrepro replaces or deletes only files that it wrote, and that nobody changed since.

Each output folder has a ledger, with the digest of every file that was written there.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import quote, unquote

from segrepro.errors import InputError
from segrepro.files import replacing, write_text

LEDGER = ".segrepro-outputs"
LOCAL_LEDGER = f"{LEDGER}.local"
"""Of the files that git skips. Their digests must stay as they are when a checkout changes the rest."""

_REMARK = rb"(Stand-in: the demo profile|(Quick|Fast|Paper) profile: )"
_PNG, _QUICK_PNG = rb"\x89PNG", rb"\x89PNG.{37}x\x01"
# Version 0.1 kept no ledger. Its files are known by how they begin, and its pictures also by a companion.
_UNLISTED = {
    "*.md": rb"(# [^\n]*\n\n|> \*\*)" + _REMARK,
    "*.tex": b"% " + _REMARK,
    "*.csv": rb"paper,(table,dataset,row,column,published|section,claim),|dataset,(row,removed|image,row),",
    "*.png": _PNG + rb".{37}Comment\0[0-9a-f]{16}",
    "*.tar.gz": rb"\x1f\x8b\x08\0{5}",
    "*": rb'## Regression gate: |<\?xml[^>]*>\s*<testsuites>\s*<testsuite name="segrepro check"',
    "index.html": rb'<!doctype html><html lang="en"><meta charset="utf-8"><title>(Stand-in: )?Results of',
    ".cache.json": rb'\{.*"sources": ',
    "evaluation.json": rb'\{.*"protocol":\{"dataset"',
    "evaluation.npz": rb"PK(.{28}(counts|arrays)/|\x05\x06)",
    "summary.json": rb'\{\s+"pacc": .*"classes_averaged": ',
    "classes.csv": b"index,name,iou,low,high,accuracy,true_pixels,predicted_pixels",
    "images.csv": b"id,miou,pacc,wrong_pixels",
    "details.md": b"# Evaluation\n\nProtocol: ",
    "comparison.md": rb"# Comparison\n\n\| +\| +pAcc",
    "comparison.json": rb'\{\s+"a": \{\s+"name": .*"changed_images"',
    "comparison.csv": b"metric,class,a,b,difference,",
    "profile.json": rb'\[\n\{"model": .*"latency_ms"',
    "profile*.csv": rb"(model|protocol),[^\n]*,forward_images_per_second,",
    "profile.md": rb"# Profile\n.*\(profile.png\)",
    "*-b[0-9]*-*x*.json": rb'\s*\{\s*"schemaVersion"',
    "curves.csv": b"run,data,device,seed,step,",
    "curves.md": rb"# Convergence\n.*\(curves.png\)",
    "*/events.out.tfevents.*": rb".{12,40}brain.Event",
    "overlays/*": _QUICK_PNG,
}
_COMPANIONS = {
    "confusion.png": "details.md",
    "profile*.png": "profile.md",
    "curves.png": "curves.md",
    "gallery/[0-9]*": "evaluation.json",
    "predictions/*": "overlays/{}",
}

Ledger = dict[str, set[str]]
"""The digests that each file may have, by its path under the folder."""


class Outputs:
    """The files that one command writes under `root`. Make it before any long work, with their `names`.

    It refuses at once if one of them is an input, or is there already and is not segrepro's. `inputs`
    are the files that the command reads, and the folders in which nothing may be written.
    """

    def __init__(self, root: Path, names: Iterable[str] = (), inputs: Iterable[Path | None] = ()) -> None:
        self.root = root
        self.private: set[str] = set()
        """The names that git skips."""
        self._inputs = {os.path.realpath(path): path for path in inputs if path}
        self._listed = read_ledger(root)
        self._written: Ledger = {}
        self.check(names)

    def check(self, names: Iterable[str]) -> None:
        paths = {name: self.root / name for name in names}
        for folder in {self.root, *(path.parent for path in paths.values())}:
            self._check_folder(folder)
        for path in paths.values():
            if given := self._inputs.get(os.path.realpath(path)):
                raise InputError(f"Writing {path} would overwrite the input {given}. Write elsewhere.")
        if foreign := [str(path) for name, path in paths.items() if not self._is_replaceable(name)]:
            more = f" and {len(foreign) - 5:,} more" if len(foreign) > 5 else ""
            raise InputError(
                f"This would overwrite {', '.join(foreign[:5])}{more}, which segrepro did not write, or "
                "which has been changed since. Move that away, or write elsewhere."
            )

    def write(self, files: Mapping[str, str | bytes | None]) -> None:
        """Write all of `files`, or refuse all. None removes a file that segrepro wrote earlier."""
        self._listed = read_ledger(self.root)
        kept = {name: content for name, content in files.items() if content is not None}
        self.check(kept)
        stale = [name for name in files.keys() - kept.keys() if self._is_replaceable(name)]
        for name in stale:
            if os.path.realpath(self.root / name) not in self._inputs:
                (self.root / name).unlink(missing_ok=True)
                self._written[name] = set()
        for name, content in kept.items():
            path, data = self.root / name, content.encode() if isinstance(content, str) else content
            self._list(name, data)
            if not path.exists() or path.read_bytes() != data:
                with replacing(path) as draft:
                    draft.write_bytes(data)
        self.close()

    @contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """Yield a temporary path to write one file to. Call `close` after the last."""
        self.check([name])
        with replacing(self.root / name) as draft:
            yield draft
            self._list(name, draft.read_bytes())

    def close(self) -> None:
        """Drop the digests of replaced files from the ledgers."""
        for path in filter(Path.exists, [self.root / LEDGER, self.root / LOCAL_LEDGER]):
            own = {
                name: set() if self._ledger_of(name) != path else now for name, now in self._written.items()
            }
            listed = sorted((_read(path) | own).items())
            text = "".join(_line(name, digest) for name, digests in listed for digest in sorted(digests))
            if text != path.read_text(errors="replace"):
                write_text(path, text)

    def _list(self, name: str, data: bytes) -> None:
        """The ledger grows before a file is replaced, so that after a crash either version is known."""
        self._written[name] = {digest := _digest(data)}
        if digest not in self._listed.setdefault(name, set()):
            self._listed[name].add(digest)
            self.root.mkdir(parents=True, exist_ok=True)
            with self._ledger_of(name).open("a") as ledger:
                ledger.write(_line(name, digest))

    def _ledger_of(self, name: str) -> Path:
        return self.root / (LOCAL_LEDGER if name in self.private else LEDGER)

    def _check_folder(self, folder: Path) -> None:
        real = Path(os.path.realpath(folder))
        for above in (real, *real.parents):
            if given := self._inputs.get(str(above)):
                raise InputError(
                    f"{folder} is in the input {given}, where a picture would pass for a mask or a photo. "
                    "Write elsewhere."
                )
        existing = next(above for above in (real, *real.parents) if above.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(f"Cannot write in {folder}: {existing} is a file, or is read-only.")

    def _is_replaceable(self, name: str) -> bool:
        path = self.root / name
        if not path.is_file():
            return not os.path.lexists(path)
        data = path.read_bytes()
        if name in self._listed:
            return not data or _digest(data) in self._listed[name]
        return not data or self._is_of_version_0_1(name)

    def _is_of_version_0_1(self, name: str) -> bool:
        if name in self._listed or not (self.root / name).is_file():
            return False
        data = _with_lf((self.root / name).read_bytes())
        for pattern, companion in _COMPANIONS.items():
            if fnmatch(name, pattern) and re.match(_PNG, data):
                return self._is_of_version_0_1(companion.format(name.partition("/")[2]))
        return any(fnmatch(name, each) and re.match(start, data, re.S) for each, start in _UNLISTED.items())


def read_ledger(folder: Path) -> Ledger:
    shared, local = _read(folder / LEDGER), _read(folder / LOCAL_LEDGER)
    return {name: shared.get(name, set()) | local.get(name, set()) for name in shared | local}


def outputs_in(folder: Path) -> set[str]:
    """The names of the files and subfolders that segrepro wrote in `folder`, which no dataset includes."""
    return {name.partition("/")[0] for name in read_ledger(folder)}


def is_output(path: Path) -> bool:
    """Whether segrepro wrote a file or folder, or all that a folder holds."""
    if path.name in outputs_in(path.parent):
        return True
    held = (each for each in path.iterdir() if not each.name.startswith(".")) if path.is_dir() else iter(())
    return (first := next(held, None)) is not None and is_output(first) and all(map(is_output, held))


def _read(path: Path) -> Ledger:
    listed: Ledger = {}
    text = path.read_text(errors="replace") if path.is_file() else ""
    for digest, name in re.findall(r"(?m)^([0-9a-f]{16}) (\S+)$", text):
        listed.setdefault(unquote(name, errors="surrogateescape"), set()).add(digest)
    return listed


def _line(name: str, digest: str) -> str:
    return f"{digest} {quote(name, errors='surrogateescape')}\n"


def _digest(data: bytes) -> str:
    return hashlib.sha256(_with_lf(data)).hexdigest()[:16]


def _with_lf(data: bytes) -> bytes:
    """A git checkout may change the line endings of text."""
    return data if b"\0" in data else data.replace(b"\r\n", b"\n")
