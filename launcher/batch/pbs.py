"""OpenPBS and PBS Professional, through their command-line clients.

A free host is usable until the earliest reservation, or estimated start of a waiting job, that names one of its vnodes.
With the server down qstat still prints a valid, empty listing, so no output is read unless its command succeeded.
"""

import math
import os
import re
import time
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from gapfit.launcher.batch import shell
from gapfit.launcher.batch.base import Allocation, BatchError, BatchSystem, Job, JobState, Order, RefusedError
from gapfit.launcher.batch.misfits import no_node
from gapfit.launcher.batch.pbs_args import Wishes
from gapfit.launcher.batch.pbs_limits import Limited
from gapfit.launcher.batch.pbs_nodes import Hosts, granted_cores, times_held
from gapfit.launcher.batch.pbs_output import (
    Record,
    ask,
    ask_about,
    described,
    end_of,
    environment,
    listing,
    moment,
    owner,
    reservations,
)
from gapfit.launcher.batch.pbs_queue import LOWEST_PRIORITY, Workload, pilot_number
from gapfit.launcher.batch.pbs_site import Site, is_reservation, job_limits
from gapfit.launcher.batch.submitter import passed_on, user_name
from gapfit.launcher.pilots import launch
from gapfit.launcher.planner.model import Machine, Step, View
from gapfit.launcher.settings import Settings
from gapfit.payload.errors import FieldError

_LATENCY = 10  # a submission starts a pass of the scheduler, though one may be under way
_DELETING = 600.0  # longer than a queue's kill_delay
_HOOK_REFUSED = 32  # a site's hook words its refusal as it likes
_JOB_ID = re.compile(r"^\d+(?:\.\S+)?$", re.MULTILINE)
_FULL = re.compile(r"Maximum number of jobs|would exceed|Queue is not enabled")
_REFUSED = re.compile(
    r"violates|illegal|invalid(?! cred)|Unknown (queue|resource)|Cannot (have|be used)|can not be greater|denied"
    r"|Unauthorized|Bad [UG]ID|rejected|usage:|directive error|cannot be used with",
    re.IGNORECASE,
)


def _job(number: str, record: Record) -> Job:
    letter, comment, start = record.get("job_state"), str(record.get("comment", "")), moment(record.get("stime"))
    if letter in ("Q", "H", "W", "T") or (letter == "R" and start is None):  # its node has not yet answered
        hopeless = re.search("Can Never Run|too many failed attempts", comment)
        return Job(number, JobState.UNRUNNABLE if hopeless else JobState.QUEUED, reason=comment)
    if letter != "F":  # any other state may still hold nodes
        return Job(number, JobState.SUSPENDED if letter in ("S", "U") else JobState.RUNNING, start, end_of(record))
    end, status = moment(record.get("obittime") or record.get("mtime")), record.get("Exit_status")
    if "terminated by Scheduler" in comment:
        return Job(number, JobState.PREEMPTED, start, end, "preempted")
    if status == "-29":
        return Job(number, JobState.REMOVED, start, end, "out of time")
    if status is None or record.get("substate") == "91":
        return Job(number, JobState.REMOVED, start, end, "deleted")
    return Job(number, JobState.EXITED, start, end, f"exit status {status}")


def _select(*options: str) -> list[str]:
    """The ids of our jobs that have not ended. No array is a pilot."""
    return _JOB_ID.findall(ask("qselect", "-u", user_name(), *options))


def _whole(limit: float) -> int | None:
    return None if limit == math.inf else int(limit)


