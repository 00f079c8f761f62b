"""What the guardian needs of the C library. `os.posix_spawn` cannot make a session in Pythons such as conda's."""

import ctypes
import functools
import os
import signal
from typing import Any

Env = dict[bytes, bytes]
Action = tuple[Any, ...]  # a file action, as `os.posix_spawn` takes it: an open or a dup2

_LIBC = ctypes.CDLL(None, use_errno=True)
_PR_SET_CHILD_SUBREAPER = 36
_SETSIGDEF, _SETSID = 0x04, 0x80
_Opaque = ctypes.c_uint64 * 128  # the largest of these structures has 336 bytes
# Ignored signals stay ignored across exec, be it Python or `nohup` that ignored them.
_DEFAULTS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)


def adopt_orphans() -> None:
    if _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def _check(code: int, program: str | None = None) -> None:
    if code:
        raise OSError(code, os.strerror(code), program)


@functools.cache
def _attributes() -> ctypes.Array[ctypes.c_uint64]:
    attributes, signals = _Opaque(), _Opaque()
    for number in _DEFAULTS:
        _LIBC.sigaddset(signals, number)
    _check(_LIBC.posix_spawnattr_init(attributes))
    _check(_LIBC.posix_spawnattr_setsigdefault(attributes, signals))
    _check(_LIBC.posix_spawnattr_setflags(attributes, _SETSIGDEF | _SETSID))
    return attributes


def _strings(words: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    if b"\0" in b"".join(words):  # C would cut the word short there
        raise ValueError("embedded null byte")
    return (ctypes.c_char_p * (len(words) + 1))(*words)


def spawn_session(argv: list[str], env: Env, streams: list[Action]) -> int:
    """Like `os.posix_spawnp`, in a new session and with the usual signals' default actions."""
    if b"" in env or b"=" in b"".join(env):
        raise ValueError("illegal environment variable name")
    words, variables = _strings([*map(os.fsencode, argv)]), _strings([*map(b"=".join, env.items())])
    actions, pid = _Opaque(), ctypes.c_int()
    _check(_LIBC.posix_spawn_file_actions_init(actions))
    try:
        for kind, first, second, *rest in streams:
            if kind == os.POSIX_SPAWN_OPEN:
                path = _strings([os.fsencode(second)])[0]
                _check(_LIBC.posix_spawn_file_actions_addopen(actions, first, path, *rest))
            else:
                _check(_LIBC.posix_spawn_file_actions_adddup2(actions, first, second))
        _check(_LIBC.posix_spawnp(ctypes.byref(pid), words[0], actions, _attributes(), words, variables), argv[0])
    finally:
        _LIBC.posix_spawn_file_actions_destroy(actions)
    return pid.value
