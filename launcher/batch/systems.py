"""The back ends there are, and which of them answers here. None is imported before it is needed."""

import os
import shutil
import sys
from importlib import import_module
from typing import NamedTuple, cast
lazy import inspect
lazy from importlib.metadata import entry_points

from gapfit.payload.errors import FieldError, InputError
lazy from gapfit.launcher.batch.base import Allocation, BatchSystem
lazy from gapfit.launcher.batch.local import Local
lazy from gapfit.launcher.pilots.launch import job_script
lazy from gapfit.launcher.settings import Settings

ENTRY_POINTS = "gapfit.batch"


class _BuiltIn(NamedTuple):
    name: str  # of its class, in the module that is named after the system
    command: str  # without which it is not here
    variable: str  # without which this process is in no job of its


_BUILT_IN = {
    "slurm": _BuiltIn("Slurm", "sinfo", "SLURM_JOB_ID"),
    "pbs": _BuiltIn("Pbs", "pbsnodes", "PBS_JOBID"),
    "torque": _BuiltIn("Torque", "pbsnodes", "PBS_JOBID"),
    "gridengine": _BuiltIn("GridEngine", "qhost", "SGE_JOB_SPOOL_DIR"),
}


def names() -> list[str]:
    return ["local", *_BUILT_IN, *entry_points(group=ENTRY_POINTS).names]


def is_built_in(system: str) -> bool:
    return system == "local" or system in _BUILT_IN


def _load_plug_in(system: str) -> type[BatchSystem]:
    if not (points := list(entry_points(group=ENTRY_POINTS, name=system))):
        raise FieldError("system", f"no installed package has the back end {system!r}: install it")
    try:
        found = points[0].load()
    except Exception as error:  # another package's code
        fault = f"cannot be loaded ({type(error).__name__}: {error})"
    else:
        if not (inspect.isclass(found) and issubclass(found, BatchSystem)):
            fault = f"is not a subclass of {BatchSystem.__module__}.BatchSystem"
        elif inspect.isabstract(found):
            fault = f"lacks the methods {', '.join(sorted(found.__abstractmethods__))}"
        else:
            return found
    package = points[0].dist.name if points[0].dist else "its package"
    raise FieldError("system", f"the back end {system!r} ({points[0].value}) {fault}: mend or reinstall {package}")


def _load(system: str) -> type[BatchSystem]:
    if system not in _BUILT_IN:
        return _load_plug_in(system)
    return cast("type[BatchSystem]", getattr(import_module(f"gapfit.launcher.batch.{system}"), _BUILT_IN[system].name))


def plug_in_folders(system: str) -> list[str]:
    """A plug-in keeps its template beside its module."""
    return [] if is_built_in(system) else [os.path.dirname(sys.modules[_load(system).__module__].__file__ or "")]


def open_batch(settings: Settings, *, tied: bool = False) -> BatchSystem:
    """With `tied`, pilots on this host end when this process does."""
    if settings.system == "local":
        return Local(settings, tied=tied)
    batch = _load(settings.system)(settings)
    if settings.template:  # so that a bad one is refused before anything is changed
        try:
            job_script(settings.system, settings, "/pilot", 1, seconds=settings.max_time)
        except InputError as error:  # and no BatchError, which would pass for a scheduler that is down
            raise InputError(str(error)) from None
    return batch


def allocation() -> Allocation | None:
    """The batch job that this process runs inside."""
    found = (_load(system).allocation() for system, known in _BUILT_IN.items() if known.variable in os.environ)
    return next(filter(None, found), None)


def scheduler() -> str | None:
    """The batch system that answers here."""
    present = (system for system, known in _BUILT_IN.items() if shutil.which(known.command))
    return next((system for system in present if _load(system).answers()), None)
