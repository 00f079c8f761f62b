"""Progress on standard error: a live bar on a terminal, else a line now and then."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from gapfit.cli.output import counted, plain, tell
from gapfit.payload.states import UNFINISHED, State

Show = Callable[[dict[State, int]], None]
_NOTABLE = [State.STAGING_IN, State.RUNNING, State.STAGING_OUT, State.FAILED]
_LINE_INTERVAL = 5.0
_QUIET = 10.0  # with nothing running for this long, say why


def _lines() -> Show:
    last, due = "", time.monotonic() + 1

    def show(counts: dict[State, int]) -> None:
        nonlocal last, due
        if time.monotonic() >= due and (line := counted(counts)) != last:
            tell(line)
            last, due = line, time.monotonic() + _LINE_INTERVAL

    return show


@contextlib.contextmanager
def _bar() -> Iterator[Show]:
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        line = bar.add_task("")

        def show(counts: dict[State, int]) -> None:
            total, left = sum(counts.values()), sum(counts[state] for state in UNFINISHED)
            notable = {state: counts[state] for state in _NOTABLE}
            text = counted(notable) if any(notable.values()) else ""
            bar.update(line, total=total, completed=total - left, description=text, refresh=True)

        yield show


@contextlib.contextmanager
def progress(why: Callable[[], list[str]]) -> Iterator[Show]:
    """`why` is asked when nothing has run for a while, and each reason is shown once."""
    seen: set[str] = set()
    before: dict[State, int] = {}
    moved_at = time.monotonic()

    def show(counts: dict[State, int]) -> None:
        nonlocal before, moved_at
        draw(counts)
        if counts != before or counts[State.RUNNING]:
            before, moved_at = counts, time.monotonic()
        elif time.monotonic() > moved_at + _QUIET:
            moved_at = time.monotonic()
            for reason in why():
                if (kind := "".join(filter(str.isalpha, reason))[:30]) not in seen:  # whatever its figures
                    seen.add(kind)
                    tell(plain(reason))

    with _bar() if sys.stderr.isatty() else contextlib.nullcontext(_lines()) as draw:
        yield show
