"""What was asked of a launch, as the supervisor hands it to each worker. Imports no TensorFlow."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from tfspeed.settings import Settings

# The exit code of a worker that stops because another has.
PEER_LOST = 75


class Refused(SystemExit):
    """The job cannot be distributed rightly. Not an Exception, so that no fallback trains on without us."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"tfspeed: {reason}")


@dataclass(frozen=True)
class LaunchJob:
    script: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False
    devices: int | None = None  # on each worker; by default its share of the GPUs
    budget: float = 0.0
    allow: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    cache: str | None = None
    memory: str | None = None
    plan: str | None = None
    input_workers: int = 0
    dispatcher: str | None = None
    json: str | None = None
    report: str | None = None
    quiet: bool = False
    timing: bool = False  # time the first `fit` for --scaling, and stop

    @property
    def settings(self) -> Settings:
        return Settings.checked(self.budget, self.allow, self.skip, self.cache or True, self.memory)


@dataclass(frozen=True)
class Rank:
    """One worker's place in the job."""

    rank: int = 0
    size: int = 1
    chief: str = ""  # HOST:PORT, or empty where the workers meet on a Unix socket that `job_id` names
    local_rank: int = 0  # among the workers on its host
    local_size: int = 1
    own_cores: bool = False  # it is to keep to its share of this host's, as there is no scheduler
    on_one_host: bool = True  # all the workers are, so that none may listen on the network
    job_id: str = field(default="", compare=False)  # keeps two jobs' workers from joining each other


@dataclass(frozen=True)
class WorkerConfig:
    job: LaunchJob
    seat: Rank
    folder: str  # for the notes that workers leave their supervisor
    backup: str | None
    seed: int
    attempt: int = 0
    keeps_backup: bool = False  # for a later launch

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> "WorkerConfig":
        fields = json.loads(text)
        job: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in fields["job"].items()
        }
        return cls(**{**fields, "job": LaunchJob(**job), "seat": Rank(**fields["seat"])})
