"""An inventory and a check's findings, as text for the terminal."""

from segrepro.readers.check import Findings, SplitContents
from segrepro.readers.inventory import Holding
from segrepro.table import Table


def describe_inventory(holdings: list[Holding]) -> str:
    rows = [
        (holding.name, holding.status, holding.classes or "", *_split_sizes(holding), holding.root or "")
        for holding in holdings
    ]
    table = Table(["dataset", "status", "classes", "train", "val", "test", "folder"], rows).text(
        borders=False
    )
    return "\n\n".join(
        [table, *(holding.problem or "" for holding in holdings if holding.status == "faulty")]
    )


def describe_findings(findings: Findings) -> str:
    sizes = ", ".join(
        f"{name} {_fraction(split.present, split.listed)}{'' if split.labelled else ' (unlabelled)'}"
        for name, split in findings.splits.items()
    )
    place = f" in {findings.root}" if findings.root else ""
    sections = [f"{findings.dataset}: {findings.format} format{place}\nImages: {sizes or 'none'}"]
    if labelled := {name: split for name, split in findings.splits.items() if split.labelled}:
        sections.append(_frequencies(findings.classes, labelled))
    for heading, lines in (
        ("Ids shared by splits", [f"{pair}: {len(ids):,}" for pair, ids in findings.overlap.items()]),
        ("The same photo in two splits, which inflates scores", [" = ".join(g) for g in findings.copies]),
        ("Photos with an EXIF rotation", findings.rotated),
        ("Notes", findings.notes),
        ("Faults", findings.faults),
    ):
        if lines:
            sections.append("\n  ".join([f"{heading}:", *lines]))
    return "\n\n".join(sections if findings.faults else [*sections, "No faults."])


def _frequencies(classes: list[str], splits: dict[str, SplitContents]) -> str:
    columns, headers = [[*classes, "(void)"]], ["class"]
    for name, split in splits.items():
        pixels = [*split.class_pixels, split.void_pixels]
        total = max(sum(pixels), 1)
        columns += [
            [_percent(count / total) for count in pixels],
            [*(f"{n:,}" for n in split.class_images), ""],
        ]
        headers += [f"{name} pixels", "images"]
    return Table(headers, zip(*columns, strict=True), labels=1).text(borders=False)


def _percent(share: float) -> str:
    return "<0.01%" if 0 < share < 1e-4 else f"{share:.2%}"


def _split_sizes(holding: Holding) -> list[str]:
    splits = [holding.splits.get(name) for name in ("train", "val", "test")]
    return [_fraction(split["present"], split["expected"]) if split else "" for split in splits]


def _fraction(present: int, expected: int) -> str:
    return f"{present:,}" if present == expected else f"{present:,} of {expected:,}"
