"""Downloads, verifies and unpacks a dataset's archives."""

import hashlib
import tempfile
import time
from pathlib import Path

from filelock import FileLock

from segrepro.catalog.definitions import Archive, DatasetDefinition
from segrepro.errors import InputError, MissingDataError
from segrepro.files import read_text, write_text
from segrepro.progress import say
from segrepro.readers.io.transfer import WEB_PAGE, PartialDownload, TransferError, is_web_page
from segrepro.readers.io.unpack import BadArchiveError, check_contents, is_inside, merge, unpack

DOWNLOADS = "downloads"
"""The folder, under the data folder, that keeps each archive and the list of the files it gave."""

_PAUSES_SECONDS = (0, 1, 4, 15)
"""Before each round of an archive's addresses."""
_LONGEST_PAUSE_SECONDS = 120


def fetch(definition: DatasetDefinition, data: Path, archives: list[Path]) -> None:
    """Put a dataset under `data`. Each of the local `archives` takes the place of a download.

    Nothing is added to the dataset until every archive has been verified and unpacked, and no file
    that is already there is replaced.
    """
    _check_definition(definition)
    local = _match(definition, archives)
    for heading, text in (("Credit", definition.credit), ("Terms", definition.terms)):
        if text:
            say(f"{heading}: {text}")
    try:
        (data / DOWNLOADS).mkdir(parents=True, exist_ok=True)
        with FileLock(data / DOWNLOADS / ".lock"):
            _install(_obtain(definition, data, local), data)
    except OSError as error:
        raise InputError(
            f"Cannot fetch {definition.name} into {data}: {error.strerror} ({error.filename or data}). "
            "Put that right, or choose another --data."
        ) from error


def _check_definition(definition: DatasetDefinition) -> None:
    where = definition.source or definition.name
    if not definition.archives:
        raise InputError(f"{where} lists no archives, so there is nothing to fetch.")
    for archive in definition.archives:
        if not is_inside(archive.into) or Path(archive.filename).name != archive.filename:
            raise InputError(
                f'{where}, archives: "{archive.filename}" into "{archive.into}" needs a bare file name, '
                "and a relative folder inside the data folder."
            )
        if archive.checksum and archive.checksum.partition(":")[0] not in hashlib.algorithms_guaranteed:
            raise InputError(f'{where}, archives: start "{archive.checksum}" with sha256:, sha1: or md5:.')


def _match(definition: DatasetDefinition, paths: list[Path]) -> dict[Archive, Path]:
    """The archive that each local file stands for: by name or, as browsers rename files, by contents."""
    known = definition.archives
    matched: dict[Archive, Path] = {}
    for path in paths:
        if not path.is_file():
            raise InputError(f"There is no file at {path}. Check the path.")
        named = [archive for archive in known if len(known) == 1 or archive.filename == path.name]
        same = (archive for archive in known if archive.checksum and _has_checksum(path, archive.checksum))
        archive = named[0] if named else next(same, None)
        if archive is None:
            names = ", ".join(archive.filename for archive in known)
            raise InputError(f"{path} is none of {definition.name}'s archives. Name it as one of: {names}.")
        if matched.setdefault(archive, path) != path:
            raise InputError(f"{matched[archive]} and {path} both stand for {archive.filename}. Give one.")
    return matched


def _obtain(definition: DatasetDefinition, data: Path, local: dict[Archive, Path]) -> dict[Archive, Path]:
    """A verified file for each archive that is still to unpack."""
    files = {}
    behind_login = []
    # Files on disk come first, so that a faulty one is refused before a long download.
    for archive in sorted(definition.archives, key=lambda archive: archive not in local):
        path = local.get(archive, data / DOWNLOADS / archive.filename)
        if archive not in local and _is_unpacked(archive, data):
            say(f"{archive.filename} is already unpacked.")
        elif path.is_file():
            try:
                _verify(path, archive)
            except BadArchiveError as fault:
                raise _refusal(path, fault) from None
            files[archive] = path
        elif archive.login:
            behind_login.append(
                f"{archive.filename} needs a login. Download it yourself from {' or '.join(archive.urls)}, "
                f"then run: segrepro data fetch {definition.name} --archive {archive.filename}"
            )
        else:
            _download(archive, path)
            files[archive] = path
    if len(behind_login) == len(definition.archives):
        raise MissingDataError("\n".join(behind_login))
    for explanation in behind_login:
        say(f"Skipped: {explanation}")
    return files


