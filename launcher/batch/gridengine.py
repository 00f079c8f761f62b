"""Grid Engine, through its command-line clients.

A free host is usable until the earliest reservation that names it. The scheduler hands out slots, not hosts, so a
pilot is confined to the hosts that were free, and uses whatever it is given there.
"""

import math
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from gapfit.launcher.batch import gridengine_status as status
from gapfit.launcher.batch import shell
from gapfit.launcher.batch.base import Allocation, BatchError, BatchSystem, Job, JobState, Order, pilot_named
from gapfit.launcher.batch.formats import granted, parse_seconds
from gapfit.launcher.batch.gridengine_queue import Host, hosts_of, wanted
from gapfit.launcher.batch.gridengine_site import FILL_UP, ONE_HOST, ROUND_ROBIN, Environment, Site, Wishes
from gapfit.launcher.batch.gridengine_status import Entry, Listing, ask
from gapfit.launcher.batch.submitter import passed_on, user_name
from gapfit.launcher.batch.zones import Occupancy, build_queue
from gapfit.launcher.pilots import launch
from gapfit.launcher.planner.model import Machine, Queue, Step, View
from gapfit.launcher.settings import Settings
from gapfit.payload.errors import FieldError

LOWEST_PRIORITY = "-1023"
PADDING = 60.0  # that the scheduler adds to each time limit when it plans, unless DURATION_OFFSET is set
MOST_NAMED = 1000  # hosts in one request, so that it fits a command line
_FULL = re.compile(r"jobs are allowed|job limit", re.IGNORECASE)
_REFUSED = re.compile(r"rejected|no suitable queues|unknown|invalid|denied|no permission|not allowed", re.IGNORECASE)


def _entries(*options: str) -> list[Entry]:
    return [status.parse_entry(job) for job in status.qstat("-r", *options).iter("job_list")]


def _job(entry: Entry) -> Job:
    if "z" in entry.state:
        return Job(entry.id, JobState.EXITED)
    if "E" in entry.state:  # it would stay so until someone cleared it
        return Job(entry.id, JobState.UNRUNNABLE, reason=status.error_of(entry.id))
    if "q" in entry.state:
        return Job(entry.id, JobState.QUEUED, reason="it is held" if "h" in entry.state else "")
    state = JobState.RUNNING if "d" in entry.state or set("sST").isdisjoint(entry.state) else JobState.SUSPENDED
    return Job(entry.id, state, entry.start, entry.start + entry.seconds if entry.start and entry.seconds else None)


