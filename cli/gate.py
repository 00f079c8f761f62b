"""The submit filter as a process: it exits 0 only after it has written a job that the rules allow."""

import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

from gapfit.payload.errors import GapfitError, InputError
lazy from gapfit.launcher.rules.reader import load_rules

MAX_MIB = 16
_USAGE = "usage: gapfit filter torque|moab --rules FILE [-- ARGS]"
_HARMLESS = {"CHLD", "CONT", "TSTP", "TTIN", "TTOU", "URG", "WINCH"}
_UNCATCHABLE = {"KILL", "STOP", "BUS", "FPE", "ILL", "SEGV"}  # a handler would return to the fault for ever


def run_filter(words: list[str]) -> int:
    # qsub looks only at the exit status, which is 0 for a process that a signal killed.
    for number in signal.valid_signals() - {signal.Signals[f"SIG{name}"] for name in _HARMLESS | _UNCATCHABLE}:
        signal.signal(number, _interrupted)
    try:
        job = _filtered(*_parse(words))
        with open(1, "wb", closefd=False) as output:
            output.write(job)
    except InputError as error:
        return _refuse(f"the site's submit filter is not set up right. Please tell the site: {error}")
    except GapfitError as error:
        return _refuse(str(error))
    except Exception as error:
        return _refuse(f"the site's submit filter failed. Please tell the site: {error!r}")
    return 0


def _parse(words: list[str]) -> tuple[str, str, list[str]]:
    end = words.index("--") if "--" in words else len(words)
    own = [part for word in words[:end] for part in (word.split("=", 1) if word.startswith("--rules=") else [word])]
    match own:
        case ["torque" | "moab" as system, "--rules", rules] | ["--rules", rules, "torque" | "moab" as system]:
            return system, os.path.abspath(rules), words[end + 1 :]
    raise InputError(_USAGE)


def _filtered(system: str, rules: str, arguments: list[str]) -> bytes:
    # First, so that qsub is never left writing to a closed pipe.
    if len(job := sys.stdin.buffer.read(MAX_MIB * 2**20 + 1)) > MAX_MIB * 2**20:
        raise GapfitError(f"it is over {MAX_MIB} MiB: please keep its data in a file of its own")
    apply = import_module(f"gapfit.launcher.rules.{system}").apply
    return bytes(apply(load_rules(rules), job, arguments, lambda warning: _tell(f"warning: {warning}")))


def _tell(text: str) -> None:
    os.write(2, f"gapfit: {text}\n".encode(errors="backslashreplace"))


def _refuse(reason: str) -> int:
    _tell(f"sorry, this job was not submitted: {reason}")
    return 1


def _interrupted(number: int, _frame: object) -> NoReturn:
    try:
        if number != signal.SIGPIPE:  # which telling could raise again
            _refuse(f"the site's submit filter was stopped by signal {number}. Please try again")
    finally:
        os._exit(1)
