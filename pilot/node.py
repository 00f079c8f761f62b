"""What the attempts of one guardian share: its slots, GPUs and memory, its process trees, and its news."""

import errno
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from gapfit.pilot.devices import Device, visibility
from gapfit.pilot.endings import Endings
from gapfit.pilot.libc import Action
from gapfit.pilot.records import Assignment, Finished, Note, Returned, Seat, Started
from gapfit.pilot.spawn import Step, fork, spawn
from gapfit.pilot.switchboard import Switchboard
from gapfit.pilot.trees import Forest, Tree

FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EAGAIN, errno.ENOMEM)  # the node's, and no payload's
_OUTPUT_WINDOW = 1 << 20  # bytes of groups' output that may be on their way to rank 0


class Owner(Protocol):
    def reaped(self, tree: Tree) -> None: ...


class Timed(Protocol):
    @property
    def out_of_time(self) -> Callable[[], None]: ...


class Berth(Struct, gc=False):
    """What one rank holds."""

    slots: list[int]
    devices: list[Device]


class Node:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.forest = Forest()
        self.endings = Endings(self.forest)
        self.owners: dict[Tree, Owner] = {}
        self.limits: dict[Timed, float] = {}  # when each is out of time
        self.controls = Switchboard()
        self.outputs = Switchboard()  # read only while there is credit
        self.credit = _OUTPUT_WINDOW
        self.events: dict[tuple[int, int], Started | Finished | Returned] = {}
        self.notes: list[Note] = []
        self.fault: str | None = None
        self.sit(Seat(0, []))

    def sit(self, seat: Seat) -> None:
        self.seat = seat
        self.cpus = {cpu for slot in seat.slots for cpu in slot}
        self.free = list(range(len(seat.slots)))
        self._devices = list(seat.devices)
        self._memory = seat.memory

    def tell(self, event: Started | Finished | Returned) -> None:
        self.events[event.id, event.turn] = event

    def take(self, given: Assignment) -> list[Berth] | None:
        """Room for each of its ranks here, if there is enough."""
        count = given.share.workers.count(self.seat.rank) if given.share else 1
        cores, gpus, free, devices = given.cores, given.gpus, self.free, self._devices
        if count * cores > len(free) or count * gpus > len(devices) or count * given.memory > self._memory:
            return None
        berths: list[Berth] = []
        while len(berths) < count:
            berths.append(Berth(free[:cores], devices[:gpus]))
            del free[:cores], devices[:gpus]
        self._memory -= count * given.memory
        return berths

    def release(self, given: Assignment, berths: list[Berth]) -> None:
        for berth in berths:
            self.free += berth.slots
            self._devices += berth.devices
            self._memory += given.memory

    def cpus_of(self, berth: Berth) -> set[int]:
        return {cpu for slot in berth.slots for cpu in self.seat.slots[slot]}

    def devices_of(self, berth: Berth) -> dict[str, str]:
        """The variables that show it its own GPUs, or all if it holds no slot."""
        seat = self.seat
        return visibility(berth.devices if berth.slots else seat.devices, seat.variables) if seat.variables else {}

    def start(self, owner: Owner, step: Step, streams: list[Action], cpus: set[int]) -> Tree:
        """With no CPUs named, it gets all."""
        tree = self.forest.plant(lambda: spawn(step, streams, cpus or self.cpus, self.cpus))
        self.owners[tree] = owner
        return tree

    def aside(self, owner: Owner, call: Callable[[], object], cpus: set[int]) -> Tree:
        """For what may be slow. As a process it holds up no other payload, and can be killed."""
        tree = self.forest.plant(lambda: fork(call, cpus or self.cpus))
        self.owners[tree] = owner
        return tree
