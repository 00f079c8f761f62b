"""The console script. Every qsub at a site waits for the filter, so that is reached without loading Typer."""

import gc
import os
import sys

lazy from gapfit.cli.gate import run_filter
lazy from gapfit.cli.main import main as run_command


def main() -> None:
    words = sys.argv[1:]
    if words[:1] == ["filter"] and words[1:] not in (["--help"], ["torque", "--help"], ["moab", "--help"]):
        gc.disable()  # a short life, which collecting and tidying up would only lengthen
        os._exit(run_filter(words[1:]))
    run_command()
