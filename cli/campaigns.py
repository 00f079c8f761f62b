"""run, submit and wait."""

import os
import shlex
import sys
import time
from typing import Annotated

from typer import Argument, Exit, Option

from gapfit.cli import options as o
from gapfit.cli.failures import tell_failures
from gapfit.cli.output import counted, emit, exit_code, plain, tell
from gapfit.cli.progress import progress
from gapfit.launcher.explain import absence
from gapfit.launcher.place import choose_place
from gapfit.launcher.run import Run
from gapfit.launcher.session import Session
from gapfit.launcher.settings import load_settings
from gapfit.payload.errors import InputError
from gapfit.payload.reader import read_payloads
from gapfit.payload.states import UNFINISHED, State, any_in
from gapfit.payload.units import format_duration
from gapfit.workspace.requests import Count, Selection, Status, Submit, Submitted, Why
from gapfit.workspace.submit import submission
lazy from gapfit.cli.service import log_to_stderr
lazy from gapfit.launcher.daemon import check_settings

File = Annotated[str, Argument(help="Payloads: .txt, .jsonl or .toml; - is standard input.")]
Name = Annotated[str | None, Option("--name", metavar="NAME", help="The campaign's name; by default the file's path.")]
Each = Annotated[str | None, Option("--each", metavar="TABLE.csv", help="Copy each payload for each row.")]
Gpus = Annotated[int | None, Option("--gpus", metavar="N", help="GPUs for each rank.")]
Ranks = Annotated[int | None, Option("--ranks", metavar="N", help="Processes of each payload, as for mpiexec -n.")]
Nodes = Annotated[int | None, Option("--nodes", metavar="N", help="Spread each payload's ranks over this many.")]
Retries = Annotated[int | None, Option("--retries", metavar="N", help="Further attempts after a failure.")]
Priority = Annotated[int | None, Option("--priority", metavar="N", help="Higher goes first.")]
Inputs = Annotated[list[str] | None, Option("--input", metavar="PATH", help="Copy into each sandbox. Repeatable.")]
Env = Annotated[list[str] | None, Option("--env", metavar="NAME=VALUE", help="Set a variable. Repeatable.")]
Setup = Annotated[str | None, Option("--setup", metavar="LINES", help="Shell lines to run once on each node.")]
Wrapper = Annotated[str | None, Option("--wrapper", metavar="WORDS", help="Words to put before each command.")]
Cwd = Annotated[str | None, Option("--cwd", metavar="DIR", help="The directory to start in.")]
KeepGoing = Annotated[bool, Option("--keep-going", help="Do not pause when the first results all fail.")]

_STUCK_FOR = 3.0  # a launcher may be just starting


def _read(
    file: str,
    name: str | None,
    each: str | None,
    keep_going: bool,
    inputs: list[str] | None,
    env: list[str] | None,
    wrapper: str | None,
    cwd: str | None,
    **fields: object,
) -> Submit:
    if name is not None and not name.strip():
        raise InputError("--name is empty: give a name, or leave it out")
    if bad := next((setting for setting in env or () if "=" not in setting), None):
        raise InputError(f"--env {bad}: write NAME=VALUE")
    try:
        words = shlex.split(wrapper or "")
    except ValueError as error:
        raise InputError(f"--wrapper: {error}") from None
    # Paths on the command line start from here, not from the payload file.
    paths = [path if "://" in path else os.path.abspath(path) for path in inputs or ()]
    variables = dict(setting.split("=", 1) for setting in env or ())
    flags = o.given(inputs=paths, env=variables, wrapper=words, cwd=cwd and os.path.abspath(cwd), **fields)
    request = submission(read_payloads(file, flags, each), file, name)
    request.keep_going = keep_going
    return request


def _receipt(counts: Submitted) -> str:
    parts = {
        "new": counts.new,
        "changed": counts.changed,
        "not yet finished": counts.again,
        "already finished and kept": counts.kept,
        "removed and cancelled": counts.cancelled,
    }
    return f"Campaign {plain(counts.campaign)}: " + ", ".join(f"{n} {part}" for part, n in parts.items() if n) + "."


