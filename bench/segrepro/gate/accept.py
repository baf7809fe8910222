"""Makes results the new baseline."""

from pathlib import Path

from segrepro.errors import InputError
from segrepro.files import read_text, write_text
from segrepro.formatting import counted
from segrepro.gate.accuracy import Spread
from segrepro.gate.check import require_sound
from segrepro.gate.entries import Entry
from segrepro.gate.inputs import read_results
from segrepro.gate.speed import was_busy

_WIDE_POINTS = 5


def accept(results: Path, baseline: Path) -> list[str]:
    """Replace the baseline. Returns what to tell the user, with any way in which the gate got weaker."""
    new = read_results(results)
    require_sound(new)
    earlier = _gated(baseline)
    write_text(baseline, read_text(results))
    kept = {key: entry for key, entry in new.entries.items() if entry.has_result}
    notes = [f"{baseline} now holds the {counted(len(kept), 'result')} of {results}."]
    if dropped := [entry.name for entry in earlier if entry.key not in kept]:
        notes.append(f"No longer gated: {counted(len(dropped), 'result')}, such as {dropped[0]}.")
    if any(entry.seeds > 1 and entry.key in kept and kept[entry.key].seeds == 1 for entry in earlier):
        notes.append("The old baseline had a seed spread, and this one has none: run `reproduce --seeds 5`.")
    if any(map(was_busy, kept.values())):
        notes.append("The machine was busy, so these timings may hide a slowdown: profile on a quiet one.")
    return notes + _loosely_held(list(kept.values()))


def _loosely_held(entries: list[Entry]) -> list[str]:
    spread = Spread(entries)
    allowed = {
        each.name: (spread.tolerance(each, 1) or 0) / each.point for each in entries if each.kind == "score"
    }
    wide = {name: points for name, points in allowed.items() if points > _WIDE_POINTS}
    if not wide:
        return []
    widest = max(wide, key=wide.__getitem__)
    return [
        f"The seeds disagree, so after retraining, {counted(len(wide), 'score')} may fall by over "
        f"{_WIDE_POINTS} points and pass: {widest} by {wide[widest]:.1f}. "
        "To catch smaller faults, also gate `evaluate` on fixed weights."
    ]


def _gated(baseline: Path) -> list[Entry]:
    try:
        return [entry for entry in read_results(baseline).entries.values() if entry.has_result]
    except InputError:  # there is none yet, or it is damaged, which accepting mends
        return []
