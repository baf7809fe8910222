"""An export: a store that holds only whitelisted files, as a folder or a zip file."""

import json
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory

from safetensors import SafetensorError, safe_open

from segrepro.errors import InputError
from segrepro.files import read_text
from segrepro.store.results import Binding, JobRecord
from segrepro.store.runs import KEY, NAMED_KINDS, bound_run
from segrepro.store.store import MARKER, REDO, WEIGHTS, Store

RECORD = "done.json"
SERVER_RESULTS = "server-*.json"

_NAME = r"[\w%@+~-][\w%@+~.-]*"
_SHARED = re.compile(
    rf"store\.json|index/{_NAME}/{_NAME}/{_NAME}\.json|names/({'|'.join(NAMED_KINDS)})/{_NAME}"
    rf"|jobs/{KEY.pattern}/(done\.json|evaluation\.(json|npz)|server-{_NAME}\.json|weights\.safetensors)",
    re.ASCII,
)
_UNREADABLE = (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error, SafetensorError)
_AGAIN = "Nothing was imported. Export or copy it again."


def shared_files(store: Store, key: str) -> list[Path]:
    """A job's files that may be exported. The record, which marks it as done, is last."""
    files = [path for path in store.folder(key).iterdir() if _SHARED.fullmatch(f"jobs/{key}/{path.name}")]
    return sorted(files, key=lambda path: (path.name == RECORD, path.name))


def write_zip(folder: Path, path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            stored = zipfile.ZIP_STORED if file.name == WEIGHTS else None
            archive.write(file, file.relative_to(folder).as_posix(), stored)


@contextmanager
def opened_export(path: Path) -> Iterator[Store]:
    """The export as a store, once all of it has been checked. Any store's folder is one too."""
    if path.is_dir():
        yield _checked(path, path)
    elif path.is_file():
        with TemporaryDirectory(prefix="segrepro-") as scratch:
            yield _checked(_unzipped(path, Path(scratch)), path)
    else:
        raise InputError(f"No export at {path}. Check the path.")


def _unzipped(path: Path, scratch: Path) -> Path:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            for name in names:
                if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
                    raise InputError(f'{path} holds the path "{name}", which leads outside it. {_AGAIN}')
            # Zipping an export's folder by hand puts everything one level down.
            top = min((name for name in names if Path(name).name == MARKER), key=len, default="")
            top = top.removesuffix(MARKER)
            members = [
                archive.getinfo(name)
                for name in names
                if name.startswith(top) and _SHARED.fullmatch(name.removeprefix(top))
            ]
            needed, free = sum(member.file_size for member in members), shutil.disk_usage(scratch).free
            if needed > free:
                raise InputError(
                    f"{path} unpacks to {needed:,} bytes, and {scratch.parent} has {free:,} free. "
                    "Unzip it elsewhere, and import that folder."
                )
            archive.extractall(scratch, members)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{path} is not a whole zip file ({error}). {_AGAIN}") from error
    return scratch / top


def _checked(root: Path, shown: Path) -> Store:
    if not (root / MARKER).is_file():
        raise InputError(
            f"{shown} is not an export: it has no {MARKER}. Make one with `segrepro runs export`."
        )
    try:
        store = Store(root)
        _check(store)
    except InputError as error:
        message = str(error).replace("choose another --store", "ask for an export from this version")
        raise InputError(message.replace(REDO, _AGAIN).replace(str(root), str(shown))) from error
    return store


def _check(store: Store) -> None:
    for pattern in ("jobs", "jobs/*", "jobs/*/*", "index/**/*", "index", "names/**/*", "names"):
        for link in filter(Path.is_symlink, store.root.glob(pattern)):
            raise InputError(f"{link} is a link, and an export holds plain files only. {_AGAIN}")
    referred = [key for binding in store.bindings() for key in _keys_of(store, binding)]
    referred += [key for kind in NAMED_KINDS for key in store.names(kind).values()]
    for key in store.keys():  # noqa: SIM118
        if store.state(key) == "done":
            record = store.record(key)
            if record.key != key:
                raise InputError(f"{store.folder(key)} holds the record of job {record.key}. {_AGAIN}")
            referred += [key, *record.needs]
            try:
                _read_everything(store, record)
            except _UNREADABLE as error:
                cause = str(error).partition("\n")[0].removesuffix(".")
                raise InputError(f"{store.folder(key)} is damaged ({cause}). {_AGAIN}") from error
    for key in referred:
        if not KEY.fullmatch(key):
            raise InputError(f'{store.root} refers to "{key}", which is no job\'s key. {_AGAIN}')


def _keys_of(store: Store, binding: Binding) -> tuple[str, ...]:
    if not (binding.profile and binding.paper and binding.run):
        raise InputError(f"{store.root} has a run with no name. {_AGAIN}")
    return bound_run(store, binding).keys


def _read_everything(store: Store, record: JobRecord) -> None:
    """NumPy refuses pickled arrays unless it is told otherwise, and safetensors holds no code."""
    folder = store.folder(record.key)
    if record.kind == "size":
        store.size(record.key)
    elif record.kind == "train" and record.result.get("steps"):
        store.training(record.key)
    elif record.kind == "evaluate":
        evaluation = store.evaluation(record.key)
        shape = (len(evaluation.ids), 3, len(evaluation.classes))
        if any(counts.shape != shape or counts.dtype.kind != "i" for counts in evaluation.counts.values()):
            raise ValueError("its counts do not fit its images and classes")
        for path in folder.glob(SERVER_RESULTS):
            scores = json.loads(read_text(path))
            if not isinstance(scores, dict) or not all(
                isinstance(scores.get(name), int | float) for name in evaluation.classes
            ):
                raise ValueError(f"{path.name} lacks a class's score")
    if (folder / WEIGHTS).exists():
        safe_open(folder / WEIGHTS, "np").keys()
