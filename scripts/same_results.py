"""Every number in a store and its reports, apart from times, so that two runs can be compared."""

import csv
from pathlib import Path
from typing import Any

import numpy as np

from segrepro.files import file_digest
from segrepro.store.store import WEIGHTS, Store

_OF_A_TIME = ("measured", "low", "high", "difference", "seed_sd", "seed_values", "note")


def results(store_folder: Path, out: Path) -> dict[str, Any]:
    store, found = Store(store_folder), {}
    for record in store.records():
        name, folder = f"{record.kind} {record.label} ({record.key})", store.folder(record.key)
        found[f"{name}: result"] = _untimed(record.result)
        if (folder / WEIGHTS).exists():
            found[f"{name}: weights"] = file_digest(folder / WEIGHTS)
        for path in folder.glob("*.npz"):
            with np.load(path) as arrays:
                found |= {f"{name}: {key}": (arrays[key].shape, arrays[key].tobytes()) for key in arrays}
    with (out / "results.csv").open(newline="", encoding="utf-8-sig") as file:
        for number, row in enumerate(csv.DictReader(file)):
            timed = "training time" in row["protocol"]
            kept = {key: value for key, value in row.items() if not (timed and key in _OF_A_TIME)}
            found[f"results.csv {number}: {row['table']}, {row['row']}, {row['column']}"] = kept
    return found


def differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return sorted(name for name in first.keys() | second.keys() if first.get(name) != second.get(name))


def _untimed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _untimed(each) for key, each in value.items() if not key.endswith("seconds")}
    return [_untimed(each) for each in value] if isinstance(value, list) else value
