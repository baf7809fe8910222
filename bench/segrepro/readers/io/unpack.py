"""Unpacking archives without trusting them, and without touching the files that are already there."""

import filecmp
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from segrepro.errors import InputError
from segrepro.progress import say

_TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, KeyError)


class BadArchiveError(InputError):
    """Says what is wrong with a file, as the rest of a sentence that starts with its name."""


def is_inside(name: str) -> bool:
    """Whether a path stays within the folder it is joined to, on every operating system."""
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts


def check_contents(path: Path, filename: str) -> None:
    """Refuse what `unpack` would, as far as the list of members shows."""
    with _opened(path, filename):
        pass


def unpack(path: Path, filename: str, folder: Path) -> list[str]:
    """Write the files of an archive, or a lone file, into `folder`, and return their names there.

    `filename`, the published name, gives the format.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with _opened(path, filename) as (archive, sizes):
        needed, free = sum(sizes.values()), shutil.disk_usage(folder).free
        if needed > free:
            raise InputError(
                f"{path} unpacks to {needed:,} bytes, and the disk has {free:,} free. "
                "Make room, or choose another --data."
            )
        say(f"Unpacking {filename}")
        if isinstance(archive, tarfile.TarFile):
            archive.extractall(folder, filter="data")
        elif archive:
            archive.extractall(folder)
        else:
            shutil.copyfile(path, folder / filename)
    if broken := [name for name in sizes if not (folder / name).exists()]:
        raise BadArchiveError(f"holds {broken[0]}, which is not a plain file or a link to one")
    return list(sizes)


def merge(source: Path, target: Path) -> list[Path]:
    """Move all that `target` lacks into it, unless something is in the way. Returns its files that differ."""
    pairs = list(_counterparts(source, target))
    differing = [old for new, old in pairs if old.exists() and not filecmp.cmp(new, old, shallow=False)]
    for new, old in pairs:
        if not old.exists():
            shutil.move(new, old)
    return differing


def _counterparts(source: Path, target: Path) -> Iterator[tuple[Path, Path]]:
    for new in sorted(source.iterdir()):
        old = target / new.name
        if new.is_dir() and old.is_dir():
            yield from _counterparts(new, old)
        elif (new.is_file() and old.is_file()) or not (old.exists() or old.is_symlink()):
            yield new, old
        else:
            kind = "folder" if new.is_dir() else "file"
            raise InputError(f"{old} is in the way of the dataset's {kind} of that name. Move it.")


@contextmanager
def _opened(
    path: Path, filename: str
) -> Iterator[tuple[tarfile.TarFile | zipfile.ZipFile | None, dict[str, int]]]:
    """The archive, or None for a lone file, and the size in bytes of each file that it holds."""
    try:
        if filename.lower().endswith(".zip"):
            with zipfile.ZipFile(path) as zipped:
                files = [entry for entry in zipped.infolist() if not entry.is_dir()]
                if any(entry.flag_bits & 1 for entry in files):
                    raise BadArchiveError("needs a password")
                for entry in files:
                    entry.filename = _checked(entry.filename)
                yield zipped, {entry.filename: entry.file_size for entry in files}
        elif filename.lower().endswith(_TAR_SUFFIXES):
            with tarfile.open(path) as tar:
                sizes = {_checked(member.name): member.size for member in tar if not member.isdir()}
                _check_ending(tar)
                yield tar, sizes
        else:
            yield None, {_checked(filename): path.stat().st_size}
    except tarfile.FilterError as error:
        raise BadArchiveError(
            f"holds {error.tarinfo.name}, a link to outside it or not a plain file"
        ) from error
    except (*_DAMAGE, OSError) as error:
        # gzip and bz2 report damage as an OSError with no number; one with a number is the disk's.
        if isinstance(error, OSError) and error.errno is not None:
            raise
        raise BadArchiveError("is damaged or cut short") from error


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
