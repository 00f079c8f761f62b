"""Takes payloads from a source. Asking cannot be repeated, so each reply is on disk before anything is made of it."""

import logging
import math
import os
import time
from collections import Counter
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from gapfit.launcher.sources.appetite import Experience
from gapfit.launcher.sources.base import Offer, Source, Want
from gapfit.launcher.sources.holdings import Holdings
from gapfit.launcher.threads import Pool
from gapfit.payload.errors import GapfitError
from gapfit.payload.files import Input
from gapfit.payload.states import State
from gapfit.payload.units import plural
from gapfit.stagers import PassingError
from gapfit.workspace.owner import Owner

LONGEST_REST = 30  # times the first
_LONGER = 1.05  # an opening must be, than one for which there was nothing, to be worth asking about at once

log = logging.getLogger("gapfit")


def _keep(path: Path, content: bytes) -> None:
    """Whole or not at all, and for its owner alone."""
    path.parent.mkdir(0o700, exist_ok=True)
    draft = path.with_name(".draft")
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.rename(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class Taker:
    def __init__(self, owner: Owner, source: Source, holdings: Holdings, rest: float) -> None:
        self.pool = Pool(1, owner.wakeup)
        self.experience = Experience(owner.store)
        self.error: str | None = None
        self.refusals = 0  # errors in a row that waiting will not mend
        self.dry: float | None = None  # the source had nothing for an opening of so many seconds
        self.admitted = False  # in this step, so it must be synced
        self._store, self._source, self._holdings, self._rest = owner.store, source, holdings, rest
        self._folder = owner.store.root / "source"
        self._folder.mkdir(0o700, exist_ok=True)
        self._misses, self._missed_at = 0, -math.inf
        self._asked = math.inf  # the seconds of the last opening
        self._replies = self._stored()

    @property
    def busy(self) -> bool:
        return bool(self.pool.pending or self._replies)

    @property
    def resting(self) -> bool:
        return time.monotonic() < self._missed_at + self._rest * min(2 ** min(self._misses - 1, 9), LONGEST_REST)

    def would_ask(self, want: Want) -> bool:
        return not self.resting or (self.dry is not None and want.seconds > self.dry * _LONGER)

    def wake(self) -> None:
        if not self.error:
            self._misses, self._missed_at, self.dry = 0, -math.inf, None

    def act(self, want: Want | None) -> None:
        self.admitted = False
        if self._replies and self._replies[0].name == self._store.ledger.last_reply:
            self._replies.pop(0).unlink(missing_ok=True)
        if self.pool.pending:
            return
        if self._replies and not (self.error and self.resting):
            self.pool.start(partial(self._unpack, self._replies[0]), self._admit)
        elif want and not self._replies:
            self.pool.start(partial(self._acquire, want), partial(self._acquired, want))

    def _stored(self) -> list[Path]:
        """Also those that an owner wrote after it was replaced."""
        return sorted(self._folder.glob("*.reply"), key=lambda it: (it.name != self._store.ledger.last_reply, it))

    def _acquire(self, want: Want) -> bool:
        reply = self._source.acquire(want._replace(payloads=min(want.payloads, self._source.most_taken)))
        if reply is not None:
            _keep(self._folder / f"{time.time_ns()}.reply", reply)
        return reply is not None

    def _acquired(self, want: Want, found: bool | GapfitError) -> None:
        self._replies, self._asked = self._stored(), want.seconds
        self._note(found)
        if found is False:
            self.dry = want.seconds

    def _note(self, found: bool | GapfitError) -> None:
        error = str(found) if isinstance(found, GapfitError) else None
        if error and error != self.error:
            log.warning("cannot take payloads from the source, and will try again: %s", error)
        self.error, self.dry = error, None
        self.refusals = self.refusals + 1 if error and not isinstance(found, PassingError) else 0
        self._misses, self._missed_at = (0, -math.inf) if found is True else (self._misses + 1, time.monotonic())
        self._store.changes += 1

    def _unpack(self, path: Path) -> list[Offer]:
        offers = self._source.unpack(path.read_bytes())
        for number, offer in enumerate(offers):
            for index, (name, content) in enumerate(offer.files.items()):
                _keep(file := self._folder / "inputs" / f"{path.stem}.{number}.{index}", content)
                offer.payload = replace(offer.payload, inputs=[*offer.payload.inputs, Input(str(file), name)])
        return offers

    def _admit(self, offers: list[Offer] | GapfitError) -> None:
        self._note(offers if isinstance(offers, GapfitError) else bool(offers))
        if not isinstance(offers, GapfitError):
            rows = self._holdings.admit(offers)
            self._store.ledger.last_reply, self.admitted = self._replies[0].name, True
            self.experience.note(self._asked, Counter(row.shape for row in rows if row.state == State.READY))
            log.info("took %s from the source", plural(len(rows), "payload"))
