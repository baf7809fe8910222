"""Where and how jobs run. None of it changes a key."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from segrepro.errors import InputError, unknown_name

if TYPE_CHECKING:
    from segrepro.training.distributed import Ranks


@dataclass(frozen=True)
class SlurmOptions:
    """What each job asks Slurm for."""

    partition: str | None = None
    minutes: int = 240
    gpus: str | None = None
    cpus: int = 4
    memory: str | None = None
    parameters: dict[str, str | bool] = field(default_factory=dict)
    detach: bool = False


_SLURM_KEYWORDS = {
    "slurm_partition": "partition",
    "slurm_time": "minutes",
    "slurm_gpus": "gpus",
    "slurm_cpus": "cpus",
    "slurm_memory": "memory",
    "slurm_options": "parameters",
    "detach": "detach",
}


@dataclass(frozen=True)
class Resources:
    device: str = "auto"
    workers: int | None = None
    slurm: SlurmOptions | None = None
    ranks: "Ranks | None" = None

    @classmethod
    def parse(cls, keywords: dict[str, Any]) -> tuple["Resources", dict[str, Any]]:
        """Take the keywords that say where jobs run. Also returns the keywords that are left."""
        rest = dict(keywords)
        chosen = {name: value for key, name in _SLURM_KEYWORDS.items() if (value := rest.pop(key, None))}
        executor = rest.pop("executor", "local")
        if executor not in ("local", "slurm"):
            raise unknown_name("executor", executor, ("local", "slurm"))
        if chosen and executor != "slurm":
            raise InputError("--detach and the --slurm-* options need --executor slurm.")
        own = {each.name: rest.pop(each.name) for each in fields(cls) if each.name in rest}
        own["device"] = str(own.get("device", "auto"))  # it may be a torch.device
        own["slurm"] = SlurmOptions(**chosen) if executor == "slurm" else None
        return cls(**own), rest
