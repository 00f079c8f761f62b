"""Run one group on a pilot of its own, with this process's streams and signals."""

import contextlib
import os
import select
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator

from gapfit.launcher.groups.arguments import read_arguments
from gapfit.launcher.groups.direct import DirectPilot, Group, StartError
from gapfit.launcher.settings import load_settings
from gapfit.payload.errors import GapfitError, InputError
from gapfit.payload.states import Outcome

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSING = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT, signal.SIGTSTP)


def _catch_signals() -> int:
    wakeup, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(alarm)
    for number in (*_ENDING, *_PASSING):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # in the background, the terminal is then an empty input
    return wakeup


def _read_input() -> bytes:
    with contextlib.suppress(OSError):
        return os.read(0, 1 << 16)
    return b""


def _write(stream: int, data: bytes) -> None:
    while data:
        select.select([], [stream], [])  # whoever shares it may have made it non-blocking
        data = data[os.write(stream, data) :]


@contextlib.contextmanager
def _folder() -> Iterator[str]:
    """Kept if the pilot dies, since the message points to its log."""
    folder, keep = tempfile.mkdtemp(prefix="gapfit-exec-"), False
    try:
        yield folder
    except GapfitError as error:
        keep = folder in str(error)
        raise
    finally:
        if not keep:
            shutil.rmtree(folder)


def _attend(pilot: DirectPilot, group: Group, wakeup: int) -> int:
    """Returns the last signal that asked for its end, or 0."""
    asked = 0
    while group.result is None:
        readable = select.select([pilot.fileno(), wakeup, *[0] * group.hungry], [], [])[0]
        for number in os.read(wakeup, 64) if wakeup in readable else b"":
            if number == signal.SIGTSTP:
                pilot.signal(group, signal.SIGSTOP)
                os.kill(os.getpid(), signal.SIGSTOP)
            elif number in _ENDING and (asked or not group.started):
                pilot.kill(group)
            else:
                pilot.signal(group, number)
            asked = number if number in _ENDING else asked
        if 0 in readable:
            pilot.feed(group, _read_input())
        for kind, _, data in pilot.poll():
            _write(1 if kind == "stdout" else 2, data)
    return asked


def execute(words: list[str]) -> int:
    """Returns the group's exit status."""
    if sys.stdin is None:
        os.open(os.devnull, os.O_RDONLY)  # or a pipe of ours would take its number
    request = read_arguments(words)
    payload, settings = request.payload(), load_settings(request.config)
    with _folder() as folder, DirectPilot(settings, folder) as pilot:
        wakeup = _catch_signals()
        try:
            group = pilot.create(payload, attached=True)
        except StartError as error:
            raise InputError(str(error)) from None
        asked = _attend(pilot, group, wakeup)
    result = pilot.wait(group)
    if result.outcome == Outcome.SUCCEEDED:
        return 0
    if not asked and (payload.ranks > 1 or not group.started or result.outcome != Outcome.FAILED):
        print(f"gapfit: {result.error}", file=sys.stderr)
    return 128 + asked if asked and result.outcome == Outcome.KILLED else result.exit_code or 1
