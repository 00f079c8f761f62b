"""What the store holds. Campaigns, pilots and the launcher are kept as JSON: give new fields a default."""

import math
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, field

from gapfit.payload.states import Outcome, State
from gapfit.workspace.needs import Size, Sizes
from gapfit.workspace.process import Process

TRIAL = 20  # a campaign pauses when this many results are in, and all are failures


class Shape(NamedTuple):
    """What payloads have in common that the planner need not tell apart."""

    campaign: int
    priority: int
    cores: int
    time: float  # 0: no estimate
    removed: bool = False  # no longer in its campaign's file
    grace: float = 0.0  # of its checkpoint; 0: it has none
    cut: bool = False  # `time` was set because it was cut short
    gpus: int = 0
    memory: int = 0  # 0: not given
    ranks: int = 1
    nodes: int = 0  # 0: as many as it takes
    hosts: int = 0  # how many it names
    room: int = 0  # the memory that is kept for each rank, where that is more
    untimed: bool = False  # it had no `time` before a cut, so its siblings still count

    @property
    def checkpoint(self) -> bool:
        return self.grace > 0

    def banded(self) -> Shape:
        """With `memory` in one of eight bands to a doubling: the lower end decides what fits, and the upper is kept."""
        step = 2 ** (self.memory.bit_length() - 4)
        lower = self.memory // step * step
        return self._replace(memory=lower, room=max(self.room, lower + step))

    def breadth(self) -> tuple[int, ...]:
        """Sorts the widest first. Those that have the same are about as hard to place."""
        return -(self.nodes or 1), -self.ranks * self.cores, -self.ranks, -self.gpus, -self.memory.bit_length()

    def rank(self) -> tuple[int, tuple[int, ...], float, int]:
        """Sorts shapes in the order in which they are served."""
        return -self.priority, self.breadth(), -self.time, self.campaign


def coarse(seconds: float | None) -> float:
    """An estimate rounded up, so that a million different ones make a few hundred shapes."""
    if not seconds:
        return 0.0
    step = 1 if seconds <= 60 else 5 if seconds <= 600 else 60
    return float(math.ceil(seconds / step) * step)


class Row(Struct, gc=False):
    """The part of a payload that changes. Only `Store.move` may set `state`, `pilot` and `shape`."""

    id: int
    state: State
    pilot: int  # 0: none
    shape: int
    stages_in: bool = False
    stages_out: bool = False
    retries: int = 0  # that it has left
    turn: int = 0
    attempt: int = 0  # the number of the last one that started
    crashes: int = 0  # pilots that died under it
    lone_crashes: int = 0  # those that died while it was kept alone
    company: int = 0
    undelivered: bool = False  # it ran well, and only its stage-out failed
    killed: bool = False  # it is cancelled when its pilot lets go of it
    superseded: bool = False  # it has changed since its pilot got it, so that result is void
    error: str | None = None
    resume_in: str | None = None  # the sandbox that holds its checkpoint, from the workspace's root
    spent: float = 0.0  # the wall time of its earlier attempts there


class Attempt(Struct, gc=False):
    payload: int
    number: int
    pilot: int
    host: str | None = None
    rank: int | None = None
    started: float | None = None
    outcome: Outcome | None = None  # None while it runs
    wall_seconds: float | None = None
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    exit_code: int | None = None
    error: str | None = None
    cores: int = 1  # that its payload asked for at the time, for all its ranks


class Rank(Struct, gc=False):
    """One process of an attempt."""

    rank: int
    host: str | None
    pid: int | None  # None if it was over before it could be reported, or the site's launcher started it
    exit_code: int | None


class Siblings(Struct):
    """What the payloads of a campaign that succeeded say about the rest."""

    runs: list[tuple[float, float]] = []  # of the latest: its wall time, and that as a share of its estimate
    usual: float = 0.0  # nine in ten took no longer; 0: not known, or negligible
    quick: float = 1.0  # one in four needed only this share of its estimate
    peak: int = 0  # the memory of one rank; 0: not known, or negligible


class Campaign(Struct):
    id: int
    name: str
    key: str  # what `submit` knows it by: the name given, or its file's path
    succeeded: int = 0
    seconds: float = 0.0  # the wall time of those
    succeeded_at: float = 0.0
    siblings: Siblings = field(default_factory=Siblings)
    failed: int = 0
    paused: bool = False
    keep_going: bool = False
    remote: bool = False  # its payloads are a source's
    reserved_until: float = 0.0  # `run` is about to lend it a pilot, so batch pilots leave it alone