class GridEngine(BatchSystem):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._wishes = Wishes(settings)
        self._site = Site(settings, self._wishes)
        self._free: dict[str, Step] = {}  # by queue instance, at the last view

    @staticmethod
    def answers() -> bool:
        try:
            ask("qconf", "-ssconf", limit=30)
        except BatchError as error:  # clients that know of no master say so at once, in other words
            return status.unreached(error)
        return True

    @staticmethod
    def allocation() -> Allocation | None:
        if not {"JOB_ID", "SGE_JOB_SPOOL_DIR"} <= os.environ.keys():
            return None
        hostfile = os.environ.get("PE_HOSTFILE")
        cores = granted(Path(hostfile).read_text()) if hostfile else [1]
        try:
            placed = [pair for pairs in status.listing().placed.values() for pair in pairs]
        except BatchError:  # the master answers only its submit and administration hosts
            placed = []
        # The tasks of an array share their id, and the earliest end is a safe one for any of them.
        own = [(job, queue) for job, queue in placed if job.id == os.environ["JOB_ID"]]
        end = min(((job.start or time.time()) + (job.seconds or queue.limit) for job, queue in own), default=math.inf)
        return Allocation("gridengine", cores, None if end == math.inf else end, [])

    def _sizes(self, listing: Listing, hosts: dict[str, Host]) -> dict[str, int]:
        """The cores that a pilot would get on each host that it may use."""
        main, sizes = self._site.main, {}
        share = self.settings.cores or (1 if main is None else int(main.rule) if main.rule.isdecimal() else None)
        for host, name in self._site.usable.items():
            slots = min(listing.instances[name].slots, hosts[host].slots) if name in listing.instances else 0
            if slots >= (share or 1):
                sizes[host] = share or slots
        return sizes

    def machine(self) -> Machine:
        self._site = site = Site(self.settings, self._wishes)
        listing, main = status.listing(), site.main
        if main is None and (self.settings.cores or 1) > 1:
            raise FieldError(
                "cores", f"no parallel environment of {site.queue} gives that many cores: set `cores` to 1"
            )
        if not (sizes := self._sizes(listing, hosts_of(listing, "-"))):
            raise FieldError("cores", f"no host of queue {site.queue} has that many slots: `qstat -f` shows them")
        longest = max(listing.instances[site.usable[host]].limit for host in sizes)
        config, tuning = status.parse_config(ask("qconf", "-sconf")), site.tuning
        hidden = self._reserves() > 0 and self._schedule() is None
        return Machine(
            [Step(count, cores) for cores, count in Counter(sizes.values()).items()],
            queue=site.queue,
            max_seconds=None if longest == math.inf else longest,
            max_nodes=1 if main is None or main.rule == ONE_HOST else max(main.slots // max(sizes.values()), 1),
            max_pilots=int(tuning.get("maxujobs", 0)) or None,
            max_jobs=int(config.get("max_u_jobs", 0)) or None,
            latency=int(parse_seconds(tuning.get("schedule_interval", "15"))),
            shared=True,
            blind=hidden and not self.settings.yields,  # else the planner works the plans out from the queue
            trims=False,  # qalter changes what qstat shows, but not the limit that a running job is held to
            warnings=self._warnings(hidden),
        )

    def _warnings(self, hidden: bool) -> list[str]:
        site, warnings = self._site, []
        if site.main is None:
            warnings.append(f"{site.queue} has no parallel environment that pilots can use, so each has one core")
        if self.settings.backfill and not float(site.tuning.get("weight_priority", 1)):
            warnings.append("this site ignores job priorities (weight_priority), so pilots may pass waiting jobs")
        if self.settings.backfill and hidden:
            warnings.append("this site does not show its planned starts (MONITOR), so gaps look longer than they are")
        return warnings

    def _reserves(self) -> int:
        return int(self._site.tuning.get("max_reservation", 0))

    def _schedule(self) -> str | None:
        """The file stays when the scheduler stops writing it."""
        written = re.search(r"MONITOR=(1|true)", self._site.tuning.get("params", ""), re.IGNORECASE)
        return status.read_schedule() if written else None

    def view(self, prefix: str, *, queue: bool = False) -> View:
        listing, user = status.listing(), user_name()
        hosts, reserved = hosts_of(listing, prefix), list(status.reservations())
        sizes, until = self._sizes(listing, hosts), self._until(listing, reserved, prefix)
        whole = not self.settings.cores and self._site.main and not self._site.main.rule.isdecimal()
        self._free = {}
        for host, cores in sizes.items():
            instance, end = listing.instances[self._site.usable[host]], until[host]
            fits = min(instance.available, hosts[host].free) >= cores and not (whole and listing.placed[host])
            if fits and not instance.state and end > time.time():
                self._free[instance.name] = Step(1, cores, None if end == math.inf else end)
        counts = Counter((step.cores, step.until) for step in self._free.values())
        running = {job.id: job for jobs in listing.placed.values() for job, _ in jobs}.values()
        own = [
            sum(job.owner == user and not job.name.startswith(prefix) for job in jobs)
            for jobs in (listing.waiting, running)
        ]
        steps = [Step(count, cores, end) for (cores, end), count in counts.items()]
        return View(steps, self._queue(listing, hosts, set(sizes), reserved) if queue else None, *own)

    def _until(self, listing: Listing, reserved: list[tuple[float, float, set[str]]], prefix: str) -> dict[str, float]:
        """When a pilot must have ended on each host."""
        offset = re.search(r"DURATION_OFFSET=(\d+)", self._site.tuning.get("params", ""), re.IGNORECASE)
        others = {job.id for job in listing.waiting if "h" not in job.state and not job.name.startswith(prefix)}
        claims = [(start, host) for job, start, host in status.planned(self._schedule() or "") if job in others]
        until = defaultdict[str, float](lambda: math.inf)
        for start, host in [*claims, *((start, host) for start, _, held in reserved for host in held)]:
            until[host] = min(until[host], start - (int(offset[1]) if offset else PADDING))
        return until

    def _queue(
        self, listing: Listing, hosts: dict[str, Host], usable: set[str], reserved: list[tuple[float, float, set[str]]]
    ) -> Queue:
        # Pilots do not give way to pilots, whoever's they are.
        jobs = [job for job in listing.waiting if job.state in ("qw", "Rq") and not job.name.startswith("gapfit-")]
        later = {job.id for job in _entries("-u", "*", "-s", "ha")} if jobs else set()  # they look like any other
        ours = defaultdict(set)
        for name, host in hosts.items():
            for pilot in host.ours:
                ours[pilot].add(name)
        free = {name for name, host in hosts.items() if host.up and host.free == host.slots}
        ends = {name: host.end for name, host in hosts.items() if host.end is not None and host.end < math.inf}
        waiting = wanted([job for job in jobs if job.id not in later], hosts, self._site)
        return build_queue(usable, Occupancy(free, ours, ends, reserved), waiting, self._reserves())

    def jobs(self, prefix: str) -> dict[str, Job]:
        entries = sorted(_entries("-u", user_name(), "-s", "prsz"), key=lambda entry: "z" not in entry.state)
        return {it.name: _job(it) for it in entries if pilot_named(it.name, prefix) is not None}

    def _destination(self, order: Order, environment: Environment | None) -> str:
        """Left to itself, the scheduler would gather loose slots from busy hosts."""
        if not (self.settings.backfill and environment and environment.rule in (FILL_UP, ROUND_ROBIN)):
            return self._site.queue
        ends = {name: step.until or math.inf for name, step in self._free.items() if step.cores >= order.cores}
        names = sorted((name for name in ends if ends[name] >= time.time() + order.seconds), key=ends.__getitem__)
        if len(names) < order.nodes:
            return self._site.queue
        if environment.rule == FILL_UP:
            return ",".join(names[-max(MOST_NAMED, order.nodes) :])
        for name in names[: order.nodes]:  # this rule takes a slot from each host that it is offered
            del self._free[name]
        return ",".join(names[: order.nodes])

    def submit(self, order: Order) -> str:
        settings, environment = self.settings, self._site.environment_for(order.nodes)
        slots = str(order.nodes * order.cores)
        if order.least is not None and settings.min_nodes < order.nodes:
            slots = f"{settings.min_nodes * order.cores}-{slots}"
        options = {"-A": settings.account, "-p": LOWEST_PRIORITY if settings.backfill else None}
        options |= {"-v": ",".join(passed_on())}
        argv = [
            *(word for option, value in options.items() if value for word in (option, value)),
            *self._wishes.passed,
            *("-hard", "-q", self._destination(order, environment), "-l", f"h_rt={math.ceil(order.seconds)}"),
            *(("-pe", environment.name, slots) if environment else ()),
            # No line of the script is a directive. It opens its own log, since qsub expands $ and : in paths.
            *("-N", order.name, "-C", "", "-S", "/bin/bash", "-b", "n", "-r", "n", "-sync", "n"),
            *("-wd", "/", "-o", "/dev/null", "-j", "y"),
        ]
        script = launch.job_script(
            "gridengine", settings, order.folder, order.nodes, cores=order.cores, seconds=order.seconds
        )
        try:
            output = ask("qsub", "-terse", *argv, stdin=script)
        except BatchError as error:
            raise error if status.unreached(error) else shell.verdict(error, _FULL, _REFUSED) from None
        if not (number := re.search(r"^\d+$", output, re.MULTILINE)):
            raise BatchError(f"qsub gave no job id: {output.strip()[-300:]}")
        return number[0]

    def cancel(self, names: Sequence[str]) -> None:
        try:
            if names:
                ask("qdel", *names)
        except shell.ExitError as error:
            lines = (error.stdout + error.stderr).strip().splitlines() or [""]
            if not all(re.search("does not exist|has deleted|for deletion|already in deletion", it) for it in lines):
                raise
