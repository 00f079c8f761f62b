"""Check the fields that a user wrote, and turn them into a Payload."""

import os
import re
import signal
from collections.abc import Callable, Mapping
from typing import Any

from gapfit.payload import files, groups
from gapfit.payload.errors import FieldError, InputError, suggest
from gapfit.payload.model import ALL_RANKS, Checkpoint, Part, Payload, Streams
from gapfit.payload.units import parse_duration, parse_size

Check = Callable[[Any], Any]


def check_fields(fields: Mapping[str, Any], checks: Mapping[str, Check], noun: str = "field") -> dict[str, Any]:
    """Each value as its check returns it. JSON's null stands for a field that was left out."""
    checked = {}
    for name, value in fields.items():
        if name not in checks:
            raise FieldError(name, f"unknown {noun} `{name}`: {suggest(name, checks)}")
        if value is not None:
            try:
                checked[name] = checks[name](value)
            except InputError as error:
                raise FieldError(name, f"`{name}`: {error}") from None
    return checked


def text(value: Any) -> str:
    if isinstance(value, str):
        if "\0" in value:
            raise InputError("holds a NUL character, which no program can be given")
        return value
    if isinstance(value, int):
        return str(value).lower()  # so that a boolean reads as it was written
    raise InputError(f"expected text in quotes, not {value!r}")


def filled(value: Any) -> str:
    if not (checked := text(value)).strip():
        raise InputError("is empty: give it a value, or leave it out")
    return checked


