"""Slurm, through its command-line clients.

A free node is usable until the earliest reservation, or planned start of a waiting job, that names it.
`sbatch --test-only` cannot find gaps. `--time-min` grants only the minimum before 25.05.3, so it is used only
where other users' jobs are hidden.
"""

import math
import os
import re
import time
from collections import Counter
from collections.abc import Sequence

from gapfit.launcher.batch.base import Allocation, BatchError, BatchSystem, Job, JobState, Order
from gapfit.launcher.batch.misfits import no_node
from gapfit.launcher.batch.shell import verdict
from gapfit.launcher.batch.slurm_jobs import LISTING, NICE, REQUESTS, Listed, parse_listing, parse_requests
from gapfit.launcher.batch.slurm_nodes import SINFO_FORMAT, Node, Wishes, expand, parse_nodes
from gapfit.launcher.batch.slurm_queue import Reservation, Scene, read_queue
from gapfit.launcher.batch.slurm_site import Site, ask, epoch, records, time_limit
from gapfit.launcher.pilots import launch
from gapfit.launcher.planner.model import Machine, Step, View
from gapfit.launcher.settings import Settings
from gapfit.pilot.grant import parse_cores

_STATES = {
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_HOLD", "RESV_DEL_HOLD"), JobState.QUEUED),
    **dict.fromkeys(("COMPLETED", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL"), JobState.EXITED),
    **dict.fromkeys(("CANCELLED", "TIMEOUT", "DEADLINE"), JobState.REMOVED),
    "PREEMPTED": JobState.PREEMPTED,
    "SUSPENDED": JobState.SUSPENDED,
}  # any other state may still hold nodes, and counts as running
_UNRUNNABLE = re.compile(r"Partition(TimeLimit|NodeLimit|Config)|Invalid(Account|QOS)|BadConstraints|PerJobLimit")
_FULL = re.compile(r"MaxSubmit|GrpSubmit|temporarily unavailable", re.IGNORECASE)
_REFUSED = re.compile(
    r"invalid|unrecognized option|not available|denied|violates|not permitted|can ?not be satisfied", re.IGNORECASE
)
_FREE = ("idle", "plnd", "idle~")  # the last is powered down, and wakes for a job
_SHARED = ("mix", "mix-")


def _reservations(now: float) -> list[Reservation]:
    found = records(ask("scontrol", "--oneliner", "show", "reservation"), "ReservationName=")
    spans = [(epoch(it.get("StartTime", "")), epoch(it.get("EndTime", "")) or math.inf, it) for it in found]
    return [(start, end, expand(it.get("Nodes", ""))) for start, end, it in spans if start and end > now]


class Slurm(BatchSystem):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._wishes = Wishes(settings)
        self._site = Site(self._wishes)

    @staticmethod
    def answers() -> bool:
        try:
            ask("sinfo", "--noheader", "--summarize", limit=30)
        except BatchError as error:
            return bool(re.search("Unable to contact|timed out|did not answer", str(error)))  # there, but down
        return True

    @staticmethod
    def allocation() -> Allocation | None:
        if "SLURM_JOB_CPUS_PER_NODE" not in os.environ:
            return None
        end = epoch(os.environ.get("SLURM_JOB_END_TIME", ""))  # set from Slurm 23.02 on
        if end is None:
            end = epoch(ask("squeue", "--noheader", f"--jobs={os.environ['SLURM_JOB_ID']}", "--format=%e").strip())
        # Under salloc we are on the login node, which the nodes may reach only on srun's own ports.
        launcher = [] if "SLURMD_NODENAME" in os.environ else ["srun", "--mpi=pmi2"]
        return Allocation("slurm", parse_cores(os.environ["SLURM_JOB_CPUS_PER_NODE"]), end, launcher)

    def _nodes(self, *, everywhere: bool = False) -> list[Node]:
        which = "--all" if everywhere else f"--partition={self._site.ours.name}"
        return parse_nodes(ask("sinfo", "--Node", "--noheader", which, f"--Format={SINFO_FORMAT}"))

    def _usable(self, nodes: Sequence[Node]) -> list[Node]:
        return [node for node in nodes if node.name in self._site.ours.hosts and self._wishes.allow(node)]

    def machine(self) -> Machine:
        self._site = site = Site(self._wishes)
        partition, settings = site.ours, self.settings
        if not (sizes := Counter(settings.cores or node.size.cores for node in self._usable(self._nodes()))):
            raise no_node(settings, f"partition {partition.name}", "sinfo --format='%c %m %G %f'")
        longest = partition.max_seconds
        if settings.backfill:  # Slurm plans no further ahead, so a longer pilot could push a waiting job back
            longest = min(longest or math.inf, site.tuning("bf_window", 1440) * 60)
        return Machine(
            [Step(count, cores) for cores, count in sizes.items()],
            queue=partition.name,
            max_seconds=longest,
            min_nodes=partition.min_nodes,
            max_nodes=partition.max_nodes,
            max_jobs=site.terms.max_jobs,
            grain=60,
            resolution=site.tuning("bf_resolution", 60),
            latency=site.tuning("bf_interval", 30),
            shared=site.shares(partition),
            blind=site.blind,
            preemptible=site.preemptible,
            warnings=site.warnings() if settings.backfill else [],
        )

    def view(self, prefix: str, *, queue: bool = False) -> View:
        queue = queue and not self._site.blind
        nodes = self._nodes(everywhere=queue)
        jobs = parse_listing(ask("squeue", "--all", "--noheader", f"--format={LISTING}"))
        now, usable, me = time.time(), self._usable(nodes), str(os.getuid())
        reservations = _reservations(now)
        theirs = [job for job in jobs if job.pilot(prefix) is None]
        until = self._until(theirs, reservations, now)
        waiting = sum(job.size for job in theirs if job.user == me and job.state == "PENDING")
        running = sum(job.user == me and job.state != "PENDING" for job in theirs)
        view = View(self._steps(usable, until, now), None, waiting, running)
        if not queue:
            return view
        requests = {}
        if any(job.waits_for_nodes for job in theirs):
            options = "--all", "--noheader", "--noconvert", "--states=PENDING", f"--Format={REQUESTS}"
            requests = parse_requests(ask("squeue", *options), now)
        scene, names = Scene(now, nodes, jobs, reservations, until), frozenset(node.name for node in usable)
        found = read_queue(self._site, scene, requests, prefix=prefix, usable=names, pilot=self._wishes.share)
        return view._replace(queue=found)

    def _steps(self, nodes: Sequence[Node], until: dict[str, float], now: float) -> list[Step]:
        share = self.settings.cores
        counts = Counter(
            (share or node.size.cores, end)
            for node in nodes
            if node.state in _FREE or (share and node.state in _SHARED and node.idle.holds(self._wishes.share))
            if (end := until.get(node.name, math.inf)) > now and self._site.ours.up
        )
        return [Step(count, cores, None if end == math.inf else end) for (cores, end), count in counts.items()]

    def _until(self, jobs: Sequence[Listed], reservations: Sequence[Reservation], now: float) -> dict[str, float]:
        """When others will first want each node."""
        ours, claims = self._site.ours, [(start, hosts) for start, _, hosts in reservations]
        for job in jobs:
            if job.state == "PENDING" and (start := epoch(job.start)):
                first_in_line = job.reason == "Resources" and ours.name in job.partitions.split(",")
                if planned := expand(job.planned):
                    claims.append((start, planned))
                elif first_in_line and start > now:  # due beyond the backfill window
                    claims.append((start, ours.hosts))
        until: dict[str, float] = {}
        for start, hosts in sorted(claims, key=lambda claim: -claim[0]):
            until |= dict.fromkeys(hosts, start)
        return until

    def jobs(self, prefix: str) -> dict[str, Job]:
        output = ask("squeue", "--all", "--me", "--noheader", "--states=all", "--format=%j|%i|%T|%S|%e|%r")
        jobs = {}
        line = rf"^({re.escape(prefix)}\d+)\|(\d+)\|(\w+)\|(.*?)\|(.*?)\|(.*)$"
        for name, number, word, start, end, reason in re.findall(line, output, re.MULTILINE):
            state = _STATES.get(word, JobState.RUNNING)
            if state == JobState.QUEUED:
                reason = "" if reason == "None" else reason
                jobs[name] = Job(number, JobState.UNRUNNABLE if _UNRUNNABLE.search(reason) else state, reason=reason)
            else:
                jobs[name] = Job(number, state, epoch(start), epoch(end), word)
        return jobs

    def submit(self, order: Order) -> str:
        settings = self.settings
        options = {"partition": self._site.ours.name, "account": settings.account}
        options |= {"nice": str(NICE) if settings.backfill else None, "export": "ALL"}
        options |= {"mem": f"{math.ceil(settings.memory / 2**20)}M" if settings.memory else None}
        options |= {"gres": f"gpu:{settings.gpus}" if settings.gpus else None}
        share = [f"--cpus-per-task={order.cores}"] if settings.cores else ["--exclusive", f"--mincpus={order.cores}"]
        shape = [f"--nodes={order.nodes}", "--ntasks-per-node=1"]
        if order.least is not None:  # with --ntasks-per-node, Slurm would give a range its fewest nodes
            fewest = min(max(settings.min_nodes, self._site.ours.min_nodes), order.nodes)
            shape = [f"--nodes={fewest}-{order.nodes}", f"--time-min={math.ceil(order.least / 60)}"]
        argv = [
            *(f"--{name}={value}" for name, value in options.items() if value),
            *settings.submit_args,
            *(f"--job-name={order.name}", *shape, *share),
            *(f"--time={math.ceil(order.seconds / 60)}", "--no-requeue"),
            *(f"--chdir={order.folder}", f"--output={order.folder.replace('%', '%%')}/{launch.LOG}"),
        ]
        script = launch.job_script("slurm", settings, order.folder, order.nodes, seconds=order.seconds)
        try:
            output = ask("sbatch", "--parsable", *argv, stdin=script)
        except BatchError as error:
            raise verdict(error, _FULL, _REFUSED) from None
        if not (number := re.search(r"^(\d+)(;.*)?$", output, re.MULTILINE)):
            raise BatchError(f"sbatch gave no job id: {output.strip()[-300:]}")
        return number[1]

    def cancel(self, names: Sequence[str]) -> None:
        for name in names:
            ask("scancel", f"--user={os.getuid()}", f"--name={name}")

    def trim(self, name: str, seconds: float) -> None:
        minutes = max(int(seconds // 60), 1)  # 0 would mean no limit
        output = ask("squeue", "--all", "--me", "--noheader", "--states=RUNNING", f"--name={name}", "--format=%A|%l")
        for number, limit in re.findall(r"^(\d+)\|(\S+)$", output, re.MULTILINE):
            if minutes * 60 < (time_limit(limit) or math.inf):  # an operator would be allowed to raise it
                ask("scontrol", "update", f"JobId={number}", f"TimeLimit={minutes}")
