"""Slurm, through its command-line clients.

A free node is usable until the earliest reservation, or planned start of a waiting job, that names it.
`sbatch --test-only` cannot find gaps, and `--time-min` grants only the minimum before 25.05.3, so neither is used.
"""

import math
import os
import re
import time
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from gapfit.launcher.batch import shell
from gapfit.launcher.batch.base import (
    Allocation,
    BatchError,
    BatchSystem,
    Job,
    JobState,
    Order,
    QueueFullError,
    RefusedError,
)
from gapfit.launcher.batch.slurm_nodes import SINFO_FORMAT, Node, Wishes, expand, parse_nodes
from gapfit.launcher.pilots import launch
from gapfit.launcher.planner.model import Machine, Step, View
from gapfit.launcher.settings import Settings
from gapfit.payload.environment import outside_job
from gapfit.payload.errors import FieldError, suggest
from gapfit.payload.units import parse_duration
from gapfit.pilot.grant import parse_cores

NICE = 1_000_000_000  # above any site's priority weights, so that every other job goes first
_STATES = {
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_HOLD", "RESV_DEL_HOLD"), JobState.QUEUED),
    **dict.fromkeys(("COMPLETED", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL"), JobState.EXITED),
    **dict.fromkeys(("CANCELLED", "TIMEOUT", "PREEMPTED", "DEADLINE"), JobState.REMOVED),
}  # any other state may still hold nodes, and counts as running
_UNRUNNABLE = re.compile(r"Partition(TimeLimit|NodeLimit|Config)|Invalid(Account|QOS)|BadConstraints|PerJobLimit")
_FULL = re.compile(r"MaxSubmit|GrpSubmit|temporarily unavailable", re.IGNORECASE)
_REFUSED = re.compile(
    r"invalid|unrecognized option|not available|denied|violates|not permitted|can ?not be satisfied", re.IGNORECASE
)
_FREE = ("idle", "plnd", "idle~")  # the last is powered down, and wakes for a job
_SHARED = ("mix", "mix-")


def _ask(*argv: str, stdin: str = "", limit: float = shell.TIME_LIMIT) -> str:
    # A user's own SQUEUE_* and SINFO_* defaults would hide jobs and nodes.
    hides = (b"SQUEUE_", b"SINFO_", b"SCANCEL_", b"SBATCH_WAIT", b"SBATCH_ARRAY")
    env = {name: value for name, value in outside_job().items() if not name.startswith(hides)}
    return shell.run(argv, env | {b"SLURM_TIME_FORMAT": b"%s"}, stdin, limit)


def _records(output: str, key: str) -> list[dict[str, str]]:
    """The lines of `scontrol show ... -o`."""
    return [dict(re.findall(r"(\w+)=(\S*)", line)) for line in output.splitlines() if line.startswith(key)]


def _epoch(text: str) -> float | None:
    return float(text) if text.isdigit() else None


def _limit(text: str) -> float | None:
    """Slurm's [D-]HH:MM:SS, or UNLIMITED."""
    return parse_duration(text) if text[:1].isdigit() else None


class Slurm(BatchSystem):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._wishes = Wishes(settings)

    @staticmethod
    def answers() -> bool:
        try:
            _ask("sinfo", "--noheader", "--summarize", limit=30)
        except BatchError as error:
            return bool(re.search("Unable to contact|timed out|did not answer", str(error)))  # there, but down
        return True

    @staticmethod
    def allocation() -> Allocation | None:
        if "SLURM_JOB_CPUS_PER_NODE" not in os.environ:
            return None
        end = _epoch(os.environ.get("SLURM_JOB_END_TIME", ""))  # set from Slurm 23.02 on
        if end is None:
            end = _epoch(_ask("squeue", "--noheader", f"--jobs={os.environ['SLURM_JOB_ID']}", "--format=%e").strip())
        # Under salloc we are on the login node, which the nodes may reach only on srun's own ports.
        launcher = [] if "SLURMD_NODENAME" in os.environ else ["srun", "--mpi=pmi2"]
        return Allocation("slurm", parse_cores(os.environ["SLURM_JOB_CPUS_PER_NODE"]), end, launcher)

    @cached_property
    def _partition(self) -> dict[str, str]:
        output = _ask("scontrol", "--all", "--oneliner", "show", "partition")
        known = {record["PartitionName"]: record for record in _records(output, "PartitionName=")}
        default = next((name for name, record in known.items() if record.get("Default") == "YES"), None)
        if (name := self._wishes.partition or default) is None:
            raise FieldError("system", f"Slurm has no default partition: set `queue` to one of {', '.join(known)}")
        if name not in known:
            raise FieldError("queue", f"Slurm has no partition {name!r}: {suggest(name, known)}")
        return known[name]

    def _nodes(self) -> list[Node]:
        partition = f"--partition={self._partition['PartitionName']}"
        output = _ask("sinfo", "--Node", "--noheader", partition, f"--format={SINFO_FORMAT}")
        return [node for node in parse_nodes(output) if self._wishes.allow(node)]

    def machine(self) -> Machine:
        vars(self).pop("_partition", None)
        partition, settings = self._partition, self.settings
        config = dict(re.findall(r"^(\w+)\s*= (.*)$", _ask("scontrol", "show", "config"), re.MULTILINE))
        tuning = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", config.get("SchedulerParameters", ""))}
        if not (sizes := Counter(settings.cores or node.cores for node in self._nodes())):
            asks = [name for name in ("cores", "memory", "gpus", "submit_args") if getattr(settings, name)] or ["queue"]
            what = " and ".join(f"`{name}`" for name in asks)
            cure = "`sinfo --format='%c %m %G %f'` shows what they have"
            raise FieldError(asks[0], f"no node of partition {partition['PartitionName']} satisfies {what}: {cure}")
        longest = _limit(partition.get("MaxTime", ""))
        if settings.backfill:  # Slurm plans no further ahead, so a longer pilot could push a waiting job back
            longest = min(longest or math.inf, tuning.get("bf_window", 1440) * 60)
        most = partition.get("MaxNodes", "")
        return Machine(
            [Step(count, cores) for cores, count in sizes.items()],
            queue=partition["PartitionName"],
            max_seconds=longest,
            min_nodes=int(partition.get("MinNodes") or 1),
            max_nodes=int(most) if most.isdigit() else None,
            grain=60,
            resolution=tuning.get("bf_resolution", 60),
            latency=tuning.get("bf_interval", 30),
            shared="cons_" in config.get("SelectType", "") and partition.get("OverSubscribe") != "EXCLUSIVE",
            warnings=self._warnings(config) if settings.backfill else [],
        )

    @staticmethod
    def _warnings(config: dict[str, str]) -> list[str]:
        warnings = []
        if "jobs" in config.get("PrivateData", ""):
            warnings.append("this site hides other users' jobs (PrivateData), so gaps look longer than they are")
        if config.get("SchedulerType", "sched/backfill") != "sched/backfill":
            warnings.append("this site does not backfill, so pilots start only when no other job waits")
        return warnings

    def view(self, prefix: str, *, queue: bool = False) -> View:
        return View(self._steps(prefix))

    def _steps(self, prefix: str) -> list[Step]:
        share = self.settings.cores
        free = {
            node.name: share or node.cores
            for node in self._nodes()
            if node.state in _FREE or (share and node.state in _SHARED and node.idle_cores >= share)
        }
        if not free or self._partition.get("State", "UP") != "UP":
            return []
        until = dict.fromkeys(free, math.inf)
        for start, names in self._claims(prefix):
            for name in until.keys() if names is None else names & until.keys():
                until[name] = min(until[name], start)
        counts = Counter((free[name], end) for name, end in until.items() if end > time.time())
        return [Step(count, cores, None if end == math.inf else end) for (cores, end), count in counts.items()]

    def _claims(self, prefix: str) -> list[tuple[float, set[str] | None]]:
        """When others will want which nodes. None stands for any of them."""
        claims: list[tuple[float, set[str] | None]] = []
        output = _ask("squeue", "--all", "--noheader", "--states=PENDING", "--format=%S|%Y|%r|%P|%j")
        for start, hosts, reason, partitions, name in re.findall(r"^(\d+)\|(.*?)\|(.*?)\|(.*?)\|(.*)$", output, re.M):
            if name.startswith(prefix):
                continue
            first_in_line = reason == "Resources" and self._partition["PartitionName"] in partitions.split(",")
            if planned := expand(hosts):
                claims.append((float(start), planned))
            elif first_in_line and float(start) > time.time():  # due beyond the backfill window
                claims.append((float(start), None))
        for record in _records(_ask("scontrol", "--oneliner", "show", "reservation"), "ReservationName="):
            begins, ends = _epoch(record.get("StartTime", "")), _epoch(record.get("EndTime", ""))
            if begins and (ends is None or ends > time.time()):
                claims.append((begins, expand(record.get("Nodes", ""))))
        return claims

    def jobs(self, prefix: str) -> dict[str, Job]:
        output = _ask("squeue", "--all", "--me", "--noheader", "--states=all", "--format=%j|%i|%T|%S|%e|%r")
        jobs = {}
        line = rf"^({re.escape(prefix)}\d+)\|(\d+)\|(\w+)\|(.*?)\|(.*?)\|(.*)$"
        for name, number, word, start, end, reason in re.findall(line, output, re.MULTILINE):
            state = _STATES.get(word, JobState.RUNNING)
            if state == JobState.QUEUED:
                reason = "" if reason == "None" else reason
                jobs[name] = Job(number, JobState.UNRUNNABLE if _UNRUNNABLE.search(reason) else state, reason=reason)
            else:
                jobs[name] = Job(number, state, _epoch(start), _epoch(end), word)
        return jobs

    def submit(self, order: Order) -> str:
        settings = self.settings
        options = {"partition": self._partition["PartitionName"], "account": settings.account}
        options |= {"nice": str(NICE) if settings.backfill else None, "export": "ALL"}
        options |= {"mem": f"{math.ceil(settings.memory / 2**20)}M" if settings.memory else None}
        options |= {"gres": f"gpu:{settings.gpus}" if settings.gpus else None}
        share = [f"--cpus-per-task={order.cores}"] if settings.cores else ["--exclusive", f"--mincpus={order.cores}"]
        argv = [
            *(f"--{name}={value}" for name, value in options.items() if value),
            *settings.submit_args,
            *(f"--job-name={order.name}", f"--nodes={order.nodes}", "--ntasks-per-node=1", *share),
            *(f"--time={math.ceil(order.seconds / 60)}", "--no-requeue"),
            *(f"--chdir={order.folder}", f"--output={order.folder.replace('%', '%%')}/{launch.LOG}"),
        ]
        script = launch.job_script("slurm", settings, order.folder, order.nodes, seconds=order.seconds)
        try:
            output = _ask("sbatch", "--parsable", *argv, stdin=script)
        except BatchError as error:
            kind = QueueFullError if _FULL.search(str(error)) else RefusedError if _REFUSED.search(str(error)) else None
            raise (kind or BatchError)(str(error)) from None
        if not (number := re.search(r"^(\d+)(;.*)?$", output, re.MULTILINE)):
            raise BatchError(f"sbatch gave no job id: {output.strip()[-300:]}")
        return number[1]

    def cancel(self, names: Sequence[str]) -> None:
        for name in names:
            _ask("scancel", f"--user={os.getuid()}", f"--name={name}")
