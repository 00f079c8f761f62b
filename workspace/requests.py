"""Every request that an owner answers, and its reply. They read the same whichever way they travel."""

from typing import Any, ClassVar

from msgspec import Struct, field

from gapfit.payload.model import Origin, Payload
from gapfit.payload.states import State
from gapfit.workspace.lease import Holder
from gapfit.workspace.records import Attempt, Gap, Pilot, PilotState, Rank, Reach
from gapfit.workspace.report import Report


class Request[R](Struct, tag=True):
    reply: ClassVar[Any] = None
    changes: ClassVar[bool] = True


class Selection(Struct):
    """The payloads that match any target, and also the campaign and one of the states. What is empty matches all."""

    targets: list[str] = []
    campaign: str | None = None
    states: list[State] = []
    current: bool = False  # leave out what is no longer in its campaign's file


class Submitted(Struct):
    campaign: str
    new: int = 0
    changed: int = 0
    again: int = 0  # unchanged, but not finished
    kept: int = 0
    cancelled: int = 0


class Submit(Request[Submitted]):
    reply = Submitted
    key: str
    name: str
    origin: Origin
    batches: list[bytes]
    keep_going: bool = False
    reserve: bool = False  # the sender is about to lend it a pilot


class Changed(Struct):
    changed: int = 0
    left_alone: int = 0


class Kill(Request[Changed]):
    reply = Changed
    selection: Selection


class Signal(Request[Changed]):
    reply = Changed
    selection: Selection
    number: int


class Retry(Request[Changed]):
    reply = Changed
    selection: Selection
    changes_to: dict[str, Any] = {}


class CampaignStatus(Struct):
    name: str
    paused: bool
    payloads: dict[State, int]  # of those that are still in its file


class LauncherStatus(Struct):
    state: str  # running, draining, stopped, dead or none
    host: str | None = None
    pid: int | None = None
    surveyed: float | None = None
    gaps: list[Gap] = []
    error: str | None = None
    source: list[str] = []  # how things stand with its source


class TransferStatus(Struct):
    direction: str  # in or out
    url: str
    bytes_done: int
    bytes_total: int | None
    waiting: str | None  # why it is not moving


class StagingStatus(Struct):
    transfers: list[TransferStatus] = []
    more_transfers: int = 0
    cache_bytes: int | None = None
    cache_size: int | None = None
    hold: str | None = None  # what is wrong with a credential


class Overview(Struct):
    payloads: dict[State, int]
    pilots: dict[PilotState, int]
    campaigns: list[CampaignStatus]
    launcher: LauncherStatus
    attended: bool  # a launcher or a `run` is at work
    node_hours_spent: float
    pilot_prefix: str  # of the names of this workspace's jobs
    unreported: int  # payloads from a source that has not yet taken their results
    staging: StagingStatus = field(default_factory=StagingStatus)  # empty unless it is attended


class Status(Request[Overview]):
    reply, changes = Overview, False
    campaign: str | None = None


class Count(Request[dict[State, int]]):
    reply, changes = dict[State, int], False
    selection: Selection


class CountDying(Request[int]):
    """How many killed payloads their pilots have not yet let go of."""

    reply, changes = int, False


class LongestGrace(Request[float]):
    """How long checkpoints may hold up the end of a pilot, or of any."""

    reply, changes = float, False
    pilot: int | None = None


class Listed(Struct):
    id: int
    name: str | None
    campaign: str
    command: str | list[str]
    state: State
    attempts: int
    error: str | None
    exit_code: int | None = None
    sandbox: str | None = None
    host: str | None = None
    rank: int | None = None
    pilot: int | None = None
    wall_seconds: float | None = None
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    processes: list[Rank] = []


class List(Request[list[Listed]]):
    reply, changes = list[Listed], False
    selection: Selection
    after: int = 0
    limit: int = 5000


class Detail(Struct):
    summary: Listed
    payload: Payload
    submit_dir: str
    retries_left: int
    history: list[tuple[Attempt, str]]  # each with its sandbox
    processes: list[list[Rank]]  # of each of those


class Show(Request[Detail]):
    reply, changes = Detail, False
    selection: Selection


class Explanation(Struct):
    reasons: list[str]
    stuck: bool  # nothing more will happen until someone acts


class Why(Request[Explanation]):
    reply, changes = Explanation, False
    selection: Selection
    reach: Reach | None = None  # of a pilot that the sender would lend, in place of the launcher's


class Account(Request[Report]):
    """What became of the node-hours."""

    reply, changes = Report, False


class Lend(Request[tuple[int, str] | None]):
    """Register a pilot that the sender will start itself. The reply is its id and folder, if there is work for it."""

    reply = tuple[int, str] | None
    pilot: Pilot
    campaign: str


class Recollect(Request[Pilot]):
    """Say that the processes of a lent pilot have ended."""

    reply = Pilot
    pilot: int
    crashed: bool


class Halt(Request[Holder | None]):
    """Stop or drain the launcher. The reply says which process that is, if any."""

    reply = Holder | None
    drain: bool = False
    cancel: bool = False


class StepAside(Request[Holder]):
    """Ask for the lease. An owner whose role is not lower keeps it."""

    reply, changes = Holder, False
    role: int


AnyRequest = (
    Submit
    | Kill
    | Signal
    | Retry
    | Status
    | Count
    | CountDying
    | LongestGrace
    | List
    | Show
    | Why
    | Account
    | Lend
    | Recollect
    | Halt
    | StepAside
)
