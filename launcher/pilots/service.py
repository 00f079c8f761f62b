"""The life of a pilot in the store, from its folder to its end. Every owner hosts this service."""

import math
import os
import time

from gapfit.launcher.pilots import grant, launch, results
from gapfit.launcher.pilots.feeder import Feeder, has_work
from gapfit.launcher.pilots.post import Post
from gapfit.launcher.settings import Settings
from gapfit.payload.states import State
from gapfit.pilot import records, spool
from gapfit.workspace.lease import Role
from gapfit.workspace.moves import clear_failures, release
from gapfit.workspace.needs import least
from gapfit.workspace.owner import Owner, Service
from gapfit.workspace.process import Process
from gapfit.workspace.queries import longest_grace
from gapfit.workspace.records import Pilot, PilotState
from gapfit.workspace.requests import Halt, Lend, Recollect
from gapfit.workspace.selection import find_campaign
from gapfit.workspace.submit import RESERVATION
lazy from gapfit.launcher.pilots.staging import Staging

SILENCE = 6 * records.HEARTBEAT  # after which a pilot that cannot be looked at in any other way is taken for dead
STOP_MARGIN = 5.0  # for a pilot to obey Stop and end, beyond the grace of its checkpoints
_ROUNDS = 0.5  # how often to look at what changes with time alone


def _no_work(pilot: Pilot) -> str:
    return "it started too slowly for its payloads to fit" if pilot.late else "it ended with no work done"


