"""Text and JSON for people and programs."""

import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from gapfit.payload.states import State
from gapfit.payload.units import format_duration, plural
from gapfit.workspace.records import Gap, PilotState
from gapfit.workspace.requests import Listed

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Users' text, on one line and unable to drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def emit(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")
    sys.stdout.buffer.flush()


def counted(counts: Mapping[State, int] | Mapping[PilotState, int]) -> str:
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count) or "none"


def exit_code(counts: Mapping[State, int]) -> int:
    return int(counts[State.FINISHED] != sum(counts.values()))


def command_text(command: str | list[str]) -> str:
    return plain(command if isinstance(command, str) else shlex.join(command))


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def label(payload: Listed) -> str:
    return plain(payload.name) if payload.name else shorten(command_text(payload.command), 60)


def gap_text(gap: Gap) -> str:
    length = "with no limit" if gap.seconds is None else f"for {format_duration(gap.seconds)}"
    return f"{plural(gap.nodes, 'node')} {length}"


def table(rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns that `grep` and `awk` can read: no borders, and no wrapping."""
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)
