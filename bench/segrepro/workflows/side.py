"""One side of `profile --against`, in a process of its own. `workflows.against` starts it and leads it."""

import os
import pickle
import signal
import sys
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, get_args

from segrepro.errors import SegreproError
from segrepro.profiling.conditions import Case, Measure
from segrepro.profiling.turns import InTurns
from segrepro.workflows.against import Ready
from segrepro.workflows.profile import profile_rows


class _Leader:
    def __init__(self) -> None:
        self._asks, self._answers = (os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
        os.dup2(2, 1)  # What a model prints must stay out of the messages.
        self.rows = 0

    def receive(self) -> Any:
        try:
            return pickle.load(self._asks)
        except EOFError:
            sys.exit(1)

    def send(self, message: object) -> None:
        self._answers.write(pickle.dumps(message))
        self._answers.flush()

    def measurement(self, *arguments: Any) -> InTurns:
        self.rows += 1
        return InTurns(self._serve, *arguments)

    def _serve(self, case: Case, measure: str, turn: Callable[[], float]) -> None:
        conditions = case.batch_size, "{}x{}".format(*case.size), case.precision, case.mode
        self.send(Ready(self.rows, get_args(Measure).index(measure), measure, conditions))
        while self.receive():
            self.send(turn())


def import_path(model: object, usual: list[str]) -> list[str]:
    """A definition in another git checkout imports that checkout's packages, and not the installed ones."""
    if not isinstance(model, str | PathLike) or not Path(model).is_file():
        return usual
    own, current = _checkout(Path(model).resolve().parent), _checkout(Path.cwd())
    if own is None or own == current:
        return usual
    folders = (Path(each).resolve() for each in usual if "site-packages" not in each)
    mirrored = [
        own / each.relative_to(current) for each in folders if current and each.is_relative_to(current)
    ]
    return [*map(str, [*mirrored, own / "src", own]), *usual]


def _checkout(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The leader gets it too, and ends this process.
    leader = _Leader()
    model, options = leader.receive()
    sys.path[:] = import_path(model, sys.path)
    try:
        leader.send(profile_rows(model, measurement=leader.measurement, **options))
    except SegreproError as error:
        leader.send(error)


if __name__ == "__main__":
    main()
