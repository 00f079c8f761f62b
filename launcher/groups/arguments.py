"""mpiexec's command line, as a payload."""

import itertools
import os
from dataclasses import dataclass, field

from gapfit.payload.errors import InputError, suggest
from gapfit.payload.model import ALL_RANKS, Part, Payload, Streams

_VALUES = {"-n": 1, "-env": 2, "-genv": 2, "-wdir": 1, "-host": 1, "-stdin": 1, "-config": 1, "-dir": 1, "-label": 0}
_ALIASES = {"-np": "-n", "-hosts": "-host", "-l": "-label", "-prepend-rank": "-label"}
_USAGE = "gapfit exec [-n N] PROGRAM [ARGS] [: ...]"


@dataclass
class Request:
    parts: list[Part] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    label: bool = False
    reader: str = "0"
    config: str | None = None

    def payload(self) -> Payload:
        ranks = sum(part.ranks for part in self.parts)
        if self.reader != "all" and not (self.reader.isdecimal() and int(self.reader) < ranks):
            raise InputError(f"--stdin {self.reader}: give `all`, or a rank from 0 to {ranks - 1}")
        reader = ALL_RANKS if self.reader == "all" else int(self.reader)
        streams = Streams.LABELLED if self.label else Streams.MERGED
        return Payload([], env=self.env, ranks=ranks, parts=self.parts, streams=streams, stdin_rank=reader)


def _count(text: str, where: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= 1_000_000):
        raise InputError(f"{where}: give a count of processes, from 1 to 1000000")
    return int(text)


def _hosts(text: str) -> list[str]:
    """`a:2,b` is a, a and b."""
    entries = (entry.partition(":") for entry in text.split(",") if entry)
    return [host for host, _, count in entries for _ in range(_count(count or "1", f"-host {text}"))]


def _read_part(words: list[str], request: Request) -> Part:
    ranks, env, cwd, hosts = 0, {}, None, []
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        option, equals, attached = word.removeprefix("-" if word.startswith("--") else "").partition("=")
        option = _ALIASES.get(option, option)
        if option not in _VALUES:
            raise InputError(f"exec has no option {word}: {suggest(option, _VALUES)}")
        words[:0] = [attached] if equals else []
        if _VALUES[option] == 2 and words and "=" in words[0]:
            words[:1] = words[0].split("=", 1)
        values, words = words[: _VALUES[option]], words[_VALUES[option] :]
        match option, values:
            case "-n", [count]:
                ranks = _count(count, f"{word} {count}")
            case "-env", [name, value] if name:
                env[name] = value
            case "-genv", [name, value] if name:
                request.env[name] = value
            case "-wdir", [folder]:
                cwd = os.path.abspath(folder)
            case "-host", [names]:
                hosts = _hosts(names)
            case "-stdin", [reader]:
                request.reader = reader
            case "-config", [path]:
                request.config = path
            case "-label", []:
                request.label = True
            case "-dir", [_]:
                pass  # every command takes it, and this one has no workspace
            case _:
                raise InputError(f"{word} needs {'a name and a value' if _VALUES[option] == 2 else 'a value'}")
    if not words:
        raise InputError(f"a program is missing: {_USAGE}")
    return Part(words, ranks or len(hosts) or 1, env, cwd, hosts)


def read_arguments(words: list[str]) -> Request:
    request, rest = Request(), iter(words)
    for _ in range(words.count(":") + 1):
        request.parts.append(_read_part(list(itertools.takewhile(":".__ne__, rest)), request))
    return request
