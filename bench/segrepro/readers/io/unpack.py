"""Unpacking archives without trusting them, and without touching the files that are already there."""

import filecmp
import lzma
import posixpath
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO

from segrepro.errors import InputError
from segrepro.progress import track

_TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError)


class BadArchiveError(InputError):
    """Says what is wrong with a file, as the rest of a sentence that starts with its name."""


@dataclass(frozen=True)
class _Member:
    name: str
    size_bytes: int
    open: Callable[[], IO[bytes]]


def is_inside(name: str) -> bool:
    """Whether a path stays within the folder it is joined to, on every operating system."""
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts


def check_contents(path: Path, filename: str) -> None:
    """Refuse what `unpack` would, as far as the list of members shows."""
    with _members(path, filename):
        pass


def unpack(path: Path, filename: str, folder: Path) -> list[str]:
    """Write the files of an archive, or a lone file, into `folder`, and return their names there.

    `filename`, the published name, gives the format. Only plain files are written: a link becomes a copy.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with _members(path, filename) as members:
        needed, free = sum(member.size_bytes for member in members), shutil.disk_usage(folder).free
        if needed > free:
            raise InputError(
                f"{path} unpacks to {needed:,} bytes, and the disk has {free:,} free. "
                "Make room, or choose another --data."
            )
        for member in track(members, f"Unpacking {filename}", len(members)):
            target = folder / member.name
            target.parent.mkdir(parents=True, exist_ok=True)
            with member.open() as source, target.open("wb") as file:
                shutil.copyfileobj(source, file)
        return [member.name for member in members]


def merge(source: Path, target: Path) -> list[Path]:
    """Move all that `target` lacks into it, or on a failure nothing. Returns its files that differ."""
    added: list[Path] = []
    try:
        return list(_merge(source, target, added))
    except BaseException:
        for path in added:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        raise


def _merge(source: Path, target: Path, added: list[Path]) -> Iterator[Path]:
    for new in sorted(source.iterdir()):
        old = target / new.name
        if not old.exists() and not old.is_symlink():
            added.append(old)
            shutil.move(new, old)
        elif new.is_dir() and old.is_dir():
            yield from _merge(new, old, added)
        elif not (new.is_file() and old.is_file()):
            kind = "folder" if new.is_dir() else "file"
            raise InputError(f"{old} is in the way of the dataset's {kind} of that name. Move it.")
        elif not filecmp.cmp(new, old, shallow=False):
            yield old


@contextmanager
def _members(path: Path, filename: str) -> Iterator[list[_Member]]:
    try:
        if filename.lower().endswith(".zip"):
            with zipfile.ZipFile(path) as zipped:
                yield [_zip_member(zipped, entry) for entry in zipped.infolist() if not entry.is_dir()]
        elif filename.lower().endswith(_TAR_SUFFIXES):
            with tarfile.open(path) as tar:
                entries = tar.getmembers()
                _check_ending(tar)
                yield [_tar_member(tar, entry) for entry in entries if not entry.isdir()]
        else:
            yield [_Member(_checked(filename), path.stat().st_size, lambda: path.open("rb"))]
    except (*_DAMAGE, OSError) as error:
        # gzip and bz2 report damage as an OSError with no number; one with a number is the disk's.
        if isinstance(error, OSError) and error.errno is not None:
            raise
        raise BadArchiveError("is damaged or cut short") from error


def _zip_member(zipped: zipfile.ZipFile, entry: zipfile.ZipInfo) -> _Member:
    name = _checked(entry.filename)
    if entry.flag_bits & 1:
        raise BadArchiveError("needs a password")
    if entry.external_attr >> 28 == 0o12:
        raise BadArchiveError(f"holds a link, {name}")
    return _Member(name, entry.file_size, partial(zipped.open, entry))


def _tar_member(tar: tarfile.TarFile, entry: tarfile.TarInfo) -> _Member:
    name = _checked(entry.name)
    if entry.issym() or entry.islnk():
        beside = posixpath.dirname(name) if entry.issym() else ""
        linked = posixpath.normpath(posixpath.join(beside, entry.linkname))
        found = (other for other in tar.getmembers() if posixpath.normpath(other.name) == linked)
        original = next(found, None) if is_inside(linked) else None
        if original is None:
            raise BadArchiveError(f"holds a link, {name}, to {entry.linkname}, which is outside it")
        entry = original
    if not entry.isreg():
        raise BadArchiveError(f"holds {name}, which is not a plain file")
    return _Member(name, entry.size, partial(tar.extractfile, entry))  # type: ignore[arg-type]


def _check_ending(tar: tarfile.TarFile) -> None:
    """tarfile takes a missing or broken header for the end, so look for the real mark: blocks of zeros."""
    stream = tar.fileobj
    if stream.tell() != tar.offset + tarfile.BLOCKSIZE or any(stream.read(tarfile.BLOCKSIZE)):
        raise tarfile.ReadError
    while stream.read(2**20):  # gzip compares its checksum on reaching the end.
        pass


def _checked(name: str) -> str:
    if not is_inside(name):
        raise BadArchiveError(f"holds a path outside its folder, {name}")
    return PureWindowsPath(name).as_posix()
