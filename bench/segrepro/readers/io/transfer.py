"""One HTTP request for a file, which goes on from the bytes that earlier requests left."""

import math
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import requests
from urllib3.exceptions import HTTPError

from segrepro.catalog.definitions import Archive
from segrepro.files import PARTIAL_SUFFIX, read_text, write_text
from segrepro.progress import track

_MIB = 2**20
_TIMEOUT_SECONDS = 30
_TRY_AGAIN = {408, 425, 429, 500, 502, 503, 504}
_WEB_PAGE_STARTS = (b"<!doctype", b"<html", b"<head", b"<?xml")

WEB_PAGE = "is a web page, perhaps a login or error page"


class TransferError(Exception):
    """Why a request did not complete the file. `transient`: the same address may do better later."""

    def __init__(self, reason: str, *, transient: bool = False, wait_seconds: int = 0) -> None:
        super().__init__(reason)
        self.transient, self.wait_seconds = transient, wait_seconds


def is_web_page(start: bytes) -> bool:
    return start[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith(_WEB_PAGE_STARTS)


class PartialDownload:
    """The bytes of an archive that have come so far, and a note of which file they are the start of."""

    def __init__(self, archive: Archive, folder: Path) -> None:
        self.archive = archive
        self.path = folder / f"{archive.filename}{PARTIAL_SUFFIX}"
        self._note = folder / f"{archive.filename}.source"

    @property
    def size_bytes(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        self._note.unlink(missing_ok=True)

    def complete_from(self, url: str) -> None:
        try:
            if not self._request(url, self.size_bytes):
                self._request(url, 0)
        except (requests.RequestException, HTTPError) as error:
            # requests' errors about the address itself are ValueErrors too.
            lasting = isinstance(error, ValueError | requests.exceptions.SSLError)
            raise TransferError(f"failed: {error}", transient=not lasting) from error

    def _request(self, url: str, offset: int) -> bool:
        """False if the server's file cannot continue the first `offset` bytes."""
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
        with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
            if offset and response.status_code == 416:
                return offset == self.archive.size_bytes
            _raise_for_status(response)
            start, total = _extent(response)
            if total and self.archive.size_bytes not in (None, total):
                is_page = "html" in response.headers.get("Content-Type", "")
                sizes = f"has {total:,} bytes instead of {self.archive.size_bytes:,}"
                raise TransferError(WEB_PAGE if is_page else sizes)
            # A checksum names the file on any mirror. Without one, only the server can say it is unchanged.
            version = response.headers.get("ETag") or response.headers.get("Last-Modified")
            source = self.archive.checksum or f"{url} {version} {total}"
            if start and not (start == offset and self._note.exists() and read_text(self._note) == source):
                return False
            # Servers label .tar.gz files as gzip-encoded, and the checksum is that of the encoded bytes.
            chunks = response.raw.stream(_MIB, decode_content=False)
            first = next(chunks, b"")
            if not start and (not first or is_web_page(first)):
                raise TransferError(WEB_PAGE if first else "is empty")
            pieces: Iterable[bytes] = chain([first], chunks)
            if total:
                pieces = track(pieces, f"{self.archive.filename}, MiB", math.ceil((total - start) / _MIB))
            with self.path.open("ab" if start else "wb") as file:
                write_text(self._note, source)
                file.writelines(pieces)
        if total and self.size_bytes < total:
            raise TransferError(f"stopped at {self.size_bytes:,} of {total:,} bytes", transient=True)
        return True


def _raise_for_status(response: requests.Response) -> None:
    if not response.ok:
        wait = response.headers.get("Retry-After", "")
        raise TransferError(
            f"failed: {response.status_code} {response.reason}",
            transient=response.status_code in _TRY_AGAIN,
            wait_seconds=int(wait) if wait.isdecimal() else 0,
        )


def _extent(response: requests.Response) -> tuple[int, int | None]:
    """Where in the file the body starts, and the whole file's size if the server gives it."""
    if response.status_code != 206:
        return 0, response.raw.length_remaining
    if not (found := re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))):
        raise TransferError("sent a part of the file without saying which")
    return int(found[1]), None if found[2] == "*" else int(found[2])
