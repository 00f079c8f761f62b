"""What no pilot can ever run, and the cure."""

import math

from gapfit.launcher.planner.limits import usable
from gapfit.payload.units import format_duration, format_size, plural
from gapfit.workspace.needs import Need, Size
from gapfit.workspace.records import Reach


def _width(need: Need, reach: Reach) -> int:
    return min((need.width(size) for sizes in reach.pilots for size, _ in sizes), default=1)


def allowed(need: Need, reach: Reach) -> float:
    """The most time that a pilot which is wide enough can give it."""
    width = _width(need, reach) if reach.caps and need.ranks > 1 else 1
    return max((seconds for nodes, seconds in reach.caps if nodes >= width), default=reach.seconds)


def affordable(need: Need, reach: Reach) -> float:
    """The most time that the rest of the budget pays for; below 0: no pilot at all."""
    if (budget := reach.budget) is None:
        return math.inf
    width = max(_width(need, reach) if need.ranks > 1 else 1, budget.min_nodes)
    seconds = budget.node_seconds / width // budget.grain * budget.grain
    return usable(seconds) if seconds >= budget.shortest else -1.0


def _too_large(need: Need, sizes: list[Size], *, lent: bool) -> str | None:
    """For one node."""
    ranks = need.together
    each = f" on each node, for {ranks} ranks" if ranks > 1 else ""
    spread = "raise `nodes`, " if ranks > 1 else ""
    cores, gpus, memory = need.cores * ranks, need.gpus * ranks, need.memory * ranks
    if cores > (most := max(size.cores for size in sizes)):
        cure = f"{spread}lower `cores`, or allow more"
        return f"needs {plural(cores, 'core')}{each}, but a worker has at most {most}: {cure}"
    sizes = [size for size in sizes if size.cores >= cores]
    more = "run where there is more" if lent else "have pilots ask for more, with `{}` under [batch]"
    if not (able := [size for size in sizes if size.gpus is None or size.gpus >= gpus]):
        most = max(size.gpus or 0 for size in sizes)
        has = f"at most {most}" if most else "none in CUDA_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES or ZE_AFFINITY_MASK"
        return (
            f"needs {plural(gpus, 'GPU')}{each}, but a worker has {has}: {spread}lower `gpus`, or {more.format('gpus')}"
        )
    if not any(size.memory is None or size.memory >= memory for size in able):
        has, cure = format_size(max(size.memory or 0 for size in able)), f"{spread}lower `memory`, or {more}"
        return f"needs {format_size(memory)} of memory{each}, but a worker has at most {has}: {cure.format('memory')}"
    return None


def obstacle(need: Need, time: float, reach: Reach, field: str = "time") -> str | None:
    if not reach.pilots:
        return "no pilot can be made: `min_nodes` is more than the queue has or allows"
    if not any(need.fits(sizes) for sizes in reach.pilots):
        if cause := _too_large(need, [size for sizes in reach.pilots for size, _ in sizes], lent=reach.lent):
            return cause
        most = max(sum(n for size, n in sizes if need.capacity(size) >= need.together) for sizes in reach.pilots)
        nodes, more = plural(max(_width(need, reach), most + 1), "node"), "raise `max_nodes` if the queue has more"
        if reach.lent:
            more = "run with more: --workers and --slots here, or a larger allocation"
        if need.hosts > most:
            return f"names {need.hosts} hosts, but a pilot has at most {most}: name fewer in `hosts`, or {more}"
        if need.nodes:
            return f"needs {nodes}, but a pilot has at most {most} that will do: lower `nodes`, or {more}"
        return f"needs {nodes} for its {need.ranks} ranks, but a pilot has at most {most}: lower `ranks`, or {more}"
    if reach.seconds <= 0:
        return "the allocation's time is up: run the same command in a new one"
    if time > (longest := allowed(need, reach)):
        gives = format_duration(longest)
        return f"needs {format_duration(time)}, but a pilot can give it at most {gives}: lower `{field}`, or allow more"
    if time > affordable(need, reach):
        return "what is left of the budget pays for no pilot that fits: raise `budget_node_hours` and start anew"
    return None
