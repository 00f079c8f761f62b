"""Which worker gets which of a group's ranks."""

import heapq
import os
from collections import Counter
from collections.abc import Iterable, Sequence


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
    return _merge(fixed, extra.elements())


def spread(choices: Sequence[Sequence[int]], cores: Sequence[int], running: Sequence[int]) -> list[int]:
    """The worker of each rank of a group that waits for no room: the least busy ones, for their cores."""
    counts, fixed = list(running), {}
    for rank, workers in enumerate(choices):
        if workers:
            fixed[rank] = min(workers, key=counts.__getitem__)
            counts[fixed[rank]] += 1
    heap, chosen = sorted((count / cores[worker], worker) for worker, count in enumerate(counts)), []
    for _ in range(len(choices) - len(fixed)):
        chosen.append(worker := heap[0][1])
        counts[worker] += 1
        heapq.heapreplace(heap, (counts[worker] / cores[worker], worker))
    return _merge(fixed, chosen)


def _merge(fixed: dict[int, int], others: Iterable[int]) -> list[int]:
    workers = sorted(others)
    for rank, worker in fixed.items():
        workers.insert(rank, worker)
    return workers
