"""Staging from and to local paths."""

import errno
import glob
import hashlib
import itertools
import os
import shutil
import stat
import threading
from collections.abc import Callable
from pathlib import Path

import tenacity

from gapfit.payload.files import Output, is_glob
from gapfit.stagers import LostOutputError, StagingError

# The first two are how a file looks that a compute node has written and this host does not see yet.
_PASSING = (errno.ENOENT, errno.ESTALE, errno.EIO)
_LOCKS = [threading.Lock() for _ in range(64)]  # so that two threads do not copy the same input


def _copy_file(source: str, target: str, confirm: Callable[[], object]) -> None:
    """The target appears whole or not at all."""
    folder, name = os.path.split(target)
    os.makedirs(folder, exist_ok=True)
    # A fixed name, so that the next try clears up after one that was killed.
    partial = Path(folder, f".{name[:50]}.{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}.gapfit")
    partial.unlink(missing_ok=True)
    try:
        shutil.copyfile(source, partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        shutil.copymode(source, partial)
    except OSError:
        partial.unlink(missing_ok=True)
        raise
    confirm()
    try:
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _copy(source: str, target: str, confirm: Callable[[], object] = lambda: None) -> None:
    """A folder is merged into its target, so nothing that was there is lost but files of the same name."""
    if not os.path.isdir(source):
        _copy_file(source, target, confirm)
        return
    os.makedirs(target, exist_ok=True)
    for name in os.listdir(source):
        _copy(f"{source}/{name}", f"{target}/{name}", confirm)


def stage_in(path: str, cache: str) -> str:
    """A path from which a compute node can copy this input, as it can from anywhere on the cache's file system."""
    try:
        status = os.stat(path)
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            raise StagingError(f"its input {path} is neither a file nor a folder")
        if Path(cache).is_relative_to(os.path.realpath(path)):
            raise StagingError(f"its input {path} holds the workspace, which cannot be copied into itself")
        if status.st_dev == os.stat(os.path.dirname(cache)).st_dev:
            return os.path.realpath(path)
        members = [Path(path), *sorted(Path(path).rglob("*"))]
        version = [(member, found.st_size, found.st_mtime_ns) for member in members if (found := member.stat())]
        target = f"{cache}/{hashlib.sha256(ascii(version).encode()).hexdigest()[:32]}"
        with _LOCKS[hash(target) % len(_LOCKS)]:
            if not os.path.exists(target):
                _copy(path, f"{target}.part")
                os.rename(f"{target}.part", target)
        return target
    except OSError as error:
        raise StagingError(f"cannot read its input {path}: {error.strerror or error}") from None


@tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: isinstance(error, OSError) and error.errno in _PASSING),
    wait=tenacity.wait_exponential(multiplier=0.1, max=5),
    stop=tenacity.stop_after_delay(30),
    reraise=True,
)
def _deliver(sandbox: str, name: str, url: str, confirm: Callable[[], object]) -> None:
    if not (matches := glob.glob(name, root_dir=sandbox)):
        raise FileNotFoundError(errno.ENOENT, "it is not in the sandbox", sandbox)
    # Below the folder, a match keeps its path from the first part of the name that varies.
    fixed = len(list(itertools.takewhile(lambda part: not is_glob(part), name.split("/")[:-1])))
    for match in matches:
        _copy(f"{sandbox}/{match}", url + "/".join(match.split("/")[fixed:]) * url.endswith("/"), confirm)


def stage_out(sandbox: str, outputs: list[Output], confirm: Callable[[], object]) -> None:
    """Copy outputs to their places. `confirm` is called before each file appears, and may raise to prevent that."""
    for output in outputs:
        try:
            if output.url:
                _deliver(sandbox, output.name, output.url, confirm)
        except OSError as error:
            cause = (
                f"{error.strerror or error}{' (to copy into it, end the url with /)' * (error.errno == errno.EISDIR)}"
            )
            # An error in mid-copy names both files, and is as likely to be the destination's.
            lost = str(error.filename).startswith(sandbox) and error.filename2 is None
            kind = LostOutputError if lost else StagingError
            raise kind(f"cannot deliver its output {output.name!r} to {output.url}: {cause}") from None
