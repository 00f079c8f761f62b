"""Torque, with Moab or Maui for its gaps.

Where a site has a submit filter, qsub hands it its own arguments through a shell, unquoted. So qsub is given none, and
every option is a directive.
"""

import contextlib
import math
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from gapfit.launcher.batch import moab, shell
from gapfit.launcher.batch import torque_status as status
from gapfit.launcher.batch.base import Allocation, BatchError, BatchSystem, Job, JobState, Order, pilot_named
from gapfit.launcher.batch.formats import granted, parse_seconds
from gapfit.launcher.batch.misfits import known_queue, no_node
from gapfit.launcher.batch.submitter import passed_on, user_name
from gapfit.launcher.batch.torque_queue import NEEDED, occupancy, wanted
from gapfit.launcher.batch.torque_status import Entry, Node, Wishes, ask, directive
from gapfit.launcher.batch.zones import build_queue
from gapfit.launcher.pilots import launch
from gapfit.launcher.planner.model import Machine, Queue, Step, View
from gapfit.launcher.settings import Settings

LOWEST_PRIORITY = "-1024"
LATENCY = 30  # between two of Moab's passes, by default
_ENDED_BY_OTHERS = (None, -10, -11, -12, 265, 271)  # never ran; over a limit; SIGKILL and SIGTERM, as from qdel
_FULL = re.compile(r"Maximum number of jobs|Queue is not enabled|currently not available")
_REFUSED = re.compile(
    r"administratively rejected|submit filter|illegal|invalid (account|option)|Unknown (queue|resource)|queue is denied"
    r"|exceeds|minimum limit|Bad [UG]ID|rejected by all|does not allow|No default queue|usage: qsub",
    re.IGNORECASE,
)
_GONE = re.compile(r"Unknown Job Id|nonexistent job id|invalid for state")


def _job(entry: Entry) -> Job:
    if entry.state in ("Q", "H", "W", "T"):
        return Job(entry.id, JobState.QUEUED, reason="it is held" if entry.state == "H" else entry.comment)
    if entry.state != "C":
        return Job(entry.id, JobState.SUSPENDED if entry.state == "S" else JobState.RUNNING, entry.start, entry.end)
    state = JobState.REMOVED if entry.status in _ENDED_BY_OTHERS else JobState.EXITED
    return Job(entry.id, state, entry.start, entry.end, "deleted" if entry.status is None else f"status {entry.status}")


