"""Scores that only an evaluation server can give, pasted back in by the user."""

import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from urllib.parse import quote

from segrepro.catalog.papers import Paper
from segrepro.errors import InputError, NotComparableError, unknown_name
from segrepro.files import read_text, write_text
from segrepro.reporting.outcomes import Outcomes
from segrepro.store.run_result import RunResult

_MEAN = r"(?:mean|average)(?: (?:accuracy|iou|iu))?|mio?u"
_NUMBER = r"(\d+(?:[.,]\d+)?(?:e[+-]?\d+)?)(?!\w|[.,/-]\d)"
# A name and its score, in either order: first on one line, then on any.
_ORDERS = [
    order
    for gap in (r"""[ \t|:;,="'*]+""", r"""[\s|:;,="'*]+""")
    for order in (rf"(?<!\w)(?:NAME){gap}{_NUMBER}", rf"(?<![\w.-]){_NUMBER}%?{gap}(?:NAME)(?!\w)")
]
_ROUNDING = 0.101


def archive(outcome: RunResult, scorer: str) -> Path:
    """What to upload. With several seeds it is the first one's, since the server limits submissions."""
    return outcome.folders[0] / f"submission-{scorer}.tar.gz"


def server_scores(outcome: RunResult, scorer: str) -> dict[str, float] | None:
    """Each class's IoU, if the user has given them."""
    path = _scores_file(outcome, scorer)
    return json.loads(read_text(path)) if path.exists() else None


def record_server_result(outcomes: Outcomes, papers: Sequence[Paper], label: str, path: Path) -> None:
    """Keep the scores in `path` with the evaluation whose archive the row `label` stands for."""
    rows = [
        (row, outcomes.of(paper, row.run))
        for paper in papers
        for _, table in paper.contents().values()
        for row in table.rows
        if row.run
    ]
    waiting = [(row, outcome) for row, outcome in rows if outcome.unlabelled]
    if not waiting:
        raise NotComparableError(
            f"--server-result: no row of the {outcomes.profile} profile awaits a server. "
            "Run `segrepro reproduce` on the test images first, or choose another --profile."
        )
    files = {_scores_file(outcome, row.scorer): outcome for row, outcome in waiting if row.label == label}
    if not files:
        raise unknown_name("row", label, {row.label for row, _ in waiting}, "--server-result")
    if len(files) > 1:
        raise InputError(f'--server-result: several papers have a row "{label}". Name one as the target.')
    ((destination, outcome),) = files.items()
    scores = parse_server_result(read_text(path), outcome.evaluations[0].classes, path)
    write_text(destination, json.dumps(scores, indent=1))


def parse_server_result(text: str, classes: Sequence[str], where: object) -> dict[str, float]:
    """Percent IoU by class, from any text in which every score follows its class's name, or precedes it."""
    text = unicodedata.normalize("NFKC", text)
    # Letters may be parted, as in "dining table" and "tv/monitor".
    patterns = {name: r"[\s/_-]?".join(map(re.escape, re.sub(r"[\s/_-]", "", name))) for name in classes}
    whole = [order for order in _ORDERS if all(_numbers(order, each, text) for each in patterns.values())]
    # Read in the wrong order, every class takes its neighbour's score, and the mean is left with none.
    order = next((order for order in whole if _numbers(order, _MEAN, text)), [*whole, _ORDERS[2]][0])
    found = {name: _numbers(order, pattern, text) for name, pattern in patterns.items()}
    if absent := [name for name, numbers in found.items() if not numbers]:
        raise InputError(
            f"{where}: found no score for {', '.join(absent)}. Paste the server's whole table, "
            f"with each class followed by its score, such as: {absent[0]} 85.3"
        )
    for name, numbers in found.items():
        if len(numbers) > 1:
            raise InputError(
                f"{where}: {name} has the scores {sorted(numbers)}. Keep one submission's table."
            )
    scores = {name: numbers.pop() for name, numbers in found.items()}
    best = max(scores, key=scores.__getitem__)
    if not 1 < scores[best] <= 100:
        raise InputError(f"{where}: the top score is {scores[best]:g}, for {best}. Give scores in percent.")
    mean = fmean(scores.values())
    for stated in _numbers(order, _MEAN, text):
        if abs(stated - mean) > _ROUNDING:
            raise InputError(
                f"{where}: it gives the mean as {stated:g}, but its classes average {mean:.2f}. "
                "Paste the server's table unchanged."
            )
    return scores


def _numbers(order: str, name: str, text: str) -> set[float]:
    numbers = re.findall(order.replace("NAME", name), text, re.IGNORECASE)
    return {float(number.replace(",", ".")) for number in numbers}


def _scores_file(outcome: RunResult, scorer: str) -> Path:
    return outcome.folders[0] / f"server-{quote(scorer, safe='')}.json"
