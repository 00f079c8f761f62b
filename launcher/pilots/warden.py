"""Has the credentials tended, and holds work back while one is bad."""

import logging
import time

from gapfit.launcher.threads import Pool
from gapfit.payload.errors import GapfitError
from gapfit.stagers.credentials import Credentials, CredentialSettings
from gapfit.workspace.owner import Owner

INTERVAL = 3.0

log = logging.getLogger("gapfit")


class Warden:
    def __init__(self, owner: Owner, settings: CredentialSettings) -> None:
        self.credentials = Credentials(settings)
        self.problem: str | None = None
        self.era = 0  # goes up with each look that finds a problem
        self._store = owner.store
        self._pool = Pool(1, owner.wakeup)
        self._has_any = settings != CredentialSettings()
        self._doubts, self._settled, self._due = int(self._has_any), 0, 0.0
        self._store.holding = self._has_any

    @property
    def bars(self) -> bool:
        """Whether transfers to other hosts must wait."""
        return self.problem is not None or self._doubts > self._settled

    def doubt(self) -> None:
        self._doubts += self._has_any

    def tend(self) -> None:
        self._pool.finish()
        if self._has_any and not self._pool.pending and (self._doubts > self._settled or time.monotonic() >= self._due):
            doubts = self._doubts
            self._pool.start(self.credentials.tend, lambda verdict: self._hear(doubts, verdict))

    def close(self) -> None:
        self._pool.close()

    def _hear(self, doubts: int, verdict: str | GapfitError | None) -> None:
        problem = None if verdict is None else str(verdict)
        if problem and not self.problem:
            log.warning("no new work is taken, and outputs are held: %s", problem)
        elif self.problem and not problem:
            log.info("the credentials are good again")
        self._store.changes += self._store.holding != bool(problem)
        self.problem, self._store.holding = problem, bool(problem)
        self.era += bool(problem)
        self._settled, self._due = doubts, time.monotonic() + INTERVAL