def run(
    file: File,
    slots: Annotated[
        int | None, Option(min=1, max=65536, help="Run here, with this many cores for each worker.")
    ] = None,
    workers: Annotated[int | None, Option(min=1, max=1024, help="Run here, with this many workers.")] = None,
    name: Name = None,
    each: Each = None,
    keep_going: KeepGoing = False,
    time_: o.Time = None,
    timeout: o.Timeout = None,
    cores: o.Cores = None,
    gpus: Gpus = None,
    memory: o.Memory = None,
    ranks: Ranks = None,
    nodes: Nodes = None,
    retries: Retries = None,
    priority: Priority = None,
    inputs: Inputs = None,
    env: Env = None,
    setup: Setup = None,
    wrapper: Wrapper = None,
    cwd: Cwd = None,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """Submit a file, run it and wait. The same command again resumes."""
    began, settings = time.monotonic(), load_settings(config)
    fields = {"time": time_, "timeout": timeout, "cores": cores, "retries": retries, "priority": priority}
    fields |= {"gpus": gpus, "memory": memory, "ranks": ranks, "nodes": nodes}
    request = _read(file, name, each, keep_going, inputs, env, wrapper, cwd, setup=setup, **fields)
    place = choose_place(settings, slots, workers)
    if place is None:
        log_to_stderr(quiet=settings.system == "local", stamped=False)
        check_settings(settings)
    with Session(folder, settings) as session:
        runner = Run(session, settings, place)
        submitted = runner.submit(request)
        tell(_receipt(submitted))
        chosen = Selection(campaign=submitted.campaign, current=True)
        with progress(lambda: session.call(Why(chosen, place and place.reach())).reasons) as show:
            ending = runner.follow(submitted.campaign, lambda overview: show(overview.campaigns[0].payloads))
        counts = ending.overview.campaigns[0].payloads
        tell_failures(session, chosen, counts[State.FAILED])
    if code := exit_code(counts):
        tell("")
    for reason in ending.reasons:
        tell(plain(reason))
    tell(f"{counted(counts)}, in {format_duration(time.monotonic() - began)}.")
    if ending.signal and place is None and settings.system != "local":
        tell("Pilots go on with the work that they hold. To end them: gapfit launcher stop --cancel")
    if code:
        lead = "Once that is mended, to" if ending.reasons else "To"
        tell(f"{lead} rerun what did not finish: {shlex.join(['gapfit', *sys.argv[1:]])}")
    if as_json:
        emit({"campaign": submitted.campaign, "submitted": submitted, "payloads": counts, "reasons": ending.reasons})
    raise Exit(128 + ending.signal if ending.signal else code)


def submit(
    file: File,
    name: Name = None,
    each: Each = None,
    keep_going: KeepGoing = False,
    time_: o.Time = None,
    timeout: o.Timeout = None,
    cores: o.Cores = None,
    gpus: Gpus = None,
    memory: o.Memory = None,
    ranks: Ranks = None,
    nodes: Nodes = None,
    retries: Retries = None,
    priority: Priority = None,
    inputs: Inputs = None,
    env: Env = None,
    setup: Setup = None,
    wrapper: Wrapper = None,
    cwd: Cwd = None,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """Queue a campaign for the launcher."""
    fields = {"time": time_, "timeout": timeout, "cores": cores, "retries": retries, "priority": priority}
    fields |= {"gpus": gpus, "memory": memory, "ranks": ranks, "nodes": nodes}
    request = _read(file, name, each, keep_going, inputs, env, wrapper, cwd, setup=setup, **fields)
    session = Session(folder)
    session.create()
    submitted = session.call(request)
    emit(submitted) if as_json else print(_receipt(submitted))
    if absent := absence(session.call(Status(submitted.campaign)).launcher):
        tell(absent)


def wait(
    targets: o.Targets = None,
    campaign: o.Campaign = None,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """Block until the payloads are done, or nothing more can happen to them."""
    session, chosen = Session(folder), o.selection(targets, campaign)
    if not session.exists():
        raise InputError(f"there is no workspace at {session.root}: submit first, or give --dir")
    chosen.current = True
    began = hopeful_at = time.monotonic()
    said, reasons = None, []
    with progress(lambda: session.call(Why(chosen)).reasons) as show:
        while any_in(counts := session.call(Count(chosen)), UNFINISHED):
            show(counts)
            launcher, explanation = session.call(Status()).launcher, session.call(Why(chosen))
            if launcher.state == "dead" and said != launcher.pid:
                said = launcher.pid
                tell(absence(launcher) or "")
            if not explanation.stuck:
                hopeful_at = time.monotonic()
            elif time.monotonic() > hopeful_at + _STUCK_FOR:
                reasons = explanation.reasons
                break
            time.sleep(min(0.05 + (time.monotonic() - began) / 20, 2))
    tell_failures(session, chosen, counts[State.FAILED])
    for reason in reasons:
        tell(plain(reason))
    emit({"payloads": counts, "reasons": reasons}) if as_json else print(counted(counts))
    if counts[State.FAILED]:
        where = ["--dir", folder] * (folder != o.DEFAULT_DIR) + ["--campaign", campaign or ""] * bool(campaign)
        tell(f"To rerun them: {shlex.join(['gapfit', 'retry', *(targets or ()), '--state', 'failed', *where])}")
    raise Exit(exit_code(counts))
