"""Keeps the store's pilots and the scheduler's jobs in step: submits, cancels, and reads listings.

A pilot is in the store, under a name of its own, before it is submitted. So one whose submission was cut off or
seemed to fail is found by that name, and never submitted twice.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from gapfit.launcher.batch.base import BatchSystem, Job, JobState, Order, QueueFullError, RefusedError
from gapfit.launcher.pilots.service import SILENCE, Pilots
from gapfit.launcher.snapshot import own_pilots
from gapfit.launcher.threads import Pool
from gapfit.payload.errors import GapfitError
from gapfit.workspace.owner import Owner
from gapfit.workspace.records import Pilot, PilotState

MISSES = 2  # listings in a row without a job, before it counts as gone
HUNG_AFTER = 600.0

log = logging.getLogger("gapfit")


class Jobs:
    def __init__(self, owner: Owner, pilots: Pilots, batch: BatchSystem) -> None:
        self.pool = Pool(1, owner.wakeup)  # one thread, so that the scheduler sees our commands in order
        self.batch = batch
        self._owner = owner
        self._store = owner.store
        self._pilots = pilots
        self._system = batch.settings.system
        self._due: list[Callable[[], None]] = []
        self._misses: Counter[int] = Counter()
        self._asked: set[int] = set()  # cancelled since the last listing
        self._strays: set[str] = set()
        self._trimming: dict[int, float] = {}  # the limits that the scheduler has not yet confirmed

    def submit(self, pilot: Pilot, nodes: int, seconds: float, least: float | None) -> None:
        store = self._store
        pilot.nodes, pilot.slots, pilot.seconds = nodes, nodes * pilot.cores, seconds
        pilot.state, pilot.submitted = PilotState.QUEUED, time.time()
        pilot.starter = self._owner.holder.process if self._system == "local" else None
        store.save(pilot)
        if self._system != "local":
            store.ledger.submissions.append(pilot.submitted)
        order = Order(store.pilot_name(pilot.id), store.pilot_folder(pilot.id), nodes, pilot.cores, seconds, least)
        self._later(partial(self.batch.submit, order), partial(self._submitted, pilot))

    def trim(self, pilot: Pilot, seconds: float) -> None:
        """The pilot is told first, so that it is never ended without warning."""
        self._pilots.trim(pilot, seconds)
        self._trimming[pilot.id] = seconds
        self._ask_to_trim(pilot)

    def _ask_to_trim(self, pilot: Pilot) -> None:
        call = partial(self.batch.trim, self._store.pilot_name(pilot.id), self._trimming[pilot.id])
        self._later(call, partial(self._trimmed, pilot))

    def _trimmed(self, pilot: Pilot, result: object) -> None:
        if isinstance(result, GapfitError):
            log.warning("the limit of pilot %d is not lowered: %s", pilot.id, result)
        if isinstance(result, RefusedError) or not isinstance(result, GapfitError):
            self._trimming.pop(pilot.id, None)

    def cancel_due(self) -> None:
        for pilot in self._listed():
            overdue = pilot.cancelled and (not pilot.hosts or time.time() > (pilot.gone_by or 0))
            if overdue and pilot.id not in self._asked:
                self._asked.add(pilot.id)
                name = self._store.pilot_name(pilot.id)
                self._later(partial(self.batch.cancel, [name]), partial(self._cancelled, pilot))

    @property
    def has_work(self) -> bool:
        return bool(self._due)

    @property
    def lingering(self) -> int:
        """Jobs that are still listed, though their pilots are done."""
        return len(self._strays)

    def act(self) -> None:
        for start in self._due:
            start()
        self._due.clear()

    def reconcile(self, jobs: dict[str, Job]) -> None:
        self._asked.clear()
        unclaimed = dict(jobs)
        for pilot in self._listed():
            if job := unclaimed.pop(self._store.pilot_name(pilot.id), None):
                self._misses.pop(pilot.id, None)
                self._follow(pilot, job)
            else:
                self._misses[pilot.id] += 1
                if self._misses[pilot.id] >= MISSES and (not pilot.hosts or self._pilots.silence(pilot) > SILENCE):
                    del self._misses[pilot.id]
                    self._end(pilot, pilot.note if pilot.job is None else None, "the scheduler no longer lists it")
        # A job is still listed for a moment after its pilot's last word. One that stays is hung, or came late.
        strays = {name for name, job in unclaimed.items() if not job.state.ended}
        if stale := sorted(strays & self._strays):
            self._later(partial(self.batch.cancel, stale), lambda _: None)
        self._strays = strays

    def _listed(self) -> list[Pilot]:
        """The pilots that this batch system should know."""
        return [
            pilot
            for pilot in own_pilots(self._store)
            if pilot.state != PilotState.PREPARING
            and pilot.system == self._system
            and pilot.starter in (None, self._owner.holder.process)
        ]

    def _later(self, call: Callable[[], object], then: Callable[[object], None]) -> None:
        def confirmed() -> object:
            self._owner.confirm()
            return call()

        self._due.append(partial(self.pool.start, confirmed, then))

    def _follow(self, pilot: Pilot, job: Job) -> None:
        before = pilot.job, pilot.state, pilot.note, pilot.started
        pilot.job, pilot.started = job.id, job.start or pilot.started
        if job.state.ended:
            pilot.given_back |= job.state == JobState.PREEMPTED
            note = f"its job ended{f' as {job.reason}' if job.reason else ''}"
            self._end(pilot, None, note, crashed=job.state == JobState.EXITED, at=job.end)
            return
        if job.state == JobState.RUNNING:
            pilot.state = PilotState.RUNNING
            if not pilot.hosts and time.time() > (pilot.started or pilot.submitted or 0) + HUNG_AFTER:
                pilot.fault = "its job started, but its workers never did"
            elif pilot.hosts and self._pilots.silence(pilot) > HUNG_AFTER:
                pilot.fault = "it stopped giving signs of life"
            if pilot.id in self._trimming:
                self._ask_to_trim(pilot)
        elif job.state == JobState.SUSPENDED:
            self._pilots.cancel(pilot, "the scheduler suspended it for another job", grace=0, given_back=True)
        elif job.state == JobState.UNRUNNABLE:
            pilot.fault = f"the scheduler will never start it: {job.reason}"
        elif pilot.cancelled is None and not pilot.hosts:
            pilot.note = job.reason
        if pilot.fault:
            self._pilots.cancel(pilot, pilot.fault)
        if before != (pilot.job, pilot.state, pilot.note, pilot.started):
            self._store.save(pilot)

    def _end(
        self, pilot: Pilot, fault: str | None, note: str, *, crashed: bool = False, at: float | None = None
    ) -> None:
        self._trimming.pop(pilot.id, None)
        pilot.fault = pilot.fault or fault
        self._pilots.end(pilot, note, crashed=crashed, at=at)
        if pilot.fault or pilot.note:
            log.info("pilot %d: %s", pilot.id, pilot.fault or pilot.note)

    def _submitted(self, pilot: Pilot, result: object) -> None:
        if not pilot.live:
            return
        if isinstance(result, QueueFullError):
            pilot.cancelled, pilot.note = time.time(), f"the queue is full for now: {result}"
            self._end(pilot, None, "")
        elif isinstance(result, RefusedError):
            self._end(pilot, str(result), "")
            assert self._store.ledger.launcher
            self._store.ledger.launcher.refused = True
        elif isinstance(result, GapfitError):
            log.warning("pilot %d may not have been submitted: %s", pilot.id, result)
            pilot.note = str(result)
        else:
            pilot.job = str(result)
        self._store.save(pilot)

    def _cancelled(self, pilot: Pilot, result: object) -> None:
        if isinstance(result, GapfitError):
            log.warning("pilot %d is not cancelled yet: %s", pilot.id, result)
        elif pilot.live:
            self._pilots.read(pilot)
            if pilot.live and not pilot.hosts:  # Stop is in its inbox, so it will never start a payload
                self._end(pilot, None, "")
