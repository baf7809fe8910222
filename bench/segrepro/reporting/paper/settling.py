"""What it would take to settle an open claim: the data, the hardware and the command."""

import shlex
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from segrepro.catalog.papers import CLAIMS, SIZE_MEASURES, TARGET_MEASURES, Claim, Paper
from segrepro.reporting.fairness import ADVISED_SEEDS, Obstacle, set_options
from segrepro.reporting.outcomes import Outcomes
from segrepro.store.results import Binding

_LOCATIONS = ("--data", "--catalog")
_CUTS = ("epochs", "steps", "max_steps", "schedule_factor", "max_images")


class Settling:
    def __init__(self, paper: Paper, outcomes: Outcomes) -> None:
        self._paper, self._outcomes, self._profile = paper, outcomes, outcomes.profile

    def needs(self, claim: Claim) -> str:
        if _is_of_sizes(claim):
            return "no data"
        runs = [self._paper.runs[name] for name in _runs(claim)]
        data = [Path(run.dataset).name + (f"'s {run.split} split" if run.split else "") for run in runs]
        listed = " and ".join(dict.fromkeys(data))
        if not self._has_own_set_up(claim):
            return listed
        return f"all of {listed}, and a GPU" + (
            "" if self._profile_for(claim) == "paper" else " for more than a proxy"
        )

    def command(self, claim: Claim, obstacles: Sequence[Obstacle], seeds_tried: int) -> str:
        """It repeats the folders and settings of the command that last ran the claim's runs."""
        runs, profile = _runs(claim), self._profile_for(claim)
        bound = [self._bindings[name] for name in runs if name in self._bindings]
        earlier = next((each.command for each in [*bound, *self._bindings.values()] if each.command), "")
        words = shlex.split(earlier)
        command = ["segrepro", "reproduce", f"{self._target(words)}:{CLAIMS}"]
        command += [word for name in runs for word in ("--rows", name)]
        if not _is_of_sizes(claim):
            command += ["--seeds", str(max(ADVISED_SEEDS, 2 * seeds_tried))]
        command += ["--profile", profile]
        command += [word for pair in pairwise(words) if pair[0] in _LOCATIONS for word in pair]
        if "--data" not in command and any(map(self._reads_data_folder, runs)):
            command += ["--data", "data"]
        if profile != self._profile:
            return shlex.join(command)
        # A claim's own runs may never have been planned, while others have met the same files.
        datasets = {self._paper.runs[name].dataset for name in runs}
        alike = (name for name, run in self._paper.runs.items() if run.dataset in datasets)
        if any(self._bindings[name].only_a_subset for name in alike if name in self._bindings):
            command.append("--allow-partial")

        settings = {key: value for each in bound for key, value in each.settings.items()}
        remedies = {key: value for obstacle in obstacles for key, value in obstacle.settings.items()}
        if any(self._outcomes.of(self._paper, run).capped for run in runs):
            settings = {key: value for key, value in settings.items() if key.rpartition(".")[2] not in _CUTS}
        return shlex.join([*command, *set_options(settings | remedies)])

    def _has_own_set_up(self, claim: Claim) -> bool:
        """Whether the `paper` profile runs it as a paper did."""
        return not (self._paper.is_own_study or self._paper.proxy or claim.proxy)

    def _profile_for(self, claim: Claim) -> str:
        """A published score, or a target near one, is out of a smaller profile's reach."""
        if self._has_own_set_up(claim) and any(
            not side.run or side.measure(metric).kind in TARGET_MEASURES
            for *sides, metric in claim.comparisons()
            for side in sides
        ):
            return "paper"
        return "quick" if self._profile == "demo" else self._profile

    @cached_property
    def _bindings(self) -> dict[str, Binding]:
        """Those that the report shows, with their commands' paths whole."""
        paper, outcomes = self._paper, self._outcomes
        return {
            each.run: each
            for each in outcomes.store.bindings()
            if (each.profile, each.paper) == (self._profile, paper.name)
            and each.run in paper.runs
            and each.variant == outcomes.of(paper, each.run).binding.variant
        }

    def _target(self, words: Sequence[str]) -> str:
        name = self._paper.name
        if name in self._outcomes.catalog.paper_sources:
            return name
        named = (word.rpartition(":")[0] or word for word in words[2:])
        return next(
            (word for word in named if Path(word).resolve() == self._paper.source), str(self._paper.source)
        )

    def _reads_data_folder(self, run: str) -> bool:
        catalog, name = self._outcomes.catalog, self._paper.runs[run].dataset
        return name in catalog.dataset_files and not catalog.dataset(name).root


def _runs(claim: Claim) -> list[str]:
    return list(dict.fromkeys(side.run for side in (*claim.higher, *claim.lower) if side.run))


def _is_of_sizes(claim: Claim) -> bool:
    return all(higher.measure(metric).kind in SIZE_MEASURES for higher, _, metric in claim.comparisons())
