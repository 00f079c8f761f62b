"""Check a site from end to end: the workspace's file system, MPI, the scheduler, and a real pilot."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace
lazy import psutil

from gapfit.launcher.batch.systems import open_batch
from gapfit.launcher.place import Place, refuse_login_node
from gapfit.launcher.planner.limits import Limits
from gapfit.launcher.rules.ceilings import Ruling, hold, rules_file
from gapfit.launcher.run import Run
from gapfit.launcher.session import Session
from gapfit.launcher.settings import Settings, located
from gapfit.launcher.sources.base import open_source
from gapfit.launcher.sources.settings import LOCAL
from gapfit.payload.errors import GapfitError
from gapfit.payload.model import Payload
from gapfit.payload.states import State
from gapfit.payload.units import format_duration, plural
from gapfit.stagers.credentials import Credentials
from gapfit.workspace.requests import Selection, Status, Why
from gapfit.workspace.submit import submission

_MEMORY_ONLY = ("tmpfs", "ramfs")


class Finding(Struct):
    check: str
    result: Literal["ok", "warning", "failed"]
    detail: str


def _settings(settings: Settings) -> Iterator[Finding]:
    refuse_login_node(settings)
    yield Finding("settings", "ok", f"{settings.path or 'no settings file'}: {settings.system}")


def _workspace(session: Session, settings: Settings) -> Iterator[Finding]:
    session.create()
    spent = session.call(Status()).node_hours_spent  # takes a lease, which needs link() and rename()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if session.root.is_relative_to(mount.mountpoint)]
    kind = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype
    free = shutil.disk_usage(session.root).free
    detail = f"{session.root}, on {kind} with {free / 1e9:.1f} GB free"
    yield Finding("workspace", "warning" if kind in _MEMORY_ONLY or free < 1e9 else "ok", detail)
    if (budget := settings.budget_node_hours) is not None:
        yield Finding("budget", "ok" if spent < budget else "failed", f"{spent:g} of {budget:g} node-hours spent")


def _credentials(settings: Settings) -> Iterator[Finding]:
    """It renews what is due, as the launcher would."""
    credentials = Credentials(settings.credentials)
    problem = credentials.tend()
    yield from (Finding("credentials", "ok", detail) for detail in credentials.good)
    yield from (Finding("credentials", "warning", warning) for warning in credentials.warnings)
    if problem:
        yield Finding("credentials", "failed", problem)


def _source(settings: Settings) -> Iterator[Finding]:
    if settings.source.kind != LOCAL:
        yield Finding("source", "ok", open_source(settings.source, Credentials(settings.credentials)).check())


def _site(ruling: Ruling) -> Iterator[Finding]:
    if ruling.paused:
        yield Finding("site", "failed", f"no pilot is submitted: {ruling.paused}")
    elif path := rules_file():
        yield Finding("site", "ok", f"{path}: {'; '.join(ruling.notes) or 'the settings are within its rules'}")


def _scheduler(own: Settings) -> Iterator[Finding]:
    with located(own.path):
        machine = open_batch(hold(own).settings).machine()
    ruling = hold(own, machine.queue)  # which may have a part for the scheduler's default queue
    limits = Limits(settings := ruling.settings, machine)
    sizes = ", ".join(f"{plural(size.nodes, 'node')} with {plural(size.cores, 'core')}" for size in machine.sizes)
    detail = f"{settings.mode} mode in {machine.queue}: {sizes}; pilots of up to {format_duration(limits.longest)}"
    yield Finding("scheduler", "ok", detail)
    yield from (Finding("scheduler", "warning", warning) for warning in machine.warnings)
    yield from _site(ruling)


def _trial(check: str, root: Path, settings: Settings, place: Place | None, patience: float) -> Iterator[Finding]:
    """Run a payload in a scratch workspace, by the same path as any other."""
    scratch = Path(tempfile.mkdtemp(prefix="doctor-", dir=root))
    with Session(scratch, settings) as session:
        run = Run(session, settings, place)
        run.submit(submission([Payload("true")], "-", "trial"))
        deadline, reasons = time.monotonic() + patience, list[str]()

        def out_of_patience() -> bool:
            if late := time.monotonic() > deadline:
                reasons.extend(session.call(Why(Selection())).reasons)
            return late

        ending = run.follow("trial", lambda _: None, until=out_of_patience, leave_pilots=False)
        if ending.signal:
            raise KeyboardInterrupt
        payload = next(session.payloads(Selection()))[0]
        assert session.owner
        pilot = session.owner.store.pilot(payload.pilot) if payload.pilot else None
    if payload.state == State.FINISHED and pilot:
        shutil.rmtree(scratch, ignore_errors=True)  # its job may still have the log open
        yield Finding(
            check, "ok", f"a payload ran on {payload.host}, with {plural(len(pilot.hosts), 'rank')} of {pilot.library}"
        )
    elif reasons:
        yield Finding(check, "warning", f"none ran within {format_duration(patience)}. {' '.join(reasons)}")
    else:
        yield Finding(check, "failed", payload.error or " ".join(ending.reasons))


def examine(session: Session, settings: Settings, patience: float | None) -> Iterator[Finding]:
    """Stops at the first failure, since each check needs those before it. No `patience` means no batch pilot."""
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "settings": lambda: _settings(settings),
        "workspace": lambda: _workspace(session, hold(settings).settings),
        "credentials": lambda: _credentials(settings),
        "source": lambda: _source(settings),
        "mpi": lambda: _trial("mpi", session.root, settings, Place([1, 1]), 60),
    }
    if settings.system == "local":
        checks["site"] = lambda: _site(hold(settings))
    else:
        checks["scheduler"] = lambda: _scheduler(settings)
        if patience:
            brief = replace(settings, min_time=min(120, settings.max_time), max_time=min(120, settings.max_time))
            checks["pilot"] = lambda: _trial("pilot", session.root, brief, None, patience)
    for name, check in checks.items():
        try:
            for finding in check():
                yield finding
                if finding.result == "failed":
                    return
        except (GapfitError, OSError) as error:
            yield Finding(name, "failed", str(error))
            return
