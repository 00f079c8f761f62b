"""What a source is.

A source only speaks its protocol. How much to take, what is held, when to report and when to try again are decided
above it. Its calls run beside the owner's loop, and say why they failed with the errors of `gapfit.stagers`.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, StrEnum, auto
from typing import ClassVar, NamedTuple

from msgspec import Struct

from gapfit.launcher.sources.settings import SourceSettings
from gapfit.payload.model import Payload
from gapfit.payload.states import State
from gapfit.stagers.credentials import Credentials
from gapfit.workspace.needs import Size
from gapfit.workspace.records import Attempt

Send = Callable[[str, str], None]  # uploads the file at a path to a URL, verified


class Want(NamedTuple):
    """So many payloads, for nodes of this size that are free for so long."""

    payloads: int
    size: Size
    seconds: float


class Offer(Struct):
    campaign: str
    payload: Payload  # with a name
    ticket: bytes  # what the source needs in order to report on it. It holds no secret
    files: dict[str, bytes] = {}  # further inputs, which came with it. They may be secret
    refusal: str | None = None  # why it cannot run here


class Verdict(StrEnum):
    """Why a payload was ended, where that was no user's doing."""

    RETURNED = "returned"  # it is handed back, to run elsewhere
    KILLED = "killed"  # its source asked for that


class Ending(Struct):
    state: State
    error: str | None
    verdict: Verdict | None
    staged: float  # the seconds that it waited for its inputs
    attempt: Attempt | None = None  # its last
    sandbox: str | None = None
    job: str | None = None  # the batch job that it last ran in
    unsent: str | None = None  # why the source's own files for it could not be uploaded


class Update(NamedTuple):
    ticket: bytes
    state: State  # assigned, running or staging-out, for before, during and after its run
    host: str | None
    result: bytes | None  # as `conclude` made it. The state is then of no account
    refusals: int = 0  # of this update, so far


class Answer(Enum):
    TAKEN = auto()
    UNWANTED = auto()  # the source has killed it, has given up on it, or has its result already


class Source(ABC):
    most_taken: ClassVar[int]  # by one call
    most_told: ClassVar[int]
    rate: ClassVar[float]  # of heartbeats, a second, that the server can be expected to bear
    slowest_beat: ClassVar[float]

    def __init__(self, settings: SourceSettings, credentials: Credentials) -> None:
        self.settings, self.credentials = settings, credentials

    @abstractmethod
    def check(self) -> str:
        """Try the server and our credential, and take nothing. Returns what was found."""

    @abstractmethod
    def longest_wait(self, priority: int) -> float:
        """For how long a payload can be left unstarted, well before the server would take it away."""

    @abstractmethod
    def acquire(self, want: Want) -> bytes | None:
        """The reply as it came, or None if there is nothing to take. It is stored before it is unpacked."""

    @abstractmethod
    def unpack(self, reply: bytes) -> list[Offer]:
        """What is wrong with one payload is its refusal, and no error."""

    @abstractmethod
    def destination(self, ticket: bytes) -> str:
        """Where `conclude` uploads to."""

    @abstractmethod
    def conclude(self, ticket: bytes, ending: Ending, send: Send) -> bytes:
        """Upload what the source wants beside the outputs, unless that has failed, and make the final report."""

    @abstractmethod
    def report(self, updates: list[Update]) -> list[Answer | str]:
        """Safe to repeat. Text says why that update was not taken."""


def open_source(settings: SourceSettings, credentials: Credentials) -> Source:
    kind: type[Source] = importlib.import_module(f"gapfit.launcher.sources.{settings.kind}.source").SOURCE
    return kind(settings, credentials)
