"""The one way to a workspace: directly if its lease is free, else by a request file to whoever holds it."""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self, cast

from gapfit.payload.errors import InputError
from gapfit.workspace.lease import TIMEOUT, DeposedError, Holder, Lease, Role
from gapfit.workspace.mailbox import Letter, Reply
from gapfit.workspace.owner import Owner, create
from gapfit.workspace.requests import List, Listed, Request, Selection, StepAside

_HANDOVER = 2.0  # how long an owner that stepped aside leaves the lease to the one that asked


class Workspace:
    def __init__(self, root: Path, equip: Callable[[Owner], None]) -> None:
        """`equip` adds services to this process whenever it becomes the owner."""
        self.root = root
        self.owner: Owner | None = None  # while this process keeps the lease
        self._equip = equip
        self._aside_until = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self.owner and kind:
            self.drop()
        self.release()

    def exists(self) -> bool:
        try:
            return (self.root / "lease").is_dir()
        except OSError as error:
            raise InputError(f"cannot open the workspace {self.root}: {error.strerror}") from None

    def create(self) -> None:
        try:
            create(self.root)
        except OSError as error:
            raise InputError(f"cannot make the workspace {self.root}: {error.strerror}. Use another --dir") from None

    def call[R](self, request: Request[R]) -> R:
        if not self.exists():
            return cast(R, self._serve_once(Owner(self.root, None), request, None).open(request))
        letter, began, warned = Letter(self.root / "requests", request), time.monotonic(), False
        try:
            while not (reply := letter.reply() or self._try(request, letter)):
                waited = time.monotonic() - began
                if waited > TIMEOUT / 4 and not warned:
                    print(f"gapfit: waiting for the process that owns {self.root}", file=sys.stderr)
                    warned = True
                time.sleep(min(0.003 + waited / 8, 0.2))
        finally:
            letter.withdraw()
        return cast(R, reply.open(request))

    def payloads(self, selection: Selection) -> Iterator[list[Listed]]:
        """In pages, and the lease is free between them."""
        request = List(selection)
        while page := self.call(request):
            yield page
            if len(page) < request.limit:
                return
            request.after = page[-1].id

    def try_keep(self, role: Role) -> Holder | None:
        """Become the lasting owner if the lease is free. If not, returns who has it, where that is known."""
        if self.owner or time.monotonic() < self._aside_until:
            return None
        claim = Lease.claim(self.root / "lease", role)
        if not isinstance(claim, Lease):
            return claim
        self.owner = self._own(claim)
        try:
            self._equip(self.owner)
        except BaseException:
            self.drop()
            raise
        return None

    def keep(self, role: Role) -> Holder | None:
        """Become the lasting owner, unless one is alive whose role is no lower. Then returns that one."""
        while True:
            holder = self.try_keep(role)
            if self.owner:
                return None
            # Only an answer proves it alive. If none comes, the call ends by replacing it.
            if holder and holder.role > Role.COMMAND and (holder := self.call(StepAside(role))).role >= role:
                return holder
            time.sleep(0.01)

    def serve(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        """Do the owner's work for a while, or only wait if this process is not the owner."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0 and not until():
            if self.owner:
                self.owner.rest(left)
                self._step(self.owner)
            else:
                time.sleep(min(left, 0.05))

    def release(self) -> None:
        owner, self.owner = self.owner, None
        if owner:
            owner.close()

    def _own(self, lease: Lease) -> Owner:
        try:
            return Owner(self.root, lease)
        except BaseException:
            lease.release()
            raise

    def drop(self) -> None:
        """Let go of the lease, and of what is not committed."""
        owner, self.owner = self.owner, None
        if owner:
            owner.abandon()

    def _step[R](self, owner: Owner, request: Request[R] | None = None, request_id: str | None = None) -> Reply | None:
        try:
            reply = owner.step(request, request_id)
        except DeposedError:
            self.drop()
            return None
        if owner.asked_aside:
            self.release()
            self._aside_until = time.monotonic() + _HANDOVER
        return reply

    def _try[R](self, request: Request[R], letter: Letter) -> Reply | None:
        if self.owner:
            return self._step(self.owner, request, letter.id)
        try:
            claim = None if time.monotonic() < self._aside_until else Lease.claim(self.root / "lease", Role.COMMAND)
            if isinstance(claim, Lease):
                return self._serve_once(self._own(claim), request, letter.id)
        except DeposedError:
            return None
        if claim is None or claim.role > Role.COMMAND:
            letter.post()
        return None

    def _serve_once[R](self, owner: Owner, request: Request[R], request_id: str | None) -> Reply:
        try:
            self._equip(owner)
            reply = owner.step(request, request_id)
            if request.changes:
                owner.step()  # some orders settle as soon as they are written
        except BaseException:
            owner.abandon()
            raise
        owner.close()
        return reply
