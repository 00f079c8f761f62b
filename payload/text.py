"""Users' files as text and as TOML, with errors that give the line."""

import re
import sys
from collections.abc import Iterator
from typing import Any
lazy import tomllib

from gapfit.payload.errors import InputError

STDIN = "-"


def at(path: str, line: int, message: object) -> InputError:
    return InputError(f"{'<stdin>' if path == STDIN else path}:{line}: {message}")


def read_lines(path: str) -> Iterator[str]:
    """Lines that end in a plain newline, whatever the file's own line ends."""
    try:
        source = sys.stdin.fileno() if path == STDIN else path
        with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=path != STDIN) as file:
            for number, line in enumerate(file, 1):
                if "\0" in line or not (line.isascii() or re.search("[\udc80-\udcff]", line) is None):
                    raise at(path, number, "this is not UTF-8 text: save the file as UTF-8")
                yield line
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


class Toml:
    """A TOML file that can say on which line a key stands, which tomllib cannot."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._lines = list(read_lines(path))
        try:
            # A number that goes into a command or a variable keeps its spelling: 1.10 is not 1.1.
            self.data: dict[str, Any] = tomllib.loads("".join(self._lines), parse_float=str)
        except tomllib.TOMLDecodeError as error:
            place = re.search(r" \(at line (\d+), column \d+\)", str(error))
            cause = str(error).replace(place[0], "") if place else error
            line = int(place[1]) if place else len(self._lines)
            cure = "text needs quotes, and a backslash is safest in 'single quotes'"
            if re.search("[\xa0\u2018-\u201e]", "".join(self._lines[line - 1 : line])):
                cure = "the line has a no-break space or curly quotes, as pasted text does: type them again"
            raise at(path, line, f"not valid TOML: {cause} ({cure})") from None

    def tables(self, name: str) -> list[int]:
        """The line of each `[name]` or `[[name]]` header."""
        header = re.compile(rf"\s*\[\[?\s*{re.escape(name)}\s*\]")
        return [number for number, line in enumerate(self._lines, 1) if header.match(line)]

    def line_of(self, key: str, start: int = 1) -> int:
        """The first line from `start` on that sets `key`, else `start`."""
        sets = re.compile(rf"""(^|[{{,.\[])\s*["']?{re.escape(key)}["']?\s*[=.\]]""")
        return next((n for n, line in enumerate(self._lines[start - 1 :], start) if sets.search(line)), start)
