"""`runs clean`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from segrepro.errors import InputError
from segrepro.formatting import counted, in_units
from segrepro.store.housekeeping import Leftover, delete, leftovers
from segrepro.store.locks import BusyError, locked
from segrepro.store.runs import existing_store
from segrepro.table import Table


def clean(root: Path, unreferenced: bool, deleting: bool) -> list[Leftover]:
    store = existing_store(root)
    with ExitStack() as held:
        try:
            held.enter_context(locked(root / "lock", wait=False))
        except BusyError:
            raise InputError(f"Another command is using {root}. Clean it when that has ended.") from None
        found = leftovers(store, unreferenced)
        for leftover in found if deleting else ():
            delete(leftover)
    return found


def describe_cleaning(found: Sequence[Leftover], deleted: bool) -> str:
    if not found:
        return "There is nothing to delete."
    rows = [(str(each.path), in_units(each.size_bytes), each.reason) for each in found]
    total = f"{counted(len(found), 'item')}, {in_units(sum(each.size_bytes for each in found))}"
    outcome = f"Deleted {total}." if deleted else f"Would delete {total}. Add --yes to do it."
    return f"{Table(('Path', 'Size', 'Why'), rows).text()}\n\n{outcome}"
