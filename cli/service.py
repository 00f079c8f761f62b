"""init, doctor, gaps, and the launcher's commands."""

import sys
import time
from typing import Annotated
lazy import logging

from typer import Exit, Option

from gapfit.cli import options as o
from gapfit.cli.output import counted, emit, exit_code, gap_text, plain
from gapfit.launcher.batch import systems
from gapfit.launcher.place import refuse_login_node
from gapfit.launcher.planner.limits import staircase
from gapfit.launcher.session import Session
from gapfit.launcher.settings import DEFAULT_FILE, Settings, load_settings, located
from gapfit.payload.fields import duration
from gapfit.payload.states import State
from gapfit.payload.units import plural
from gapfit.workspace.lease import Holder
from gapfit.workspace.requests import Count, Halt, Selection, Status, Why
lazy from gapfit.launcher import daemon
lazy from gapfit.launcher.doctor import examine
lazy from gapfit.launcher.rules.ceilings import hold
lazy from gapfit.launcher.starter import write_settings


class _Stderr:
    """Whatever sys.stderr is at the moment: the progress bar replaces it while it is shown."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)


def log_to_stderr(*, quiet: bool, stamped: bool) -> None:
    layout = "%(asctime)s %(message)s" if stamped else "%(message)s"
    logging.basicConfig(stream=_Stderr(), level=logging.WARNING if quiet else logging.INFO, format=layout)


def init(
    queue: Annotated[str | None, Option(help="The queue or partition; by default the scheduler's.")] = None,
    force: Annotated[bool, Option("--force", help="Replace settings that exist.")] = False,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """Write commented settings for the batch system that is here."""
    path = config or DEFAULT_FILE
    system = write_settings(path, queue=queue, overwrite=force)
    text = f"Wrote {path} for {system}. Read it, then check it with `gapfit doctor`."
    emit({"path": path, "system": system}) if as_json else print(text)


def doctor(
    wait: Annotated[str, Option(metavar="DURATION", help="How long to wait for the trial pilot.")] = "2m",
    pilot: Annotated[bool, Option("--pilot/--no-pilot", help="Submit a trial pilot.")] = True,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """Check the settings, the workspace, MPI and the scheduler, and run one payload in a real pilot."""
    findings = []
    for finding in examine(Session(folder), load_settings(config), duration(wait) if pilot else None):
        findings.append(finding)
        if not as_json:
            print(f"{finding.result:8}{finding.check:11}{plain(finding.detail)}", flush=True)
    if as_json:
        emit(findings)
    raise Exit(int(findings[-1].result == "failed"))


def gaps(folder: o.Dir = o.DEFAULT_DIR, config: o.Config = None, as_json: o.Json = False) -> None:
    """The free gaps now: how many nodes are free for how long."""
    if (settings := load_settings(config)).path is None:
        settings = Settings(system=systems.scheduler() or "local")
    with located(settings.path):
        view = systems.open_batch(hold(settings).settings).view(Session(folder).call(Status()).pilot_prefix)
    found = staircase(view.steps, time.time())
    emit(found) if as_json else print("\n".join(map(gap_text, found)) or "No node is free.")


def _report(state: str, holder: Holder | None, text: str, as_json: bool) -> None:
    where = {"host": holder.process.host, "pid": holder.process.pid} if holder else {}
    emit({"launcher": state, **where}) if as_json else print(text)


def start(
    foreground: Annotated[bool, Option("--foreground", help="Do not detach; log to standard error.")] = False,
    until_done: Annotated[bool, Option("--until-done", help="End when no work is left.")] = False,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """Start the launcher. If one is alive, say where and exit 0."""
    settings = load_settings(config)
    log_to_stderr(quiet=False, stamped=True)
    with Session(folder, settings) as session:
        if not (rival := daemon.living(session)):
            refuse_login_node(settings)
            daemon.check_settings(settings)
            session.create()
            if foreground:
                rival = daemon.serve(session, until_done=until_done)
            elif holder := daemon.start_detached(session, settings, until_done=until_done):
                text = f"The launcher is running as {holder.process}. Its log is {session.root / daemon.LOG}."
                _report("started", holder, text, as_json)
                return
        if rival:
            _report("running", rival, f"The launcher is already running, as {rival.process}.", as_json)
            return
        counts = session.call(Count(Selection(current=True)))
        reasons = session.call(Why(Selection())).reasons if until_done and counts[State.READY] else []
    _report("ended", None, "\n".join([*map(plain, reasons), f"The launcher has ended: {counted(counts)}."]), as_json)
    raise Exit(exit_code(counts) if until_done else 0)


def stop(
    cancel: Annotated[bool, Option("--cancel", help="End the pilots too. Their payloads run again later.")] = False,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """Stop the launcher. Its pilots go on with the work that they hold."""
    with Session(folder) as session:
        holder = daemon.stop(session, Halt(cancel=cancel), wait=True)
        owed = session.call(Status()).unreported
    text = f"Stopped the launcher ({holder.process})." if holder else "No launcher was running."
    warning = f" The source has yet to get {plural(owed, 'result')}: start or drain the launcher before it gives up."
    _report("stopped", holder, text + " No pilot is left." * cancel + warning * bool(owed), as_json)


def drain(
    wait: Annotated[bool, Option("--wait", help="Return only when the launcher has ended.")] = False,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """Start nothing more, let running payloads finish, then stop the launcher."""
    with Session(folder) as session:
        holder = daemon.stop(session, Halt(drain=True), wait=wait)
    text = f"The launcher ({holder.process}) ends with its running payloads." if holder else "No launcher was running."
    _report("draining" if holder and not wait else "stopped", holder, text, as_json)