class Torque(BatchSystem):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._wishes = Wishes(settings)
        self._xml = True  # until showbf is seen to have only text

    @staticmethod
    def answers() -> bool:
        try:
            return "<Data" in ask("pbsnodes", "-x", limit=30)  # PBS refuses this option before it calls its server
        except BatchError as error:
            return bool(re.search(r"cannot connect to server .*error=|did not answer", str(error)))

    @staticmethod
    def allocation() -> Allocation | None:
        if not os.environ.get("PBS_VERSION", "").startswith("TORQUE") or "PBS_NODEFILE" not in os.environ:
            return None
        nodefile, seconds = Path(os.environ["PBS_NODEFILE"]), os.environ.get("PBS_WALLTIME")
        end = nodefile.stat().st_mtime + int(seconds) if seconds else None  # it is written as the job starts
        return Allocation("torque", granted(nodefile.read_text()), end, [])

    @cached_property
    def _server(self) -> dict[str, str]:
        return next(iter(status.records("-B").values()), {})

    @cached_property
    def _queues(self) -> dict[str, dict[str, str]]:
        return status.records("-Q")

    @property
    def _queue(self) -> str:
        return known_queue(self._wishes.queue or self._server.get("default_queue"), self._queues, "Torque")

    @property
    def _shows_jobs(self) -> bool:
        return self._server.get("query_other_jobs") == "True"

    def _usable(self, nodes: list[Node]) -> tuple[list[Node], int]:
        """showbf does not tell one size of node from another, so pilots all ask for the most common size."""
        needed = self._queues[self._queue].get(NEEDED, "")
        allowed = [node for node in nodes if self._wishes.allow(node) and status.has_features(node, needed)]
        if not allowed:
            raise no_node(self.settings, f"queue {self._queue}", "pbsnodes")
        cores = self.settings.cores or Counter(node.cores for node in allowed).most_common(1)[0][0]
        return [node for node in allowed if node.cores >= cores], cores

    def _limit(self, name: str) -> float | None:
        """A routing queue allows what any of its destinations does."""
        queue = self._queues[self._queue]
        onward = [self._queues.get(it, {}) for it in queue.get("route_destinations", "").split(",")]
        widest = min if name.startswith("resources_min") else max
        values = [it[name] for it in ([queue] if name in queue else onward) if name in it]
        if name not in queue and len(values) < len(onward):
            values = [self._server[name]] if name in self._server else []
        return widest(map(parse_seconds, values), default=None)

    def machine(self) -> Machine:
        vars(self).pop("_server", None)
        vars(self).pop("_queues", None)
        self._xml = True
        usable, cores = self._usable(status.nodes())
        blind, warnings = not shutil.which("showbf"), []
        if blind:
            warnings.append("showbf, of Moab or Maui, is not on PATH, so gaps look longer than they are")
        if self.settings.yields and not self._shows_jobs:
            warnings.append("this site hides other users' jobs (query_other_jobs), so nodes cannot be given back")
        least, most, running, jobs = (
            int(self._limit(name) or 0) or None
            for name in ("resources_min.nodect", "resources_max.nodect", "max_user_run", "max_user_queuable")
        )
        return Machine(
            [Step(len(usable), cores)],
            queue=self._queue,
            min_seconds=self._limit("resources_min.walltime") or 0,
            max_seconds=self._limit("resources_max.walltime"),
            min_nodes=least or 1,
            max_nodes=most,
            max_pilots=running,
            max_jobs=jobs,
            latency=LATENCY,
            shared=any(node.jobs and node.open for node in usable),
            blind=blind,
            trims=False,  # Moab keeps a running job's nodes by its own record of the limit
            warnings=warnings if self.settings.backfill else [],
        )

    def _windows(self) -> list[list[moab.Window]]:
        wishes = self._wishes
        options = {"-c": self._queue if self._queues[self._queue].get("queue_type") != "Route" else None}
        options |= {"-a": wishes.account, "-f": wishes.features}
        options |= {"-p": wishes.options.get("-l partition"), "-q": wishes.options.get("-l qos")}
        argv = [word for option, value in options.items() if value for word in (option, value)]
        if self._xml:
            with contextlib.suppress(BatchError):
                return moab.parse_showbf(ask("showbf", *argv, "--format=xml"))
        windows = moab.parse_showbf(ask("showbf", *argv))
        self._xml = False
        return windows

    def _steps(self, usable: list[Node], cores: int) -> list[Step]:
        """Torque says how many nodes are free, and the scheduler for how long."""
        spare = [node.cores - node.jobs.total() for node in usable if node.open]
        free = sum(count >= cores for count in spare)
        if not free or self._queues[self._queue].get("started") == "False":
            return []
        if not (self.settings.backfill and shutil.which("showbf")):
            return [Step(free, cores)]
        now, loose = time.time(), [count for count in spare if 0 < count < cores]
        staircases = []
        for windows in self._windows():
            steps, total = [], 0
            for window in sorted(windows, key=lambda window: -window.seconds):
                if (more := min(moab.whole_nodes(window, cores, loose), free) - total) > 0:
                    steps.append(Step(more, cores, None if window.seconds == math.inf else now + window.seconds))
                    total += more
            staircases.append(steps)
        return max(staircases, key=lambda steps: sum(self._worth(step, now) for step in steps), default=[])

    def _worth(self, step: Step, now: float) -> float:
        """Pilots fill the best partition first, and the others at later polls."""
        seconds = min((step.until or math.inf) - now, self.settings.max_time)
        return step.nodes * seconds if seconds >= self.settings.min_time else step.nodes / 1e6

    def view(self, prefix: str, *, queue: bool = False) -> View:
        jobs, nodes = status.entries("-t"), status.nodes()
        usable, cores = self._usable(nodes)
        user = user_name()
        own = [job.state for job in jobs if job.owner == user and not job.name.startswith(prefix)]
        others = self._others(jobs, nodes, usable, prefix) if queue and self._shows_jobs else None
        waiting, running = (sum(state in states for state in own) for states in ("QHWT", "RSE"))
        return View(self._steps(usable, cores), others, waiting, running)

    def _others(self, jobs: list[Entry], nodes: list[Node], usable: list[Node], prefix: str) -> Queue:
        # Pilots do not give way to pilots, whoever's they are.
        waiting = [job for job in jobs if job.state == "Q" and not job.name.startswith("gapfit-")]
        waiting.sort(key=lambda job: job.submitted)
        with contextlib.suppress(BatchError):  # a site may keep showq from its users
            numbered = {job.id.partition(".")[0]: job for job in waiting}
            order = moab.parse_eligible(ask("showq", "-i")) if waiting else []
            waiting = [numbered[number] for number in order if number in numbered]
        names = {node.name for node in usable}
        return build_queue(names, occupancy(nodes, jobs, prefix), wanted(waiting, nodes, self._queues), depth=1)

    @staticmethod
    def _own() -> list[Entry]:
        user = user_name()
        return [entry for entry in status.entries() if entry.owner == user]

    def jobs(self, prefix: str) -> dict[str, Job]:
        entries = sorted(self._own(), key=lambda entry: entry.state != "C")
        return {it.name: _job(it) for it in entries if pilot_named(it.name, prefix) is not None}

    def submit(self, order: Order) -> str:
        settings = self.settings
        shape = [f"nodes={order.nodes}", f"ppn={order.cores}", *([f"gpus={settings.gpus}"] if settings.gpus else [])]
        shape += [it for it in self._wishes.features.split(":") if it and "|" not in it]  # Maui reads them only here
        minutes, seconds = divmod(math.ceil(order.seconds), 60)
        resources = [":".join(shape), f"walltime={minutes // 60:02}:{minutes % 60:02}:{seconds:02}"]
        resources += [f"mem={math.ceil(order.nodes * settings.memory / 2**20)}mb"] if settings.memory else []
        defaults = {"-p": LOWEST_PRIORITY if settings.backfill else None, "-m": "n", "-v": ",".join(passed_on())}
        directives = [
            *(f"#PBS {name} {value}" for name, value in defaults.items() if value and name not in self._wishes.options),
            *self._wishes.directives,
            *([] if "queue" in self._wishes.options else [directive("queue", "-q", self._queue)]),
            *(directive("submit_args", "-l", resource) for resource in resources),
            # The script opens its own log: qsub takes only plain paths, and delivers output after the job.
            *(f"#PBS {it}" for it in (f"-N {order.name}", "-S /bin/bash", "-r n", "-j oe", "-o /dev/null")),
        ]
        values = {"cores": order.cores, "seconds": order.seconds}
        lines = launch.job_script("torque", settings, order.folder, order.nodes, **values).split("\n")
        # After any of a site's template, since the last wins: a pilot without its name would never be found.
        first = next(number for number, line in enumerate(lines) if line.strip()[:1] not in ("", "#"))
        try:
            output = ask("qsub", stdin="\n".join([*lines[:first], *directives, *lines[first:]]))
        except BatchError as error:
            raise shell.verdict(error, _FULL, _REFUSED) from None
        if not (numbers := re.findall(r"^\d+(?:\.\S+)?$", output, re.MULTILINE)):
            raise BatchError(f"qsub gave no job id: {output.strip()[-300:]}")
        return str(numbers[-1])

    def cancel(self, names: Sequence[str]) -> None:
        for entry in self._own():
            try:
                if entry.name in names and entry.state != "C":
                    ask("qdel", entry.id)
            except shell.ExitError as error:
                if not _GONE.search(str(error)):
                    raise
