"""`gapfit filter` as `--help` shows it. The console script goes straight to the gate."""

from typing import Annotated

import typer

lazy from gapfit.cli.gate import run_filter


def filter_(
    system: Annotated[str, typer.Argument(metavar="torque|moab", help="Whether qsub or msub calls it.")],
    rules: Annotated[str, typer.Option("--rules", metavar="FILE", help="The site's rules.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS]", help="qsub's arguments.")] = None,
) -> None:
    """A submit filter: hold the job on standard input to a site's rules, and print it. A refusal exits 1."""
    raise typer.Exit(run_filter([system, "--rules", rules, "--", *(arguments or [])]))
