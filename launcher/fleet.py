"""The service that makes an owner a launcher: surveys the scheduler, asks the planner, and carries out its plan."""

import logging
import math
import time
from functools import partial

import msgspec

from gapfit.launcher import snapshot
from gapfit.launcher.batch.base import BatchSystem
from gapfit.launcher.batch.systems import open_batch
from gapfit.launcher.jobs import Jobs
from gapfit.launcher.pilots.grant import foresee
from gapfit.launcher.pilots.service import Pilots
from gapfit.launcher.planner.limits import Limits, staircase
from gapfit.launcher.planner.model import (
    Action,
    Cancel,
    Claim,
    Drain,
    Held,
    Phase,
    Prepare,
    Snapshot,
    Submit,
    Trim,
    View,
)
from gapfit.launcher.planner.plan import plan
from gapfit.launcher.report.samples import Sampler
from gapfit.launcher.rules.ceilings import Ruling, hold
from gapfit.launcher.settings import Settings
from gapfit.launcher.sources.appetite import Prospector
from gapfit.launcher.surveys import HURRIED_POLL, Question, Survey, Surveys
from gapfit.payload.errors import InputError
from gapfit.payload.units import format_duration
from gapfit.workspace.lease import Holder
from gapfit.workspace.owner import Owner, Service
from gapfit.workspace.records import Launcher, Pilot, PilotState, Sample
from gapfit.workspace.requests import Halt

LONGEST_BACK_OFF = 1800.0
BEAT, ORPHANED_AFTER = 60.0, 600.0

log = logging.getLogger("gapfit")


