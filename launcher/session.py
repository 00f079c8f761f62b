"""A workspace whose owner, when that is this process, hosts the launcher's services."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from gapfit.launcher.explain import why
from gapfit.launcher.pilots.service import Pilots
from gapfit.launcher.report.real import account
from gapfit.launcher.settings import Settings
from gapfit.payload.units import format_duration
from gapfit.workspace.client import Workspace
from gapfit.workspace.lease import Role
from gapfit.workspace.owner import Owner
from gapfit.workspace.requests import Account, LongestGrace, Status, Why

if TYPE_CHECKING:
    from gapfit.launcher.fleet import Fleet


class Session(Workspace):
    def __init__(self, root: str | Path, settings: Settings | None = None) -> None:
        """`settings` are for when it becomes a launcher. Without any, it takes those of the last."""
        super().__init__(Path(os.path.realpath(root)), self._host)
        self.settings = settings
        self._fleet: Fleet | None = None

    @property
    def fleet(self) -> "Fleet | None":
        """Set while this process is the launcher."""
        return self._fleet if self.owner else None

    def _host(self, owner: Owner) -> None:
        role, last, settings = owner.holder.role, owner.store.ledger.launcher, self.settings or Settings()
        if last and not self.settings and role > Role.COMMAND:
            settings = msgspec.json.decode(last.settings, type=Settings)
        pilots = Pilots(owner, settings)
        owner.services.append(pilots)
        if staging := pilots.staging:
            counts = owner.handlers[Status]
            owner.handlers[Status] = lambda request: msgspec.structs.replace(counts(request), staging=staging.status())
        owner.handlers[Why] = partial(why, owner, pilots)
        owner.handlers[Account] = lambda _: account(owner.store, owner.holder)
        if role >= Role.BATCH_RUN:
            from gapfit.launcher.batch.systems import open_batch
            from gapfit.launcher.fleet import Fleet

            self._fleet = Fleet(owner, pilots, settings, open_batch(settings, tied=role == Role.BATCH_RUN))
            owner.services.insert(0, self._fleet)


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
