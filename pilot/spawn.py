"""Start one process, in the guardian. With a single thread it can lend the child its own directory and CPUs."""

import os
import signal
from collections.abc import Sequence

Env = dict[bytes, bytes]

# Ignored signals stay ignored across exec, be it Python or `nohup` that ignored them.
_DEFAULTS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_OWN_PATH = os.environb.get(b"PATH", b"") + b":/usr/bin:/bin"


def make_folder(path: str) -> None:
    try:
        os.mkdir(path)
    except FileNotFoundError:
        os.makedirs(path)


def spawn(argv: Sequence[str], env: Env, cwd: str, logs: str, cpus: set[int], home: set[int], *, ours: bool) -> int:
    """Run `argv` in a new session, with its output in the folder `logs`, on `cpus` out of the worker's `home`.

    The program is looked for on the PATH in `env`, or on the pilot's if it is one of `ours`.
    """
    os.chdir(cwd)
    if "/" not in argv[0]:
        os.putenv(b"PATH", _OWN_PATH if ours else env.get(b"PATH", _OWN_PATH))
    streams = [
        (os.POSIX_SPAWN_OPEN, 1, f"{logs}/stdout", _APPEND, 0o666),
        (os.POSIX_SPAWN_OPEN, 2, f"{logs}/stderr", _APPEND, 0o666),
    ]
    if cpus:
        os.sched_setaffinity(0, cpus)
    try:
        return os.posix_spawnp(argv[0], list(argv), env, file_actions=streams, setsid=True, setsigdef=_DEFAULTS)
    finally:
        if others := home - cpus:  # step off its CPUs, or we would wait behind it while another stands idle
            os.sched_setaffinity(0, others)
