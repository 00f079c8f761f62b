"""Submit a campaign and see it through.

This process is a client like any other. It takes the lease whenever that is free, so the campaign goes on when
another `run` or a launcher ends, and two of them can share a workspace.
"""

from collections.abc import Callable
from typing import NamedTuple

from gapfit.launcher.explain import GIVE_UP_AFTER
from gapfit.launcher.place import LentPilot, Place
from gapfit.launcher.session import Session, interruptions, saving_time
from gapfit.launcher.settings import Settings
from gapfit.payload.states import ACTIVE, UNFINISHED, State, any_in
from gapfit.workspace.lease import Role
from gapfit.workspace.requests import Overview, Selection, Status, Submit, Submitted, Why

_WIND_DOWN = 20.0
_STOPPED = "The launcher was stopped."


class Ending(NamedTuple):
    overview: Overview
    reasons: list[str]  # why some payloads did not run
    signal: int | None


class Run:
    def __init__(self, session: Session, settings: Settings, place: Place | None) -> None:
        self._session = session
        self._settings = settings
        self._place = place
        self._role = Role.BATCH_RUN if place is None else Role.RUN
        self._lent: LentPilot | None = None
        self._barren = 0

    def submit(self, request: Submit) -> Submitted:
        request.reserve = self._place is not None
        self._session.create()
        self._session.keep(self._role)
        return self._session.call(request)

    def follow(
        self,
        campaign: str,
        show: Callable[[Overview], None],
        *,
        until: Callable[[], bool] = lambda: False,
        leave_pilots: bool = True,
    ) -> Ending:
        session, reasons = self._session, None
        with interruptions() as signals:
            try:
                while not (signals or until()):
                    show(overview := session.call(Status(campaign)))
                    if (reasons := self._attend(campaign, overview)) is not None:
                        break
                    session.serve(0.2, until=lambda: bool(signals or (self._lent and self._lent.has_ended())))
            finally:
                if self._lent:
                    self._lent.stop()
            self._wind_down(interrupted=bool(signals), cancel=not leave_pilots)
            show(overview := session.call(Status(campaign)))
        return Ending(overview, reasons or [], signals[0] if signals else None)

    def _attend(self, campaign: str, overview: Overview) -> list[str] | None:
        """Returns None to go on, else the reasons for what is left undone."""
        session, place, counts = self._session, self._place, overview.campaigns[0].payloads
        if self._was_stopped(overview):
            return [_STOPPED]
        if place or overview.launcher.state in ("dead", "none"):  # one that was alive just now may have been stopped
            session.try_keep(self._role)
        if place and self._lent and self._lent.has_ended():
            pilot, self._lent = self._lent.collect(), None
            place = self._place = place._replace(found=pilot.sizes)
            self._barren = self._barren + 1 if pilot.barren else 0
            if self._barren >= GIVE_UP_AFTER:
                return [f"{GIVE_UP_AFTER} pilots in a row failed. The last: {pilot.fault or 'it did no work'}"]
            counts = session.call(Status(campaign)).campaigns[0].payloads
        if place and not self._lent and counts[State.READY]:
            self._lent = LentPilot.start(session, self._settings, place, campaign)
        if self._lent:
            return [cause] if (cause := self._lent.hangs()) else None
        if not any_in(counts, UNFINISHED):
            return []
        explanation = session.call(Why(Selection(campaign=campaign), place and place.reach()))
        if not explanation.stuck:
            return None
        return [_STOPPED] if self._was_stopped(session.call(Status(campaign))) else explanation.reasons

    def _was_stopped(self, overview: Overview) -> bool:
        fleet = self._session.fleet
        return self._place is None and (overview.launcher.state == "stopped" or bool(fleet and fleet.is_finished()))

    def _wind_down(self, *, interrupted: bool, cancel: bool) -> None:
        """Leave no idle pilot of ours in the queue. Those that have work go on without us."""
        session, fleet = self._session, self._session.fleet
        if fleet is None:
            return
        if cancel or self._settings.system == "local":
            fleet.retire(cancel=True)
        elif not (interrupted or any_in(session.call(Status()).payloads, ACTIVE)):
            fleet.retire()
        else:
            return
        session.serve(_WIND_DOWN + saving_time(session), until=fleet.is_finished)
