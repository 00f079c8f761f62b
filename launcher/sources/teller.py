"""Tells a source what becomes of its payloads, in bulk.

A result is committed before it is sent. The source keeps the first that it gets, so a second must say the same.
"""

import contextlib
import logging
import math
import os
import time
from functools import partial

from msgspec.structs import replace

from gapfit.launcher.pilots.lanes import Transfer
from gapfit.launcher.pilots.staging import Staging
from gapfit.launcher.sources.base import Answer, Ending, Source, Update, Verdict
from gapfit.launcher.sources.holdings import Holdings
from gapfit.launcher.threads import Pool
from gapfit.payload.errors import GapfitError
from gapfit.payload.states import State
from gapfit.payload.units import plural
from gapfit.stagers import StagingError
from gapfit.stagers.meter import Meter
from gapfit.workspace.owner import Owner

IN_FLIGHT = 1000  # results being made
LONGEST_REST = 6  # intervals, while the server is away

log = logging.getLogger("gapfit")


class Teller:
    def __init__(self, owner: Owner, source: Source, holdings: Holdings, staging: Staging) -> None:
        self.pool = Pool(1, owner.wakeup)
        self.error: str | None = None
        self.refusal: str | None = None  # of the last update that the source did not take
        self.failures = 0  # payloads in a row that failed or could not run here
        self.failure: str | None = None
        self.failed_at = self.failed_after = 0.0  # when the last did, and the longest that one of them ran
        self.updates: dict[int, Update] = {}  # to send in this step
        self._store, self._source, self._holdings, self._staging = owner.store, source, holdings, staging
        self._interval = source.settings.interval
        self._concluding: set[int] = set()
        self._errors, self._sent_at = 0, -math.inf
        self._company, self._retry_at = source.most_told // 4, -math.inf  # for updates that were refused

    def conclude(self) -> None:
        for number, ticket, ending, litter in self._holdings.ended(self._concluding, IN_FLIGHT - len(self._concluding)):
            self._concluding.add(number)
            if ending.state == State.FINISHED:
                self.failures = 0
            elif ending.state == State.FAILED or ending.verdict == Verdict.RETURNED:
                wall = (ending.attempt and ending.attempt.wall_seconds) or 0.0
                self.failed_after = max(self.failed_after, wall) if self.failures else wall
                self.failures, self.failure, self.failed_at = self.failures + 1, ending.error, time.time()
            self._start(number, ticket, ending, litter)

    def _start(self, number: int, ticket: bytes, ending: Ending, litter: list[str]) -> None:
        def call(meter: Meter) -> bytes:
            return self._source.conclude(ticket, ending, partial(self._staging.send, meter=meter))

        def then(result: bytes | StagingError) -> None:
            if isinstance(result, bytes):
                self._concluding.remove(number)
                self._holdings.conclude(number, result, litter)
            elif ending.unsent is None:
                log.warning("payload %d: cannot upload its log: %s", number, result)
                self._start(number, ticket, replace(ending, unsent=str(result)), litter)
            else:
                log.error("payload %d: cannot make its report until the launcher starts again: %s", number, result)
            self._store.changes += 1

        uploads = ending.unsent is None and ending.verdict != Verdict.RETURNED
        self._staging.add(Transfer(self._source.destination(ticket) if uploads else "", 0, call, then))

    def decide(self, *, flush: bool) -> None:
        """`flush` when nothing more is coming that is worth waiting for."""
        waited = (time.monotonic() - self._sent_at) / self._interval
        if self.pool.pending or (self._errors and waited < min(2 ** min(self._errors - 1, 9), LONGEST_REST)):
            return
        source, holdings, now = self._source, self._holdings, time.time()
        beat = min(max(holdings.count / source.rate, self._interval), source.slowest_beat)
        due, full = holdings.due(now - self._interval, now - beat, source.most_told)
        if due and (full or waited >= 1 or (flush and not self._concluding)):
            self.updates, self._sent_at = holdings.updates(due), time.monotonic()
        elif time.monotonic() >= self._retry_at:  # in calls of their own, between the others
            self.updates = holdings.updates(holdings.rested(self._company))

    def act(self) -> None:
        if updates := self.updates:
            self.updates = {}
            litter = self._holdings.litter(number for number, update in updates.items() if update.result)
            self.pool.start(partial(self._send, updates, litter), partial(self._hear, updates, time.time()))

    def _send(self, updates: dict[int, Update], litter: dict[int, list[str]]) -> dict[int, Answer | str]:
        answers = dict(zip(updates, self._source.report(list(updates.values())), strict=True))
        for path in (path for number in litter if isinstance(answers[number], Answer) for path in litter[number]):
            with contextlib.suppress(OSError):
                os.unlink(path)
        return answers

    def _hear(self, updates: dict[int, Update], at: float, answers: dict[int, Answer | str] | GapfitError) -> None:
        self._store.changes += 1
        if isinstance(answers, GapfitError):
            if str(answers) != self.error:
                log.warning("cannot report to the source, so results wait: %s", answers)
            self._errors, self._sent_at, self.error = self._errors + 1, time.monotonic(), str(answers)
            return
        if self.error:
            log.info("the source answers again")
        self._errors, self.error, holdings = 0, None, self._holdings
        refused = {number: answer for number, answer in answers.items() if isinstance(answer, str)}
        beats = {number: it.state for number, it in updates.items() if not (it.result or number in refused)}
        holdings.settle([number for number in updates if number not in beats and number not in refused])
        holdings.told(beats, at)
        holdings.kill([number for number in beats if answers[number] is Answer.UNWANTED])
        holdings.refused(list(refused), self._interval)
        if any(update.refusals for update in updates.values()):
            # One bad update can spoil a whole call, so they go in ever smaller company until some are taken.
            if len(refused) == len(updates):
                self._company, self._retry_at = max(len(updates) // 4, 1), time.monotonic() + self._interval
            else:
                self._company = min(self._company * 4, self._source.most_told)
        stale = self.refusal if holdings.any_refused() else None
        self.refusal = next((f"payload {number}: {reason}" for number, reason in refused.items()), stale)
        if refused:
            log.warning("the source did not take %s, such as %s", plural(len(refused), "update"), self.refusal)
