"""What is on disk of each dataset in a catalog, found without decoding it."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from segrepro.catalog.catalog import Catalog
from segrepro.errors import InputError, MissingDataError
from segrepro.readers.dataset import Dataset, open_dataset


@dataclass
class Holding:
    name: str
    status: Literal["generated", "complete", "partial", "missing", "faulty"] = "missing"
    description: str = ""
    root: str | None = None
    classes: int | None = None
    splits: dict[str, dict[str, int]] = field(default_factory=dict)
    """Each split's `present` and `expected` number of images."""
    problem: str | None = None


def take_inventory(catalog: Catalog, data: Path | None) -> list[Holding]:
    if data and not data.is_dir():
        raise InputError(f"--data {data} is not a folder. Check the path.")
    holdings = [Holding(name) for name in sorted(catalog.dataset_files)]
    for holding in holdings:
        try:
            definition = catalog.dataset(holding.name)
            holding.description, holding.classes = definition.description, len(definition.classes) or None
            holding.splits = {name: {"present": 0, "expected": n} for name, n in definition.splits.items()}
            _count(open_dataset(definition, data), holding)
        except InputError as error:
            holding.status = "missing" if isinstance(error, MissingDataError) else "faulty"
            holding.problem = str(error)
    return holdings


def _count(dataset: Dataset, holding: Holding) -> None:
    holding.classes = len(dataset.classes)
    whole = set()
    for name in dataset.split_names:
        with suppress(MissingDataError):
            split, _ = dataset.survey(name)
            holding.splits[name] = {"present": len(split), "expected": dataset.expected(name)}
            whole |= set() if split.partial else {name}
    if dataset.reader.generated:
        holding.status = "generated"
    elif any(counts["present"] for counts in holding.splits.values()):
        needed = {"train", dataset.report_split} & set(dataset.split_names)
        holding.status, holding.root = "complete" if needed <= whole else "partial", str(dataset.reader.root)
