"""What the launcher needs of a batch system."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

from gapfit.launcher.planner.model import Machine, Step
from gapfit.launcher.settings import Settings
from gapfit.payload.errors import GapfitError


class BatchError(GapfitError):
    """A command failed. It may still have had its effect, and may work later."""


class NoCommandError(BatchError):
    """The scheduler's command could not even be started."""


class RefusedError(BatchError):
    """The scheduler said no, and will again."""


class QueueFullError(BatchError):
    """The scheduler said no, until other jobs have left."""


class JobState(Enum):
    QUEUED = auto()
    UNRUNNABLE = auto()  # queued, for something that the queue can never give
    RUNNING = auto()
    EXITED = auto()  # by itself, or with its node
    REMOVED = auto()  # by the scheduler or by someone


class Job(NamedTuple):
    id: str
    state: JobState
    start: float | None = None
    end: float | None = None
    reason: str = ""


class Order(NamedTuple):
    """A pilot to be submitted."""

    name: str
    folder: str
    nodes: int
    cores: int
    seconds: float


class Allocation(NamedTuple):
    """A batch job that this process runs inside."""

    system: str
    cores: list[int]  # for each node
    end: float | None
    launcher: list[str]  # if the bundled mpiexec would not do


class BatchSystem(Protocol):
    interval: float  # the least time between two rounds of questions

    def machine(self) -> Machine:
        """What seldom changes. Raises FieldError if the settings name what is not there."""

    def steps(self, prefix: str) -> list[Step]:
        """The nodes that are free now. Waiting jobs whose names have our prefix hold none."""

    def jobs(self, prefix: str) -> dict[str, Job]:
        """Our jobs, by name. One that has ended may be left out."""

    def submit(self, order: Order) -> str:
        """Returns the job's id."""

    def cancel(self, names: Sequence[str]) -> None:
        """By name, since ids are reused. An unknown name is no error."""


def open_batch(settings: Settings, *, tied: bool = False) -> BatchSystem:
    """With `tied`, pilots on this host end when this process does."""
    if settings.system == "slurm":
        from gapfit.launcher.batch.slurm import Slurm

        return Slurm(settings)
    from gapfit.launcher.batch.local import Local

    return Local(settings, tied=tied)
