"""Slurm's nodes, and which of them the user's `submit_args` allow."""

import argparse
import math
import re
import sys
from functools import lru_cache
from typing import NamedTuple

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from gapfit.launcher.settings import Settings
from gapfit.payload.errors import FieldError

SINFO_FORMAT = "NodeList:|,StateCompact:|,CPUsState:|,Memory:|,AllocMem:|,Gres:|,GresUsed:|,Features:"
# Not with * (silent), $ (maintenance), @ or ^ (reboot), or % (powering down). One that is powered down wakes for a job.
_UP = re.compile(r"(idle|plnd|mix|alloc|comp)[-+~#!]?")
# A pilot's size, name and log are gapfit's to choose: the budget and the finding of lost pilots depend on them.
_RESERVED = {
    "nodes": "N", "time": "t", "time-min": "", "job-name": "J", "array": "a", "ntasks": "n", "ntasks-per-node": "",
    "cpus-per-task": "c", "output": "o", "error": "e", "chdir": "D", "wait": "W", "wrap": "", "requeue": "",
    "clusters": "M", "nodelist": "w",
}  # fmt: skip
_READ = {
    "constraint": "C", "partition": "p", "exclude": "x", "gpus": "G", "gres": "",
    "gpus-per-node": "", "mem": "", "reservation": "", "qos": "q", "account": "A",
}  # fmt: skip


Gres = tuple[tuple[str, int], ...]  # like (("gpu:a100", 4),)


class Share(NamedTuple):
    """Some of a node."""

    cores: int
    megabytes: float = 0
    gres: Gres = ()

    def _count(self, wanted: str) -> int:
        """`gpu` is any `gpu:a100`. What was taken with no type named is gone from every type."""
        return sum(
            count
            for kind, count in self.gres
            if f"{kind}:".startswith(f"{wanted}:") or (count < 0 and wanted.startswith(f"{kind}:"))
        )

    def times(self, part: Share) -> int:
        """How often `part` fits."""
        times = min(self.cores // part.cores, self.megabytes // part.megabytes if part.megabytes else math.inf)
        for kind, count in part.gres:
            times = min(times, self._count(kind) // count)
        return max(int(times), 0)

    def holds(self, part: Share) -> bool:
        return self.times(part) > 0

    def less(self, part: Share, times: int = 1) -> Share:
        gres = self.gres + tuple((kind, -count * times) for kind, count in part.gres)
        return Share(self.cores - part.cores * times, self.megabytes - part.megabytes * times, gres)


class Node(NamedTuple):
    name: str
    state: str
    size: Share
    idle: Share
    features: frozenset[str]

    @property
    def up(self) -> bool:
        return bool(_UP.fullmatch(self.state))


def expand(hosts: str) -> frozenset[str]:
    """The names in a list like `n[1-2,7]`."""
    if "[" in hosts:
        return _expand_ranges(hosts)
    return frozenset(() if hosts in ("", "(null)") else hosts.split(","))


@lru_cache(maxsize=8192)  # most lists are the same at the next poll
def _expand_ranges(hosts: str) -> frozenset[str]:
    try:
        return frozenset(map(sys.intern, NodeSet(hosts, resolver=RESOLVER_NOGROUP)))
    except NodeSetException:
        return frozenset()


def parse_nodes(output: str) -> list[Node]:
    """Site notices and other stray lines are passed over."""
    line = r"^([^|\s]+)\|([^|]*)\|\d+/(\d+)/\d+/(\d+)\|(\d+)\+?\|(\d+)\|([^|]*)\|([^|]*)\|(.*)$"
    rows = {name: tuple(rest) for name, *rest in re.findall(line, output, re.MULTILINE)}  # one for each partition
    return [Node(name, *_describe(*row)) for name, row in rows.items()]


@lru_cache(maxsize=1024)
def _describe(*row: str) -> tuple[str, Share, Share, frozenset[str]]:
    state, idle, cores, memory, taken, gres, used, features = row
    size = Share(int(cores), int(memory), resources(gres))
    busy = Share(int(cores) - int(idle), int(taken), resources(used))
    return state, size, size.less(busy), frozenset(features.strip().split(","))


def megabytes(text: str) -> float:
    size = re.fullmatch(r"(\d+(?:\.\d+)?)([KMGTP]?)B?", text.upper())
    return float(size[1]) * 1024.0 ** ("KMGTP".index(size[2] or "M") - 1) if size else 0


def satisfies(constraint: str, features: frozenset[str]) -> bool:
    """Slurm reads `&` and `|` from left to right, with no precedence. Counts, as in `gpu*2`, are ignored."""
    stack: list[tuple[bool, str]] = []
    value, operator = True, "&"
    for token in re.findall(r"[&|,()\[\]]|[^&|,()\[\]\s]+", re.sub(r"\*\d+", "", constraint)):
        if token in "&|,":
            operator = token
        elif token in "([":
            stack.append((value, operator))
            value, operator = True, "&"
        else:
            operand = (token.lstrip("!") in features) != token.startswith("!")
            if token in ")]":
                operand, (value, operator) = value, stack.pop() if stack else (True, "&")
            value = value or operand if operator == "|" else value and operand
    return value


def resources(gres: str) -> Gres:
    """`gpu:a100:4(S:0)` is ("gpu:a100", 4)."""
    found = []
    for entry in filter(None, re.sub(r":?\(null\)|\([^)]*\)|\bgres[:/]|:no_consume|N/A", "", gres).split(",")):
        words = re.split("[:=]", entry)
        count = re.fullmatch(r"(\d+)([KMGT]?)", words[-1], re.IGNORECASE)
        amount = int(count[1]) * 1024 ** " KMGT".index(count[2].upper() or " ") if count else 1
        found.append((":".join(words[:-1] if count else words), amount))
    return tuple(item for item in found if item[1])


class Wishes:
    """What the settings ask of a node."""

    def __init__(self, settings: Settings) -> None:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for name, letter in (_RESERVED | _READ).items():
            parser.add_argument(f"--{name}", *[f"-{letter}"] * bool(letter), dest=name, nargs="?", const="")
        given = vars(parser.parse_known_args(settings.submit_args)[0])
        if clash := next((name for name in _RESERVED if given[name] is not None), None):
            cure = "shape pilots with `min_nodes`, `max_nodes`, `max_time`, `cores` and --exclude"
            raise FieldError("submit_args", f"`submit_args` cannot hold --{clash}, which gapfit decides: {cure}")
        if given["reservation"] and settings.backfill:
            raise FieldError("submit_args", 'a reservation has no gaps to fill: set mode = "queue" to run in it')
        self.partition: str | None = given["partition"] or settings.queue
        self.account: str | None = given["account"] or settings.account
        self.qos: str | None = given["qos"]
        self._constraint = given["constraint"] or ""
        self._excluded = expand(given["exclude"] or "")
        gpus = given["gpus-per-node"] or settings.gpus or (given["gpus"] and 1)
        self.share = Share(
            settings.cores or 1,
            max(megabytes(given["mem"] or ""), (settings.memory or 0) / 2**20),
            resources(given["gres"] or "") + (resources(f"gpu:{gpus}") if gpus else ()),
        )

    def allow(self, node: Node) -> bool:
        return (
            node.size.holds(self.share)
            and node.name not in self._excluded
            and (not self._constraint or satisfies(self._constraint, node.features))
        )
