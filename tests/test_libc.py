"""Spawning through the C library, which would take bad words without complaint."""

import os
import signal

import pytest

from gapfit.pilot.libc import spawn_session


def test_a_child_has_its_own_session_its_words_and_default_signals(tmp_path):
    script = 'echo "$1" "$A"; grep -E "^(NSsid|SigIgn)" /proc/$$/status >&2'
    streams = [(os.POSIX_SPAWN_OPEN, 1, f"{tmp_path}/é", os.O_WRONLY | os.O_CREAT, 0o600), (os.POSIX_SPAWN_DUP2, 1, 2)]
    pid = spawn_session(["sh", "-c", script, "sh", "a \udcff"], {b"A": b"b=c"}, streams)
    assert os.waitpid(pid, 0) == (pid, 0)
    said, session, ignored = (tmp_path / "é").read_bytes().splitlines()
    assert (said, int(session.split()[-1])) == (b"a \xff b=c", pid)
    assert signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN
    assert not int(ignored.split()[-1], 16) & 1 << signal.SIGPIPE - 1


@pytest.mark.parametrize(
    ("word", "env", "path", "cause"),
    [
        ("a\0b", {}, os.devnull, "null"),
        ("a", {b"A": b"a\0b"}, os.devnull, "null"),
        ("a", {}, f"{os.devnull}\0b", "null"),
        ("a", {b"A=B": b"c"}, os.devnull, "name"),
        ("a", {b"": b"c"}, os.devnull, "name"),
    ],
)
def test_a_word_is_never_cut_short(word, env, path, cause):
    with pytest.raises(ValueError, match=cause):
        spawn_session(["true", word], env, [(os.POSIX_SPAWN_OPEN, 0, path, os.O_RDONLY, 0)])


def test_a_missing_program_is_named():
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        spawn_session(["no-such-program"], {}, [])
