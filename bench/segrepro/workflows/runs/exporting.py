"""`runs export`: finished runs, without the data that they saw or the paths of this machine."""

import json
import shutil
import struct
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

from segrepro.catalog.catalog import Catalog
from segrepro.catalog.targets import select
from segrepro.errors import InputError, NotComparableError
from segrepro.files import read_text, write_text
from segrepro.formatting import counted, in_units
from segrepro.store.exchange import RECORD, shared_files, write_zip
from segrepro.store.locks import store_shared
from segrepro.store.portable import portable, without_paths
from segrepro.store.results import Binding
from segrepro.store.run_result import RunResult
from segrepro.store.runs import find_runs, give_name, stored_runs, unknown_run, with_needs
from segrepro.store.store import WEIGHTS, Store, size_bytes

_OTHER_ARCHIVES = (".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z")
_HEADER_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Exported:
    to: Path
    runs: list[str]
    unfinished: list[str]
    """Those of the runs that have jobs still to do."""
    jobs: int
    weights: int
    size_bytes: int


def export(
    catalog: Catalog, store: Store, names: Sequence[str], profile: str | None, to: Path, weights: bool
) -> Exported:
    """`to` is a new folder, or a new file that ends in .zip. It appears whole or not at all."""
    if to.suffix.lower() in _OTHER_ARCHIVES:
        raise InputError(f"--to {to}: an export is a folder or a .zip file. Name one of those.")
    if to.is_symlink() or (to.exists() and (to.is_file() or any(to.iterdir()))):
        raise InputError(f"--to {to} already exists. Delete it, or name another.")
    with ExitStack() as held:
        with suppress(OSError):  # nobody can clean a read-only store
            held.enter_context(store_shared(store))
        runs = _chosen(catalog, store, names, profile)
        done = [
            key
            for key in with_needs(store, (k for run in runs for k in run.keys))
            if store.state(key) == "done"
        ]
        # Proposals are made from the images, and are made again when a job needs them.
        keys = [key for key in done if store.record(key).kind != "propose"]
        if not keys:
            raise NotComparableError(
                f"{store.root} has no finished work to export. See `segrepro runs list`."
            )
        to.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(held.enter_context(TemporaryDirectory(prefix=".segrepro-", dir=to.parent)))
        draft = Store(scratch / "store")
        _fill(draft, store, runs, keys, weights)
        carried = sum((draft.folder(key) / WEIGHTS).exists() for key in keys)
        if to.suffix.lower() == ".zip":
            write_zip(draft.root, scratch / "export.zip")
        (scratch / "export.zip" if to.suffix.lower() == ".zip" else draft.root).replace(to)
    unfinished = [run.name for run in runs if not run.keys or not set(run.keys) <= set(done)]
    return Exported(to, [run.name for run in runs], unfinished, len(keys), carried, size_bytes(to))


def describe_export(exported: Exported) -> str:
    parts = (
        counted(len(exported.runs), "run"),
        counted(exported.jobs, "job"),
        counted(exported.weights, "weights file"),
    )
    text = f"Wrote {exported.to} ({in_units(exported.size_bytes)}): {', '.join(parts)}."
    return text + (f"\nNot finished: {', '.join(exported.unfinished)}." if exported.unfinished else "")


def _chosen(catalog: Catalog, store: Store, names: Sequence[str], profile: str | None) -> list[RunResult]:
    chosen = [] if names else stored_runs(store)
    for name in names:
        chosen += find_runs(store, name) or _of_a_target(catalog, store, name)
    return [
        run
        for run in {(run.name, run.keys): run for run in chosen}.values()
        if not (profile and run.binding.paper and run.binding.profile != profile)
    ]


def _of_a_target(catalog: Catalog, store: Store, name: str) -> list[RunResult]:
    bound = [(run, run.binding) for run in stored_runs(store) if run.binding.paper]
    if whole_paper := [run for run, binding in bound if binding.paper == name]:
        return whole_paper
    paper = name.rpartition(":")[0]
    if not any(each in catalog.paper_sources or (each and Path(each).exists()) for each in (name, paper)):
        raise unknown_run(store, name, "run or target", catalog.paper_sources)
    (target,) = select(catalog, [name])
    wanted = {(target.paper.name, need.run) for need in target.needs}
    if found := [run for run, binding in bound if (binding.paper, binding.run) in wanted]:
        return found
    raise NotComparableError(f"{store.root} has no run of {name}. Run `segrepro reproduce {name}` first.")


def _fill(draft: Store, store: Store, runs: Sequence[RunResult], keys: Sequence[str], weights: bool) -> None:
    draft.create()
    for key in keys:
        draft.folder(key).mkdir(parents=True)
        for path in shared_files(store, key):
            copy = draft.folder(key) / path.name
            if path.name == RECORD:
                write_text(copy, json.dumps(_scrubbed(json.loads(read_text(path))), indent=1) + "\n")
            elif path.name != WEIGHTS:
                shutil.copyfile(path, copy)
            elif weights:
                _copy_weights(path, copy)
    for run in runs:
        if run.binding.paper:
            # As reports shorten its paths, so that the export reports the same.
            fields = portable(run.binding).model_dump()
            draft.bind(Binding.model_validate(fields | {"settings": _scrubbed(run.binding.settings)}))
        else:
            give_name(replace(run, store=draft))


def _scrubbed(value: Any) -> Any:
    """A path keeps its last part, which is all that a run's digest reads of it."""
    if isinstance(value, dict):
        return {name: _scrubbed(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_scrubbed, value))
    if isinstance(value, str):
        return f"…/{PurePosixPath(value).name}" if value.startswith(("/", "~/")) else without_paths(value)
    return value


def _copy_weights(path: Path, copy: Path) -> None:
    """The header holds the model's definition, which may name local files. The tensors are only copied."""
    with path.open("rb") as source, copy.open("wb") as file:
        try:
            (length,) = _HEADER_LENGTH.unpack(source.read(_HEADER_LENGTH.size))
            text = source.read(min(length, path.stat().st_size))
            header = json.loads(text)
            stored = {name: json.loads(value) for name, value in header.get("__metadata__", {}).items()}
        except (struct.error, ValueError) as error:
            raise InputError(f"{path} is damaged. Train it again, or leave out --weights.") from error
        if (scrubbed := _scrubbed(stored)) != stored:
            header["__metadata__"] = {name: json.dumps(value) for name, value in scrubbed.items()}
            text = json.dumps(header).encode()
            text += b" " * (-len(text) % 8)  # keeps the tensors aligned
        file.write(_HEADER_LENGTH.pack(len(text)) + text)
        shutil.copyfileobj(source, file)
