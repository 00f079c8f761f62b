"""The one place where a scheduler's commands are run."""

import subprocess
from collections.abc import Sequence

from gapfit.launcher.batch.base import BatchError, NoCommandError

TIME_LIMIT = 150.0  # sbatch retries for two minutes when the job table is full


def run(argv: Sequence[str], env: dict[bytes, bytes], stdin: str = "", limit: float = TIME_LIMIT) -> str:
    """Standard output. A failure says which command it was, and what it said."""
    try:
        done = subprocess.run(
            argv, input=stdin, env=env, capture_output=True, timeout=limit, errors="replace", start_new_session=True
        )
    except subprocess.TimeoutExpired:
        raise BatchError(f"{argv[0]} did not answer in {limit:g} s") from None
    except OSError as error:
        raise NoCommandError(f"cannot run {argv[0]}: {error.strerror}") from None
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).split())
        raise BatchError(f"{argv[0]} exited {done.returncode}: {said[-600:]}")
    return done.stdout
