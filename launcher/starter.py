"""The commented settings that `gapfit init` writes."""

import json

from gapfit.launcher.batch import systems
from gapfit.launcher.rules.ceilings import hold
from gapfit.launcher.settings import Settings
from gapfit.payload.errors import InputError

_LOCAL = """\
# gapfit's settings. No batch system answered, so pilots run on this host.
[batch]
system = "local"
# cores = {cores}            # how many to use; the default is all
# max_time = "12h"     # the longest that a pilot, and so a payload, may run
"""

_CLUSTER = """\
# gapfit's settings. Check them with `gapfit doctor`. Values that are commented out are examples or defaults.
[batch]
system = {system}
queue = {queue}
# account = "abc123"
# submit_args = {example:<15} # for the submit command; gaps count only nodes that satisfy them

# Pilots never use more than this, summed over the life of the workspace. Raise it, or write "unlimited".
budget_node_hours = 10

{mode}
# poll = "30s"                  # how often to ask the scheduler, while there is work
# max_pilots = 20
# max_queued = 10               # only if the site caps your waiting jobs: pilots and your others then share it
# min_nodes = 1                 # of one pilot
# max_nodes = 300
# min_time = "5m"
# max_time = "12h"
# start_timeout = "5m"          # in backfill mode, a pilot that waits longer is cancelled and refitted
# setup = "module load gcc"     # for the pilot, not its payloads
"""

_BACKFILL = """\
# Pilots take whole idle nodes, at the lowest priority, for as long as no other job is planned there.
mode = "backfill"               # or "queue": ordinary pilots that wait their turn
# yield = true                  # end pilots when another job could start on their nodes
# yield_grace = "10s"           # the longest that a checkpoint may hold that up
"""

_QUEUE = """\
# Jobs share nodes here, so whole nodes are seldom idle: pilots wait their turn, and ask for part of each node.
mode = "queue"                  # or "backfill": fill idle gaps, at the lowest priority
cores = {cores:<24}# of each node, and so the most for one payload; leave it out for whole nodes
"""

_EXAMPLES = {
    "slurm": ["-C", "gpu"],
    "pbs": ["-l", "select=model=fast"],
    "torque": ["-l", "feature=fast"],
    "gridengine": ["-l", "h_vmem=4G"],
}


def write_settings(path: str, *, queue: str | None, overwrite: bool) -> str:
    """Returns the batch system that was found."""
    system = systems.scheduler() or "local"
    allowed = hold(Settings(system=system, queue=queue, mode="queue")).settings
    machine = systems.open_batch(allowed).machine()
    cores = min(size.cores for size in machine.sizes)
    if system == "local":
        text = _LOCAL.format(cores=cores)
    else:
        mode = _QUEUE.format(cores=max(1, cores // 2)) if machine.shared and not allowed.backfill else _BACKFILL
        values = {"system": system, "queue": machine.queue, "example": _EXAMPLES[system]}
        text = _CLUSTER.format(mode=mode, **{name: json.dumps(value) for name, value in values.items()})
    try:
        with open(path, "w" if overwrite else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} already exists: edit it, or pass --force to replace it") from None
    return system
