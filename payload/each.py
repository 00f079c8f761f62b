"""One payload made into many: a copy for each row of a table, or for each combination of values."""

import csv
import difflib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gapfit.payload import shell
from gapfit.payload.errors import FieldError, InputError
from gapfit.payload.fields import shell_lines, table, words
from gapfit.payload.text import at, read_lines
from gapfit.payload.units import plural

MAX_COPIES = 100_000_000
Row = dict[str, str]
_PLAIN = re.compile(shell.PLACEHOLDER)


def _fold(column: str) -> str:
    """Spreadsheets and people vary a header's case and spacing."""
    return re.sub(r"[\s_]+", "_", column.strip().casefold())


def placeholders(value: Any) -> set[str]:
    """Every `{word}` in a payload's fields."""
    if isinstance(value, str):
        return set(_PLAIN.findall(value))
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return {column for item in items for column in placeholders(item)}


class Table:
    """A CSV file. Its header is the row that names the most placeholders, which also settles the delimiter."""

    def __init__(self, path: str, wanted: set[str]) -> None:
        self.path = path
        self._lines = list(read_lines(path))
        csv.field_size_limit(2**30)
        folded = set(map(_fold, wanted))
        best = 0
        for number, line in enumerate(self._lines[:100], 1):
            for delimiter in ",;\t":
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                # A title may name one column by chance, but a later row that names more is the header.
                if (named := len(folded.intersection(map(_fold, cells)))) > best:
                    best, self._start, self._delimiter, self._header = named, number, delimiter, cells
        if not best:
            uses = ", ".join(f"{{{word}}}" for word in sorted(wanted)) or "no {column}"
            raise at(path, 1, f"no column of this table is used: the payloads have {uses}. Name columns in a header")
        self.columns = {word: index for word in wanted if (index := self._find(word)) is not None}
        # Spaces around a cell are its own, unless the header shows that they are there for the eye.
        self._padded = f"{self._delimiter} " in self._lines[self._start - 1]
        unused = [_fold(cell) for index, cell in enumerate(self._header) if index not in self.columns.values()]
        for word in wanted - self.columns.keys():
            if close := difflib.get_close_matches(word.casefold(), unused, n=1, cutoff=0.82):
                raise at(path, self._start, f"the payloads use {{{word}}}, but the column is `{close[0]}`: rename one")

    def _find(self, word: str) -> int | None:
        found = [index for index, cell in enumerate(self._header) if cell.strip() == word]
        if not found and word == word.strip():  # `{ x }` belongs to awk or the shell
            found = [index for index, cell in enumerate(self._header) if _fold(cell) == _fold(word)]
        if len(found) > 1:
            raise at(self.path, self._start, f"two columns could be {{{word}}}: rename one")
        return found[0] if found else None

    def rows(self) -> Iterator[tuple[int, Row]]:
        lines = self._lines[self._start :]
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=self._padded, strict=True)
        width, needed = len(self._header), max(self.columns.values(), default=0) + 1
        try:
            for cells in reader:
                line = self._start + reader.line_num
                if not "".join(cells).strip():
                    continue
                if len(cells) < needed or "".join(cells[width:]).strip():
                    cure = f"put a cell that holds {self._delimiter!r} in double quotes"
                    raise at(
                        self.path,
                        line,
                        f"{plural(len(cells), 'cell')} under a header of {width}: fill the row, or {cure}",
                    )
                cells = [cell.strip() for cell in cells] if self._padded else cells
                yield line, {word: cells[index] for word, index in self.columns.items()}
        except csv.Error as error:
            raise at(self.path, self._start + reader.line_num, f"not valid CSV: {error}. Check the quotes") from None


def combinations(each: Any) -> tuple[list[str], Callable[[], Iterator[Row]]]:
    """The columns of an `each` field, and a maker of its rows."""
    try:
        values = {column: words(cells) for column, cells in table(each).items()}
        if not 0 < math.prod(map(len, values.values())) <= MAX_COPIES:
            raise InputError(f"must give from 1 to {MAX_COPIES:,} combinations")
    except InputError as error:
        raise FieldError("each", f"`each`: {error}") from None
    return list(values), lambda: (dict(zip(values, row, strict=True)) for row in itertools.product(*values.values()))


def _shell_filler(code: str, columns: set[str]) -> Callable[[Row], str]:
    pieces, position = [], 0
    for start, end, column, form in shell.slots(code, columns):
        pieces.append((code[position:start], column, form))
        position = end
    tail = code[position:]
    return lambda row: "".join(text + form % shell.quote_inside(row[column]) for text, column, form in pieces) + tail


def _plain_filler(value: Any, columns: set[str]) -> Callable[[Row], Any]:
    if columns.isdisjoint(placeholders(value)):
        return lambda row: value
    if isinstance(value, str):
        return lambda row: _PLAIN.sub(lambda found: row.get(found[1], found[0]), value)
    if isinstance(value, list):
        items = [_plain_filler(item, columns) for item in value]
        return lambda row: [item(row) for item in items]
    entries = {name: _plain_filler(item, columns) for name, item in value.items()}
    return lambda row: {name: item(row) for name, item in entries.items()}


def _tables_filler(tables: list[Any], columns: set[str]) -> Callable[[Row], Any]:
    items = [filler(item, columns) if isinstance(item, dict) else _plain_filler(item, columns) for item in tables]
    return lambda row: [item(row) for item in items]


def filler(fields: Mapping[str, Any], columns: set[str]) -> Callable[[Row], dict[str, Any]]:
    """A function from a row to the fields with its cells put in."""
    fillers: dict[str, Callable[[Row], Any]] = {}
    for name, value in fields.items():
        try:
            if value and (name == "setup" or (name == "command" and isinstance(value, str))):
                fillers[name] = _shell_filler(shell_lines(value), columns)
            elif value and name in ("parts", "coprocesses"):  # which have commands of their own
                fillers[name] = _tables_filler(value if isinstance(value, list) else [value], columns)
            else:
                fillers[name] = _plain_filler(value, columns)
        except InputError as error:
            raise FieldError(name, f"`{name}`: {error}") from None
    return lambda row: {name: fill(row) for name, fill in fillers.items()}
