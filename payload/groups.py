"""Check that the fields of a process group go together."""

import re
from typing import Any

from gapfit.payload.errors import FieldError, InputError
from gapfit.payload.model import Part
from gapfit.payload.units import plural

MOST_RANKS = 10**6
Fields = dict[str, Any]
FIELDS = frozenset(("ranks", "nodes", "parts", "coprocesses", "stdin_rank", "launcher"))


def rank_range(value: Any) -> range:
    found = re.fullmatch(r"\s*([0-9]{1,6})\s*(?:-\s*([0-9]{1,6})\s*)?", str(value))
    if not (found and (ranks := range(int(found[1]), int(found[2] or found[1]) + 1))):
        raise InputError(f'expected one rank or a rising range of them, like "0" or "1-3", not {value!r}')
    return ranks


def span(first: int, last: int) -> str:
    return f"rank {first}" if first == last else f"ranks {first}-{last}"


def in_rank_order(tables: list[Fields]) -> list[Part]:
    """A part with no `range` follows the one that is written before it."""
    placed, start = [], 0
    for number, fields in enumerate(tables, 1):
        ranks = fields.pop("range", None) or range(start, start + fields.get("ranks", 1))
        if fields.setdefault("ranks", len(ranks)) != len(ranks):
            raise InputError(f"part {number} has a `range` of {plural(len(ranks), 'rank')}, so leave out its `ranks`")
        if len(fields.get("hosts", ())) > len(ranks):
            raise InputError(
                f"part {number} has more `hosts` than its {plural(len(ranks), 'rank')}: give it more ranks"
            )
        placed.append((ranks.start, number, Part(**fields)))
        start = ranks.stop
    covered = before = 0
    for start, number, part in sorted(placed):
        if start > covered:
            cure = "close the hole in `range`" if covered else "ranks count from 0"
            raise InputError(f"no part has {span(covered, start - 1)}: {cure}")
        if start < covered:
            both = span(start, min(covered, start + part.ranks) - 1)
            raise InputError(f"parts {before} and {number} both have {both}: change the `range` of one")
        covered, before = start + part.ranks, number
    if covered > MOST_RANKS:
        raise InputError(f"they add up to more than {MOST_RANKS:,} ranks")
    return [part for _, _, part in sorted(placed)]


def settle(fields: Fields) -> None:
    """Fill in what follows from the other checked fields."""
    parts, nodes = fields.get("parts", []), fields.get("nodes", 0)
    total = sum(part.ranks for part in parts)
    ranks = fields["ranks"] = fields.get("ranks") or total or nodes or 1
    if parts and ranks != total:
        raise FieldError("ranks", f"`ranks` is {ranks}, but the parts have {total}: change them, or leave `ranks` out")
    if parts and "command" not in fields:
        if not all(part.command for part in parts):
            raise FieldError("parts", "a part has no `command`, and nor has its payload: add one")
        fields["command"] = ""
    if nodes > ranks:
        cure = "lower `nodes`, or raise `ranks`, which counts those of all nodes"
        raise FieldError("nodes", f"{plural(ranks, 'rank')} cannot be spread over {nodes} nodes: {cure}")
    if nodes and (named := len({host for part in parts for host in part.hosts if host})) > nodes:
        raise FieldError("nodes", f"`nodes` is {nodes}, but the parts name {named} hosts: leave `nodes` out")
    if fields.get("stdin_rank", 0) >= ranks:
        raise FieldError("stdin_rank", f"there is no rank {fields['stdin_rank']}: they count from 0 to {ranks - 1}")
    if fields.get("stdin_rank") and "stdin" not in fields:
        raise FieldError("stdin_rank", "there is nothing for it to read: name a file in `stdin`")
