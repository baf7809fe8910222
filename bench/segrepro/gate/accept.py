"""Makes results the new baseline."""

from pathlib import Path

from segrepro.errors import InputError
from segrepro.files import read_text, write_text
from segrepro.formatting import counted
from segrepro.gate.accuracy import WIDEST_POINTS, Spread
from segrepro.gate.check import gated_entries
from segrepro.gate.entries import Entry
from segrepro.gate.inputs import read_results


def accept(results: Path, baseline: Path) -> list[str]:
    """Replace the baseline. Returns what to tell the user, with any way in which the gate got weaker."""
    kept = gated_entries(read_results(results))
    earlier = _replaced_entries(baseline)
    write_text(baseline, read_text(results))
    notes = [f"{baseline} now holds the {counted(len(kept), 'result')} of {results}."]
    if dropped := [entry.name for entry in earlier if entry.key not in kept]:
        notes.append(f"No longer gated: {counted(len(dropped), 'result')}, such as {dropped[0]}.")
    if any(entry.seeds > 1 and entry.key in kept and kept[entry.key].seeds == 1 for entry in earlier):
        notes.append("The old baseline had a seed spread, and this one has none: run `reproduce --seeds 5`.")
    spread, scores = Spread(kept.values()), (each for each in kept.values() if each.kind == "score")
    allowed = {each.name: (spread.tolerance(each, 1) or 0) / each.point for each in scores}
    if wide := {name: points for name, points in allowed.items() if points > WIDEST_POINTS}:
        widest = max(wide, key=wide.__getitem__)
        notes.append(
            f"The seeds disagree, so after retraining one seed, {counted(len(wide), 'score')} will be "
            f"inconclusive: {widest} may fall by {wide[widest]:.1f} points. Gate fixed weights instead."
        )
    return notes


def _replaced_entries(baseline: Path) -> list[Entry]:
    """A baseline is edited and committed by hand, so it is known by its contents and not by a ledger."""
    if not baseline.exists() or not baseline.stat().st_size:
        return []
    try:
        return [entry for entry in read_results(baseline).entries.values() if entry.value is not None]
    except InputError as error:
        raise InputError(
            f"{baseline} is no baseline, so it was left as it is. Move it away. {error}"
        ) from None