class Pbs(BatchSystem):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._wishes = Wishes(settings)
        self._names: dict[str, str] = {}  # of our jobs that had not ended when last seen, by id
        self._limited = Limited()
        self._deleted: dict[str, float] = {}  # when, by id

    @staticmethod
    def answers() -> bool:
        """Torque has the same commands, but no JSON."""
        try:
            return '"pbs_version"' in ask("qstat", "-B", "-f", "-F", "json", limit=30)
        except shell.ExitError as error:
            return '"pbs_version"' in error.stdout  # there, but down
        except BatchError as error:
            return "did not answer" in str(error)

    @staticmethod
    def allocation() -> Allocation | None:
        """Torque has the same variables, but for PBS_JOBDIR."""
        if not {"PBS_JOBID", "PBS_JOBDIR", "PBS_NODEFILE"} <= os.environ.keys() or "PBS_NUM_NODES" in os.environ:
            return None
        try:
            (job,) = listing("Jobs", "qstat", "-f", os.environ["PBS_JOBID"]).values()
        except BatchError, ValueError:  # some sites keep compute nodes from the server
            ranks = Counter(Path(os.environ["PBS_NODEFILE"]).read_text().split())
            # NCPUS is a chunk's `ompthreads` if it has them, else all its cores. A product could be far too high.
            threads = int(os.environ.get("NCPUS", 1))
            return Allocation("pbs", [max(count, threads) for count in ranks.values()], None, [])
        return Allocation("pbs", granted_cores(job["exec_host"]), end_of(job), [])

    @cached_property
    def _site(self) -> Site:
        site = Site(self._wishes.queue)
        if is_reservation(site.queue) and self.settings.backfill:
            raise FieldError("queue", 'a reservation has no gaps to fill: set mode = "queue" to run in it')
        return site

    def _survey(self) -> tuple[Site, Hosts, frozenset[str]]:
        """Afresh, with the hosts that pilots may take."""
        vars(self).pop("_site", None)
        site, hosts = self._site, Hosts(listing("nodes", "pbsnodes", "-a", "-v"))
        return site, hosts, frozenset().union(*(site.allowed(hosts, name, self._wishes.chunk) for name in site.targets))

    def machine(self) -> Machine:
        settings, (site, hosts, usable) = self.settings, self._survey()
        if not usable:
            raise no_node(settings, f"queue {site.queue}", "pbsnodes -av")
        sizes = Counter(settings.cores or hosts[name].cores for name in usable)
        nodes, (jobs, running) = site.bounds("nodect"), site.job_limits()
        exclusive = "excl" in site.defaults(site.targets[0], "resources_default").get("place", "")
        return Machine(
            [Step(count, cores) for cores, count in sizes.items()],
            queue=site.queue,
            min_seconds=site.bounds("walltime").least,
            max_seconds=_whole(site.bounds("walltime").most),
            min_nodes=max(int(nodes.least), 1),
            max_nodes=_whole(nodes.most),
            max_pilots=_whole(running) if settings.backfill else None,
            max_jobs=_whole(jobs),
            latency=_LATENCY,
            shared=not exclusive and all(hosts[name].shared for name in usable),
            blind=site.blind,
            warnings=self._warnings(site, hosts),
        )

    def _warnings(self, site: Site, hosts: Hosts) -> list[str]:
        warnings: list[str] = []
        if not self.settings.backfill:
            return warnings
        if site.blind:
            warnings.append(
                "this site hides other users' jobs (query_other_jobs), so gaps look longer than they are, "
                "and nodes cannot be given back"
            )
        elif Workload(site, hosts, listing("Jobs", "qstat", "-f"), [], "", time.time()).unplanned:
            warnings.append(
                "this site plans no start for waiting jobs (strict_ordering is off), "
                "so only gapfit's own estimate, and giving nodes back, keep pilots out of their way"
            )
        return warnings

    def view(self, prefix: str, *, queue: bool = False) -> View:
        (site, hosts, usable), share, now = self._survey(), self.settings.cores, time.time()
        jobs = listing("Jobs", "qstat", "-f")
        workload = Workload(site, hosts, jobs, reservations(ask("pbs_rstat", "-f")), prefix, now)
        until = {
            name: math.inf
            for name in (usable if any(map(site.runs, site.targets)) else ())
            if hosts[name].idle or (share and hosts[name].up and times_held(hosts[name].unused, self._wishes.chunk))
        }
        for start, names in workload.claims():
            until |= {name: min(until[name], start) for name in until.keys() & names}
        counts = Counter((share or hosts[name].cores, end) for name, end in until.items() if end > now)
        steps = [Step(count, cores, None if end == math.inf else end) for (cores, end), count in counts.items()]
        # Where only our queue limits a user's jobs, those in other queues do not count.
        everywhere = job_limits(site.server, user_name())[0] <= site.job_limits()[0]
        own = [
            job.get("job_state") in ("Q", "H", "W", "T")
            for job in jobs.values()
            if owner(job) == user_name()
            and pilot_number(job, prefix) is None
            and (everywhere or job.get("queue") in (site.queue, *site.targets))
        ]
        seen = workload.queue(usable, self._limited.among(site, jobs, now)) if queue and not site.blind else None
        return View(steps, seen, sum(own), own.count(False))

    def jobs(self, prefix: str) -> dict[str, Job]:
        """Only ours are read, and those that are no pilots only once. A server without history forgets ended jobs."""
        live, known = _select(), self._names
        records = described([number for number in live if known.get(number, prefix).startswith(prefix)])
        gone = [number for number, name in known.items() if name.startswith(prefix) and number not in records]
        records = described(gone, history=True) | records
        jobs = {
            record["Job_Name"]: _job(number, record)
            for number, record in records.items()
            if pilot_number(record, prefix) is not None
        }
        self._names = {number: known[number] for number in live if number in known}
        self._names |= {number: str(it.get("Job_Name")) for number, it in records.items() if it["job_state"] != "F"}
        return jobs

    def submit(self, order: Order) -> str:
        settings, floor = self.settings, self._site.bounds("walltime").least
        most = least = int(max(order.seconds, floor))
        limit = f"walltime={most}"
        if settings.backfill:  # shrink-to-fit: it still starts if its gap has become a little shorter
            least = min(int(max(order.least or most - min(most / 10, 300), floor)), most)
            limit = f"min_walltime={least},max_walltime={most}"
        argv = [
            *("-f", "-m", "n", "-q", self._site.queue),  # -f: leave no qsub behind as a daemon
            *(["-A", settings.account] if settings.account else []),
            *(["-p", LOWEST_PRIORITY] if settings.backfill else []),
            *self._wishes.words,
            *("-N", order.name, "-r", "n", "-j", "oe", "-o", os.devnull, "-l", limit),
            *self._wishes.resources(order.nodes, order.cores),
        ]
        carried = [f"{name}={value}" for name, value in passed_on().items()]
        values = {"cores": order.cores, "seconds": least, "exports": launch.quote(*carried)}
        script = launch.job_script("pbs", settings, order.folder, order.nodes, **values)
        try:
            output = shell.run(["qsub", *argv], environment(), script)
        except shell.ExitError as error:
            verdict = shell.verdict(error, _FULL, _REFUSED)
            raise RefusedError(str(error)) if verdict is error and error.status == _HOOK_REFUSED else verdict from None
        if not (number := _JOB_ID.search(output)):
            raise BatchError(f"qsub gave no job id: {output.strip()[-300:]}")
        self._names[number[0]] = order.name
        return number[0]

    def cancel(self, names: Sequence[str]) -> None:
        """Each qdel starts the wait for SIGKILL anew, and nothing less ends a suspended job."""
        now = time.monotonic()
        self._deleted = {number: at for number, at in self._deleted.items() if now < at + _DELETING}
        numbers = [number for name in names for number in _select("-N", name) if number not in self._deleted]
        ask_about(numbers, "qdel")
        self._deleted |= dict.fromkeys(numbers, now)

    def trim(self, name: str, seconds: float) -> None:
        try:
            ask_about(_select("-N", name), "qalter", "-l", f"walltime={int(seconds)}")
        except shell.ExitError as error:
            raise shell.verdict(error, _FULL, _REFUSED) from None
