"""Slurm's nodes, and which of them the user's `submit_args` allow."""

import argparse
import re
from typing import NamedTuple

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from gapfit.launcher.settings import Settings
from gapfit.payload.errors import FieldError

SINFO_FORMAT = "%N|%t|%C|%m|%G|%f"
# A pilot's size, name and log are gapfit's to choose: the budget and the finding of lost pilots depend on them.
_RESERVED = {
    "nodes": "N", "time": "t", "time-min": "", "job-name": "J", "array": "a", "ntasks": "n", "ntasks-per-node": "",
    "cpus-per-task": "c", "output": "o", "error": "e", "chdir": "D", "wait": "W", "wrap": "", "requeue": "",
    "clusters": "M", "nodelist": "w",
}  # fmt: skip
_READ = {
    "constraint": "C", "partition": "p", "exclude": "x", "gpus": "G", "gres": "",
    "gpus-per-node": "", "mem": "", "reservation": "",
}  # fmt: skip


class Node(NamedTuple):
    name: str
    state: str
    idle_cores: int
    cores: int
    megabytes: int
    gres: str
    features: frozenset[str]


def expand(hosts: str) -> set[str]:
    """The names in a list like `n[1-2,7]`."""
    try:
        return set() if hosts in ("", "(null)") else set(NodeSet(hosts, resolver=RESOLVER_NOGROUP))
    except NodeSetException:
        return set()


def parse_nodes(output: str) -> list[Node]:
    """Site notices and other stray lines are passed over."""
    lines = re.findall(r"^([^|\s]+)\|([^|]*)\|\d+/(\d+)/\d+/(\d+)\|(\d+)\+?\|([^|]*)\|(.*)$", output, re.MULTILINE)
    nodes = {
        name: Node(name, state, int(idle), int(cores), int(memory), gres, frozenset(features.strip().split(",")))
        for name, state, idle, cores, memory, gres, features in lines
    }
    return list(nodes.values())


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


def _resources(gres: str) -> list[tuple[list[str], int]]:
    """`gpu:a100:4(S:0)` is (["gpu", "a100"], 4)."""
    found = []
    for entry in filter(None, re.sub(r"\([^)]*\)", "", gres).split(",")):
        words = entry.removeprefix("gres/").split(":")
        count = re.fullmatch(r"(\d+)([KMGT]?)", words[-1], re.IGNORECASE)
        amount = int(count[1]) * 1024 ** " KMGT".index(count[2].upper() or " ") if count else 1
        found.append((words[:-1] if count else words, amount))
    return found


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
        self._cores = settings.cores or 1
        self._constraint = given["constraint"] or ""
        self._excluded = expand(given["exclude"] or "")
        memory = re.fullmatch(r"(\d+)([KMGT]?)B?", (given["mem"] or "0").upper())
        asked = int(memory[1]) * 1024 ** ("KMGT".index(memory[2] or "M") + 1) if memory else 0
        self._megabytes = max(asked, settings.memory or 0) / 2**20
        gpus = given["gpus-per-node"] or settings.gpus or (given["gpus"] and 1)
        self._gres = _resources(given["gres"] or "") + (_resources(f"gpu:{gpus}") if gpus else [])

    def allow(self, node: Node) -> bool:
        has = _resources(node.gres) if self._gres else []
        return (
            node.cores >= self._cores
            and node.megabytes >= self._megabytes
            and node.name not in self._excluded
            and (not self._constraint or satisfies(self._constraint, node.features))
            and all(sum(n for kind, n in has if kind[: len(wanted)] == wanted) >= count for wanted, count in self._gres)
        )
