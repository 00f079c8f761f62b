"""The `gapfit` command, and the one place where errors become messages and exit codes."""

import gc
import io
import os
import sqlite3
import sys
from collections.abc import Callable
from typing import Annotated, cast

import typer

from gapfit import __version__
from gapfit.cli import campaigns, control, pm, queries, reports, service, simulation
from gapfit.cli.execute import exec_
from gapfit.cli.filter import filter_
from gapfit.cli.output import plain, tell
from gapfit.payload.errors import GapfitError, InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
launcher = typer.Typer(no_args_is_help=True, help="The daemon that keeps pilots in the batch system.")
manager = typer.Typer(no_args_is_help=True, help="The process manager as a service, which takes XML requests.")


def _add(group: typer.Typer, panel: str | None, *commands: Callable[..., None]) -> None:
    for command in commands:
        group.command(command.__name__.rstrip("_"), rich_help_panel=panel)(command)


_add(app, "Run", campaigns.run, campaigns.submit, campaigns.wait)
_RAW = {"ignore_unknown_options": True, "allow_extra_args": True, "allow_interspersed_args": False}
app.command("exec", rich_help_panel="Run", context_settings=_RAW)(exec_)
_add(app, "Look", queries.status, queries.list_, queries.show, queries.logs, queries.why, reports.report)
_add(app, "Steer", control.signal, control.kill, control.retry)
_add(app, "Cluster", service.init, service.doctor, service.gaps, simulation.simulate, filter_)
_add(launcher, None, service.start, service.stop, service.drain)
app.add_typer(launcher, name="launcher", rich_help_panel="Cluster")
_add(manager, None, pm.serve, pm.send)
app.add_typer(manager, name="pm", rich_help_panel="Cluster")


def _version(asked: bool) -> None:
    if asked:
        print(f"gapfit {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Fill a supercomputer's idle gaps with many small payloads."""


def main() -> None:
    gc.freeze()  # what was imported never becomes garbage, so the collector need not walk it
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    try:
        app(prog_name="gapfit")
    except BrokenPipeError:
        os._exit(141)
    except UnicodeEncodeError as error:
        tell(f"gapfit: {error.object!a} is not UTF-8 text: rename it, or use a UTF-8 locale")
        sys.exit(2)
    except (GapfitError, OSError, sqlite3.DatabaseError) as error:
        tell(f"gapfit: {plain(str(error))}")
        sys.exit(2 if isinstance(error, InputError) else 1)
