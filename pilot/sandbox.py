"""Make an attempt's sandbox, or take up that of an earlier attempt."""

import contextlib
import os
import time
from pathlib import Path

from gapfit.payload.files import LOGS
from gapfit.pilot.spawn import make_folder

# A guardian that has lost its worker gives checkpoint payloads this long to save. Its pilot may count as ended by
# then, so it leaves a mark, and the next attempt waits that time out.
LAST_CHANCE = 10.0
_MARK = ".gapfit-saving"
SIGNATURE = "gapfit: "


def prepare(own: str, earlier: str | None) -> bool:
    """Returns False if the earlier one is gone. Either way there is then something at `own`, to show the start."""
    if earlier is None:
        make_folder(own)
        return True
    os.makedirs(os.path.dirname(own), exist_ok=True)
    os.symlink(earlier, own)
    try:
        os.stat(earlier)
    except FileNotFoundError:
        return False
    return True


def mark_saving(sandbox: str, saving: bool) -> None:
    with contextlib.suppress(OSError):
        Path(sandbox, _MARK).touch() if saving else os.unlink(f"{sandbox}/{_MARK}")


def busy_for(sandbox: str) -> float:
    """For how long an earlier attempt may still be saving there."""
    try:
        return min(max(os.path.getmtime(f"{sandbox}/{_MARK}") + LAST_CHANCE + 1 - time.time(), 0), LAST_CHANCE + 1)
    except OSError:
        return 0.0


def complaint(missing: list[str]) -> str | None:
    return f"it did not make its output {missing[0]!r} in its sandbox" if missing else None


def last_words(sandbox: str) -> str:
    """What a process of ours, which has failed, left in its `stderr`."""
    with contextlib.suppress(OSError):
        return "".join(Path(sandbox, LOGS[1]).read_text(errors="replace").split(SIGNATURE)[1:][-1:]).strip()
    return ""


def append(sandbox: str, stream: int, data: bytes) -> None:
    """To its `stdout` or `stderr`. What cannot be written is lost, as it would be if the payload wrote it."""
    with contextlib.suppress(OSError), open(f"{sandbox}/{LOGS[stream - 1]}", "ab") as file:
        file.write(data)
