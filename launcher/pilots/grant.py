"""What a pilot was really granted, which a scheduler may make less than was asked for."""

from gapfit.launcher.planner.limits import usable
from gapfit.pilot.records import Hello
from gapfit.workspace.records import Pilot

_ROUNDING = 2.0  # schedulers tell times in whole seconds


def adopt(pilot: Pilot, hello: Hello) -> None:
    pilot.hosts, pilot.library, pilot.greeted = hello.hosts, hello.library, hello.time
    pilot.nodes, pilot.cores, pilot.slots = len(hello.hosts), max(hello.cores), sum(hello.cores)
    pilot.deadline, pilot.expires = hello.deadline, hello.expires
    if pilot.started is None:
        # A guess, until the scheduler tells. If all the time asked for would reach back to before its submission,
        # it was granted less, and nothing shows that it started slowly.
        submitted = pilot.submitted or 0
        began = hello.expires - pilot.seconds if hello.expires and pilot.seconds else hello.time
        pilot.started = max(min(began, hello.time), submitted) if began > submitted - _ROUNDING else hello.time
    measure(pilot)


def measure(pilot: Pilot) -> bool:
    """Bring its time limit and `late` in line with its start. Returns whether either changed."""
    if not (pilot.started and pilot.greeted and pilot.deadline and pilot.expires and pilot.seconds):
        return False
    before, promised = (pilot.seconds, pilot.late), pilot.seconds
    if pilot.campaign is None:
        pilot.seconds = round(pilot.expires - pilot.started, 3)
        promised = usable(pilot.seconds)
    pilot.late = not pilot.trimmed and pilot.deadline - pilot.greeted - 1 < promised
    return before != (pilot.seconds, pilot.late)