class Pilots(Service):
    def __init__(self, owner: Owner, settings: Settings) -> None:
        self._owner = owner
        self._store = store = owner.store
        self._post = Post(store)
        # A command that holds the lease for a moment reads results and passes orders on, but starts nothing.
        self._lasting = owner.holder.role > Role.COMMAND
        self._feeder = Feeder(store, self._post)
        self.staging: Staging | None = None
        if self._lasting:
            self.staging = Staging(owner, self._post, settings)
        self._survivors: dict[int, list[Process]] = {}
        self._seen = -1  # the store's change count at the last decision
        self._next_round = 0.0
        owner.handlers |= {Lend: self._lend, Recollect: self._recollect, Halt: self.halt}

    def observe(self) -> None:
        store, recalled, self._post.recalled = self._store, self._post.recalled, []
        for pilot in list(store.pilots.values()):
            if pilot.live and pilot.state != PilotState.PREPARING:
                self.read(pilot)
        for number, turns in recalled:
            # The recall was synced before this reading of the journal, so it comes before anything can start.
            if number in store.pilots and not store.pilots[number].hosts:
                for row in store.rows_by_id(turns).values():
                    if (row.state, row.turn) == (State.ASSIGNED, turns[row.id]):
                        release(store, row)
        if time.monotonic() >= self._next_round:
            self._next_round, self._seen = time.monotonic() + _ROUNDS, -1
            for pilot in list(store.pilots.values()):
                if pilot.live and self._is_abandoned(pilot):
                    last_seen = time.time() - self.silence(pilot)
                    self.end(pilot, "it was lost with the process that started it", at=last_seen)
                elif pilot.live and grant.measure(pilot):  # the scheduler may have told its start
                    store.save(pilot)
        if self.staging:
            self.staging.collect()

    def decide(self) -> bool:
        store = self._store
        self._post.forward()
        if store.changes != self._seen:
            if self._lasting:
                self._feeder.feed()
            for pilot in [pilot for pilot in store.pilots.values() if not pilot.live]:
                self._settle(pilot)
        return self._post.seal()

    def act(self) -> None:
        self._post.deliver()
        if self.staging:
            self.staging.start()
        self._seen = self._store.changes

    def close(self) -> None:
        if self.staging:
            self.staging.close()

    def add(self, pilot: Pilot) -> None:
        self._store.ledger.pilots += 1
        pilot.id = self._store.ledger.pilots
        self._store.save(pilot)
        self._post.open(pilot)

    def cancel(self, pilot: Pilot, reason: str, *, grace: float | None = None, given_back: bool = False) -> None:
        """`grace` caps how long a checkpoint may hold up its end. A second call can only bring that end forward."""
        store, now = self._store, time.time()
        pilot.given_back |= given_back
        if pilot.cancelled is None:
            pilot.cancelled, pilot.note = now, reason
        longest = longest_grace(store, pilot.id)
        grace = longest if grace is None else min(grace, longest)
        if pilot.state == PilotState.PREPARING:
            self.end(pilot, reason)
        elif now + grace + STOP_MARGIN < (pilot.gone_by or math.inf):
            pilot.gone_by = now + grace + STOP_MARGIN
            self._post.send(pilot, records.Stop(grace=grace))
        store.save(pilot)

    def trim(self, pilot: Pilot, seconds: float) -> None:
        """Its time limit, counted from its start, was lowered to this."""
        pilot.seconds, pilot.trimmed = seconds, True
        if pilot.started is not None:  # else when it says Hello
            pilot.expires = pilot.started + seconds
            pilot.deadline = min(records.deadline_before(pilot.expires, pilot.started), pilot.deadline or math.inf)
            self._post.send(pilot, records.Deadline(pilot.deadline))
        self._store.save(pilot)

    def drain(self, pilot: Pilot) -> None:
        if not pilot.draining:
            pilot.draining = True
            self._post.send(pilot, records.Drain())

    def beat(self, pilot: Pilot, limit: float) -> None:
        """From now on it drains if `limit` seconds pass without another call."""
        if pilot.live and pilot.cancelled is None and not pilot.orphaned:
            self._post.send(pilot, records.Beat(limit))

    def halt(self, request: Halt) -> None:
        for pilot in list(self._store.pilots.values()):
            if pilot.live and pilot.campaign is None:
                if request.cancel or (request.drain and not pilot.hosts):
                    self.cancel(pilot, "the launcher was told to end it")
                elif request.drain:
                    self.drain(pilot)

    def silence(self, pilot: Pilot) -> float:
        """How long ago its journal last grew."""
        assert self._owner.lease
        try:
            with open(f"{self._store.pilot_folder(pilot.id)}/{spool.JOURNAL}", "rb") as journal:
                return self._owner.lease.now() - os.fstat(journal.fileno()).st_mtime
        except FileNotFoundError:
            return time.time() - (pilot.submitted or 0)

    def read(self, pilot: Pilot, *, final: bool = False) -> None:
        """Bring in what is new in its journal."""
        store = self._store
        reader = spool.Reader(f"{store.pilot_folder(pilot.id)}/{spool.JOURNAL}", records.EVENTS, pilot.journal_offset)
        try:
            events = reader.read(final=final)
        except FileNotFoundError:
            return
        pilot.journal_offset = reader.offset  # saved with the next real change: a heartbeat is not worth a commit
        if not events:
            return
        if isinstance(events[0], records.Hello):
            self._greet(pilot, events[0])
        news = [event for event in events if not isinstance(event, records.Hello | records.Orphaned | records.Bye)]
        if records.Orphaned() in events:
            pilot.orphaned = pilot.draining = True
            pilot.note = pilot.note or "it drained, since the launcher's heartbeat had stopped"
        if news and pilot.hosts:
            results.apply(store, pilot, news)
        store.save(pilot)
        if isinstance(bye := events[-1], records.Bye):
            pilot.fault = bye.fault
            self._close(pilot, bye.time, crashed=False)

    def end(self, pilot: Pilot, note: str, *, crashed: bool = False, at: float | None = None) -> None:
        """It is known to have ended. `crashed` means that nobody ended it, so one of its payloads may have."""
        self.read(pilot, final=True)
        if pilot.live:
            crashed = crashed and pilot.cancelled is None and not pilot.given_back
            if pilot.cancelled is None:
                pilot.note = note
            self._close(pilot, at or time.time(), crashed=crashed)

    def _greet(self, pilot: Pilot, hello: records.Hello) -> None:
        pilot.state, pilot.note = PilotState.RUNNING, pilot.note if pilot.cancelled else None
        limit, asked = pilot.seconds, pilot.cores
        grant.adopt(pilot, hello)
        if pilot.campaign is None and (launcher := self._store.ledger.launcher):
            launcher.granted[asked] = least(pilot.sizes)
        if pilot.trimmed and limit and pilot.seconds:  # it may have read its end before that was lowered
            self.trim(pilot, min(limit, pilot.seconds))

    def _close(self, pilot: Pilot, at: float, *, crashed: bool) -> None:
        store, folder = self._store, self._store.pilot_folder(pilot.id)
        grant.measure(pilot)
        results.salvage(store, pilot, crashed=crashed)
        if crashed and not pilot.worked:
            pilot.fault = pilot.fault or launch.last_words(folder)
        pilot.state, pilot.ended = PilotState.STAGING_OUT, at
        self._post.close(pilot)
        self._survivors.pop(pilot.id, None)
        if pilot.campaign is None:
            self._account(pilot, at)
        self._settle(pilot)

    def _account(self, pilot: Pilot, ended: float) -> None:
        ledger = self._store.ledger
        ran = os.path.exists(f"{self._store.pilot_folder(pilot.id)}/{launch.LOG}")
        pilot.started = pilot.started or (pilot.submitted if ran else None)  # when in doubt, charge more
        if started := pilot.started:
            ledger.spent += pilot.nodes * min(max(ended - started, 0), pilot.seconds or 0) / 3600
        if ledger.launcher and pilot.barren:
            ledger.launcher.failures += 1
            ledger.launcher.failure = f"pilot {pilot.id}: {pilot.fault or pilot.note or _no_work(pilot)}"
            ledger.launcher.failed_at = time.time()
        elif pilot.worked:
            clear_failures(self._store)

    def _settle(self, pilot: Pilot) -> None:
        if not self._store.count([State.STAGING_OUT], pilot=pilot.id):
            pilot.state = PilotState.DONE
            self._store.save(pilot)

    def _is_abandoned(self, pilot: Pilot) -> bool:
        """For a pilot that is no scheduler's job, and whose starter can no longer say that it has ended."""
        if pilot.starter is None or pilot.starter == self._owner.holder.process:
            return False
        if not pilot.starter.is_near():
            return self.silence(pilot) > SILENCE
        if not (pilot.starter.is_proven_dead() or self.silence(pilot) > SILENCE):
            return False
        if all(process.is_proven_dead() for process in self._survivors.get(pilot.id, ())):
            self._survivors[pilot.id] = launch.survivors(self._store.pilot_folder(pilot.id))
        return not self._survivors[pilot.id]

    def _lend(self, request: Lend) -> tuple[int, str] | None:
        store, pilot = self._store, request.pilot
        campaign = find_campaign(store, request.campaign)
        pilot.campaign, pilot.state, pilot.submitted = campaign.id, PilotState.QUEUED, time.time()
        if not has_work(store, pilot):
            return None
        campaign.reserved_until = 0.0
        store.save(campaign)
        self.add(pilot)
        return pilot.id, store.pilot_folder(pilot.id)

    def _recollect(self, request: Recollect) -> Pilot:
        pilot = self._store.pilot(request.pilot)
        if pilot.live:
            self.end(pilot, "its processes ended", crashed=request.crashed)
        if request.crashed and pilot.campaign:  # its lender will try again
            campaign = self._store.campaigns[pilot.campaign]
            campaign.reserved_until = time.time() + RESERVATION
            self._store.save(campaign)
        return pilot
