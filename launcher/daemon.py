"""Starting, running and stopping the launcher."""

import logging
import os
import sqlite3
import subprocess
import sys
import time

from gapfit.launcher.batch.base import BatchError, NoCommandError
from gapfit.launcher.batch.systems import open_batch
from gapfit.launcher.rules.ceilings import hold
from gapfit.launcher.session import Session, interruptions, saving_time
from gapfit.launcher.settings import Settings, located
from gapfit.payload.errors import GapfitError
from gapfit.payload.states import UNFINISHED, any_in
from gapfit.payload.units import plural
from gapfit.workspace.lease import DeposedError, Holder, Role
from gapfit.workspace.records import PilotState
from gapfit.workspace.requests import Halt, Selection, Status, StepAside, Why

LOG = "launcher.log"
_AFTER_FAULT = 10.0
_STOP_LIMIT = 180.0

log = logging.getLogger("gapfit")


def check_settings(settings: Settings) -> None:
    """Refuse what the scheduler does not have. If it is down for now, the launcher will wait for it."""
    with located(settings.path):
        try:
            open_batch(hold(settings).settings).machine()
        except BatchError as error:
            if isinstance(error, NoCommandError):
                raise


def living(session: Session) -> Holder | None:
    """The launcher, if it answers."""
    holder = session.call(StepAside(Role.COMMAND))
    return holder if holder.role == Role.LAUNCHER else None


def _is_done(session: Session) -> bool:
    payloads = session.call(Status()).payloads
    if any_in(payloads, UNFINISHED):
        return session.call(Why(Selection())).stuck and (not session.link or session.link.cannot_mend())
    return not session.link or session.link.is_exhausted()


def serve(session: Session, *, until_done: bool = False, halt: Halt | None = None) -> Holder | None:
    """Be the launcher until told to stop. Returns the other one, if there already is one."""
    with interruptions() as signals:
        while True:
            try:
                if rival := session.keep(Role.LAUNCHER):
                    return rival
                fleet = session.fleet
                assert fleet
                log.info("launcher running as pid %d for %s", os.getpid(), session.root)
                if halt:
                    fleet.halt(halt)
                while session.owner and not session.has_ended():
                    if signals and fleet.halted != Halt():
                        fleet.halt(Halt())
                    elif until_done and _is_done(session):
                        fleet.retire()
                    session.serve(0.25 if until_done else 1, until=session.has_ended)
                if not session.owner:
                    raise DeposedError("another process has taken over the workspace, so this launcher ends")
                log.info("launcher ending")
                return None
            except (OSError, sqlite3.OperationalError) as error:
                # A full disk, say. All that was acted on is committed, so starting afresh loses nothing.
                session.drop()
                if signals or not session.exists():
                    raise
                log.error("cannot use the workspace, and will try again: %s", error)
                time.sleep(_AFTER_FAULT)


def start_detached(session: Session, settings: Settings, *, until_done: bool) -> Holder | None:
    """Returns once it answers, or None if it had nothing to do and is already gone."""
    argv = [sys.executable, "-P", "-m", "gapfit", "launcher", "start", "--foreground", "--dir", str(session.root)]
    argv += ["--until-done"] * until_done + (["--config", os.path.abspath(settings.path)] if settings.path else [])
    path = session.root / LOG
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        offset = file.tell()
        child = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True)
    while child.poll() is None:
        time.sleep(0.05)
        if holder := living(session):
            return holder
    if child.returncode and not (until_done and child.returncode == 1):
        raise GapfitError(f"the launcher did not start: {path.read_bytes()[offset:].decode(errors='replace').strip()}")
    return living(session)


def stop(session: Session, request: Halt, *, wait: bool) -> Holder | None:
    """Returns the launcher that was told, if there was one."""
    holder = session.call(request)
    grace = saving_time(session) if request.cancel else 0
    patience = time.monotonic() + _STOP_LIMIT + grace
    if holder is None and request.cancel:
        status = session.call(Status())
        if status.pilots[PilotState.QUEUED] + status.pilots[PilotState.RUNNING] + status.unreported:
            serve(session, halt=request)  # stand in for it, with its settings
    elif holder is None and request.drain and (count := session.call(Status()).unreported):
        print(f"Standing in for the launcher, until its source has {plural(count, 'more result')}.", file=sys.stderr)
        serve(session, halt=request)
    while holder and wait and session.call(StepAside(Role.COMMAND)) == holder:
        if time.monotonic() > patience and not request.drain:
            raise GapfitError(f"the launcher ({holder.process}) is still trying to stop: see `gapfit status`")
        time.sleep(0.5 if request.drain or grace else 0.05)
    return holder
