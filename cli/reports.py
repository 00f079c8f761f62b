"""report, and how any report is shown."""

import os
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from gapfit.cli import options as o
from gapfit.cli.output import emit, plain, table, tell
from gapfit.launcher.report import wording
from gapfit.launcher.session import Session
from gapfit.payload.errors import InputError
from gapfit.payload.text import read_lines
from gapfit.workspace.report import Report
from gapfit.workspace.requests import Account
lazy from gapfit.launcher.report.page import render

Html = Annotated[str | None, Option("--html", metavar="FILE", help="Also write a page with the machine's timeline.")]


def check_outputs(inputs: list[str | None], outputs: list[str | None]) -> None:
    """Before any work is done, or any file written."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        if (real := os.path.realpath(path)) in taken and real != os.devnull:
            raise InputError(f"{path} is named twice, and would be overwritten: choose another name")
        if os.path.isdir(real) or not os.access(real if os.path.exists(real) else os.path.dirname(real), os.W_OK):
            raise InputError(f"cannot write {path}: name a file in a folder that exists, and that you may write to")
        taken.add(real)


def _block(title: str, figures: list[wording.Figure]) -> list[str]:
    width = max((len(figure.value) for figure in figures), default=0)
    rows = [("", plain(figure.label), figure.value.rjust(width), figure.note) for figure in figures]
    return [f"{title}\n{table(rows)}"] if figures else []


def _text(found: Report, name: str) -> str:
    if found.start is None:
        return f"No pilot has run in {plain(name)}."
    run = found.simulation
    facts = [*(wording.setting(run) if run else []), wording.Figure("Period", wording.period(found))]
    blocks = [
        table((figure.label, plain(figure.value)) for figure in facts),
        *_block("Beside the run without pilots", wording.verdict(run) if run else []),
        *_block("Node-hours", wording.totals(found)),
        *_block("Wasted node-hours, by cause", wording.wastes(found)),
        *_block("Idle node-hours, by cause", wording.idle(found)),
    ]
    return "\n\n".join(blocks + [wording.NOISE] * bool(run and run.mix))


def present(found: Report, name: str, html: str | None, as_json: bool) -> None:
    if html:
        Path(html).write_text(render(found, name), encoding="utf-8", errors="replace")
    emit(found) if as_json else print(_text(found, name))
    if html:
        tell(f"Wrote {plain(html)}.")


def report(
    file: Annotated[str | None, Argument(help="A run that `simulate --save` wrote; by default the workspace.")] = None,
    html: Html = None,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """Node-hours offered, charged, harvested, wasted and given back, and why gaps stayed idle."""
    check_outputs([file, config], [html])
    if file is None:
        session = Session(folder)
        found, name = session.call(Account()), str(session.root)
    else:
        try:
            found = msgspec.json.decode("".join(read_lines(file)), type=Report)
        except msgspec.DecodeError as error:
            cure = "write one with `gapfit simulate LOG --save FILE`, or name a workspace with --dir"
            raise InputError(f"{file} is not a saved run ({error}): {cure}") from None
        name = found.simulation.log if found.simulation else file
    present(found, name, html, as_json)
