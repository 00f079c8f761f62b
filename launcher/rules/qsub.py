"""Read a job's directives and arguments as Torque's qsub does. Where the two differed, a limit could be dodged."""

import codecs
import io
import os
import re
from collections.abc import Iterator, Sequence

from gapfit.launcher.rules.model import OPTIONS, Refusal

PREFIX = b"#PBS"
# Switches, then an option that takes a value. Unknown letters are qsub's to refuse.
_OPTION = re.compile(r"-(?!-).*?([aAbcCdDeFijJkKlLmMNopPqrStTuvwW])(.*)", re.DOTALL)
_NAMES = {"-q": "queue", "-A": "account", "-N": "name"}
_ATTRIBUTES = {"Account_Name": "account", "Job_Name": "name", "queue": "queue"}
_LONGEST_LINE = 32766  # qsub takes the rest of a longer one for a new line
_PIECE = re.compile(r"""(\s+)|"([^"]*)"|'([^']*)'|\\(.?)|([^\s"'\\]+)|(.)""", re.ASCII | re.DOTALL)
_RESOURCE = re.compile(r"""\s*([^\s=,]+)\s*=\s*(?:(['"])([^'"]*)\2|((?:\[[^\]'"]*\]|[^,\['"])*+))(?:,|$)""", re.ASCII)
# Ways to size a job from which only the scheduler can tell its nodes. `trl` can also set its time.
_SIZES = {"procs", "ncpus", "size", "select", "mppwidth", "mppnodes", "hostlist", "host", "hosts", "geometry", "trl"}


class Job:
    """What one source of options asks for. Values stay text until a rule needs them."""

    def __init__(self) -> None:
        self.options: dict[str, str] = {}  # under the names in OPTIONS, else as qsub spells them
        self.unclear: dict[str, str] = {}  # for "nodes" and "walltime": another option that bears on it
        self.extensions: set[str] = set()  # the names in -W x=
        self.repeated: dict[str, str] = {}  # the value that won

    @property
    def from_msub(self) -> bool:
        return {"sid", "sjid", "srmjid"} <= self.extensions

    def override(self, other: Job) -> None:
        self.options |= other.options
        self.unclear |= other.unclear
        self.extensions |= other.extensions

    def read(self, words: Sequence[str]) -> None:
        """Like qsub, this finds options after other words too, even after a `#`."""
        rest = iter(words)
        for word in rest:
            if word == "--":
                return
            if option := _OPTION.match(word):
                self._option(f"-{option[1]}", option[2] or next(rest, ""))

    def read_script(self, script: bytes, prefixes: tuple[bytes, ...] = (PREFIX,)) -> None:
        for directive in _directives(script, prefixes):
            self.read(split(directive))

    def read_resources(self, text: str) -> None:
        position = 0
        while position < len(text):
            if not (found := _RESOURCE.match(text, position)):
                raise Refusal(f"-l {text!r} cannot be read: please write it as NAME=VALUE,NAME=VALUE")
            name, position = found[1], found.end()
            self._set(name if name in ("nodes", "walltime") else f"-l {name}", found[3] or found[4] or "")
            if name not in ("nodes", "walltime"):
                self._suspect(name, f"-l {name}")

    def _option(self, flag: str, value: str) -> None:
        if flag == "-C":  # qsub does not even pass its value on
            raise Refusal("-C would hide the job's directives from the site's checks: please use #PBS, without -C")
        if flag == "-l":
            self.read_resources(value)
        elif flag == "-L":
            self.unclear["nodes"] = flag
        elif flag == "-W":
            self._attributes(value)
        elif flag != "-v":  # which adds up
            self._set(_NAMES.get(flag, flag), value)

    def _attributes(self, text: str) -> None:
        for name, value in re.findall(r"(?:^|,)\s*([\w.]+)\s*=\s*([^,]*)", text):
            if name in _ATTRIBUTES:
                raise Refusal(f"-W {name} cannot be checked: please use {OPTIONS[_ATTRIBUTES[name]]}{value!r}")
            if name.startswith("Resource_List."):
                self._suspect(name.partition(".")[2], f"-W {name}")
        for name in re.findall(r"""(?:^|\bx\s*=|;)[\s"']*(?!x\s*=)(\w+)(?=[:=])""", text):
            self.extensions.add(name.lower())
            self._suspect(name, f"-W x={name}")

    def _suspect(self, name: str, spelling: str) -> None:
        if name.lower() in {"nodes", *_SIZES}:
            self.unclear["nodes"] = spelling
        if name.lower() in ("walltime", "trl"):
            self.unclear["walltime"] = spelling

    def _set(self, name: str, value: str) -> None:
        if name in self.options:
            self.repeated[name] = value
        self.options[name] = value


