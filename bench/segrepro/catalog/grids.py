"""A study's `[grids.NAME]`: lists of settings, written out as runs, a table and claims."""

import math
import re
from collections.abc import Iterator
from itertools import product
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, model_validator

from segrepro.catalog.definitions import Definition, Recipe, RunDefinition, validated
from segrepro.catalog.papers import Table, Texts
from segrepro.errors import InputError

MAX_RUNS = 1000

_OF_A_RUN = ("model", "dataset", "recipe")
_LENGTHS = {"epochs", "steps", "max_steps", "batch_size"}


class Grid(Definition):
    """Beside these, a grid takes the fields of a run, which all its runs share, and those of a table."""

    vary: Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], Field(min_length=1)]
    """The values of each setting, or of `model`, `dataset` or `recipe`. Every combination is a run."""
    labels: dict[str, list[str]] = {}
    """What the table calls each of a setting's values."""
    seeds: PositiveInt | Annotated[list[int], Field(min_length=1)] = 1
    metric: Texts = ("mIU",)
    """In which each run is tested against the first on its dataset. Empty for no test."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (runs := math.prod(map(len, self.vary.values()))) > MAX_RUNS:
            raise ValueError(f"it makes {runs:,} runs, and the limit is {MAX_RUNS:,}: vary fewer settings")
        for key, values in self.vary.items():
            if key.rpartition(".")[2] in ("seed", "seeds"):
                raise ValueError("seeds are averaged within a row, so write seeds = 3 beside `vary`")
            if any(value in values[:place] for place, value in enumerate(values)):
                raise ValueError(f"vary.{key} lists a value twice: remove one")
        for key, labels in self.labels.items():
            if len(set(labels)) != len(labels) or len(labels) != len(self.vary.get(key, ())):
                raise ValueError(f"give labels.{key} a different label for each value of vary.{key}")
        if isinstance(self.seeds, list) and sorted(self.seeds) != list(self.seed_range):
            raise ValueError("give seeds as a count, or as numbers in a row, such as [0, 1, 2]")
        return self

    @property
    def seed_range(self) -> range:
        if isinstance(self.seeds, int):
            return range(self.seeds)
        return range(min(self.seeds), min(self.seeds) + len(self.seeds))

    def cells(self) -> Iterator[tuple[dict[str, Any], dict[str, str]]]:
        """Each combination's values, and what they are called."""
        for places in product(*(range(len(values)) for values in self.vary.values())):
            chosen = dict(zip(self.vary, places, strict=True))
            yield (
                {key: self.vary[key][place] for key, place in chosen.items()},
                {key: self._label(key, place) for key, place in chosen.items()},
            )

    def unequal(self) -> list[str]:
        """What its runs are meant to differ in, so that a verdict does not call that unfair."""
        names = {key.removeprefix("recipe.") for key in self.vary}
        budgets = {"steps": names & _LENGTHS, "data": names & {"holdout"}, "recipe": names & {"recipe"}}
        return sorted({*(names & Recipe.model_fields.keys()), *filter(budgets.get, budgets)})

    def _label(self, key: str, place: int) -> str:
        if key in self.labels:
            return self.labels[key][place]
        shown = _shown(self.vary[key][place])
        return shown if key in _OF_A_RUN else f"{key}={shown}"


def written_out(name: str, fields: Any, where: str) -> dict[str, Any]:
    """The `runs`, `tables` and `claims` that a grid stands for, as a study's file would give them."""
    if not isinstance(fields, dict):
        raise InputError(f"{where}: write each grid as a table, such as [grids.losses].")
    others = {key: value for key, value in fields.items() if key not in (*Grid.model_fields, "rows")}
    shared = {key: value for key, value in others.items() if key in RunDefinition.model_fields}
    table = {key: value for key, value in others.items() if key in Table.model_fields and key not in shared}
    own = {key: value for key, value in fields.items() if key not in shared | table}
    own |= {key: _dotted(own[key]) for key in ("vary", "labels") if isinstance(own.get(key), dict)}
    grid = validated(Grid, own, where)
    first_seed = {"seed": grid.seed_range[0]} if grid.seed_range[0] else {}

    runs: dict[str, RunDefinition] = {}
    rows, claims = [], []
    baselines: dict[str, dict[str, str]] = {}
    for values, labels in grid.cells():
        settings = {key: value for key, value in values.items() if key not in _OF_A_RUN}
        chosen = {key: value for key, value in values.items() if key in _OF_A_RUN}
        run = validated(RunDefinition, shared | chosen, where)
        words = " ".join(label.removeprefix(f"{key}=") for key, label in labels.items())
        slug = "-".join([name, *re.findall(r"\w+(?:\.\d\w*)?", words.lower())])[:100]
        slug += f"-{len(runs) + 1}" * (slug in runs)
        changes = {
            "set": run.set | first_seed | settings,
            "seeds": len(grid.seed_range),
            "varied": (*settings,),
        }
        runs[slug] = run.model_copy(update=changes)
        rows.append(row := {"label": " / ".join(labels.values()), "run": slug})
        if (baseline := baselines.setdefault(run.dataset, row)) is not row and grid.metric:
            sides = {
                "higher": slug,
                "lower": baseline["run"],
                "metric": grid.metric,
                "unequal": grid.unequal(),
            }
            claims.append({"text": f"{row['label']} scores above {baseline['label']}", **sides})
    return {"runs": runs, "tables": {name: validated(Table, table | {"rows": rows}, where)}, "claims": claims}


def _dotted(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads `arguments.width = [8, 16]` as a table within a table."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={_shown(each)}" for key, each in value.items()) or "none"
    if isinstance(value, list):
        return "/".join(map(_shown, value)) or "none"
    return str(value).lower() if isinstance(value, bool) else str(value) or "none"
