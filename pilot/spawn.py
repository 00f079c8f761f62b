"""Start one process, in the guardian. With a single thread it can lend the child its own directory and CPUs."""

import contextlib
import errno
import os
import signal
import stat
from collections.abc import Callable

from msgspec import Struct

from gapfit.pilot.libc import Action, Env, spawn_session

_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND
OWN_PATH = os.environb.get(b"PATH", b"") + b":/usr/bin:/bin"


class Step(Struct, gc=False):
    argv: list[str]
    cwd: str
    env: Env
    ours: bool  # the program is gapfit's choice, and is looked for on the pilot's PATH and not on that in `env`

    @property
    def path(self) -> bytes:
        return OWN_PATH if self.ours else self.env.get(b"PATH", OWN_PATH)


def make_folder(path: str) -> None:
    try:
        os.mkdir(path)
    except FileNotFoundError, FileExistsError:  # another worker of its group may be first
        os.makedirs(path, exist_ok=True)


def log_files(folder: str, suffix: str = "") -> list[Action]:
    return [
        (os.POSIX_SPAWN_OPEN, 1, f"{folder}/stdout{suffix}", _APPEND, 0o666),
        (os.POSIX_SPAWN_OPEN, 2, f"{folder}/stderr{suffix}", _APPEND, 0o666),
    ]


def check(step: Step) -> None:
    """Raise what `spawn` would, as far as that can be known without starting it."""
    os.chdir(step.cwd)
    program = step.argv[0]
    places = [program] if "/" in program else [os.path.join(one, program) for one in os.fsdecode(step.path).split(":")]
    if not any(os.path.isfile(place) and os.access(place, os.X_OK) for place in places):
        code = errno.EACCES if program and any(map(os.path.exists, places)) else errno.ENOENT
        raise OSError(code, os.strerror(code), program)


def check_input(path: str) -> None:
    if stat.S_ISFIFO(os.stat(path).st_mode):  # opening it would hold up the guardian until someone wrote to it
        raise OSError(errno.EINVAL, "a named pipe cannot be the standard input", path)
    if not os.access(path, os.R_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), path)


def spawn(step: Step, streams: list[Action], cpus: set[int], home: set[int]) -> int:
    """Run it in a new session, on `cpus` out of the worker's `home`."""
    argv = step.argv
    os.chdir(step.cwd)
    if cpus:
        os.sched_setaffinity(0, cpus)
    try:
        if "/" not in argv[0]:
            os.putenv(b"PATH", step.path)
        return spawn_session(argv, step.env, streams)
    except ValueError as error:  # such as a NUL in a word, or `=` in a variable's name
        raise OSError(errno.EINVAL, str(error), argv[0]) from None
    finally:
        if others := home - cpus:  # step off its CPUs, or we would wait behind it while another stands idle
            os.sched_setaffinity(0, others)


def fork(call: Callable[[], object], cpus: set[int]) -> int:
    """Run our own code in a new session, with none of the guardian's descriptors. It exits 1 if that returns true."""
    ready, tell = os.pipe()
    try:
        if not (pid := os.fork()):
            try:
                signal.set_wakeup_fd(-1)
                for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                    signal.signal(number, signal.SIG_DFL)
                os.setsid()
                for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2}:
                    with contextlib.suppress(OSError):
                        os.close(descriptor)
                if cpus:
                    os.sched_setaffinity(0, cpus)
                os._exit(bool(call()))
            finally:
                os._exit(1)
    finally:
        os.close(tell)
        os.read(ready, 1)  # until it has its session, a signal could not reach it
        os.close(ready)
    return pid
