"""Phrases that several parts of a report share."""

from collections.abc import Iterable

DEPARTURES = "Departures from the paper"
CHANGED_SETTINGS = "Changes to the full settings"

_BESIDE_A_PAPER = {
    "demo": "Its scores reproduce nothing and are not compared with published ones.",
    "quick": (
        "Quick profile: real data, with smaller networks and short schedules. "
        "It departs from the papers by design, so a difference from them is not a failed replication."
    ),
    "fast": "Fast profile: real data and the papers' networks, with a batched schedule in place of theirs.",
    "paper": "Paper profile: the networks and recipes as published, but for the departures listed.",
}
_ALONE = {
    "demo": "Its scores only try out the set-up: use --profile quick for real ones.",
    # A study's own networks and recipes may be the same in every profile, so nothing is said of their size.
    **{
        profile: f"{profile.title()} profile: each model and recipe takes its settings for it, if it has any."
        for profile in ("quick", "fast", "paper")
    },
}


def about_profile(profile: str, *, reproduces: bool, generated: bool) -> str:
    text = (_BESIDE_A_PAPER if reproduces else _ALONE)[profile]
    if profile != "demo":
        return text
    data = ", and puts generated data in place of real datasets" if generated else ""
    return f"Stand-in: the demo profile trains narrow networks briefly{data}. {text}"


def grouped(pairs: Iterable[tuple[str, str]], everyone: str = "") -> list[tuple[str, list[str]]]:
    """Group (subject, fact) pairs: each set of subjects once, with the facts of just that set.

    The widest sets come first. A set of several that holds every subject is called `everyone`, if given.
    """
    subjects: dict[str, dict[str, None]] = {}
    for who, what in pairs:
        subjects.setdefault(what, {})[who] = None
    everybody = {who for names in subjects.values() for who in names}
    subjects.pop("", None)
    groups: dict[tuple[str, ...], list[str]] = {}
    for what, names in subjects.items():
        groups.setdefault(tuple(names), []).append(what)
    return [
        (everyone if everyone and 1 < len(names) == len(everybody) else ", ".join(names), groups[names])
        for names in sorted(groups, key=len, reverse=True)
    ]