class Fleet(Service):
    def __init__(self, owner: Owner, pilots: Pilots, settings: Settings, batch: BatchSystem) -> None:
        for pilot in snapshot.own_pilots(owner.store):
            if pilot.system not in (settings.system, "local"):  # nobody would ever see it end
                raise InputError(f"pilots are still on {pilot.system}: end them with `gapfit launcher stop --cancel`")
        self._owner = owner
        self._store = store = owner.store
        self._pilots = pilots
        self._own_settings = settings
        self._ruling = Ruling(settings)
        self._jobs = Jobs(owner, pilots, batch)
        self._sampler = Sampler(store)
        if last := store.ledger.launcher:
            self._sampler.look_away(last.surveyed or 0, "the launcher was dead")
        self._record = store.ledger.launcher = Launcher(owner.holder.process, msgspec.json.encode(settings))
        self._surveys = Surveys(store, self._record)
        self._question: Question | None = None
        self._claims: dict[str, Claim] = {}
        self._beaten_at = self._ruled_at = -math.inf
        self.halted: Halt | None = None
        self.prospector = Prospector(store, self._surveys.hurry)
        owner.handlers[Halt] = self.halt
        for pilot in snapshot.own_pilots(store):
            if pilot.state == PilotState.PREPARING:  # shaped for other settings and gaps
                pilots.cancel(pilot, "its launcher ended before submitting it")

    @property
    def _settings(self) -> Settings:
        return self._ruling.settings

    @property
    def _backfills(self) -> bool:
        return self._settings.backfill and self._settings.system != "local"

    def is_finished(self) -> bool:
        """Whether a halt has run its course."""
        if self.halted is None or (self._jobs.pool.pending and not self._surveys.errors):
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
        self._sampler.look_away(time.time(), "the launcher was stopped")
        self._record.stopped = self.halted is not None
        self._record.retired |= self.halted is None

    def observe(self) -> None:
        self._jobs.pool.finish()

    def decide(self) -> bool:
        if survey := self._surveys.answer:
            self._surveys.answer = None
            self._apply(survey)
        elif not (self._jobs.pool.pending or self._jobs.has_work):
            self._consider_survey()
        self._jobs.cancel_due()
        if self._surveys.errors:
            self._sampler.look_away(time.time(), "the scheduler did not answer")
        # A launcher that cannot see the queue can give nothing back either.
        if time.monotonic() >= self._beaten_at + BEAT and not self._surveys.errors:
            self._beaten_at = time.monotonic()
            for pilot in snapshot.own_pilots(self._store):
                if pilot.backfill:
                    self._pilots.beat(pilot, ORPHANED_AFTER)
        return self._jobs.has_work

    def act(self) -> None:
        self._jobs.act()
        if question := self._question:
            self._question = None
            self._jobs.pool.start(partial(self._surveys.ask, self._jobs.batch, question), self._surveys.receive)

    def _read_rules(self) -> None:
        machine, batch = self._surveys.machine, self._jobs.batch
        self._ruled_at, ruling = time.monotonic(), hold(self._own_settings, machine.queue if machine else None)
        # These say where pilots go. The rest can change under a back end, which may hold processes.
        if any(getattr(ruling.settings, it) != getattr(batch.settings, it) for it in ("queue", "account", "mode")):
            try:
                self._jobs.batch = batch if ruling.settings.system == "local" else open_batch(ruling.settings)
                self._surveys.hurry(forget=True)
            except InputError as error:
                ruling = Ruling(self._settings, f"these settings and the site's rules clash: {error}", clashes=True)
        if ruling.paused and ruling.paused != self._ruling.paused:
            log.warning("no pilot is submitted: %s", ruling.paused)
        self._ruling, self._jobs.batch.settings = ruling, ruling.settings
        self._record.clashes = ruling.clashes
        if ruling.paused:
            self._record.notes = [ruling.paused]

    def _consider_survey(self) -> None:
        store, record, surveys, interval = self._store, self._record, self._surveys, self._jobs.batch.interval
        if self._is_leaving():
            interval = min(interval, HURRIED_POLL)
        elif self.halted == Halt():
            return
        due, own = surveys.is_due(interval), snapshot.own_pilots(store)
        staged = {pilot.id for pilot in own if snapshot.is_staged(store, pilot)}
        if not (due or (staged and not surveys.errors)):
            return
        if time.monotonic() >= self._ruled_at + interval:
            self._read_rules()
        if surveys.machine:
            machine = foresee(surveys.machine, self._settings, record.granted)
            record.reach = Limits(self._settings, machine).reach(snapshot.unspent(store, self._settings))
        back_off = min(interval * 2 ** min(record.failures - 1, 20), LONGEST_BACK_OFF)
        resting = record.failures and time.time() < record.failed_at + back_off
        wanted = (
            due
            and not (self.halted or resting)
            and (self.prospector.wanted or bool(snapshot.demand(store, record.reach)))
        )
        may_grow = wanted and not self._ruling.paused
        if own or may_grow or self._jobs.lingering:
            self._question = Question(may_grow or (bool(own) and not self._is_leaving()), staged, may_grow)
        else:
            self._sampler.look_away(time.time(), "the launcher had nothing to do")

    def _is_leaving(self) -> bool:
        return bool(self.halted and self.halted.cancel) and not self._is_saving()

    def _is_saving(self) -> bool:
        """Whether a pilot that was ended may yet have to give way."""
        return any(snapshot.is_saving(pilot, self._settings) for pilot in snapshot.own_pilots(self._store))

    def _apply(self, survey: Survey) -> None:
        store, record = self._store, self._record
        before = len(snapshot.own_pilots(store))
        self._jobs.reconcile(survey.jobs)
        if len(snapshot.own_pilots(store)) < before and not survey.question.may_grow:
            self._surveys.hurry()  # what a lost pilot held needs another
        self._read_rules()  # which may have a part for the queue that was just learnt
        settings, now = self._settings, time.time()
        machine = foresee(survey.machine, settings, record.granted)
        limits = Limits(settings, machine)
        record.reach = limits.reach(snapshot.unspent(store, settings))
        if survey.view is None:
            return
        pilots = snapshot.held(store, survey.question.staged, settings)
        pilots += [Held(0, Phase.LEAVING, 0, 0, 0.0)] * self._jobs.lingering
        leaving = sum(pilot.state == PilotState.STAGING_OUT for pilot in store.pilots.values())
        demand = snapshot.demand(store, record.reach, gambles=self._gambles)
        store.ledger.submissions = recent = [at for at in store.ledger.submissions if now - 3600 < at <= now]
        may_grow = survey.question.may_grow and not (self.halted or self._ruling.paused)
        may_swap = may_grow and not self._is_saving()  # else a place is already being made
        state = demand, pilots, leaving, snapshot.budget(store, settings), len(recent), self._claims, may_swap
        actions, notes, self._claims = plan(seen := Snapshot(now, settings, machine, survey.view, *state))
        if may_grow:
            self.prospector.look(seen)
        said = [self._ruling.paused] if self._ruling.paused else [note.text for note in notes]
        record.notes, record.remarks = said, self._ruling.notes + machine.warnings
        if self._backfills:
            growing = any(isinstance(action, Prepare) for action in actions)
            cause = notes[0].cause if notes else snapshot.idle_cause(store, record.reach, growing=growing)
            self._sample(survey, survey.view, cause, now)
        for action in actions:
            self._carry_out(action, limits, may_grow=may_grow)

    @property
    def _gambles(self) -> bool:
        """A try that is likely to be cut short costs nothing only where node-hours are not counted."""
        return self._backfills and self._settings.budget_node_hours is None

    def _sample(self, survey: Survey, view: View, cause: str, now: float) -> None:
        own = snapshot.own_pilots(self._store)
        self._record.surveyed, self._record.gaps = now, staircase(view.steps, now)
        if self._ruling.paused or self.halted or self._record.failures:
            cause = (
                "paused by the site" if self._ruling.paused else "draining" if self.halted else "pilots were failing"
            )
        idle = sum(step.nodes for step in view.steps)
        ours = sum(pilot.nodes for pilot in own if pilot.state == PilotState.RUNNING)
        others = max(sum(size.nodes for size in survey.machine.sizes) - idle - ours, 0)
        self._sampler.add(Sample(now, others, ours, idle, cause if idle else ""))

    def _carry_out(self, action: Action, limits: Limits, *, may_grow: bool) -> None:
        store, settings, paused = self._store, self._settings, self._ruling.paused
        match action:
            case Prepare(nodes, cores, seconds, _, size) if may_grow:
                pilot = Pilot(system=settings.system, nodes=nodes, cores=cores, slots=nodes * cores, seconds=seconds)
                pilot.expects = size
                pilot.longest, pilot.backfill = limits.reach(None).seconds, self._backfills
                pilot.gambles = self._gambles and seconds < limits.longest
                self._pilots.add(pilot)
            case Submit(number) if paused:
                self._pilots.cancel(store.pilots[number], paused)
            case Submit(number, nodes, seconds, reason, least):
                log.info("pilot %d: submitting %s", number, reason)
                pilot = store.pilots[number]
                pilot.gambles = self._gambles and seconds < limits.longest
                if pilot.backfill:
                    self._pilots.beat(pilot, ORPHANED_AFTER)
                self._jobs.submit(pilot, nodes, seconds, least)
            case Trim(number, seconds, reason):
                log.info("pilot %d: lowering its limit to %s, since %s", number, format_duration(seconds), reason)
                store.pilots[number].gambles = self._gambles
                self._jobs.trim(store.pilots[number], seconds)
            case Drain(number, reason):
                log.info("pilot %d: draining, since %s", number, reason)
                self._pilots.drain(store.pilots[number])
            case Cancel(number, reason, given_back):
                if store.pilots[number].hosts:
                    log.info("pilot %d: %s, since %s", number, "giving way" if given_back else "ending", reason)
                grace = settings.yield_grace if given_back else None
                self._pilots.cancel(store.pilots[number], reason, grace=grace, given_back=given_back)
