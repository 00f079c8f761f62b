"""A `create-process-group` request as a Payload."""

import getpass
import os
import pwd
import re
import shutil
from typing import Any, NamedTuple

from gapfit.launcher.pm.messages import Node
from gapfit.payload import fields
from gapfit.payload.errors import InputError
from gapfit.payload.fields import choice
from gapfit.payload.model import ALL_RANKS, Part, Payload, Streams

MOST_PROCESSES = 100_000
_OUTPUTS = {str(mode): mode for mode in Streams} | dict.fromkeys(("label", "labeled", "collect"), Streams.LABELLED)


class Creation(NamedTuple):
    pgid: str | None
    submitter: str
    programs: list[str]  # each rank's `exec`, as it was written
    payload: Payload


class _Spec(NamedTuple):
    node: Node
    ranks: range | None
    program: str
    command: list[str]
    env: dict[str, str]
    cwd: str
    coprocess: str | None


def _literal(value: str) -> str:
    if value == "*":
        raise InputError("* matches anything in a pattern, so it cannot be a name")
    return fields.filled(value)


def _range(value: str) -> range:
    if not (ends := re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", value)):
        raise InputError(f"expected a number or a range, like 3 or 2-10, not {value!r}")
    if not (numbers := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
        raise InputError(f"{value!r} runs backwards: put the lower number first")
    return numbers


def _variable(name: str) -> str:
    if not name or "=" in name:
        raise InputError(f"{name!r} cannot be the name of a variable")
    return name


def _is_owner(user: str) -> bool:
    try:
        return user == str(os.getuid()) or pwd.getpwnam(user).pw_uid == os.getuid()
    except KeyError:
        return False


def _arguments(nodes: list[Node]) -> list[str]:
    found: dict[int, str] = {}
    for place, node in enumerate(nodes, 1):
        values = node.read({"idx": fields.whole(0), "value": str}, ["value"])
        if (index := values.get("idx", place)) in found:
            raise node.refusal(f"another `arg` has `idx` {index} too: give each its own")
        found[index] = values["value"]
    return [found[index] for index in sorted(found)]


def _search(program: str, path: str, cwd: str) -> str | None:
    if "/" in program:
        return program
    return shutil.which(program, path=":".join(os.path.join(cwd, folder) for folder in path.split(":")))


def _spec(node: Node) -> _Spec:
    checks: dict[str, fields.Check] = {"exec": fields.filled, "range": _range}
    values = node.read(checks | dict.fromkeys(("cwd", "path", "user", "co-process"), str), ["exec"], ["arg", "env"])
    if (user := values.get("user")) and not _is_owner(user):
        cause = f"gapfit holds no privilege, so it cannot run as {user!r}: leave `user` out"
        raise node.refusal(cause, "forbidden")
    settings = [env.read({"name": _variable, "value": str}, ["name", "value"]) for env in node.all("env")]
    env, arguments = {setting["name"]: setting["value"] for setting in settings}, _arguments(node.all("arg"))
    cwd = os.path.abspath(values.get("cwd", ""))
    program, coprocess = values["exec"], values.get("co-process")
    if path := values.get("path"):
        if not (program := _search(program, path, cwd)):
            raise node.refusal(f"there is no program {values['exec']!r} in the `path` {path!r}", "not-found")
        coprocess = coprocess and (_search(coprocess, path, cwd) or coprocess)
    return _Spec(node, values.get("range"), values["exec"], [program, *arguments], env, cwd, coprocess)


def _in_order(request: Node, specs: list[_Spec], total: int) -> list[tuple[_Spec, int]]:
    """Each with its count of ranks. The ranges cover exactly 0..n-1, or exactly 1..n."""
    if all(spec.ranks is None for spec in specs) and len(specs) in (1, total):
        return [(spec, total // len(specs)) for spec in specs]
    ranged = []
    for spec in specs:
        if spec.ranks is None:
            raise spec.node.refusal("it does not say which ranks are its own: add a `range`", "bad-range")
        ranged.append((spec.ranks, spec))
    ranged.sort(key=lambda pair: pair[0].start)
    first = expected = min(ranged[0][0].start, 1)
    cure = f"the ranges must cover 0-{total - 1} or 1-{total}, each rank once"
    for ranks, spec in ranged:
        if ranks.start != expected:
            cause = f"no range has {expected}" if ranks.start > expected else f"two ranges have {ranks.start}"
            raise spec.node.refusal(f"{cause}: {cure}", "bad-range")
        expected = ranks.stop
    if expected - first != total:
        raise request.refusal(f"`totalprocs` is {total}, but the ranges have {expected - first}: {cure}", "bad-range")
    return [(spec, len(ranks)) for ranks, spec in ranged]


def _hosts(request: Node, total: int) -> list[str]:
    """Of each rank, or none. Fewer hosts than ranks are taken in turn."""
    hosts: list[str] = []
    for node in request.all("host-spec"):
        for name in [*node.read({"name": str}, text=True).get("name", "").split(), *"".join(node.text).split()]:
            if "%" not in name:
                hosts.append(name)
                continue
            try:
                if not (short := re.fullmatch(r"([^%]*%(?:0[1-9])?d[^%]*):(.*)", name)):
                    raise InputError(f"expected hosts like ccn-%d:64-73, not {name!r}")
                hosts += [short[1] % number for number in _range(short[2])[: max(total - len(hosts), 0)]]
            except InputError as error:
                raise node.refusal(error) from None
    return [hosts[rank % len(hosts)] for rank in range(total)] if hosts else []


_CHECKS: dict[str, fields.Check] = {
    "pgid": _literal,
    "submitter": _literal,
    "totalprocs": fields.whole(1, MOST_PROCESSES),
    "output": lambda value: _OUTPUTS[choice(*_OUTPUTS)(value)],
    "stdin": lambda value: os.path.abspath(fields.filled(value)),
    "stdin-rank": lambda value: ALL_RANKS if value == "all" else fields.whole(0)(value),
}


def _streams(request: Node, values: dict[str, Any]) -> dict[str, Any]:
    if "stdin-rank" in values and "stdin" not in values:
        raise request.refusal("`stdin-rank` has nothing to read: name a file in `stdin`")
    if (rank := values.get("stdin-rank", 0)) >= values["totalprocs"]:
        raise request.refusal(f'there is no rank {rank}: `stdin-rank` counts from 0, or is "all"')
    return {"streams": values.get("output", Streams.MERGED), "stdin": values.get("stdin"), "stdin_rank": rank}


def read_creation(request: Node) -> Creation:
    values = request.read(_CHECKS, ["totalprocs"], ["process-spec", "host-spec"])
    if not (specs := [_spec(node) for node in request.all("process-spec")]):
        raise request.refusal('it has nothing to run: add <process-spec exec="..."/>')
    total = values["totalprocs"]
    hosts, parts, programs = _hosts(request, total), list[Part](), list[str]()
    coprocesses: dict[str, Part] = {}  # one on each host, however many ranges name it
    for spec, count in _in_order(request, specs, total):
        parts.append(Part(spec.command, count, spec.env, spec.cwd, hosts[len(programs) : len(programs) + count]))
        programs += [spec.program] * count
        if spec.coprocess:
            coprocesses.setdefault(spec.coprocess, Part([spec.coprocess], env=spec.env, cwd=spec.cwd))
    payload = Payload([], ranks=total, parts=parts, coprocesses=[*coprocesses.values()], **_streams(request, values))
    return Creation(values.get("pgid"), values.get("submitter") or getpass.getuser(), programs, payload)
