"""Which worker gets which of a group's ranks."""

import os
from collections import Counter
from collections.abc import Sequence


def find_hosts(asked: Sequence[str], hosts: Sequence[str]) -> list[list[int]]:
    """For each rank, the workers on the host that it asks for, or none if any will do. A domain may be left out."""
    found: dict[str, list[int]] = {"": []}
    for name in dict.fromkeys(filter(None, asked)):
        wanted = os.uname().nodename if name in ("localhost", "127.0.0.1") else name
        found[name] = [
            n for n, host in enumerate(hosts) if f"{host}.".startswith(f"{wanted}.") or wanted.startswith(f"{host}.")
        ]
        if not found[name]:
            raise LookupError(f"cannot start: {name!r} is not among the hosts {', '.join(dict.fromkeys(hosts))}")
    return [found[name] for name in asked]


def lay_out(choices: Sequence[Sequence[int]], nodes: int, rooms: Sequence[int]) -> list[int] | None:
    """The worker of each rank, given how many ranks each has room for. None if they do not fit.

    Without a count of `nodes`, it takes as few as it can. Neighbouring ranks go together.
    """
    left, counts = list(rooms), Counter[int]()
    fixed = {}
    for rank, workers in enumerate(choices):
        if workers:
            worker = fixed[rank] = max(workers, key=left.__getitem__)
            left[worker] -= 1
            counts[worker] += 1
    if min(left) < 0:
        return None
    loose, extra = len(choices) - len(fixed), Counter[int]()
    order = sorted(range(len(rooms)), key=lambda worker: (worker not in counts, -left[worker]))
    if nodes:
        if not len(counts) <= nodes <= len(rooms):
            return None
        base, more = divmod(len(choices), nodes)
        order = sorted(order[:nodes], key=lambda worker: (-counts[worker], -rooms[worker]))
        for place, worker in enumerate(order):
            left[worker] = max(min(left[worker], base + (place < more) - counts[worker]), 0)
    for worker in order:
        extra[worker] = min(left[worker], loose)
        loose -= extra[worker]
    if loose:
        return None
    rest = iter(sorted(extra.elements()))
    return [fixed[rank] if rank in fixed else next(rest) for rank in range(len(choices))]
