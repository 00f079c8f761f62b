"""What the planner sees, and what it can ask for."""

from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from gapfit.launcher.settings import Settings


class Step(Struct):
    """Nodes that are alike, and free until the same moment. Steps add up; gaps are their running total."""

    nodes: int
    cores: int  # that a pilot would get on each
    until: float | None = None


class Machine(Struct):
    sizes: list[Step]  # every node that a pilot could use, busy or not
    queue: str | None = None
    max_seconds: float | None = None
    min_nodes: int = 1
    max_nodes: int | None = None
    max_pilots: int | None = None
    grain: int = 1  # time limits are multiples of this
    resolution: int = 1  # the scheduler rounds planned starts down to this
    latency: int = 0  # how long a job that fits may wait for the scheduler's next pass
    shared: bool = False  # several jobs can be on one node
    warnings: list[str] = []


class Demand(Struct):
    """Payloads that are alike, and have not started."""

    count: float
    cores: int
    time: float  # 0: no estimate
    weight: float  # how much of a core's next minute each of their cores takes, at most 1


class Phase(Enum):
    STAGING = auto()
    STAGED = auto()
    QUEUED = auto()
    RUNNING = auto()
    LEAVING = auto()  # takes no more work, but is still the scheduler's job


class Held(NamedTuple):
    """One of our pilots."""

    id: int
    phase: Phase
    nodes: int
    cores: int
    seconds: float  # its limit; once it runs, what is left for payloads
    busy: float = 0.0  # how many of its nodes its running payloads fill, weighted
    waited: float = 0.0


class Snapshot(NamedTuple):
    now: float
    settings: Settings
    machine: Machine
    steps: list[Step]
    demand: list[Demand]  # in the order in which it is served
    pilots: list[Held]
    staging_out: int = 0
    budget: float | None = None  # node-hours left, with live pilots counted at full length


class Prepare(NamedTuple):
    nodes: int
    cores: int
    seconds: float
    reason: str


class Submit(NamedTuple):
    pilot: int
    nodes: int
    seconds: float
    reason: str


class Cancel(NamedTuple):
    pilot: int
    reason: str


class Plan(NamedTuple):
    actions: list[Prepare | Submit | Cancel]
    notes: list[str]  # why it starts no more
