"""The files that `segrepro profile` writes."""

import json
from collections.abc import Sequence

from segrepro.profiling.rows import Row
from segrepro.reporting.profile.accuracy import accuracy_csv, stored_scores
from segrepro.reporting.profile.tables import as_json, page, profile_csv
from segrepro.store.portable import without_paths
from segrepro.store.store import Store

FILES = (
    "profile.json",
    "profile.csv",
    "profile.md",
    "profile.png",
    "profile-accuracy.csv",
    "profile-accuracy.png",
)


def profile_files(rows: Sequence[Row], store: Store) -> dict[str, str | bytes | None]:
    """The last two are None unless the store has scores of the profiled runs."""
    from segrepro.reporting.profile.plots import accuracy_plot, profile_plot

    rows = [row.model_copy(update={"status": without_paths(row.status)}) for row in rows]
    scores = stored_scores(rows, store)
    listed = "[\n" + ",\n".join(map(json.dumps, as_json(rows))) + "\n]\n"
    accuracy = (accuracy_csv(scores), accuracy_plot(scores)) if scores else (None, None)
    contents: list[str | bytes | None] = [
        listed,
        profile_csv(rows),
        page(rows, bool(scores)),
        profile_plot(rows),
    ]
    return dict(zip(FILES, [*contents, *accuracy], strict=True))
