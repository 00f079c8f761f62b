"""Where `run` runs, and the pilot that it lends to its campaign when that is here or in its allocation."""

import os
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gapfit.launcher.batch import systems
from gapfit.launcher.batch.local import own_cores
from gapfit.launcher.pilots import launch
from gapfit.launcher.session import saving_time
from gapfit.launcher.settings import Settings
from gapfit.payload.errors import InputError
from gapfit.pilot.spool import JOURNAL
from gapfit.workspace.client import Workspace
from gapfit.workspace.needs import Size, Sizes
from gapfit.workspace.process import Process
from gapfit.workspace.records import Pilot, Reach
from gapfit.workspace.requests import Lend, Recollect

BOOT_LIMIT = 120.0  # mpiexec waits for ever for a node that cannot reach it
_STOP_LIMIT = 10.0  # beyond the grace of its checkpoints
_MARGIN = 8.0  # of an allocation's time, for its pilot to start and to end


class Place(NamedTuple):
    """Cores that this process already has."""

    cores: list[int]  # for each worker
    system: str = "local"  # else that of the allocation
    end: float | None = None
    launcher: Sequence[str] = ()  # in place of the bundled mpiexec
    found: Sequence[tuple[Size, int]] = ()  # what a pilot has seen of the nodes

    def sizes(self) -> Sizes:
        return list(self.found or Counter(map(Size, self.cores)).items())

    def reach(self) -> Reach:
        return Reach([self.sizes()], float("inf") if self.end is None else self.end - time.time() - _MARGIN, lent=True)

    def start(self, settings: Settings, folder: str, tie: launch.Tie) -> subprocess.Popen[bytes]:
        if self.system == "local":
            # A cluster's `setup` and MPI are for its compute nodes.
            settings = settings if settings.system == "local" else Settings()
            return launch.start_here(settings, folder, self.cores, None, tie)
        settings = replace(settings, mpi_launcher=settings.mpi_launcher or list(self.launcher))
        return launch.start_across(self.system, settings, folder, self.cores, self.end, tie)


def refuse_login_node(settings: Settings, otherwise: str = "") -> None:
    if settings.path is None and (system := systems.scheduler()):
        raise InputError(f"this looks like a login node, since {system} answers: run `gapfit init` first{otherwise}")


def _allocated() -> Place | None:
    allocation = systems.allocation()
    return Place(allocation.cores, allocation.system, allocation.end, allocation.launcher) if allocation else None


def choose_place(settings: Settings, slots: int | None, workers: int | None) -> Place | None:
    """None stands for the configured batch system."""
    if not (slots or workers):
        if place := _allocated():
            return place
        if settings.path:
            return None
        refuse_login_node(settings, ", or pass --slots N to run on this very host")
    workers = workers or 1
    return Place([slots or max(1, own_cores() // workers)] * workers)


def own_place() -> Place:
    """This process's allocation, else this host."""
    return _allocated() or Place([own_cores()])


class LentPilot:
    """A pilot that ends with this process, whichever process owns the workspace."""

    def __init__(self, workspace: Workspace, number: int, folder: str, process: subprocess.Popen[bytes]) -> None:
        self._workspace = workspace
        self._number = number
        self._folder = folder
        self._process = process
        self._boot_by: float | None = time.monotonic() + BOOT_LIMIT

    @classmethod
    def start(cls, workspace: Workspace, settings: Settings, place: Place, campaign: str) -> LentPilot | None:
        """None if the campaign has nothing ready that would fit."""
        cores, seconds = place.cores, place.end and place.reach().seconds
        shape = Pilot(system=place.system, nodes=len(cores), cores=max(cores), slots=sum(cores), seconds=seconds)
        shape.starter, shape.sizes = Process.this(), place.sizes()
        if not (lent := workspace.call(Lend(shape, campaign))):
            return None
        return cls(workspace, *lent, place.start(settings, lent[1], "tied"))

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def hangs(self) -> str | None:
        """The cause, if its workers should have started by now."""
        if self._boot_by is None or time.monotonic() < self._boot_by:
            return None
        if os.path.getsize(f"{self._folder}/{JOURNAL}"):
            self._boot_by = None
            return None
        return f"The pilot's workers did not start in {BOOT_LIMIT:g} s: {launch.last_words(self._folder)}"

    def collect(self, *, blame: bool = True) -> Pilot:
        """Once it has ended."""
        crashed, patience = bool(self._process.wait()), time.monotonic() + 30
        while crashed and launch.survivors(self._folder) and time.monotonic() < patience:
            self._workspace.serve(0.02)
        self._release()
        return self._workspace.call(Recollect(self._number, crashed and blame))

    def stop(self) -> None:
        self._release()
        self._workspace.serve(_STOP_LIMIT + saving_time(self._workspace, self._number), until=self.has_ended)
        if not self.has_ended():
            os.killpg(self._process.pid, signal.SIGKILL)
        self.collect(blame=False)

    def _release(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