def _directives(script: bytes, prefixes: tuple[bytes, ...]) -> Iterator[str]:
    """They end at the first line that is neither blank nor a comment, nor starts with a colon."""
    lines = io.BytesIO(script)
    for line in lines:
        start = line[:_LONGEST_LINE].lstrip()
        if start and not start.startswith(b"#") and not line.startswith(b":"):
            return
        prefix = next((prefix for prefix in prefixes if start.startswith(prefix)), None)
        line = line.replace(b"\r\n", b"\n")
        while prefix and line.endswith(b"\\\n") and len(line) <= _LONGEST_LINE:
            line = line[:-2] + next(lines, b"")
        if len(line) > _LONGEST_LINE:
            raise Refusal(f"a line before the first command is over {_LONGEST_LINE} bytes long: please shorten it")
        if prefix:
            yield os.fsdecode(line.lstrip().removeprefix(prefix))


def unread(script: bytes) -> int:
    """How many lines look like directives to a person, but not to qsub."""
    seen = sum(line.lstrip().startswith(PREFIX) for line in script.removeprefix(codecs.BOM_UTF8).splitlines())
    return max(seen - len(list(_directives(script, (PREFIX,)))), 0)


def split(text: str) -> list[str]:
    """Words. Unlike in a shell, a backslash is plain inside either kind of quotes."""
    words: list[list[str]] = [[]]
    for piece in _PIECE.finditer(text):
        if piece[6]:
            raise Refusal(f"the directive {text.strip()!r} has an unmatched quote: please close or remove it")
        if piece[1]:
            words.append([])
        else:
            words[-1].append("".join(piece.groups("")))
    return ["".join(word) for word in words if word]


def seconds(walltime: str) -> int:
    """Of [[[DD:]HH:]MM:]SS[.MS], where a field may be empty or large. Of a range, the longer end."""
    longest = 0
    for end in walltime.split("-", 1):
        if not (clock := re.fullmatch(r"(?=.)([0-9]{0,9}(?::[0-9]{0,9}){0,3})(?:\.([0-9]*))?", end)):
            longest = 0
            break
        parts = zip(reversed(clock[1].split(":")), (1, 60, 3600, 86400), strict=False)
        longest = max(longest, sum(int(part or 0) * unit for part, unit in parts) + ((clock[2] or "") >= "5"))
    if not longest:
        raise Refusal(f"walltime={walltime!r} is not a time limit: please write it as HH:MM:SS, above zero")
    return longest


def count(nodes: str) -> int:
    """Of a request like 2:ppn=4+3+host7, which is six."""
    total = 0
    for part in nodes.split("+"):
        if not (first := re.match(r"\s*(?:0*([1-9][0-9]{0,8})|[A-Za-z][\w.-]*)(?:[:#]|$)", part)):
            raise Refusal(f"nodes={nodes!r} cannot be counted: please write it like nodes=2:ppn=4")
        total += int(first[1] or 1)
    return total


def clock(time: float) -> str:
    return f"{time // 3600:02.0f}:{time // 60 % 60:02.0f}:{time % 60:02.0f}"


def directives(options: dict[str, str]) -> list[bytes]:
    return [PREFIX + f" {OPTIONS[name]}{value}".encode() for name, value in options.items()]
