"""What launcher, rank 0 and guardians say to each other.

Orders go down, from the inbox to the guardians. Events come up, from the guardians to the journal.
Fields are stored by position: add new ones at the end, with a default.
"""

import math

import msgspec
from msgspec import Raw, Struct

from gapfit.payload.states import Outcome

HEARTBEAT = 10.0  # seconds between signs of life in a journal
END_MARGIN = 5.0  # left before the allocation ends, to stop payloads and record them


class Record(Struct, array_like=True, tag=True, gc=False):
    pass


class Assignment(Struct, array_like=True, gc=False):
    id: int
    turn: int  # how often it has been given out, so that a late event about an earlier turn is known as stale
    attempt: int
    priority: int
    cores: int
    time: float  # the least that must be left of its pilot when it starts
    company: int  # the most payloads that may run in its pilot while it does; 0: any number
    origin: int
    spec: Raw  # a Payload, which only the guardian decodes
    grace: float = 0.0  # of its checkpoint; 0: it has none
    resume_in: str | None = None  # the sandbox of an earlier attempt, to go on in
    spent: float = 0.0  # how long it has run there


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


class Seat(Record):
    """A worker's first word to its guardian: its rank, and the CPUs of each of its slots (none: do not pin)."""

    rank: int
    slots: list[list[int]]


class Hello(Record):
    hosts: list[str]
    cores: list[int]
    time: float
    deadline: float | None
    library: str
    expires: float | None = None  # when the allocation ends


class Started(Record):
    id: int
    turn: int
    rank: int
    time: float
    resumable: bool = False  # it has a checkpoint, and its command has run in this sandbox; told anew when so


class Finished(Record):
    """Stands for Started too, which is left out when both would go in one report."""

    id: int
    turn: int
    rank: int
    started: float
    outcome: Outcome
    wall: float
    cpu: float
    peak: int
    exit_code: int | None
    error: str | None
    resumable: bool = False


class Returned(Record):
    id: int
    turn: int


class Orphaned(Record):
    """The launcher's heartbeat has stopped, so this pilot drains."""


class Bye(Record):
    """No payload of this pilot is running, and none will start."""

    time: float
    fault: str | None


class Report(Struct, array_like=True):
    events: list[Started | Finished | Returned]
    fault: str | None = None  # the node cannot run payloads
    last: bool = False


Order = Assign | Define | Recall | Kill | Signal | Save | Deadline | Beat | Drain | Stop | Seat
Event = Hello | Started | Finished | Returned | Orphaned | Bye

ORDERS = msgspec.msgpack.Decoder(list[Order])
EVENTS = msgspec.msgpack.Decoder(list[Event])


def deadline_before(end: float, now: float) -> float:
    """When payloads must be over, in an allocation that ends then."""
    return end - min(END_MARGIN, max(end - now, 0) / 10)
