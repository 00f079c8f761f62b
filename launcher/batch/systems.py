"""The back ends there are, and which of them answers here. None is imported before it is needed."""

import os
import shutil
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, cast

if TYPE_CHECKING:
    from gapfit.launcher.batch.base import Allocation, BatchSystem
    from gapfit.launcher.settings import Settings

ENTRY_POINTS = "gapfit.batch"


class _BuiltIn(NamedTuple):
    name: str  # of its class, in the module that is named after the system
    command: str  # without which it is not here
    variable: str  # without which this process is in no job of its


_BUILT_IN = {
    "slurm": _BuiltIn("Slurm", "sinfo", "SLURM_JOB_ID"),
    "pbs": _BuiltIn("Pbs", "pbsnodes", "PBS_JOBID"),
    "torque": _BuiltIn("Torque", "pbsnodes", "PBS_JOBID"),
    "gridengine": _BuiltIn("GridEngine", "qhost", "PE_HOSTFILE"),
}


def names() -> list[str]:
    from importlib.metadata import entry_points

    return ["local", *_BUILT_IN, *entry_points(group=ENTRY_POINTS).names]


def is_built_in(system: str) -> bool:
    return system == "local" or system in _BUILT_IN


def _load(system: str) -> "type[BatchSystem]":
    if system in _BUILT_IN:
        found = getattr(import_module(f"gapfit.launcher.batch.{system}"), _BUILT_IN[system].name)
    else:
        from importlib.metadata import entry_points

        found = entry_points(group=ENTRY_POINTS)[system].load()
    return cast("type[BatchSystem]", found)


def open_batch(settings: "Settings", *, tied: bool = False) -> "BatchSystem":
    """With `tied`, pilots on this host end when this process does."""
    if settings.system == "local":
        from gapfit.launcher.batch.local import Local

        return Local(settings, tied=tied)
    return _load(settings.system)(settings)


def allocation() -> "Allocation | None":
    """The batch job that this process runs inside."""
    found = (_load(system).allocation() for system, known in _BUILT_IN.items() if known.variable in os.environ)
    return next(filter(None, found), None)


def scheduler() -> str | None:
    """The batch system that answers here."""
    present = (system for system, known in _BUILT_IN.items() if shutil.which(known.command))
    return next((system for system in present if _load(system).answers()), None)