def _install(files: dict[Archive, Path], data: Path) -> None:
    names = {}
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=data / DOWNLOADS) as staging:
        for archive, path in files.items():
            try:
                names[archive] = unpack(path, archive.filename, Path(staging, archive.into))
            except BadArchiveError as fault:
                raise _refusal(path, fault) from None
        differing = merge(Path(staging), data)
    for archive, unpacked in names.items():
        write_text(_receipt(archive, data), "".join(f"{name}\n" for name in unpacked))
        say(f"Unpacked {archive.filename} into {data / archive.into}.")
    if differing:
        say(
            f"Kept {len(differing):,} of your files that differ from the archives', such as {differing[0]}. "
            "To have the archives' versions, move yours away and fetch again."
        )


def _receipt(archive: Archive, data: Path) -> Path:
    return data / DOWNLOADS / f"{archive.filename}.files"


def _is_unpacked(archive: Archive, data: Path) -> bool:
    receipt, folder = _receipt(archive, data), data / archive.into
    return receipt.is_file() and all((folder / name).is_file() for name in read_text(receipt).splitlines())


def _download(archive: Archive, path: Path) -> None:
    """Try every address, and then again those whose failure may pass."""
    partial = PartialDownload(archive, path.parent)
    failures: dict[str, TransferError] = {}
    for pause in _PAUSES_SECONDS:
        urls = [url for url in archive.urls if url not in failures or failures[url].transient]
        if urls and pause:
            asked = min(failures[url].wait_seconds for url in urls)
            pause = min(max(pause, asked), _LONGEST_PAUSE_SECONDS)
            say(f"Trying again in {pause} s.")
            time.sleep(pause)
        for url in urls:
            try:
                _download_from(url, partial)
            except TransferError as failure:
                failures[url] = failure
            else:
                partial.path.replace(path)
                return partial.discard()
    lines = [f"Could not download {archive.filename}:"]
    lines += [f"  {url} {failure}" for url, failure in failures.items()]
    if partial.size_bytes:
        lines.append(f"The first {partial.size_bytes:,} bytes are kept, and the next try goes on from there.")
    lines.append("Try again later, or get the file another way and pass it with --archive.")
    raise InputError("\n".join(lines))


def _download_from(url: str, partial: PartialDownload) -> None:
    """Complete and verify the file, reconnecting for as long as each connection adds to it."""
    inherited = partial.size_bytes
    while True:
        before = partial.size_bytes
        say(f"Downloading {url}" + (f", from byte {before:,}" if before else ""))
        try:
            partial.complete_from(url)
            return _verify(partial.path, partial.archive)
        except TransferError as failure:
            if not failure.transient or partial.size_bytes <= before:
                raise
        except BadArchiveError as fault:
            partial.discard()
            if not inherited:  # Otherwise the fault may lie in the bytes from another address or run.
                raise TransferError(str(fault)) from None
            inherited = 0


def _verify(path: Path, archive: Archive) -> None:
    with path.open("rb") as file:
        if is_web_page(file.read(512)):
            raise BadArchiveError(WEB_PAGE)
    size_bytes = path.stat().st_size
    if size_bytes == 0:
        raise BadArchiveError("is empty")
    if archive.size_bytes not in (None, size_bytes):
        raise BadArchiveError(f"has {size_bytes:,} bytes instead of {archive.size_bytes:,}")
    if not archive.checksum:
        check_contents(path, archive.filename)
        say(f"{archive.filename} has no known checksum. This copy's is sha256:{_hash(path, 'sha256')}.")
    elif not _has_checksum(path, archive.checksum):
        raise BadArchiveError(f"does not have the checksum {archive.checksum}")


def _has_checksum(path: Path, checksum: str) -> bool:
    algorithm, _, expected = checksum.partition(":")
    return _hash(path, algorithm) == expected.lower()


def _hash(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def _refusal(path: Path, fault: BadArchiveError) -> InputError:
    return InputError(f"{path} {fault}. Nothing was unpacked. Replace it with a good copy, or remove it.")
