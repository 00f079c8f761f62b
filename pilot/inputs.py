"""Copy a payload's inputs into its sandbox, and remove afterwards the copies that it left as they were.

A copy is dated a little before its source. No write can give it that time again, however coarse the file system's
clock, so the pair shows whether either has changed, and no list need be kept.
"""

import contextlib
import os
import stat
import time
lazy import subprocess

from gapfit.payload.files import matches
from gapfit.payload.model import Payload
from gapfit.pilot.spawn import OWN_PATH

_EARLIER = 2 * 10**9
FEW, _SMALL = 16, 256 << 10  # so many files of such a size take about as long to copy as a process takes to start


def _is_small(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_size <= _SMALL


def are_light(payload: Payload) -> bool:
    """Whether the guardian can see to them itself, without holding up other payloads."""
    try:
        return len(payload.inputs) <= FEW and all(_is_small(os.stat(item.url)) for item in payload.inputs)
    except OSError:
        return False


def _cp(source: str, target: str) -> None:
    """It knows reflinks, holes and special files."""
    argv = ["cp", "-RLT", "--reflink=auto", "--", source, target]
    if (done := subprocess.run(argv, env={b"PATH": OWN_PATH}, capture_output=True, check=False)).returncode:
        raise OSError(0, os.fsdecode(done.stderr).rpartition(": ")[2].strip() or "`cp` was killed")


def _copy(source: str, target: str, sandbox: str, above: tuple[os.stat_result, ...] = ()) -> None:
    status = os.stat(source)
    if stat.S_ISDIR(status.st_mode):
        if any(os.path.samestat(status, other) for other in (*above, os.stat(sandbox))):
            raise OSError(0, "it holds a link that leads in a circle")
        os.makedirs(target, status.st_mode & 0o777 | 0o700, exist_ok=True)
        for name in os.listdir(source):
            _copy(f"{source}/{name}", f"{target}/{name}", sandbox, (*above, status))
        return
    try:
        if _is_small(status):
            with open(source, "rb", 0) as file:
                data = file.readall()
            with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, status.st_mode & 0o777), "wb") as copy:
                copy.write(data)
        else:
            _cp(source, target)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(target)  # it may be what filled the disk
        raise
    os.utime(target, ns=(time.time_ns(), status.st_mtime_ns - _EARLIER))


def copy(payload: Payload, sandbox: str) -> str | None:
    """Returns what went wrong, if anything."""
    for item in payload.inputs:
        try:
            if "/" in item.name:
                os.makedirs(f"{sandbox}/{os.path.dirname(item.name)}", exist_ok=True)
            _copy(item.url, f"{sandbox}/{item.name}", sandbox)
        except OSError as error:
            remove(payload, sandbox, [])
            return f"cannot copy its input {item.name!r}: {error.strerror}"
    return None


def outputs(payload: Payload, sandbox: str) -> list[str]:
    return [f"{sandbox}/{match}" for output in payload.outputs for match in matches(sandbox, output.name)]


def _reach(paths: list[str], sandbox: str) -> set[str]:
    """These, and whatever they hold or link to in the sandbox."""
    found: set[str] = set()
    while paths:
        if (path := os.path.realpath(paths.pop())) not in found and f"{path}/".startswith(f"{sandbox}/"):
            found.add(path)
            if os.path.isdir(path):
                paths += (f"{path}/{name}" for name in os.listdir(path))
    return found


def _remove(source: str, target: str, kept: set[str]) -> None:
    with contextlib.suppress(OSError):
        if target in kept:
            return
        if stat.S_ISDIR((ours := os.lstat(target)).st_mode):
            for name in os.listdir(source):
                _remove(f"{source}/{name}", f"{target}/{name}", kept)
            os.rmdir(target)
            return
        theirs = os.stat(source)
        dated = ours.st_mtime_ns == theirs.st_mtime_ns - _EARLIER
        if dated and ours.st_size == theirs.st_size and stat.S_ISREG(ours.st_mode):
            os.unlink(target)


def remove(payload: Payload, sandbox: str, results: list[str]) -> None:
    """Those that are none of its `results`, and whose source is still the same. When in doubt, one stays."""
    with contextlib.suppress(OSError):
        sandbox = os.path.realpath(sandbox)
        kept = _reach(results, sandbox)
        for item in payload.inputs:
            folder = os.path.dirname(target := f"{sandbox}/{item.name}")
            if folder == sandbox or os.path.realpath(folder) == folder:
                _remove(item.url, target, kept)
