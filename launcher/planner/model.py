"""What the planner sees, and what it can ask for."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from gapfit.launcher.settings import Settings
from gapfit.workspace.needs import NEVER, Need, Size


class Step(Struct):
    """Nodes that are alike, and free until the same moment. Steps add up; gaps are their running total."""

    nodes: int
    cores: int  # that a pilot would get on each
    until: float | None = None
    # The most that it would get on one. Only `Machine.sizes` need say, and only what the scheduler tells.
    gpus: int | None = None
    memory: int | None = None


class Machine(Struct):
    sizes: list[Step]  # every node that a pilot could use, busy or not
    queue: str | None = None
    max_seconds: float | None = None
    min_seconds: float = 0
    min_nodes: int = 1
    max_nodes: int | None = None
    max_pilots: int | None = None
    max_jobs: int | None = None  # of this user, waiting or running, pilots or not
    grain: int = 1  # time limits are multiples of this
    resolution: int = 1  # the scheduler rounds planned starts down to this
    latency: int = 0  # how long a job that fits may wait for the scheduler's next pass
    shared: bool = False  # several jobs can be on one node
    blind: bool = False  # other users' jobs are hidden, so gaps look longer than they are
    preemptible: bool = False  # the scheduler itself ends pilots for other jobs
    trims: bool = True  # the owner of a running job may lower its time limit
    warnings: list[str] = []


class Zone(NamedTuple):
    """The nodes to which some waiting job is confined."""

    free: int  # idle, or being cleaned up after a job
    changes: Sequence[tuple[float, int]]  # in order: when others' jobs and reservations free (+) or take (-) nodes
    ours: Mapping[int, int]  # how many of them each pilot holds


class Waiting(NamedTuple):
    """A job that waits for nothing but nodes."""

    id: str
    nodes: int
    seconds: float  # as requested
    kind: str = ""  # the same for jobs of one user that ask for the same
    zones: tuple[int, ...] = (0,)  # each zone that has all the nodes that it may use


class Queue(NamedTuple):
    """Others' jobs, as any user of the machine can see them."""

    zones: Sequence[Zone]  # the first holds all the others
    waiting: Sequence[Waiting]  # in the scheduler's order
    depth: int = 1  # for how many of them it keeps nodes


class View(NamedTuple):
    """The machine, now."""

    steps: list[Step]
    queue: Queue | None = None  # None: not asked for, or not to be had
    own_waiting: int = 0  # this user's jobs that are not this workspace's pilots
    own_running: int = 0


class Demand(Struct):
    """Payloads that are alike, and have not started."""

    count: float
    cores: int
    time: float  # the least with which one is started; 0: any
    weight: float  # how much of a core's next minute each of their cores takes, at most 1
    stake: float = 0.0  # the most seconds of its work that are lost if one is cut short; 0: not known
    need: Need | None = None  # None: one rank, which needs nothing but its cores
    priority: int = 0

    def width(self, size: Size) -> int:
        """The fewest such nodes on which one can run."""
        return self.need.width(size) if self.need else 1 if self.cores <= size.cores else NEVER

    def load(self, size: Size) -> float:
        """How many such nodes each keeps busy."""
        return self.weight * self.need.share(size) if self.need else self.weight / (size.cores // self.cores)


class Work(NamedTuple):
    """Running payloads that are alike."""

    nodes: float  # that they fill
    started: float
    time: float  # how long each is expected to run; 0: not known
    saved: bool = False  # they checkpoint


class Phase(Enum):
    STAGING = auto()
    STAGED = auto()
    QUEUED = auto()
    RUNNING = auto()
    DRAINING = auto()  # takes no more work
    LEAVING = auto()  # told to end, but still the scheduler's job


class Held(NamedTuple):
    """One of our pilots."""

    id: int
    phase: Phase
    nodes: int
    cores: int
    seconds: float  # its limit; once it runs, what is left for payloads
    busy: float = 0.0  # how many of its nodes its running payloads fill, weighted
    waited: float = 0.0
    started: float = 0.0
    end: float = 0.0  # of its limit, once it runs
    work: Sequence[Work] = ()
    size: Size | None = None  # of its smallest node, once it has said
    wide: bool = False  # it runs a payload that needs several nodes


class Claim(NamedTuple):
    """A waiting job for which nodes were left free."""

    job: str
    since: float
    tries: int = 1


class Snapshot(NamedTuple):
    now: float
    settings: Settings
    machine: Machine
    view: View
    demand: list[Demand]  # in the order in which it is served
    pilots: list[Held]
    staging_out: int = 0
    budget: float | None = None  # node-hours left, with live pilots counted at full length
    submitted: int = 0  # pilots, in the last hour
    claims: Mapping[str, Claim] = {}  # as the last plan left them
    may_swap: bool = True  # a pilot may be ended to make a place for a larger one


class Prepare(NamedTuple):
    nodes: int
    cores: int
    seconds: float
    reason: str
    size: Size | None = None  # that it can count on


class Submit(NamedTuple):
    pilot: int
    nodes: int
    seconds: float
    reason: str
    least: float | None = None  # if set, the scheduler may give it fewer nodes, and as few seconds as this


class Cancel(NamedTuple):
    pilot: int
    reason: str
    given_back: bool = False  # to a waiting job


class Trim(NamedTuple):
    """Lower a running pilot's time limit."""

    pilot: int
    seconds: float  # from its start
    reason: str


class Drain(NamedTuple):
    """Let a running pilot finish what it has started, and end."""

    pilot: int
    reason: str


Action = Prepare | Submit | Cancel | Trim | Drain


class Note(NamedTuple):
    """Why no more pilots are started."""

    cause: str  # a few words that never vary, under which idle node-hours are summed
    text: str


class Plan(NamedTuple):
    actions: list[Action]
    notes: list[Note]
    claims: dict[str, Claim]  # by kind of job
