"""What a command was asked to reproduce: papers, their tables and figures, and rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from segrepro.catalog.catalog import Catalog
from segrepro.catalog.papers import CLAIMS, Need, Paper
from segrepro.errors import unknown_name


@dataclass(frozen=True)
class Target:
    paper: Paper
    exhibits: tuple[str, ...]
    needs: list[Need]


def select(catalog: Catalog, targets: Sequence[str], rows: Sequence[str] = ()) -> list[Target]:
    """One Target for each paper named. `rows` are globs over row labels and run names."""
    papers: dict[str, Paper] = {}
    chosen: dict[str, list[str]] = {}
    for target in targets or catalog.paper_sources:
        name, exhibit = _parse(target)
        paper = catalog.paper(name)
        if paper.on_request and not targets:
            continue
        known = paper.exhibits()
        if exhibit and exhibit.lower() not in map(str.lower, known):
            raise unknown_name("target", target, [f"{name}:{each}" for each in known])
        papers[paper.name] = paper
        # A proxy exists for its verdicts. Other papers run what only their claims need when asked to.
        whole = [each for each in known if each != CLAIMS or paper.proxy]
        wanted = [each for each in known if each.lower() == exhibit.lower()] if exhibit else whole
        chosen[paper.name] = list(dict.fromkeys([*chosen.get(paper.name, []), *wanted]))

    asked = {name: {each: papers[name].exhibits()[each] for each in chosen[name]} for name in papers}
    every_need = [need for exhibits in asked.values() for needs in exhibits.values() for need in needs]
    for glob in rows:
        if not any(_matches(need, [glob]) for need in every_need):
            raise unknown_name("row", glob, {need.label for need in every_need}, "--rows")

    selected = []
    for name, exhibits in asked.items():
        kept = {each: [n for n in needs if not rows or _matches(n, rows)] for each, needs in exhibits.items()}
        shown = tuple(each for each, needs in kept.items() if needs or not rows)
        if shown:
            selected.append(Target(papers[name], shown, [need for each in shown for need in kept[each]]))
    return selected


def _parse(target: str) -> tuple[str, str]:
    if Path(target).exists() or ":" not in target:
        return target, ""
    name, _, exhibit = target.rpartition(":")
    return name, exhibit


def _matches(need: Need, globs: Sequence[str]) -> bool:
    names = (need.label.lower(), need.run.lower())
    return any(name == glob.lower() or fnmatchcase(name, glob.lower()) for glob in globs for name in names)