def choice(*options: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if (word := text(value).strip().lower()) not in options:
            raise InputError(f"{value!r} is not supported: {suggest(word, options)}")
        return word

    return check


def switch(value: Any) -> bool:
    return choice("true", "false")(value) == "true"


def words(value: Any) -> list[str]:
    if not isinstance(value, list):
        raise InputError(f'expected a list of words, like ["one", "two"], not {value!r}')
    return [text(word) for word in value]


def shell_lines(value: Any) -> str:
    return "\n".join(words(value)) if isinstance(value, list) else text(value)


def whole(least: int, most: int = 10**9) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        number = re.fullmatch(r"\s*([-+]?[0-9]{1,18})(\.0+)?\s*", str(value))  # data frames write 2 as 2.0
        if not (number and least <= int(number[1]) <= most):
            raise InputError(f"expected a whole number from {least} to {most}, not {value!r}")
        return int(number[1])

    return check


def duration(value: Any) -> float:
    if (seconds := parse_duration(value)) <= 0:
        raise InputError("must be longer than zero; leave it out for the default")
    return seconds


def size(value: Any) -> int:
    if (amount := parse_size(value)) < 10**6:
        raise InputError(f"no program runs in {value!r}: give at least 1MB, or leave it out")
    return amount


def table(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"expected a table of names and values, not {value!r}")
    return value


def signal_number(value: Any) -> int:
    word = text(value).strip()
    names = {name.removeprefix("SIG"): int(number) for name, number in signal.Signals.__members__.items()}
    if re.fullmatch("[0-9]{1,3}", word) and int(word) in signal.valid_signals():
        return int(word)
    if (name := word.upper().removeprefix("SIG")) not in names:
        raise InputError(f"there is no signal {word!r}: {suggest(name, map(str.lower, names))}")
    return names[name]


def catchable(value: Any) -> int:
    if (number := signal_number(value)) in (signal.SIGKILL, signal.SIGSTOP):
        raise InputError(f'no program can save on {signal.Signals(number).name}: choose another, like "USR1"')
    return number


def _factor(value: Any) -> float:
    if not re.fullmatch(r"[1-9][0-9]{0,2}(\.[0-9]+)?", word := str(value).strip()):
        raise InputError(f"expected a factor of 1 or more, like 1.5, not {value!r}")
    return float(word)


def _checkpoint(value: Any) -> Checkpoint | None:
    if isinstance(value, str) and value.lower() in ("true", "false"):  # a table's cell
        value = value.lower() == "true"
    if isinstance(value, bool):
        return Checkpoint() if value else None
    if not isinstance(value, dict):
        raise InputError(f'expected true, false or a table like {{ signal = "USR1", grace = "30s" }}, not {value!r}')
    return Checkpoint(**check_fields(value, {"signal": catchable, "grace": duration}))


def _program(value: Any) -> list[str]:
    if (checked := words(value)) and not checked[0].strip():
        raise InputError("its first word is empty, and must name a program")
    return checked


def _command(value: Any) -> str | list[str]:
    return _program(value) if isinstance(value, list) and value else filled("" if value == [] else value)


def _env(value: Any) -> dict[str, str]:
    for name in table(value):
        if not text(name) or "=" in name:
            raise InputError(f"{name!r} cannot be the name of a variable")
    return {name: text(setting) for name, setting in value.items()}


def _hosts(value: Any) -> list[str]:
    names = " ".join(_each(filled)(value)).replace(",", " ").split()
    if odd := next((name for name in names if not re.fullmatch(r"[\w.-]+", name)), None):
        raise InputError(f'{odd!r} is not the name of a host: list each, like ["n1", "n2"]')
    return names


def _streams(value: Any) -> Streams:
    if (word := text(value).strip().lower()) not in list(Streams):
        raise InputError(f"{value!r} is not known: {suggest(word, Streams)}")
    return Streams(word)


def _stdin_rank(value: Any) -> int:
    if str(value).strip().lower() == "all":
        return ALL_RANKS
    try:
        return whole(0)(value)
    except InputError:
        raise InputError(f'expected a rank or "all", not {value!r}') from None


def _tables(value: Any, checks: Mapping[str, Check], noun: str) -> list[dict[str, Any]]:
    checked = []
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        if not isinstance(item, dict):
            raise InputError(f'each must be a table, like {{ command = "./solver" }}, not {item!r}')
        try:
            checked.append(check_fields(item, checks))
        except InputError as error:
            raise InputError(f"in {noun} {number}, {error}") from None
    return checked


def _sandbox_name(value: Any) -> str:
    return files.sandbox_name(filled(value))


def _each[T](check: Callable[[Any], T]) -> Callable[[Any], list[T]]:
    return lambda value: [check(item) for item in (value if isinstance(value, list) else [value])]


class Checker:
    """Builds the payloads of one file, whose relative paths start from `folder`."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.checks: dict[str, Check] = {
            "name": filled,
            "command": _command,
            "env": _env,
            "setup": lambda value: shell_lines(value) or None,
            "wrapper": _program,
            "cwd": lambda value: os.path.normpath(self._path(value)),
            "cores": whole(1),
            "gpus": whole(0),
            "memory": size,
            "ranks": whole(1, groups.MOST_RANKS),
            "nodes": whole(1, groups.MOST_RANKS),
            "parts": self._parts,
            "coprocesses": self._coprocesses,
            "streams": _streams,
            "stdin": lambda value: os.path.expanduser(filled(value)),
            "stdin_rank": _stdin_rank,
            "launcher": _program,
            "time": duration,
            "timeout": duration,
            "retries": whole(0),
            "leeway": _factor,
            "priority": whole(-(10**9)),
            "checkpoint": _checkpoint,
            "inputs": self._inputs,
            "outputs": _each(self._output),
        }

    def payload(self, fields: Mapping[str, Any]) -> Payload:
        checked = check_fields(fields, self.checks)
        if not groups.FIELDS.isdisjoint(checked):
            groups.settle(checked)
        if "command" not in checked:
            raise FieldError("command", "this payload has no `command`: add one")
        return Payload(**checked)

    def _some(self, *names: str) -> dict[str, Check]:
        return {name: self.checks[name] for name in names}

    def _parts(self, value: Any) -> list[Part]:
        checks = self._some("command", "env", "cwd", "ranks") | {"range": groups.rank_range, "hosts": _hosts}
        return groups.in_rank_order(_tables(value, checks, "part"))

    def _coprocesses(self, value: Any) -> list[Part]:
        tables = _tables(value, self._some("command", "env", "cwd"), "coprocess")
        if not all("command" in fields for fields in tables):
            raise InputError("each needs a `command`")
        return [Part(**fields) for fields in tables]

    def _location(self, value: Any) -> str:
        return files.location(filled(value), self._folder)

    def _path(self, value: Any) -> str:
        if scheme := files.scheme_of(path := self._location(value)):
            raise InputError(f"{scheme}:// addresses are not supported: give a local path")
        return path

    def _input(self, value: Any) -> files.Input:
        checks = {"url": self._location, "name": _sandbox_name, "checksum": lambda it: files.checksum(filled(it))}
        return files.make_input(check_fields(value if isinstance(value, dict) else {"url": value}, checks))

    def _inputs(self, value: Any) -> list[files.Input]:
        return files.refuse_repeats(_each(self._input)(value))

    def _output(self, value: Any) -> files.Output:
        checks: dict[str, Check] = {"name": _sandbox_name, "url": self._location, "optional": switch}
        return files.make_output(check_fields(value if isinstance(value, dict) else {"name": value}, checks))
