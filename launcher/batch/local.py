"""This host as a batch system of one node, which runs one pilot at a time."""

import os
import subprocess
import time
from collections.abc import Sequence

from gapfit.launcher.batch.base import BatchSystem, Job, JobState, Order
from gapfit.launcher.pilots import launch
from gapfit.launcher.planner.model import Machine, Step, View
from gapfit.launcher.settings import Settings


def own_cores() -> int:
    return len(os.sched_getaffinity(0))


class Local(BatchSystem):
    def __init__(self, settings: Settings, *, tied: bool) -> None:
        super().__init__(settings)
        self._tied = tied
        self._cores = settings.cores or own_cores()
        self._pilots: dict[str, tuple[subprocess.Popen[bytes], str]] = {}

    @property
    def interval(self) -> float:
        return min(self.settings.poll, 0.25)

    def machine(self) -> Machine:
        return Machine([Step(1, self._cores)], max_pilots=1)

    def view(self, prefix: str, *, queue: bool = False) -> View:
        return View([Step(1, self._cores)])

    def jobs(self, prefix: str) -> dict[str, Job]:
        jobs = {}
        for name, (process, folder) in list(self._pilots.items()):
            ended = process.poll() is not None and not (process.returncode and launch.survivors(folder))
            jobs[name] = Job(str(process.pid), JobState.EXITED if ended else JobState.RUNNING)
            if ended:
                del self._pilots[name]
        return jobs

    def submit(self, order: Order) -> str:
        process = launch.start_here(
            self.settings, order.folder, [order.cores], time.time() + order.seconds, "tied" if self._tied else ""
        )
        self._pilots[order.name] = process, order.folder
        return str(process.pid)

    def cancel(self, names: Sequence[str]) -> None:
        for name in self._pilots.keys() & names:
            self._pilots[name][0].kill()
