"""What a pilot was really granted, which a scheduler may make less than was asked for."""

from collections import Counter
from itertools import zip_longest

from msgspec.structs import replace

from gapfit.launcher.planner.limits import usable
from gapfit.launcher.planner.model import Machine, Step
from gapfit.launcher.settings import Settings
from gapfit.pilot.records import Hello
from gapfit.workspace.needs import Size
from gapfit.workspace.records import Pilot

_ROUNDING = 2.0  # schedulers tell times in whole seconds


def foresee(machine: Machine, settings: Settings, granted: dict[int, Size]) -> Machine:
    """The machine, with the GPUs and memory that a pilot can count on.

    The last pilot's word beats the scheduler's, which may not give a job all of a node, nor know of its GPUs.
    """

    def told(step: Step) -> Step:
        _, gpus, memory = granted.get(step.cores) or (0, settings.gpus or step.gpus, settings.memory or step.memory)
        return replace(step, gpus=gpus, memory=memory)

    return replace(machine, sizes=[told(step) for step in machine.sizes])


def adopt(pilot: Pilot, hello: Hello) -> None:
    pilot.hosts, pilot.library, pilot.greeted = hello.hosts, hello.library, hello.time
    pilot.nodes, pilot.cores, pilot.slots = len(hello.hosts), max(hello.cores), sum(hello.cores)
    pilot.sizes = list(
        Counter(Size(*it) for it in zip_longest(hello.cores, map(len, hello.gpus), hello.memory)).items()
    )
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
