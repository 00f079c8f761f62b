"""The service that makes an owner a launcher: surveys the scheduler, asks the planner, and carries out its plan."""

import logging
import math
import os
import time
from typing import NamedTuple

import msgspec

from gapfit.launcher import snapshot
from gapfit.launcher.batch.base import BatchSystem, Job
from gapfit.launcher.jobs import Jobs
from gapfit.launcher.pilots.launch import EXITED
from gapfit.launcher.pilots.service import Pilots
from gapfit.launcher.planner.limits import Limits, staircase
from gapfit.launcher.planner.model import Cancel, Held, Machine, Phase, Prepare, Snapshot, Step, Submit, View
from gapfit.launcher.planner.plan import plan
from gapfit.launcher.settings import Settings
from gapfit.payload.errors import GapfitError, InputError
from gapfit.workspace.lease import Holder
from gapfit.workspace.owner import Owner, Service
from gapfit.workspace.records import Launcher, Pilot, PilotState
from gapfit.workspace.requests import Halt

MACHINE_LIFETIME = 600.0
LONGEST_BACK_OFF = 1800.0
_HURRIED_POLL = 2.0  # while a job is known to be ending
_HURRIED_POLLS = 4

log = logging.getLogger("gapfit")


class Survey(NamedTuple):
    machine: Machine
    jobs: dict[str, Job]
    steps: list[Step] | None  # None: not asked for
    staged: set[int]  # the pilots that were staged before it began
    may_grow: bool


