"""signal, kill and retry."""

import time
from typing import Annotated

from typer import Argument, Option

from gapfit.cli import options as o
from gapfit.cli.output import emit, tell
from gapfit.launcher.explain import absence
from gapfit.launcher.session import Session
from gapfit.payload.errors import InputError
from gapfit.payload.fields import Checker, check_fields, signal_number
from gapfit.payload.units import plural
from gapfit.workspace.requests import Changed, CountDying, Kill, Retry, Selection, Signal, Status

All = Annotated[bool, Option("--all", help="Every payload in the workspace.")]
_KILL_PATIENCE = 10.0


def _explicit(chosen: Selection, everything: bool) -> Selection:
    if not (everything or chosen.targets or chosen.campaign or chosen.states):
        raise InputError("say which payloads: give ids, names or a campaign, or --state, or --all")
    return chosen


def _report(counts: Changed, did: str, others: str, as_json: bool) -> None:
    rest = f" Left alone: {counts.left_alone} {others}." if counts.left_alone else ""
    emit(counts) if as_json else print(f"{did} {plural(counts.changed, 'payload')}.{rest}")


def signal(
    name: Annotated[str, Argument(metavar="SIGNAL", help="A name like USR1, or a number.")],
    targets: o.Targets = None,
    states: o.States = None,
    campaign: o.Campaign = None,
    everything: All = False,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """Send a signal to every process of running payloads."""
    request = Signal(_explicit(o.selection(targets, campaign, states), everything), signal_number(name))
    _report(Session(folder).call(request), "Signalled", "not running", as_json)


def kill(
    targets: o.Targets = None,
    states: o.States = None,
    campaign: o.Campaign = None,
    everything: All = False,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """Cancel payloads, and end all their processes."""
    session, chosen = Session(folder), _explicit(o.selection(targets, campaign, states), everything)
    counts = session.call(Kill(chosen))
    patience = time.monotonic() + _KILL_PATIENCE
    while (left := session.call(CountDying())) and time.monotonic() < patience:
        time.sleep(0.05)
    _report(counts, "Killed", "already ended", as_json)
    if left:
        tell(f"The pilots of {plural(left, 'payload')} have the order, but have not answered yet.")


def retry(
    targets: o.Targets = None,
    states: o.States = None,
    campaign: o.Campaign = None,
    time_: o.Time = None,
    timeout: o.Timeout = None,
    cores: o.Cores = None,
    memory: o.Memory = None,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """Queue failed payloads again, or cancelled ones that you name, and lift a pause."""
    changes = check_fields(o.given(time=time_, timeout=timeout, cores=cores, memory=memory), Checker("").checks)
    session = Session(folder)
    counts = session.call(Retry(o.selection(targets, campaign, states), changes))
    _report(counts, "Queued", "that did not fail", as_json)
    if counts.changed and not (overview := session.call(Status())).attended:
        tell(absence(overview.launcher) or "")
