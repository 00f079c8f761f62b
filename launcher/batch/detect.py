"""Where this process is: inside an allocation, on a login node, or on neither."""

import os
import shutil

from gapfit.launcher.batch.base import Allocation


def allocation() -> Allocation | None:
    if "SLURM_JOB_ID" not in os.environ or "SLURM_JOB_CPUS_PER_NODE" not in os.environ:
        return None
    from gapfit.launcher.batch import slurm

    return slurm.allocation()


def scheduler() -> str | None:
    """The batch system that answers here."""
    if not shutil.which("sinfo"):
        return None
    from gapfit.launcher.batch import slurm

    return "slurm" if slurm.answers() else None
