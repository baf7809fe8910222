"""The gate's findings for a pull request, for a CI system and for a script."""

import re
from collections import Counter
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from segrepro.formatting import counted
from segrepro.gate.check import Gate
from segrepro.gate.entries import EXIT_CODES, Finding
from segrepro.markup import escape_markdown
from segrepro.table import Table

MOST_LISTED = 50
"""In one table of the summary. A comment on a pull request has a length limit."""

_NOT_IN_XML = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def headline(gate: Gate) -> str:
    """One line of plain text, which names the first failure."""
    if not gate.failures:
        return f"Passed: {_tally(gate)}."
    first = gate.failures[0]
    if first.kind is None:
        return first.reason if first.verdict == "bad input" else f"Not comparable: {first.reason}."
    return f"Failed: {_tally(gate)}. The first is {first.name}: {_explained(first).rstrip('.')}."


def markdown(gate: Gate) -> str:
    parts = [
        f"## Regression gate: {'failed' if gate.failures else 'passed'}",
        escape_markdown(f"{gate.results.name} against {gate.baseline.name}: {_tally(gate)}."),
    ]
    if gate.failures:
        parts.append(_table(gate.failures))
    if gate.exit_code == EXIT_CODES["regression"]:
        parts.append(
            "If the change is intended, run the same command with `--accept`, and commit the baseline."
        )
    if passed := gate.having("passed"):
        parts += ["### Passed", _rules(passed)]
    for title, findings in {"Not compared": gate.having("not compared"), "New": gate.having("new")}.items():
        if findings:
            summary = f"<details><summary>{title}: {counted(len(findings), 'result')}</summary>"
            parts += [summary, _table(findings), "</details>"]
    return "\n\n".join(parts) + "\n"


def junit(gate: Gate) -> str:
    """One test case for each result. A regression is a failure; what stops a comparison is an error."""
    tags = dict.fromkeys(EXIT_CODES, "error") | {"regression": "failure", "not compared": "skipped"}
    tags["new"] = "skipped"
    found = Counter(tags.get(finding.verdict) for finding in gate.findings)
    totals = {"tests": len(gate.findings), "failures": found["failure"], "errors": found["error"]}
    attributes = {name: str(count) for name, count in (totals | {"skipped": found["skipped"]}).items()}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {"name": "segrepro check", **attributes})
    for finding in gate.findings:
        case = ElementTree.SubElement(suite, "testcase", classname=finding.kind or "gate", name=finding.name)
        if finding.verdict in tags:
            ElementTree.SubElement(case, tags[finding.verdict], message=_explained(finding))
    ElementTree.indent(root)
    text = _NOT_IN_XML.sub("\ufffd", ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


def as_json(gate: Gate) -> dict[str, Any]:
    return {
        "passed": not gate.failures,
        "exit_code": gate.exit_code,
        "verdicts": Counter(finding.verdict for finding in gate.findings),
        "findings": [asdict(finding) for finding in gate.findings],
    }


def _tally(gate: Gate) -> str:
    found = Counter(finding.verdict for finding in gate.having(*EXIT_CODES, "passed", "not compared", "new"))
    return ", ".join(
        counted(count, verdict) if verdict == "regression" else f"{count:,} {verdict}"
        for verdict, count in found.items()
    )


def _rules(passed: list[Finding]) -> str:
    """A pass means only as much as its tolerance allows, so the widest is shown."""
    rules: dict[tuple[str | None, str], list[Finding]] = {}
    for finding in passed:
        rules.setdefault((finding.kind, finding.reason), []).append(finding)
    rows = []
    for (kind, reason), findings in rules.items():
        allowed = [each.tolerance for each in findings if each.tolerance is not None and kind != "size"]
        rows.append((kind, reason, len(findings), _number(max(allowed, default=None))))
    return Table(("Kind", "Rule", "Results", "Widest change allowed"), rows).markdown()


def _table(findings: list[Finding]) -> str:
    rows = [
        (each.name, *map(_number, (each.baseline, each.value, each.tolerance)), each.verdict, each.reason)
        for each in findings[:MOST_LISTED]
    ]
    table = Table(("Result", "Baseline", "Now", "Allowed change", "Verdict", "Why"), rows).markdown()
    rest = len(findings) - MOST_LISTED
    return f"{table}\n\nAnd {rest:,} more, which `--json` and `--junit` list." if rest > 0 else table


def _explained(finding: Finding) -> str:
    if finding.baseline is None or finding.value is None or finding.verdict == "not comparable":
        return finding.reason
    allowed = "" if finding.tolerance is None else f", with {_number(finding.tolerance)} allowed"
    return f"{finding.reason}; {_number(finding.baseline)} became {_number(finding.value)}{allowed}"


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if abs(value) >= 1e5 else f"{float(f'{value:.5g}'):g}"