class Fleet(Service):
    def __init__(self, owner: Owner, pilots: Pilots, settings: Settings, batch: BatchSystem) -> None:
        for pilot in snapshot.own_pilots(owner.store):
            if pilot.system not in (settings.system, "local"):  # nobody would ever see it end
                raise InputError(f"pilots are still on {pilot.system}: end them with `gapfit launcher stop --cancel`")
        self._owner = owner
        self._store = store = owner.store
        self._pilots = pilots
        self._settings = settings
        self._batch = batch
        self._jobs = Jobs(owner, pilots, batch, settings.system)
        self._record = store.ledger.launcher = Launcher(owner.holder.process, msgspec.json.encode(settings))
        self._machine: tuple[Machine, float] | None = None
        self._surveyed_at = self._looked_at = -math.inf
        self._hurried: dict[int, int] = {}
        self._errors = 0
        self._survey: Survey | None = None
        self._asking: tuple[bool, set[int], bool] | None = None
        self.halted: Halt | None = None
        owner.handlers[Halt] = self.halt
        for pilot in snapshot.own_pilots(store):
            if pilot.state == PilotState.PREPARING:  # shaped for other settings and gaps
                pilots.cancel(pilot, "its launcher ended before submitting it")

    def is_finished(self) -> bool:
        """Whether a halt has run its course."""
        if self.halted is None or (self._jobs.pool.pending and not self._errors):
            return False
        if self.halted.drain:
            return not any(pilot.campaign is None for pilot in self._store.pilots.values())
        return not (self.halted.cancel and snapshot.own_pilots(self._store))

    def halt(self, request: Halt) -> Holder:
        self.halted, self._record.draining = request, request.drain
        self._pilots.halt(request)
        return self._owner.holder

    def retire(self, *, cancel: bool = False) -> None:
        """End what is left, since there is no more work."""
        if self.halted is None:
            self.halt(Halt(drain=not cancel, cancel=cancel))
            self._record.retired = True

    def close(self) -> None:
        self._jobs.pool.close()
        self._record.stopped = self.halted is not None
        self._record.retired |= self.halted is None

    def observe(self) -> None:
        self._jobs.pool.finish()

    def decide(self) -> bool:
        if survey := self._survey:
            self._survey = None
            self._apply(survey)
        elif not (self._jobs.pool.pending or self._jobs.has_work):
            self._consider_survey()
        self._jobs.cancel_due()
        return self._jobs.has_work

    def act(self) -> None:
        self._jobs.act()
        if asking := self._asking:
            self._asking = None
            self._jobs.pool.start(lambda: self._ask(*asking), self._surveyed)

    def _consider_survey(self) -> None:
        """An idle launcher leaves the scheduler alone."""
        store, record, interval = self._store, self._record, self._batch.interval
        if self.halted and self.halted.cancel:
            interval = min(interval, _HURRIED_POLL)
        elif self.halted and not self.halted.drain:
            return
        due = time.monotonic() >= self._surveyed_at + interval * min(2**self._errors, 8)
        own = snapshot.own_pilots(store)
        due = due or self._suspects_an_end(own)
        staged = {pilot.id for pilot in own if snapshot.is_staged(store, pilot)}
        if not (due or (staged and not self._errors)):
            return
        if self._machine:
            record.reach = Limits(self._settings, self._machine[0]).reach(snapshot.unspent(store, self._settings))
        back_off = min(self._batch.interval * 2 ** min(record.failures - 1, 20), LONGEST_BACK_OFF)
        resting = record.failures and time.time() < record.failed_at + back_off
        may_grow = due and not (self.halted or resting) and bool(snapshot.demand(store, record.reach))
        if own or may_grow or self._jobs.lingering:
            waiting = any(pilot.state != PilotState.RUNNING for pilot in own)
            self._asking = may_grow or waiting, staged, may_grow

    def _suspects_an_end(self, own: list[Pilot]) -> bool:
        """A job script marks its pilot's death. Only the scheduler knows when the job is over, so ask it early."""
        if self._errors or time.monotonic() < max(self._surveyed_at, self._looked_at) + _HURRIED_POLL:
            return False
        self._looked_at = time.monotonic()
        marked = [pilot.id for pilot in own if os.path.exists(f"{self._store.pilot_folder(pilot.id)}/{EXITED}")]
        self._hurried = {number: self._hurried.get(number, 0) + 1 for number in marked}
        return any(times <= _HURRIED_POLLS for times in self._hurried.values())

    def _ask(self, wants_steps: bool, staged: set[int], may_grow: bool) -> Survey:
        """Runs in the scheduler's thread."""
        if self._machine is None or time.monotonic() > self._machine[1] + MACHINE_LIFETIME:
            self._machine = self._batch.machine(), time.monotonic()
        prefix = self._store.pilot_name("")
        # Jobs first: a pilot that starts in between then hides free nodes, and never shows busy ones as free.
        jobs = self._batch.jobs(prefix)
        steps = None if not wants_steps else self._batch.view(prefix).steps if self._settings.backfill else []
        return Survey(self._machine[0], jobs, steps, staged, may_grow)

    def _surveyed(self, result: Survey | GapfitError) -> None:
        self._surveyed_at = time.monotonic()
        if isinstance(result, Survey):
            self._survey, self._errors, self._record.error = result, 0, None
            return
        self._errors += 1
        if self._record.error != str(result):
            log.warning("the scheduler did not answer, so nothing is changed: %s", result)
        self._record.error = str(result)
        if isinstance(result, InputError):
            self._record.refused, self._record.failure = True, str(result)

    def _apply(self, survey: Survey) -> None:
        store, settings, record = self._store, self._settings, self._record
        before = len(snapshot.own_pilots(store))
        self._jobs.reconcile(survey.jobs)
        if len(snapshot.own_pilots(store)) < before and not survey.may_grow:
            self._surveyed_at = -math.inf  # what a lost pilot held needs another
        limits = Limits(settings, survey.machine)
        record.reach = reach = limits.reach(snapshot.unspent(store, settings))
        if survey.steps is None:
            record.notes = []
            return
        now = time.time()
        if settings.backfill and settings.system != "local":
            record.surveyed, record.gaps = now, staircase(survey.steps, now)
        pilots = [snapshot.held(store, pilot, staged=pilot.id in survey.staged) for pilot in snapshot.own_pilots(store)]
        pilots += [Held(0, Phase.LEAVING, 0, 0, 0.0)] * self._jobs.lingering
        leaving = sum(pilot.state == PilotState.STAGING_OUT for pilot in store.pilots.values())
        demand, budget = snapshot.demand(store, reach), snapshot.budget(store, settings)
        actions, notes, _ = plan(
            Snapshot(now, settings, survey.machine, View(survey.steps), demand, pilots, leaving, budget)
        )
        record.notes = [note.text for note in notes] + survey.machine.warnings
        for action in actions:
            match action:
                case Prepare(nodes, cores, seconds) if survey.may_grow and not self.halted:
                    pilot = Pilot(
                        system=settings.system, nodes=nodes, cores=cores, slots=nodes * cores, seconds=seconds
                    )
                    pilot.longest = reach.seconds
                    self._pilots.add(pilot)
                case Submit(number, nodes, seconds, reason):
                    log.info("pilot %d: submitting %s", number, reason)
                    self._jobs.submit(store.pilots[number], nodes, seconds)
                case Cancel(number, reason):
                    self._pilots.cancel(store.pilots[number], reason)
