"""The one place where a scheduler's commands are run."""

import re
import subprocess
from collections.abc import Sequence

from gapfit.launcher.batch.base import BatchError, NoCommandError, QueueFullError, RefusedError

TIME_LIMIT = 150.0  # sbatch retries for two minutes when the job table is full


class ExitError(BatchError):
    """A command ran to its end, and failed."""

    def __init__(self, message: str, status: int = 1, stdout: str = "", stderr: str = "") -> None:
        super().__init__(message)
        self.status, self.stdout, self.stderr = status, stdout, stderr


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
        raise ExitError(f"{argv[0]} exited {done.returncode}: {said[-600:]}", done.returncode, done.stdout, done.stderr)
    return done.stdout


def verdict(error: BatchError, full: re.Pattern[str], refused: re.Pattern[str]) -> BatchError:
    """What a failed submission's words mean. Any others leave it open whether there is a job."""
    said = str(error)
    return QueueFullError(said) if full.search(said) else RefusedError(said) if refused.search(said) else error
