"""The loop of the process that holds the lease.

Each step lets the services look around, answers requests, commits, and confirms the lease. Only then does anything
leave the process: a reply, an order, a submission. So an owner that was paused and replaced does no harm on waking.
"""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from gapfit.payload.errors import GapfitError, InputError
from gapfit.workspace import control, queries, requests
from gapfit.workspace.database import Database
from gapfit.workspace.lease import DeposedError, Holder, Lease, Role
from gapfit.workspace.mailbox import Mailbox, Reply
from gapfit.workspace.process import Process
from gapfit.workspace.requests import Request
from gapfit.workspace.store import Store
from gapfit.workspace.submit import submit

FASTEST_POLL, SLOWEST_POLL = 0.004, 0.25
_REPLIES_KEPT = 86400


class Service:
    """Something that an owner hosts."""

    def observe(self) -> None:
        """Bring news into the store, before requests are answered."""

    def decide(self) -> bool:
        """Make changes in the store. Returns whether they must be on disk before `act`."""
        return False

    def act(self) -> None:
        """Do what was decided, now that it is committed and the lease confirmed."""

    def close(self) -> None:
        """The owner is about to let go, in good order."""


class Owner:
    def __init__(self, root: Path, lease: Lease | None) -> None:
        """Without a lease, it stands for a workspace that does not exist."""
        self.lease = lease
        self.holder = lease.holder if lease else Holder(Process.this(), Role.COMMAND)
        self.store = store = Store(root, Database(root / "store", lease))
        self.services: list[Service] = []
        self.wakeup = threading.Event()  # for threads that have a result
        self.asked_aside = False
        self.handlers: dict[type, Callable[[Any], Any]] = {
            requests.Submit: partial(submit, store),
            requests.Signal: partial(control.signal, store),
            requests.Kill: partial(control.kill, store),
            requests.Retry: partial(control.retry, store),
            requests.Status: partial(queries.status, store, owner=self.holder),
            requests.Count: partial(queries.count, store),
            requests.CountDying: lambda _: queries.count_dying(store),
            requests.LongestGrace: lambda request: queries.longest_grace(store, request.pilot),
            requests.List: partial(queries.list_payloads, store),
            requests.Show: partial(queries.show, store),
            requests.StepAside: self._step_aside,
        }
        self._mailbox = Mailbox(root / "requests", lease.now) if lease and self.holder.role > Role.COMMAND else None
        self._active_at = time.monotonic()

    def confirm(self) -> None:
        if self.lease:
            self.lease.confirm()

    def step(self, own: Request[Any] | None = None, own_id: str | None = None) -> Reply:
        """One round. Returns the reply to `own`, a request from this very process."""
        changes = self.store.changes
        for service in self.services:
            service.observe()
        letters = list(self._mailbox.collect()) if self._mailbox else []
        replies = [(name, ask if isinstance(ask, Reply) else self._answer(ask, name)) for name, ask in letters]
        reply = self._answer(own, own_id) if own else Reply()
        needs = [service.decide() for service in self.services]
        needs += [ask.changes for ask in (own, *(ask for _, ask in letters)) if isinstance(ask, Request)]
        self.store.commit(sync=any(needs))
        self.confirm()
        for service in reversed(self.services):  # so that an inbox is written before its pilot is submitted
            service.act()
        for name, answer in replies:
            assert self._mailbox
            self._mailbox.answer(name, answer)
        if replies or changes != self.store.changes:
            self._active_at = time.monotonic()
        return reply

    def rest(self, longest: float) -> None:
        """Sleep until the next step is due: soon after something happened, later when all is quiet."""
        pause = min(max((time.monotonic() - self._active_at) / 2, FASTEST_POLL), SLOWEST_POLL)
        if self.wakeup.wait(min(pause, longest)):
            self.wakeup.clear()

    def close(self) -> None:
        try:
            for service in self.services:
                service.close()
            self.store.commit(sync=False)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Let go without committing."""
        self.store.close()
        if self.lease:
            self.lease.release()

    def _answer(self, request: Request[Any], request_id: str | None) -> Reply:
        """A request that was posted may come again, to us or to the next owner. It takes effect once."""
        remember = request.changes and request_id is not None
        if remember and (known := self.store.query("SELECT reply FROM replies WHERE request=?", request_id)):
            return Reply(msgspec.Raw(known[0][0]))
        try:
            value = msgspec.msgpack.encode(self.handlers[type(request)](request))
        except DeposedError:
            raise
        except GapfitError as error:  # handlers raise these before they change anything
            return Reply(error=str(error), bad_input=isinstance(error, InputError))
        if remember:
            self.store.query("DELETE FROM replies WHERE time<?", time.time() - _REPLIES_KEPT)
            self.store.query("INSERT INTO replies VALUES (?,?,?)", request_id, time.time(), value)
        return Reply(msgspec.Raw(value))

    def _step_aside(self, request: requests.StepAside) -> Holder:
        self.asked_aside |= request.role > self.holder.role
        return self.holder


def create(root: Path) -> None:
    """Private to its owner, since it holds the environment of each submission."""
    if not root.exists() or not os.listdir(root):
        root.mkdir(parents=True, exist_ok=True)
        root.chmod(0o700)
    for name in ("pilots", "requests", "store", "lease"):
        (root / name).mkdir(0o700, exist_ok=True)
