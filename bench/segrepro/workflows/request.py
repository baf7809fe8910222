"""The options that commands and Python functions share, parsed once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from segrepro.catalog.catalog import Catalog
from segrepro.catalog.definitions import DatasetDefinition, Profile
from segrepro.catalog.papers import Paper
from segrepro.catalog.runs import Resolver
from segrepro.catalog.settings import NO_SETTINGS, Settings
from segrepro.errors import InputError, MissingDataError, unknown_name
from segrepro.execution.resources import Resources
from segrepro.planning.planner import Planner
from segrepro.store.store import Store

if TYPE_CHECKING:
    from segrepro.hardware import Hardware

Location = str | PathLike[str]


@dataclass(frozen=True)
class Request:
    store_folder: Path = Path("runs")
    catalogs: tuple[Path, ...] = ()
    chosen_profile: Profile | None = None
    data: Path | None = None
    settings: Settings = NO_SETTINGS
    allow_partial: bool = False
    fresh: bool = False
    resources: Resources = field(default_factory=Resources)
    own_data: bool = False
    """It names a dataset that has no generated stand-in."""

    @classmethod
    def parse(
        cls,
        *,
        store: Location = "runs",
        catalogs: Location | Iterable[Location] = (),
        profile: Profile | None = None,
        data: Location | None = None,
        allow_partial: bool = False,
        fresh: bool = False,
        settings: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> "Request":
        """Build a request. Further keywords go to `Resources.parse`, and the rest are settings."""
        if profile not in (None, *get_args(Profile)):
            raise unknown_name("profile", str(profile), get_args(Profile))
        if data is not None and not Path(data).is_dir():
            raise MissingDataError(
                f"--data {data}: no such folder. Give the folder that holds the datasets, "
                f"or download one there with `segrepro data fetch NAME --data {data}`."
            )
        resources, keywords = Resources.parse(keywords)
        return cls(
            Path(store),
            tuple(map(Path, [catalogs] if isinstance(catalogs, str | PathLike) else catalogs)),
            profile,
            None if data is None else Path(data),
            Settings.parse(settings or {}) | Settings.parse(keywords),
            allow_partial,
            fresh,
            resources,
        )

    @property
    def profile(self) -> Profile:
        return self.chosen_profile or ("paper" if self.data else "quick" if self.own_data else "demo")

    def on(self, dataset: Location) -> "Request":
        """This request, with the default profile that suits a dataset."""
        return replace(self, own_data=self.catalog.dataset(fspath(dataset)).is_users_own)

    def on_papers(self, papers: Iterable[Paper]) -> "Request":
        own = (
            self.catalog.dataset(run.dataset, f"{paper.source}, runs.{name}", paper.folder).is_users_own
            for paper in papers
            for name, run in paper.runs.items()
        )
        return self if self.chosen_profile or self.data else replace(self, own_data=any(own))

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self.catalogs)

    @cached_property
    def store(self) -> Store:
        return Store(self.store_folder)

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.store, self.data, self.allow_partial, self.fresh)

    def hardware(self) -> "Hardware":
        """The device and precision for work that is no job. This imports torch."""
        from segrepro.hardware import Hardware

        return Hardware.choose(self.resources.device, self.settings.run_options().precision)

    def resolver(self, paper: Paper | None = None) -> Resolver:
        return Resolver(self.catalog, paper, self.profile, self.settings)

    def dataset(self, name: Location) -> DatasetDefinition:
        """A dataset's definition or, in the demo profile, its generated stand-in's."""
        return self.resolver().dataset(fspath(name))


def as_name(value: object, advice: str) -> str:
    """A name or a path, as text. Any other Python object is refused, with `advice`."""
    if not isinstance(value, str | PathLike):
        raise InputError(f"A {type(value).__name__} is no name or path. {advice}")
    return fspath(value)


def seed_count(seeds: object) -> int:
    if not isinstance(seeds, int) or seeds < 1:
        raise InputError(f"seeds is how many to train, such as 3, not {seeds!r}. `seed` is the first one.")
    return seeds
