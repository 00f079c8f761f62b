"""What the launcher needs of a batch system."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from gapfit.launcher.planner.model import Machine, View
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
    SUSPENDED = auto()  # for another job
    EXITED = auto()  # by itself, or with its node
    REMOVED = auto()  # by the scheduler or by someone
    PREEMPTED = auto()  # ended for another job

    @property
    def ended(self) -> bool:
        return self in (JobState.EXITED, JobState.REMOVED, JobState.PREEMPTED)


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
    least: float | None = None  # if set, the scheduler may give it as few as `min_nodes`, and as few seconds as this


def pilot_named(name: str, prefix: str) -> int | None:
    """The id of the pilot whose job would have this name."""
    number = name.removeprefix(prefix)
    return int(number) if name.startswith(prefix) and number.isdecimal() else None


class Allocation(NamedTuple):
    """A batch job that this process runs inside."""

    system: str
    cores: list[int]  # for each node
    end: float | None
    launcher: list[str]  # if the bundled mpiexec would not do


class BatchSystem(ABC):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @property
    def interval(self) -> float:
        """The least time between two rounds of questions."""
        return self.settings.poll

    @staticmethod
    def answers() -> bool:
        """Whether it is this host's batch system, even if it is down for now."""
        return False

    @staticmethod
    def allocation() -> Allocation | None:
        """Its job that this process runs inside."""
        return None

    @abstractmethod
    def machine(self) -> Machine:
        """What seldom changes. Raises FieldError if the settings name what is not there."""

    @abstractmethod
    def view(self, prefix: str, *, queue: bool = False) -> View:
        """The free nodes and, if asked for, the queue. A pilot's job is named by the prefix and the pilot's id."""

    @abstractmethod
    def jobs(self, prefix: str) -> dict[str, Job]:
        """Our jobs, by name. One that has ended may be left out."""

    @abstractmethod
    def submit(self, order: Order) -> str:
        """Returns the job's id."""

    @abstractmethod
    def cancel(self, names: Sequence[str]) -> None:
        """By name, since ids are reused. An unknown name is no error."""

    def trim(self, name: str, seconds: float) -> None:
        """Lower a running job's time limit, which counts from its start. Only asked if `Machine.trims`."""
        raise RefusedError(f"{self.settings.system} cannot lower a running job's time limit")
