"""Who submits a job, and which of their variables it gets."""

import os
import pwd
from functools import cache

_TO_START = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "LANG")


@cache
def user_name() -> str:
    """As the scheduler knows it, whatever $USER says."""
    return pwd.getpwuid(os.getuid()).pw_name


def passed_on() -> dict[str, str]:
    """qstat shows a job's variables to other users, so a pilot gets only those that it needs to start."""
    return {name: os.environ[name] for name in _TO_START if name in os.environ}
