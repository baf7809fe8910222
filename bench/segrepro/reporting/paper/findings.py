"""The verdicts as a report shows them: its opening, claims.png and claims.csv."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from segrepro.formatting import counted
from segrepro.reporting.paper.claims import Finding, Verdict, shown_effect, shown_interval
from segrepro.reporting.render.document import Fold, Heading, Node, Paragraph, Picture, notes
from segrepro.reporting.render.folder import ReportFolder
from segrepro.reporting.wording import grouped
from segrepro.store.portable import without_paths
from segrepro.table import Table, Text

PICTURE = "claims.png"

_RULE = (
    "A claim about separately trained runs needs three paired seeds and equal budgets, and a paper's claim "
    "also needs a control and a plateau. Intervals are 95%, over seeds and images together, and verdicts "
    "are corrected by Holm's method within each paper. A proxy is a run on other data, or with another "
    "network or recipe than the paper's. Of a claim's comparisons the least favourable is shown, and "
    "claims.csv has them all."
)


def findings(verdicts: Sequence[Verdict], folder: ReportFolder) -> list[Node]:
    """What was decided, then what was measured and is still open."""
    picture = _picture(verdicts, folder)
    if not verdicts:
        return []
    decided = [each for each in verdicts if each.decided]
    measured = [each for each in verdicts if each.finding == "inconclusive"]
    untested = [each for each in verdicts if each.finding == "not tested"]
    summary = (
        f"Of {counted(len(verdicts), 'claim')}, {len(decided)} decided, {len(measured)} measured but "
        f"inconclusive, and {len(untested)} not tested."
    )
    nodes: list[Node] = [Heading(2, "What was found"), Paragraph(summary), *([picture] if picture else [])]
    if decided:
        nodes.append(verdicts_table(decided))
    nodes += [_tally(verdicts), Paragraph(_RULE)]
    if measured:
        reasons = [(_stated(each), [*each.reasons, f"needs {each.needs}"]) for each in measured]
        inside = [verdicts_table(measured), *notes("Why", reasons), *how_to_settle(measured)]
        nodes.append(Fold(f"Inconclusive ({len(measured)}): why, and how to settle each", inside))
    if untested:
        lacks = grouped((_lack(each), _stated(each)) for each in untested)
        inside = [*notes("Why", lacks), *how_to_settle(untested)]
        nodes.append(Fold(f"Not tested ({len(untested)}): what each needs", inside))
    return nodes


def verdicts_table(verdicts: Sequence[Verdict]) -> Table:
    rows = [
        [
            _stated(each),
            Text(each.finding, "best"),
            f"{each.shown.subject}: {each.shown.values}",
            _effect(each),
            shown_effect(each.shown, each.shown.published_effect),
            each.basis,
        ]
        for each in verdicts
    ]
    table = Table(["Claim", "Verdict", "Comparison", "Effect (95% interval)", "Paper", "Rests on"], rows, 6)
    shown = table.without_empty_columns()
    return Table(shown.header, shown.rows, labels=len(shown.header))


def how_to_settle(verdicts: Sequence[Verdict]) -> list[Node]:
    claims: dict[str, list[str]] = {}
    for each in verdicts:
        claims.setdefault(without_paths(each.command), []).append(each.claim.text)
    return notes("Commands", [(" ".join(texts), [line]) for line, texts in claims.items() if line], code=True)


def claims_csv(verdicts: Sequence[Verdict]) -> str:
    records = [
        each.record(comparison) | {"command": without_paths(each.command)}
        for each in verdicts
        for comparison in each.comparisons
    ]
    return Table(records[0], [record.values() for record in records]).csv()


def _picture(verdicts: Sequence[Verdict], folder: ReportFolder) -> Picture | None:
    if not (drawn := [each for each in verdicts if each.shown.effect]):
        folder.write(PICTURE, None)
        return None
    rows = [each.record() | {"command": ""} for each in drawn]
    png = folder.draw(PICTURE, rows, "paper.claims_plot:draw_claims", drawn)
    return Picture(PICTURE, "Each claim's effect with its interval, beside the paper's", png)


def _tally(verdicts: Sequence[Verdict]) -> Table:
    counts = Counter((each.paper, each.finding) for each in verdicts)
    rows = [
        [paper, *(counts[paper, finding] for finding in get_args(Finding))]
        for paper in dict.fromkeys(each.paper for each in verdicts)
    ]
    return Table(["Claims of", *get_args(Finding)], rows, labels=1)


def _effect(verdict: Verdict) -> str:
    shown = verdict.shown
    interval = shown_interval(shown)
    value = shown_effect(shown, shown.effect.value if shown.effect else None)
    return f"{value} ({interval})" if interval else f"{value} {shown.unit}"


def _lack(verdict: Verdict) -> str:
    return "; ".join([*verdict.reasons, *([f"needs {verdict.needs}"] if verdict.needs else [])])


def _stated(verdict: Verdict) -> str:
    section = verdict.claim.section
    return verdict.claim.text + (f" ({verdict.paper} §{section})" if section else "")
