"""What launcher, rank 0 and guardians say to each other.

Orders go down, from the inbox to the guardians. Events come up, from the guardians to the journal.
Fields are stored by position: add new ones at the end, with a default.
"""

import math
import os

import msgspec
from msgspec import Raw, Struct

from gapfit.payload.states import Outcome

HEARTBEAT = 10.0  # seconds between signs of life in a journal
END_MARGIN = 5.0  # left before the allocation ends, to stop payloads and record them


class Record(Struct, array_like=True, tag=True, gc=False):
    pass


class Share(Struct, array_like=True, gc=False):
    """Where a group's ranks are, as rank 0 of the pilot tells each worker that has some."""

    workers: list[int]  # of each rank
    hosts: dict[int, str]  # of those workers
    # MPICH names its shared memory after this, so it must differ from that of every other group, in any pilot.
    world: str = msgspec.field(default_factory=lambda: f"gapfit-{os.urandom(8).hex()}")


class Assignment(Struct, array_like=True, gc=False):
    id: int
    turn: int  # how often it has been given out, so that a late event about an earlier turn is known as stale
    attempt: int
    priority: int
    cores: int  # for each rank; 0: it takes no slots, so it starts at once, and sees all CPUs and GPUs
    time: float  # the least that must be left of its pilot when it starts
    company: int  # the most payloads that may run in its pilot while it does; 0: any number
    origin: int
    spec: Raw  # a Payload, which only the guardian decodes
    grace: float = 0.0  # of its checkpoint; 0: it has none
    resume_in: str | None = None  # the sandbox of an earlier attempt, to go on in
    spent: float = 0.0  # how long it has run there
    ranks: int = 1
    nodes: int = 0  # as in Payload, but 1 for a single rank that names its host: only then does rank 0 look
    gpus: int = 0  # for each rank
    memory: int = 0  # bytes set aside for each rank, declared or learnt; only the Payload's own is a limit
    attached: bool = False  # its streams are Output events and Feed orders, in place of files
    share: Share | None = None  # set by rank 0


class Assign(Record):
    assignments: list[Assignment]


class Define(Record):
    """An Origin, sent once before the first assignment that names it."""

    id: int
    origin: Raw


class Recall(Record):
    """Return these unless they have started."""

    ids: list[int]


class Kill(Record):
    """Return these, or end them if they have started."""

    ids: list[int]


class Signal(Record):
    ids: list[int]
    number: int
    harmless: bool = False  # only to processes that handle it


class Save(Record):
    """Return these checkpoint payloads, or have them save and end if they have started."""

    ids: list[int]
    expired: bool  # the cause is the deadline


class Deadline(Record):
    """The deadline is now this, in seconds since the epoch, unless it was earlier."""

    time: float


class Beat(Record):
    """The launcher lives. Drain, and save what can be saved, if this many seconds pass without another."""

    limit: float


class Drain(Record):
    """Start nothing more, and end when the running payloads have."""


class Stop(Record):
    """End now, cutting short whatever runs."""

    expired: bool = False
    grace: float = math.inf  # the most that a checkpoint may take; a later Stop can lower it


class Feed(Record):
    """Standard input for an attached group; none closes it. Send more only after Fed."""

    id: int
    data: bytes


class Credit(Record):
    """This much of that worker's Output has been written, so it may send as much again."""

    rank: int
    size: int


class Fence(Record):
    """Up: this worker's ranks wait for all the group's others. Down: all have come, and brought these."""

    id: int
    pairs: dict[str, str]
    last: bool = False  # they wait only for the group's end


class End(Record):
    """Up: this worker's share of a group is ending badly. Down: so end yours."""

    id: int
    outcome: Outcome
    reason: str
    exit_code: int | None


class Seat(Record):
    """A worker's first word to its guardian: its rank, and the CPUs of each of its slots (none: do not pin)."""

    rank: int
    slots: list[list[int]]
    devices: list[dict[str, str]] = []  # each of its GPUs, as each vendor's variable names it
    memory: int = 0
    direct: bool = False  # the pilot serves one caller, and has no workspace
    variables: list[str] = []  # those that name its node's GPUs, though it may have none of them
    shared: bool = False  # other workers are on its node


class Hello(Record):
    hosts: list[str]
    cores: list[int]
    time: float
    deadline: float | None
    library: str
    expires: float | None = None  # when the allocation ends
    gpus: list[list[str]] = []  # the devices granted to each worker
    memory: list[int] = []  # the bytes that each worker's payloads may take together


class Started(Record):
    id: int
    turn: int
    rank: int
    time: float
    resumable: bool = False  # it has a checkpoint, and its command has run in this sandbox; told anew when so
    # Told anew with these once every rank runs. A worker's host is in Hello.
    workers: list[int] = []
    pids: list[int] = []  # empty if the site's launcher starts the ranks


class Finished(Record):
    """Stands for Started too, which is left out when both would go in one report."""

    id: int
    turn: int
    rank: int
    started: float
    outcome: Outcome
    wall: float
    cpu: float  # of all ranks together
    peak: int  # bytes, of the largest rank with all its descendants
    exit_code: int | None  # of the first rank that failed
    error: str | None
    resumable: bool = False
    exits: list[int | None] = []  # of each rank, or None if it never ran; may be empty for a group of one


class Returned(Record):
    id: int
    turn: int


class Output(Record):
    """What a group wrote. It never enters the journal."""

    id: int
    rank: int  # of the worker
    stream: int  # 1 or 2
    data: bytes
    sandbox: str | None  # where it belongs; None: with the caller


class Fed(Record):
    """The last Feed has been passed on."""

    id: int
    wanted: bool = True  # some rank may still read


class Taken(Record):
    """A direct pilot has read this many more bytes of orders."""

    size: int


class Launched(Record):
    """A worker's ranks of a group run."""

    id: int
    pids: list[int]


class Roll(Record):
    """A rank has called MPI_Init, or has ended without. If both happen in a group, the first would wait for ever."""

    id: int
    joined: bool


class Missing(Record):
    """A worker's ranks of a group are over, and it does not see these outputs."""

    id: int
    names: list[str]


class Orphaned(Record):
    """The launcher's heartbeat has stopped, so this pilot drains."""


class Bye(Record):
    """No payload of this pilot is running, and none will start."""

    time: float
    fault: str | None


Note = Fence | End | Launched | Roll | Missing | Output | Fed


class Report(Struct, array_like=True):
    events: list[Started | Finished | Returned]
    fault: str | None = None  # the node cannot run payloads
    last: bool = False
    notes: list[Note] = []  # about groups; they come before the events


Order = (
    Assign
    | Define
    | Recall
    | Kill
    | Signal
    | Save
    | Deadline
    | Beat
    | Drain
    | Stop
    | Seat
    | Feed
    | Credit
    | Fence
    | End
)
Event = Hello | Started | Finished | Returned | Orphaned | Bye
Answer = Event | Output | Fed | Taken  # what a direct pilot tells its caller

ORDERS = msgspec.msgpack.Decoder(list[Order])
EVENTS = msgspec.msgpack.Decoder(list[Event])
ANSWERS = msgspec.msgpack.Decoder(list[Answer])


def deadline_before(end: float, now: float) -> float:
    """When payloads must be over, in an allocation that ends then."""
    return end - min(END_MARGIN, max(end - now, 0) / 10)