class PilotState(StrEnum):
    PREPARING = "preparing"
    QUEUED = "queued"
    RUNNING = "running"
    STAGING_OUT = "staging-out"
    DONE = "done"


class Pilot(Struct, kw_only=True):
    id: int = 0
    state: PilotState = PilotState.PREPARING
    system: str
    nodes: int
    cores: int  # on each node; once it runs, on its largest
    slots: int
    sizes: Sizes = []  # empty until it is known what its nodes have
    expects: Size | None = None  # of each node, until then
    seconds: float | None  # its time limit
    longest: float | None = None  # the longest payload that any pilot of its kind could run
    campaign: int | None = None  # set if `run` lent it, for this campaign alone
    backfill: bool = False
    gambles: bool = False  # with nothing else to do, it tries payloads that may well not finish in its time
    starter: Process | None = None
    job: str | None = None
    submitted: float | None = None
    started: float | None = None
    greeted: float | None = None  # when it said Hello
    deadline: float | None = None  # for its payloads
    expires: float | None = None  # when its time limit is reached, a little after that
    trimmed: bool = False  # its time limit was lowered
    ended: float | None = None
    hosts: list[str] = []  # empty until it says Hello
    library: str | None = None  # the MPI that it runs on
    inbox_size: int = 0
    journal_offset: int = 0
    draining: bool = False
    orphaned: bool = False  # it began to drain by itself, for want of a heartbeat
    cancelled: float | None = None  # when we decided to end it
    gone_by: float | None = None  # when it must then have ended by itself
    given_back: bool = False  # that was for a waiting job, or the scheduler preempted it
    late: bool = False  # it took longer to start than was allowed for
    worked: bool = False
    note: str | None = None  # why it waits, or why it ended
    fault: str | None = None

    @property
    def node_sizes(self) -> Sizes:
        return self.sizes or [(self.expects or Size(self.cores), self.nodes)]

    @property
    def live(self) -> bool:
        return self.state not in (PilotState.STAGING_OUT, PilotState.DONE)

    @property
    def barren(self) -> bool:
        """Whether its end is a sign of trouble. It is none to be cancelled, or to find the work all gone."""
        excused = self.worked or self.cancelled or self.orphaned or (self.draining and not self.late)
        return not self.given_back and (bool(self.fault) or not excused)

    @property
    def takes_work(self) -> bool:
        return self.live and not self.draining and self.cancelled is None


class Gap(Struct, frozen=True):
    """This many nodes are free for this long."""

    nodes: int
    seconds: int | None


class Sample(NamedTuple):
    """The nodes that pilots may use, from this moment until the next sample."""

    time: float
    others: int  # busy with other jobs, or down
    pilots: int
    idle: int
    cause: str  # why the idle ones are left so


class Budget(NamedTuple):
    """What is left, and the rules by which it buys pilots."""

    node_seconds: float
    min_nodes: int
    shortest: float
    grain: int


class Reach(Struct, frozen=True):
    """The most that a payload can ask for and still fit a pilot."""

    pilots: list[Sizes]  # the widest that can be made of each kind of node
    seconds: float
    caps: list[tuple[int, float]] = []  # the seconds of pilots of up to so many nodes, where widths differ in that
    budget: Budget | None = None
    lent: bool = False


class Launcher(Struct):
    """The last launcher to run here, and what it last saw."""

    process: Process
    settings: bytes
    draining: bool = False
    stopped: bool = False  # someone stopped it
    retired: bool = False  # it ended because its work had
    surveyed: float | None = None
    gaps: list[Gap] = []
    reach: Reach | None = None
    granted: dict[int, Size] = {}  # by the cores that were asked for: the least node of the last such pilot
    notes: list[str] = []  # why its last plan started no more pilots
    remarks: list[str] = []  # what the site and its rules mean for it
    error: str | None = None  # why the scheduler is not answering
    source: list[str] = []  # how things stand with its source
    failures: int = 0  # pilots in a row that were refused or did no work
    failure: str | None = None
    failed_at: float = 0.0
    refused: bool = False  # the scheduler said no, and will again
    clashes: bool = False  # no pilot with these settings could pass the site's rules


class Ledger(Struct):
    tag: str  # in each pilot's name, to tell ours from those of other workspaces
    pilots: int = 0
    spent: float = 0.0  # node-hours, of pilots that have ended
    submissions: list[float] = []  # when, in about the last hour
    launcher: Launcher | None = None
    last_reply: str | None = None  # of a source, whose payloads are in the store
