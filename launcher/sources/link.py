"""The service that joins a launcher to its source."""

import math
import time
from collections import defaultdict

from gapfit.launcher.fleet import Fleet
from gapfit.launcher.pilots.staging import Staging
from gapfit.launcher.settings import Settings
from gapfit.launcher.snapshot import hindrance, own_pilots
from gapfit.launcher.sources import appetite
from gapfit.launcher.sources.base import Want, open_source
from gapfit.launcher.sources.holdings import Holdings
from gapfit.launcher.sources.taker import Taker
from gapfit.launcher.sources.teller import Teller
from gapfit.payload.states import UNFINISHED, UNSTARTED, State
from gapfit.payload.units import format_duration, plural
from gapfit.workspace.owner import Owner, Service
from gapfit.workspace.records import TRIAL, Shape

ROUND = 0.25
HOLD = 3 * 3600.0
GIVE_UP_AFTER = 3  # refusals in a row, for a launcher that is to end when it is done
LONGEST_BREAK, PROBATION = 60, 10  # polls


class Link(Service):
    def __init__(self, owner: Owner, fleet: Fleet, staging: Staging, settings: Settings) -> None:
        self._store = store = owner.store
        assert store.ledger.launcher
        self._fleet, self._settings, self._record = fleet, settings, store.ledger.launcher
        self._source = source = open_source(settings.source, staging.credentials)
        self._holdings = Holdings(store)
        self._taker = Taker(owner, source, self._holdings, min(settings.poll, settings.source.interval))
        self._teller = Teller(owner, source, self._holdings, staging)
        self._staging = staging
        self._want: Want | None = None
        self._next_round = self._next_review = 0.0
        self._took = False  # since the planner last looked
        self._idle_when_asked = False
        self._losses_counted = self._losses()

    def is_finished(self) -> bool:
        """Whether a halt has run its course. A drain waits for the server however long it is away."""
        halt, teller = self._fleet.halted, self._teller
        if self._taker.pool.pending or teller.pool.pending or not halt:
            return False
        if not (halt.drain or halt.cancel):
            return True
        if halt.cancel and (teller.error or teller.refusal):
            return True
        return not self._holdings.count and (not self._taker.busy or (halt.cancel and bool(self._taker.error)))

    def is_exhausted(self) -> bool:
        """Whether nothing more is to be had, for all that can be told."""
        taker, reach = self._taker, self._record.reach
        if self._holdings.count or taker.pool.pending:
            return False
        barred = bool(reach and hindrance(Shape(0, 0, 1, 0.0), reach)) or self._is_broken()
        return barred or taker.refusals >= GIVE_UP_AFTER or (taker.dry is not None and self._idle_when_asked)

    def cannot_mend(self) -> bool:
        """Whether payloads are stuck for want of pilots. If they only fit none, they are about to be handed back."""
        return bool(self._record.failures or self._record.refused) or self.is_exhausted()

    def observe(self) -> None:
        held = self._holdings.count
        self._taker.pool.finish()
        self._teller.pool.finish()
        if self._taker.admitted:
            self._took = True
            self._staging.distrust()
        if held and not self._holdings.count:
            self._taker.wake()

    def decide(self) -> bool:
        store, holdings, teller = self._store, self._holdings, self._teller
        holdings.catch_recalled()
        began = time.monotonic()
        if in_round := holdings.count and (began >= self._next_round or self._may_have_broken()):
            holdings.watch()
            self._hand_back()
            self._losses_counted = self._losses()
            teller.conclude()
            self._forgive()
        self._consider_taking()
        if in_round:
            teller.decide(flush=not (store.expecting or store.count(UNFINISHED)))
            self._next_round = began + max(ROUND, 10 * (time.monotonic() - began))
        self._record.source = self._news()
        return self._taker.admitted or any(update.result for update in teller.updates.values())

    def act(self) -> None:
        if self._want:
            self._idle_when_asked = not (self._holdings.count or own_pilots(self._store))
        self._taker.act(self._want)
        self._teller.act()

    def close(self) -> None:
        self._taker.pool.close()
        self._teller.pool.close()

    def _losses(self) -> int:
        return self._store.count((State.FAILED, State.CANCELLED))

    def _may_have_broken(self) -> bool:
        """Payloads that fail at once would be taken by the hundred between two rounds."""
        return self._teller.failures < TRIAL <= self._teller.failures + self._losses() - self._losses_counted

    def _is_broken(self) -> bool:
        """A site at which all fails must not swallow the whole queue, so it takes a break that doubles."""
        teller = self._teller
        polls = min(2 ** min(teller.failures - TRIAL + 1, 9), LONGEST_BREAK)
        return teller.failures >= TRIAL and time.time() < teller.failed_at + polls * self._settings.poll

    def _forgive(self) -> None:
        """The one that is tried can take hours to succeed, so it is enough that it far outlasts those that failed."""
        teller = self._teller
        by = time.time() - 2 * teller.failed_after - PROBATION * self._settings.poll
        if teller.failures >= TRIAL and self._holdings.is_any_running(teller.failed_at, by):
            teller.failures = 0

    def _consider_taking(self) -> None:
        store, fleet, taker, teller = self._store, self._fleet, self._taker, self._teller
        able = not (fleet.halted or store.holding or teller.error or self._is_broken())
        # While the queue is empty and no pilot lives, the scheduler is left alone too.
        fleet.prospector.wanted = able and (not taker.resting or bool(own_pilots(store)))
        want = appetite.want(store, fleet.prospector.prospect, taker.experience) if able and not taker.busy else None
        if want and teller.failures >= TRIAL:  # one at a time, to see whether it has been mended
            want = None if self._holdings.count else want._replace(payloads=1)
        self._want = want if want and taker.would_ask(want) else None
        expecting = bool(self._want) or (taker.busy and not taker.error)
        store.changes += store.expecting != expecting
        store.expecting = expecting
        if self._took and not expecting:
            self._took = False
            fleet.prospector.take_up()

    def _hand_back(self) -> None:
        store, holdings = self._store, self._holdings
        if time.monotonic() < self._next_review:
            return
        self._next_review, groups = time.monotonic() + 1, defaultdict[tuple[float, str], list[int]](list)
        for number in {number for state in UNSTARTED for _, number in store.counts[state]}:
            if store.campaigns[(shape := store.shapes[number]).campaign].remote:
                groups[self._patience(shape)].append(number)
        for (seconds, reason), shapes in groups.items():
            holdings.hand_back(holdings.unstarted(time.time() - seconds, shapes), reason)

    def _patience(self, shape: Shape) -> tuple[float, str]:
        """How long such a payload may wait to start, and why it is then handed back."""
        halt, reach, settings = self._fleet.halted, self._record.reach, self._settings
        if halt and (halt.drain or halt.cancel):
            return -math.inf, "the launcher was told to end"
        if reach and (cause := hindrance(shape, reach)):
            return -math.inf, cause
        # Its gap may never come again, but a pilot in the queue will start, and can take a day to.
        hold = settings.source.hold or (HOLD if settings.backfill else math.inf)
        hold = min(hold, self._source.longest_wait(shape.priority))
        return hold, f"it did not start within {format_duration(hold)}"

    def _news(self) -> list[str]:
        taker, teller, news = self._taker, self._teller, []
        if teller.error:
            news.append(f"The source cannot be reported to, so results wait and no work is taken: {teller.error}.")
        elif taker.error:
            news.append(f"No work can be taken from the source: {taker.error}.")
        elif teller.failures >= TRIAL:
            failed = f"{plural(teller.failures, 'payload')} in a row failed or were handed back"
            news.append(f"Work is taken seldom and singly, since {failed}. The last: {teller.failure}.")
        elif taker.dry is not None:
            fits = f" that fits {format_duration(taker.dry)}" if taker.dry < math.inf else ""
            news.append(f"The source has nothing{fits} in queue {self._settings.source.queue}, and is asked again.")
        elif not (self._store.expecting or self._fleet.halted):
            news.append("Work is taken from the source when a pilot or a gap has room for more.")
        if teller.refusal:
            news.append(f"The source did not take an update, which is sent again: {teller.refusal}.")
        return news
