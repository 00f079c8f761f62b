"""One long-lived pilot that takes process groups straight from this process, through a pair of pipes.

    with DirectPilot(settings, folder) as pilot:
        group = pilot.create(Payload(["hostname"], ranks=4))
        pilot.await_start(group)
        print(group.members, pilot.wait(group).exits)

Only `await_start`, `wait` and `close` block. A caller with a loop of its own selects on the pilot, and calls `poll`
when it is readable. Use it from one thread. The pilot and all its groups end with this process, however that ends.
"""

import contextlib
import itertools
import os
import select
import signal
import subprocess
import time
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import msgspec

from gapfit.launcher.pilots import launch
from gapfit.launcher.place import BOOT_LIMIT, Place, own_place
from gapfit.launcher.settings import Settings
from gapfit.payload.environment import current_origin
from gapfit.payload.errors import GapfitError
from gapfit.payload.model import Payload, sandbox_path
from gapfit.payload.states import Outcome
from gapfit.pilot import records, spool
from gapfit.pilot.layout import find_hosts

_WINDOW = 32_768  # bytes of orders on their way: MPICH's mpiexec gives up if rank 0's standard input is ever full

StartCode = Literal["unknown-host", "not-found", "cannot-start"]


class StartError(GapfitError):
    """The group did not start, and none of its processes is left."""

    def __init__(self, code: StartCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class Member(NamedTuple):
    host: str
    pid: int  # also the id of its session and of its process group


@dataclass(eq=False)
class Group:
    id: int
    payload: Payload
    sandbox: str  # has the files of its streams; not made if those are discarded or attached
    members: list[Member] = field(default_factory=list)  # by rank, once it has started
    started: bool = False
    result: records.Finished | None = None  # once nothing is left of it: see `exit_code`, `exits` and `error`
    hungry: bool = False  # it is attached, and `feed` may be called

    @property
    def start_error(self) -> StartError | None:
        """Set if it has ended without having started."""
        if self.started or self.result is None:
            return None
        return StartError("not-found" if self.result.exit_code == 127 else "cannot-start", self.result.error or "")


class Event(NamedTuple):
    """A group has `started`, unless it cannot; then any `stdout` and `stderr` if it is attached; and always `ended`."""

    kind: Literal["started", "stdout", "stderr", "ended"]
    group: Group
    data: bytes = b""


class DirectPilot:
    def __init__(self, settings: Settings, folder: str, place: Place | None = None) -> None:
        """Start it across this process's allocation, else here, and wait until it is up.

        `folder` is absolute, and new or empty. It gets the pilot's log and the groups' sandboxes.
        """
        os.makedirs(folder, exist_ok=True)
        self.hosts: list[str] = []  # of each worker
        self._folder = folder
        self._process = (place or own_place()).start(settings, folder, "direct")
        assert self._process.stdin
        assert self._process.stdout
        self._orders, self._answers = self._process.stdin, self._process.stdout
        self._stream = spool.Stream(records.ANSWERS)
        self._unsent = bytearray()
        self._room = _WINDOW
        self._ids = itertools.count(1)
        self._groups: dict[int, Group] = {}
        self._events: list[Event] = []
        try:
            self._send(records.Define(0, msgspec.Raw(msgspec.msgpack.encode(current_origin()))))
            limit = time.monotonic() + BOOT_LIMIT
            while not self.hosts:
                if not self._receive(max(limit - time.monotonic(), 0)):
                    raise GapfitError(f"the pilot did not start in {BOOT_LIMIT:g} s: {launch.last_words(folder)}")
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def create(self, payload: Payload, *, attached: bool = False) -> Group:
        """Start a group at once, however few the cores, in this process's directory and environment by default.

        An `attached` group's merged or labelled output comes as events, and `feed` is its standard input.
        Raises StartError for a host that is not the pilot's; `localhost` is this one. Other errors come later.
        """
        try:
            find_hosts(payload.hosts(), self.hosts)
        except LookupError as error:
            raise StartError("unknown-host", str(error)) from None
        number, spec = next(self._ids), msgspec.Raw(msgspec.msgpack.encode(payload))
        given = records.Assignment(number, 1, 1, 0, 0, 0.0, 0, 0, spec, ranks=payload.ranks, nodes=payload.nodes)
        given.attached, given.grace = attached, payload.checkpoint.grace if payload.checkpoint else 0.0
        self._send(records.Assign([given]))
        group = self._groups[number] = Group(number, payload, sandbox_path(self._folder, number, 1))
        return group

    def signal(self, group: Group, number: int, *, harmless: bool = False) -> None:
        """To every process of every rank, but to no coprocess. It is lost on a group that has not started.

        A `harmless` one goes only to the processes that handle it.
        """
        self._send(records.Signal([group.id], number, harmless))

    def kill(self, group: Group) -> None:
        """SIGTERM, and SIGKILL two seconds later. When it has ended, its coprocesses and descendants are gone too."""
        self._send(records.Kill([group.id]))

    def feed(self, group: Group, data: bytes) -> None:
        """Standard input for a group that is `hungry`. Empty data closes it."""
        group.hungry = False
        self._send(records.Feed(group.id, data))

    def fileno(self) -> int:
        """Readable when `poll` has something to do. `await_start` and `wait` may also leave events for it."""
        return self._answers.fileno()

    def poll(self, timeout: float | None = 0.0) -> list[Event]:
        """Bring the groups up to date, and return each event once. Raises GapfitError if the pilot has died."""
        self._receive(0.0 if self._events else timeout)
        events, self._events = self._events, []
        return events

    def await_start(self, group: Group) -> None:
        """Block until every rank runs, or raise StartError."""
        while not (group.started or group.result):
            self._receive(None)
        if error := group.start_error:
            raise error

    def wait(self, group: Group) -> records.Finished:
        """Block until nothing is left of it."""
        while group.result is None:
            self._receive(None)
        return group.result

    def close(self) -> None:
        """End every group, and the pilot."""
        if self._orders.closed:
            return
        try:
            self._process.communicate(timeout=40)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _send(self, *orders: records.Order) -> None:
        if orders:
            self._unsent += spool.frame(orders)
        if part := self._unsent[: self._room]:
            with contextlib.suppress(BrokenPipeError):  # `_receive` says why
                os.write(self._orders.fileno(), part)
            self._room -= len(part)
            del self._unsent[: len(part)]

    def _receive(self, timeout: float | None) -> bool:
        if not select.select([self], [], [], timeout)[0]:
            return False
        if not (data := os.read(self.fileno(), 1 << 20)):
            raise GapfitError(f"the pilot has ended: {launch.last_words(self._folder)}")
        for record in self._stream.take(data):
            self._hear(record)
        return True

    def _hear(self, record: records.Answer) -> None:
        match record:
            case records.Hello(hosts):
                self.hosts = hosts
            case records.Taken(size):
                self._room += size
                self._send()
            case records.Started(number, workers=workers, pids=pids) if workers:
                group = self._groups[number]
                group.members = [Member(self.hosts[worker], pid) for worker, pid in zip(workers, pids, strict=False)]
                group.started = group.hungry = True
                self._events.append(Event("started", group))
            case records.Output(number, _, stream, data):
                self._events.append(Event("stdout" if stream == 1 else "stderr", self._groups[number], data))
            case records.Fed(number):
                self._groups[number].hungry = True
            case records.Returned(number):
                self._hear(records.Finished(number, 1, 0, 0.0, Outcome.CUT, 0.0, 0.0, 0, None, "it was not started"))
            case records.Finished(number):
                group = self._groups.pop(number)
                group.result, group.hungry = record, False
                self._events.append(Event("ended", group))
