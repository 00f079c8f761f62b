"""When the scheduler is asked, and what. An idle launcher leaves it alone."""

import logging
import math
import os
import time
from typing import NamedTuple

from gapfit.launcher import snapshot
from gapfit.launcher.batch.base import BatchSystem, Job
from gapfit.launcher.pilots.launch import EXITED
from gapfit.launcher.planner.model import Machine, View
from gapfit.payload.errors import GapfitError, InputError
from gapfit.workspace.records import Launcher, Pilot
from gapfit.workspace.store import Store

MACHINE_LIFETIME = 600.0
HURRIED_POLL = 2.0  # while a job is known to be ending
_HURRIED_POLLS = 4

log = logging.getLogger("gapfit")


class Question(NamedTuple):
    wants_view: bool
    staged: set[int]  # the pilots that were staged before it was asked
    may_grow: bool


class Survey(NamedTuple):
    question: Question
    machine: Machine
    jobs: dict[str, Job]
    view: View | None


class Surveys:
    def __init__(self, store: Store, record: Launcher) -> None:
        self.errors = 0  # in a row
        self.answer: Survey | None = None
        self._store = store
        self._record = record
        self._machine: tuple[Machine, float] | None = None
        self._surveyed_at = self._looked_at = -math.inf
        self._hurried: dict[int, int] = {}

    @property
    def machine(self) -> Machine | None:
        return self._machine[0] if self._machine else None

    def hurry(self, *, forget: bool = False) -> None:
        self._surveyed_at = -math.inf
        if forget:
            self._machine = None

    def is_due(self, interval: float) -> bool:
        if time.monotonic() >= self._surveyed_at + interval * min(2**self.errors, 8):
            return True
        return self._suspects_an_end(snapshot.own_pilots(self._store))

    def _suspects_an_end(self, own: list[Pilot]) -> bool:
        """A job script marks its pilot's death. Only the scheduler knows when the job is over, so ask it early."""
        if self.errors or time.monotonic() < max(self._surveyed_at, self._looked_at) + HURRIED_POLL:
            return False
        self._looked_at = time.monotonic()
        marked = [pilot.id for pilot in own if os.path.exists(f"{self._store.pilot_folder(pilot.id)}/{EXITED}")]
        self._hurried = {number: self._hurried.get(number, 0) + 1 for number in marked}
        return any(times <= _HURRIED_POLLS for times in self._hurried.values())

    def ask(self, batch: BatchSystem, question: Question) -> Survey:
        """Runs in the scheduler's thread."""
        if self._machine is None or time.monotonic() > self._machine[1] + MACHINE_LIFETIME:
            self._machine = batch.machine(), time.monotonic()
        prefix, settings = self._store.pilot_name(""), batch.settings
        # Jobs first: a pilot that starts in between then hides free nodes, and never shows busy ones as free.
        jobs = batch.jobs(prefix)
        view = batch.view(prefix, queue=settings.backfill and settings.yields) if question.wants_view else None
        return Survey(question, self._machine[0], jobs, view)

    def receive(self, result: Survey | GapfitError) -> None:
        self._surveyed_at, record = time.monotonic(), self._record
        if isinstance(result, Survey):
            self.answer, self.errors, record.error = result, 0, None
            return
        self.errors += 1
        if record.error != str(result):
            log.warning("the scheduler did not answer, so nothing is changed: %s", result)
        record.error = str(result)
        if isinstance(result, InputError):
            record.refused, record.failure = True, str(result)
