"""From a user's file to checked payloads, or to an error with the file, the line and the cure."""

import os
from collections.abc import Iterator

from gapfit.payload.errors import FieldError, InputError
from gapfit.payload.fields import Checker, check_fields
from gapfit.payload.files import masked, target_of
from gapfit.payload.formats import Entry, Fields, read_entries
from gapfit.payload.model import Payload
from gapfit.payload.text import STDIN, at
lazy from gapfit.payload import each


class _Reader:
    def __init__(self, path: str) -> None:
        self._path = path
        self._checker = Checker(os.getcwd() if path == STDIN else os.path.dirname(os.path.abspath(path)))
        self._names: dict[str, int] = {}
        self._targets: dict[str, int] = {}
        self._row = ""  # which row of the table is being put in, for messages

    def payloads(self, entry: Entry, table: each.Table | None) -> Iterator[Payload]:
        try:
            copies = self._copies(entry.fields, table) if table or "each" in entry.fields else [entry.fields]
            for fields in copies:
                payload = self._checker.payload(fields)
                self._claim(payload, entry.line)
                yield payload
        except FieldError as error:
            line = entry.line_of(error.field) if entry.line_of else entry.line
            raise at(self._path, line, f"{error}{self._row}") from None

    def _copies(self, fields: Fields, table: each.Table | None) -> Iterator[Fields]:
        self._row = ""
        own, combinations = each.combinations(fields.get("each", {}))
        template = {name: value for name, value in fields.items() if name != "each"}
        fill = each.filler(template, {*own, *(table.columns if table else ())})
        for line, row in table.rows() if table else [(0, {})]:
            self._row = f" (with the row at {table.path}:{line})" if table else ""
            for combination in combinations():
                yield fill(row | combination)

    def _claim(self, payload: Payload, line: int) -> None:
        if payload.name is not None:
            if payload.name in self._names:
                cure = "put a {column} in it" if self._names[payload.name] == line else "rename one"
                first = self._names[payload.name]
                raise FieldError("name", f"the name {payload.name!r} is already used at line {first}: {cure}")
            self._names[payload.name] = line
        for output in payload.outputs:
            if target := target_of(output):
                if target in self._targets:
                    first, target = self._targets[target], masked(target)
                    raise FieldError("outputs", f"the payload at line {first} also writes {target}: give each its own")
                self._targets[target] = line


def read_payloads(path: str, flags: Fields | None = None, table_path: str | None = None) -> Iterator[Payload]:
    """`flags` are default fields from the command line; `table_path` is the table of `--each`."""
    flags = flags or {}
    check_fields(flags, Checker(os.getcwd()).checks)
    entries, table = read_entries(path, flags), None
    if table_path is not None:
        listed = list(entries)
        entries, table = iter(listed), each.Table(table_path, each.placeholders([entry.fields for entry in listed]))
    reader, empty = _Reader(path), True
    for entry in entries:
        for payload in reader.payloads(entry, table):
            empty = False
            yield payload
    if empty and table:
        raise InputError(f"{table.path}:1: the table has no rows under its header")
    if empty:
        raise at(path, 1, "there are no payloads in this file")
