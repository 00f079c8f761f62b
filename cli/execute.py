"""`gapfit exec`: its arguments are mpiexec's, which Typer cannot read."""

import typer

lazy from gapfit.launcher.groups.execute import execute


def exec_(context: typer.Context) -> None:
    """Start a process group as mpiexec would: across this allocation, else here.

    gapfit exec [--label] [-n N] [-env NAME VALUE] [-wdir DIR] [-host A,B] PROGRAM [ARGS] [: ...]
    """
    raise typer.Exit(execute(context.args))
