"""Settings: `--set KEY=VALUE`, the Python functions' keywords, and a run's own `set`.

A key is `[SCOPE.]NAME[.FIELD...]`. Without a scope it goes wherever that name exists. Fields reach
into a table, so `arguments.width=8` and `arguments={width=8}` both leave the other arguments alone.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat

from segrepro.catalog.catalog import anchored
from segrepro.catalog.definitions import (
    SEGMENTER_FIELDS,
    Definition,
    EvaluationOptions,
    Precision,
    Recipe,
    validated,
)
from segrepro.errors import InputError, unknown_name

Names = frozenset[tuple[str, str]]
"""Pairs of a scope and a name: what a command or a run can be given."""


class RunOptions(Definition):
    precision: Precision = "auto"
    seed: NonNegativeInt = 0
    schedule_factor: PositiveFloat = 1.0
    """Multiplies the length of every recipe, whatever its unit."""


def names(scope: str, fields: Iterable[str]) -> Names:
    return frozenset((scope, field) for field in fields)


TRAINING = names("recipe", Recipe.model_fields) | names("run", ["seed", "schedule_factor"])
EVALUATION = names("evaluation", EvaluationOptions.model_fields)
PRECISION = names("run", ["precision"])
SEGMENTERS_ONLY = names("recipe", SEGMENTER_FIELDS)

_SCOPES = ("model", "recipe", "evaluation", "run")
_PURPOSES = {TRAINING: "changes training", EVALUATION: "changes evaluation", PRECISION: "sets the arithmetic"}


@dataclass(frozen=True)
class Setting:
    scope: str
    """Empty for every scope."""
    path: tuple[str, ...]
    value: Any

    @property
    def key(self) -> str:
        return ".".join(filter(None, [self.scope, *self.path]))

    def is_among(self, accepted: Names) -> bool:
        return any((scope, self.path[0]) in accepted for scope in ([self.scope] if self.scope else _SCOPES))


@dataclass(frozen=True)
class Settings:
    entries: tuple[Setting, ...] = ()
    """A later one outranks an earlier one."""

    @classmethod
    def parse(cls, given: Mapping[str, Any], folder: Path | None = None) -> "Settings":
        """Parse keys and values. Paths are relative to `folder`, by default the current one."""
        entries = []
        for key, table in given.items():
            # A table of losses is one sum, which replaces the earlier one.
            is_sum = key in ("loss", "recipe.loss") and isinstance(table, Mapping)
            dotted = tuple(key.split("."))
            for path, value in [(dotted, table)] if is_sum else _leaves(dotted, table):
                scope = path[0] if len(path) > 1 and path[0] in _SCOPES else ""
                path = path[1:] if scope else path
                if len(path) == 1:
                    value = anchored({path[0]: value}, folder or Path.cwd())[path[0]]
                entries.append(Setting(scope, path, value))
        return cls(tuple(entries))

    def __bool__(self) -> bool:
        return bool(self.entries)

    def __or__(self, later: "Settings") -> "Settings":
        return Settings(self.entries + later.entries)

    def as_dict(self) -> dict[str, Any]:
        return {entry.key: entry.value for entry in self.entries}

    def every_name(self) -> Names:
        return frozenset((entry.scope or _SCOPES[0], entry.path[0]) for entry in self.entries)

    def only(self, accepted: Names) -> "Settings":
        return Settings(tuple(entry for entry in self.entries if entry.is_among(accepted)))

    def without(self, refused: Names) -> "Settings":
        return Settings(tuple(entry for entry in self.entries if not entry.is_among(refused)))

    def require_among(self, accepted: Names, where: str = "--set") -> None:
        """Refuse a key that would change nothing, whether it is a typo or belongs to another command."""
        for entry in self.without(accepted).entries:
            for group, purpose in _PURPOSES.items():
                if entry.is_among(group):
                    raise InputError(
                        f'{where}: "{entry.key}" only {purpose}, so it would change nothing here. '
                        "Leave it out."
                    )
            known = {f"{scope}.{name}" if entry.scope else name for scope, name in accepted}
            raise unknown_name("setting", entry.key, known, where)

    def over(self, scope: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        """`fields`, after the settings that name one of them."""
        changed = dict(fields)
        for entry in self.only(names(scope, fields)).entries:
            changed = _with_leaf(changed, entry.path, entry.value)
        return changed

    def over_recipe(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """A recipe's fields after these settings. A new length replaces the old one, in either unit."""
        length = {"epochs": None, "steps": None}
        return self.over("recipe", {**fields, **(length if self.only(names("recipe", length)) else {})})

    def evaluation_options(self, where: str = "--set") -> EvaluationOptions:
        options = validated(EvaluationOptions, self.over("evaluation", dict(EvaluationOptions())), where)
        if options.window_stride and not options.window:
            raise InputError(f"{where}: window_stride would change nothing without a window. Set both.")
        return options

    def run_options(self, where: str = "--set") -> RunOptions:
        return validated(RunOptions, self.over("run", dict(RunOptions())), where)


NO_SETTINGS = Settings()


def merged(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`fields | changes`, with the tables inside them merged too."""
    result = dict(fields)
    for name, table in changes.items():
        for path, value in _leaves((name,), table):
            result = _with_leaf(result, path, value)
    return result


def _leaves(path: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value in nested tables, with its path. An empty table is a value, so `config={}` clears."""
    if isinstance(value, Mapping) and value:
        for name, inner in value.items():
            yield from _leaves((*path, name), inner)
    elif isinstance(value, PathLike):
        yield path, fspath(value)
    elif hasattr(value, "tolist"):  # an array, a tensor or a NumPy number
        yield path, (value.flatten() if value.ndim else value).tolist()
    else:
        yield path, list(value) if isinstance(value, tuple) else value


def _with_leaf(table: Mapping[str, Any], path: tuple[str, ...], value: Any) -> dict[str, Any]:
    name, rest = path[0], path[1:]
    if not rest:
        return {**table, name: value}
    inner = table.get(name)
    if not isinstance(inner, Mapping | None):
        raise InputError(f'"{name}" is not a table, so it has no field "{rest[0]}". Set {name} itself.')
    return {**table, name: _with_leaf(inner or {}, rest, value)}
