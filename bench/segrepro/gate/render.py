"""The gate's checks for a pull request, for a CI system and for a script."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from segrepro.errors import InputError
from segrepro.formatting import counted, significant
from segrepro.gate.check import Gate
from segrepro.gate.entries import EXIT_CODES, Check
from segrepro.markup import escape_markdown
from segrepro.outputs import Outputs
from segrepro.table import Table

MOST_LISTED = 50
"""In one table of the summary. A comment on a pull request has a length limit."""

_number = partial(significant, digits=4)
_NOT_IN_XML = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def write_files(gate: Gate, summary: Path | None, xml: Path | None, inputs: Iterable[Path] = ()) -> None:
    """Both files or, if one would replace an input or a user's file, neither."""
    if summary and xml and summary.resolve() == xml.resolve():
        raise InputError(f"--markdown and --junit are both {xml}. Give each a file of its own.")
    texts = {path: form(gate) for path, form in ((summary, markdown), (xml, junit)) if path}
    for path, outputs in {path: Outputs(path.parent, [path.name], inputs) for path in texts}.items():
        outputs.write({path.name: texts[path]})


def headline(gate: Gate) -> str:
    """One line of plain text, which names the first failure."""
    if not gate.failures:
        return f"Passed: {_tally(gate)}."
    first = gate.failures[0]
    if first.kind is None:
        return "Error: " + (
            first.reason if first.grade == "bad input" else f"Not comparable: {first.reason}."
        )
    return f"Error: {_tally(gate)}. The first is {first.name}: {_explained(first).rstrip('.')}."


def markdown(gate: Gate) -> str:
    parts = [
        f"## Regression gate: {'failed' if gate.failures else 'passed'}",
        escape_markdown(f"{gate.title}: {_tally(gate)}."),
    ]
    if gate.failures:
        parts.append(_table(gate.failures))
    if gate.exit_code == EXIT_CODES["regression"]:
        parts.append(
            "If the change is intended, run the same command with `--accept`, and commit the baseline."
        )
    if passed := gate.having("passed"):
        parts += ["### Passed", _rules(passed)]
    if new := gate.having("new"):
        parts += [
            f"<details><summary>New: {counted(len(new), 'result')}</summary>",
            _table(new),
            "</details>",
        ]
    return "\n\n".join(parts) + "\n"


def junit(gate: Gate) -> str:
    """One test case for each result. A regression is a failure; what stops a comparison is an error."""
    tags = dict.fromkeys(EXIT_CODES, "error") | {"regression": "failure", "new": "skipped"}
    found = Counter(tags.get(each.grade) for each in gate.checks)
    totals = len(gate.checks), found["failure"], found["error"], found["skipped"]
    attributes = dict(zip(("tests", "failures", "errors", "skipped"), map(str, totals), strict=True))
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {"name": "segrepro check", **attributes})
    for each in gate.checks:
        case = ElementTree.SubElement(suite, "testcase", classname=each.kind or "gate", name=each.name)
        if each.grade in tags:
            ElementTree.SubElement(case, tags[each.grade], message=_explained(each))
    ElementTree.indent(root)
    text = _NOT_IN_XML.sub("\ufffd", ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


def as_json(gate: Gate) -> dict[str, Any]:
    """Scripts rely on these keys, in which a check is a "finding" and its grade a "verdict"."""
    return {
        "passed": not gate.failures,
        "exit_code": gate.exit_code,
        "verdicts": Counter(each.grade for each in gate.checks),
        "findings": [
            {"verdict" if name == "grade" else name: value for name, value in vars(each).items()}
            for each in gate.checks
        ],
    }


def _tally(gate: Gate) -> str:
    found = Counter(each.grade for each in gate.having(*EXIT_CODES, "passed", "new"))
    return ", ".join(
        counted(n, grade) if grade == "regression" else f"{n:,} {grade}" for grade, n in found.items()
    )


def _rules(passed: list[Check]) -> str:
    """A pass means only as much as its tolerance allows, so the widest is shown."""
    rules: dict[tuple[str | None, str], list[float]] = {}
    for each in passed:
        rules.setdefault((each.kind, each.reason), []).append(
            0 if each.kind == "size" else each.tolerance or 0
        )
    rows = ((*rule, len(allowed), _number(max(allowed) or None)) for rule, allowed in rules.items())
    return Table(("Kind", "Rule", "Results", "Widest change allowed"), rows).markdown()


def _table(checks: list[Check]) -> str:
    rows = [
        (each.name, *map(_number, (each.baseline, each.value, each.tolerance)), each.grade, each.reason)
        for each in checks[:MOST_LISTED]
    ]
    table = Table(("Result", "Baseline", "Now", "Allowed change", "Grade", "Why"), rows).markdown()
    rest = len(checks) - MOST_LISTED
    return f"{table}\n\nAnd {rest:,} more, which `--json` and `--junit` list." if rest > 0 else table


def _explained(check: Check) -> str:
    if check.baseline is None or check.value is None or check.grade == "not comparable":
        return check.reason
    allowed = "" if check.tolerance is None else f", with {_number(check.tolerance)} allowed"
    return f"{check.reason}; {_number(check.baseline)} became {_number(check.value)}{allowed}"
