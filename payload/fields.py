"""Check the fields that a user wrote, and turn them into a Payload."""

import os
import re
import signal
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from gapfit.payload.errors import FieldError, InputError, suggest
from gapfit.payload.model import LOGS, Checkpoint, Input, Output, Payload, is_glob
from gapfit.payload.units import parse_duration

T = TypeVar("T")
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


def _catchable(value: Any) -> int:
    if (number := signal_number(value)) in (signal.SIGKILL, signal.SIGSTOP):
        raise InputError(f'no program can save on {signal.Signals(number).name}: choose another, like "USR1"')
    return number


def _checkpoint(value: Any) -> Checkpoint | None:
    if isinstance(value, str) and value.lower() in ("true", "false"):  # a table's cell
        value = value.lower() == "true"
    if isinstance(value, bool):
        return Checkpoint() if value else None
    if not isinstance(value, dict):
        raise InputError(f'expected true, false or a table like {{ signal = "USR1", grace = "30s" }}, not {value!r}')
    return Checkpoint(**check_fields(value, {"signal": _catchable, "grace": duration}))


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


def _sandbox_name(value: Any) -> str:
    name = os.path.normpath(filled(value))
    if name == "." or name.split("/")[0] in ("", ".."):
        raise InputError(f"{value!r} is not inside the sandbox: use a relative name without `..`")
    return name


def _each(check: Callable[[Any], T]) -> Callable[[Any], list[T]]:
    return lambda value: [check(item) for item in (value if isinstance(value, list) else [value])]


def _refuse_repeats(names: Iterable[str]) -> None:
    taken = set(LOGS)
    for name in names:
        if name in taken:
            raise InputError(f"the name {name!r} is taken in the sandbox: give one input another `name`")
        taken.add(name)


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
            "time": duration,
            "timeout": duration,
            "retries": whole(0),
            "priority": whole(-(10**9)),
            "checkpoint": _checkpoint,
            "inputs": self._inputs,
            "outputs": _each(self._output),
        }

    def payload(self, fields: Mapping[str, Any]) -> Payload:
        checked = check_fields(fields, self.checks)
        if "command" not in checked:
            raise FieldError("command", "this payload has no `command`: add one")
        return Payload(**checked)

    def _path(self, value: Any) -> str:
        """An absolute path, which keeps a final slash."""
        path = filled(value).removeprefix("file://")
        if scheme := re.match(r"\w+://", path):
            raise InputError(f"{scheme[0]} addresses are not supported: give a local path")
        return os.path.abspath(os.path.join(self._folder, os.path.expanduser(path))) + "/" * path.endswith("/")

    def _input(self, value: Any) -> Input:
        fields = value if isinstance(value, dict) else {"url": value}
        fields = check_fields(fields, {"url": self._path, "name": _sandbox_name})
        if "url" not in fields:
            raise InputError("each input needs a `url`: the path to copy from")
        url = os.path.normpath(fields["url"])
        if "*" in os.path.basename(url) and not os.path.lexists(url):
            raise InputError(f"{url} is a pattern, and inputs cannot be: name each file, or their folder")
        return Input(url, fields.get("name") or _sandbox_name(os.path.basename(url)))

    def _inputs(self, value: Any) -> list[Input]:
        inputs = _each(self._input)(value)
        _refuse_repeats(item.name for item in inputs)
        return inputs

    def _output(self, value: Any) -> Output:
        fields = value if isinstance(value, dict) else {"name": value}
        fields = check_fields(fields, {"name": _sandbox_name, "url": self._path})
        if "name" not in fields:
            raise InputError("each output needs a `name`: the file, folder or glob in the sandbox")
        output = Output(**fields)
        if output.url and is_glob(output.name) and not output.url.endswith("/"):
            raise InputError(f"{output.name!r} can match many files, so its `url` must be a folder: end it with /")
        return output
