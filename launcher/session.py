"""A workspace whose owner, when that is this process, hosts the launcher's services."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec

from gapfit.launcher.explain import why
from gapfit.launcher.pilots.service import Pilots
from gapfit.launcher.report.real import account
from gapfit.launcher.settings import Settings
from gapfit.launcher.sources.settings import LOCAL
from gapfit.payload.errors import InputError
from gapfit.payload.units import format_duration, plural
from gapfit.workspace.client import Workspace
from gapfit.workspace.lease import Role
from gapfit.workspace.owner import Owner
from gapfit.workspace.queries import count_unreported
from gapfit.workspace.requests import Account, LongestGrace, Status, Why
lazy from gapfit.launcher.batch.systems import open_batch
lazy from gapfit.launcher.fleet import Fleet
lazy from gapfit.launcher.sources.link import Link


class Session(Workspace):
    def __init__(self, root: str | Path, settings: Settings | None = None) -> None:
        """`settings` are for when it becomes a launcher. Without any, it takes those of the last."""
        super().__init__(Path(os.path.realpath(root)), self._host)
        self.settings = settings
        self._fleet: Fleet | None = None
        self.link: Link | None = None  # set while this process is a launcher with a source

    @property
    def fleet(self) -> Fleet | None:
        """Set while this process is the launcher."""
        return self._fleet if self.owner else None

    def has_ended(self) -> bool:
        """Whether the launcher that this process is has been halted, and has done all that that asks."""
        return bool(self.fleet and self.fleet.is_finished() and (not self.link or self.link.is_finished()))

    def _host(self, owner: Owner) -> None:
        role, last, settings = owner.holder.role, owner.store.ledger.launcher, self.settings or Settings()
        if last and not self.settings and role > Role.COMMAND:
            settings = msgspec.json.decode(last.settings, type=Settings)
        if role == Role.LAUNCHER and settings.source.kind == LOCAL and (count := count_unreported(owner.store)):
            raise InputError(
                f"a source has yet to get {plural(count, 'result')}: start with it, then `gapfit launcher drain`"
            )
        pilots = Pilots(owner, settings)
        owner.services.append(pilots)
        if staging := pilots.staging:
            counts = owner.handlers[Status]
            owner.handlers[Status] = lambda request: msgspec.structs.replace(counts(request), staging=staging.status())
        owner.handlers[Why] = partial(why, owner, pilots)
        owner.handlers[Account] = lambda _: account(owner.store, owner.holder)
        if role >= Role.BATCH_RUN:
            self._fleet = Fleet(owner, pilots, settings, open_batch(settings, tied=role == Role.BATCH_RUN))
            owner.services.insert(0, self._fleet)
            if role == Role.LAUNCHER and staging and settings.source.kind != LOCAL:
                self.link = Link(owner, self._fleet, staging, settings)
                owner.services.insert(1, self.link)  # before the feeder, which must know whether more is coming


def saving_time(workspace: Workspace, pilot: int | None = None) -> float:
    """How much longer to wait for pilots that were told to stop. The user is told, since it can be hours."""
    if grace := workspace.call(LongestGrace(pilot)):
        print(f"Waiting up to {format_duration(grace)} for checkpoints to be saved.", file=sys.stderr)
    return grace


@contextlib.contextmanager
def interruptions() -> Iterator[list[int]]:
    """Note a signal to end, so that a loop can stop between two steps. A second one is not held back."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM] + [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
