"""Which of our variables a job gets."""

import os

_TO_START = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "LANG")


def passed_on() -> str:
    """For qsub -v. qstat shows a job's variables to other users, so a pilot gets only those that it needs to start."""
    return ",".join(name for name in _TO_START if name in os.environ)
