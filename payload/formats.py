"""The three kinds of payload file, each read into the same unchecked entries."""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from gapfit.payload.errors import suggest
from gapfit.payload.text import Toml, at, read_lines

Fields = dict[str, Any]


class Entry(NamedTuple):
    line: int
    fields: Fields
    line_of: Callable[[str], int] | None = None  # where a payload spans lines


def merge(defaults: Fields, fields: Fields) -> Fields:
    """A field replaces its default, but variables add up, and parts say how many ranks there are."""
    merged = defaults | fields
    if fields.get("parts") and "ranks" not in fields:
        merged.pop("ranks", None)
    if isinstance(defaults.get("env"), dict) and isinstance(fields.get("env"), dict):
        merged["env"] = defaults["env"] | fields["env"]
    return merged


def _content_lines(path: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(read_lines(path), 1):
        if line.lstrip()[:1] not in ("", "#"):
            yield number, line


def _commands(path: str, flags: Fields) -> Iterator[Entry]:
    for number, line in _content_lines(path):
        command = line.removesuffix("\n")
        if (len(command) - len(command.rstrip("\\"))) % 2:
            raise at(path, number, "the line ends in a backslash, but each line is a payload of its own: join them")
        command = command.lstrip() if command.rstrip().endswith("\\") else command.strip()
        yield Entry(number, flags | {"command": command})


def _json_lines(path: str, flags: Fields) -> Iterator[Entry]:
    decode = msgspec.json.Decoder(dict[str, Any], float_hook=str).decode
    for number, line in _content_lines(path):
        try:
            fields = decode(line)
        except msgspec.DecodeError as error:
            raise at(path, number, f'{error}: write one object a line, like {{"command": "echo hello"}}') from None
        yield Entry(number, merge(flags, fields) if flags else fields)


def _toml(path: str, flags: Fields) -> Iterator[Entry]:
    document = Toml(path)
    for key in document.data:
        if key not in ("defaults", "payload"):
            cure = suggest(key, ["defaults", "payload"])
            raise at(path, document.line_of(key), f"unknown table `{key}` (fields go under [[payload]]): {cure}")
    defaults, payloads = document.data.get("defaults", {}), document.data.get("payload", [])
    if not isinstance(defaults, dict):
        raise at(path, document.line_of("defaults"), "write [defaults], once, with single brackets")
    if not (isinstance(payloads, list) and all(isinstance(fields, dict) for fields in payloads)):
        raise at(path, document.line_of("payload"), "write [[payload]], with double brackets, above each payload")
    headers = document.tables("payload")
    for index, fields in enumerate(payloads):
        line = headers[index] if index < len(headers) else document.line_of("payload")

        def line_of(field: str, line: int = line, fields: Fields = fields) -> int:
            if field in fields:
                return document.line_of(field, line)
            return document.line_of(field, document.line_of("defaults")) if field in defaults else line

        yield Entry(line, merge(merge(defaults, flags), fields), line_of)


def read_entries(path: str, flags: Fields) -> Iterator[Entry]:
    """`flags` are defaults from the command line, which win over the file's own."""
    readers = {".toml": _toml, ".jsonl": _json_lines}
    return readers.get(os.path.splitext(path)[1].lower(), _commands)(path, flags)
