"""What seldom changes about a Slurm cluster: its partitions, its configuration, and this user's limits."""

import re
from functools import cached_property
from typing import NamedTuple

from gapfit.launcher.batch import shell
from gapfit.launcher.batch.base import BatchError
from gapfit.launcher.batch.misfits import known_queue
from gapfit.launcher.batch.slurm_nodes import Wishes, expand
from gapfit.launcher.batch.submitter import user_name
from gapfit.payload.environment import outside_job

DEEPEST = 50  # waiting jobs for which the planner keeps nodes


def ask(*argv: str, stdin: str = "", limit: float = shell.TIME_LIMIT) -> str:
    # A user's own SQUEUE_* and SINFO_* defaults would hide jobs and nodes.
    hides = (b"SQUEUE_", b"SINFO_", b"SCANCEL_", b"SBATCH_WAIT", b"SBATCH_ARRAY")
    env = {name: value for name, value in outside_job().items() if not name.startswith(hides)}
    return shell.run(argv, env | {b"SLURM_TIME_FORMAT": b"%s", b"SLURM_BITSTR_LEN": b"0"}, stdin, limit)


def records(output: str, key: str) -> list[dict[str, str]]:
    """The lines of `scontrol show ... -o`."""
    return [dict(re.findall(r"(\w+)=(\S*)", line)) for line in output.splitlines() if line.startswith(key)]


def epoch(text: str) -> float | None:
    return float(text) if text.isdigit() else None


def time_limit(text: str) -> float | None:
    """Slurm's [[D-]HH:]MM:SS. None for a word, such as UNLIMITED."""
    if not (clock := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text)):
        return None
    days, hours, minutes, seconds = map(int, clock.groups("0"))
    return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)


class Partition(NamedTuple):
    name: str
    hosts: frozenset[str]
    up: bool
    default: bool
    tier: int
    max_seconds: float | None
    min_nodes: int
    max_nodes: int | None
    exclusive: bool
    preempt_mode: str
    qos: str


def _partition(record: dict[str, str]) -> Partition:
    most = record.get("MaxNodes", "")
    return Partition(
        record["PartitionName"],
        expand(record.get("Nodes", "")),
        up=record.get("State", "UP") == "UP",
        default=record.get("Default") == "YES",
        tier=int(record.get("PriorityTier") or 1),
        max_seconds=time_limit(record.get("MaxTime", "")),
        min_nodes=int(record.get("MinNodes") or 1),
        max_nodes=int(most) if most.isdigit() else None,
        exclusive=record.get("OverSubscribe") == "EXCLUSIVE",
        preempt_mode=record.get("PreemptMode", "OFF"),
        qos=record.get("QoS", ""),
    )


class Terms(NamedTuple):
    """What the accounting database says of our pilots."""

    max_jobs: int | None = None
    preempted_by_qos: bool = False


def _table(*query: str, columns: str) -> list[list[str]]:
    output = ask("sacctmgr", "--noheader", "--parsable2", "show", *query, f"format={columns}", limit=20)
    return [row for line in output.splitlines() if len(row := line.split("|")) == columns.count(",") + 1]


class Site:
    """Each part is asked for once, when it is first needed."""

    def __init__(self, wishes: Wishes) -> None:
        self._wishes = wishes

    @cached_property
    def partitions(self) -> dict[str, Partition]:
        output = ask("scontrol", "--all", "--oneliner", "show", "partition")
        return {record["PartitionName"]: _partition(record) for record in records(output, "PartitionName=")}

    @cached_property
    def ours(self) -> Partition:
        known = self.partitions
        name = self._wishes.partition or next((it.name for it in known.values() if it.default), None)
        return known[known_queue(name, known, "Slurm", "partition")]

    @cached_property
    def _config(self) -> dict[str, str]:
        return dict(re.findall(r"^(\w+)\s*= (.*)$", ask("scontrol", "show", "config"), re.MULTILINE))

    def says(self, setting: str, word: str) -> bool:
        return word in self._config.get(setting, "").lower()

    def tuning(self, name: str, default: int) -> int:
        found = re.search(rf"\b{name}=(\d+)", self._config.get("SchedulerParameters", ""))
        return int(found[1]) if found else default

    @property
    def blind(self) -> bool:
        return self.says("PrivateData", "jobs")

    @property
    def depth(self) -> int:
        """Backfill keeps nodes for every job that it looks at."""
        return min(DEEPEST, self.tuning("bf_max_job_test", DEEPEST), self.tuning("bf_max_job_part", 0) or DEEPEST)

    def shares(self, partition: Partition) -> bool:
        return self.says("SelectType", "cons_") and not partition.exclusive

    @property
    def preemptible(self) -> bool:
        return self._preempted_by_tier(self.ours) or self.terms.preempted_by_qos

    def _beside(self, partition: Partition) -> list[Partition]:
        return [other for other in self.partitions.values() if other.up and not other.hosts.isdisjoint(partition.hosts)]

    def _preempted_by_tier(self, partition: Partition) -> bool:
        enabled = self.says("PreemptType", "partition_prio") and partition.preempt_mode not in ("OFF", "GANG")
        return enabled and any(other.tier > partition.tier for other in self._beside(partition))

    @cached_property
    def terms(self) -> Terms:
        """The controller's own copy, in `scontrol show assoc_mgr`, has neither default QOS nor who preempts whom."""
        if not self.says("AccountingStorageType", "slurmdbd"):
            return Terms()
        user, cluster = user_name(), self._config.get("ClusterName", "")
        try:
            query = "user", f"name={user}", "withassoc", f"cluster={cluster}"
            associations = _table(*query, columns="defaultaccount,account,partition,maxsubmit,defaultqos,qos")
            rows = _table("qos", columns="name,maxsubmitjobsperuser,preempt,preemptmode")
        except BatchError:  # jobs run without the database, and Slurm then enforces its limits by refusing
            return Terms()
        _, most, default, allowed = max(  # the one for this partition comes before the general one
            (
                (partition, most, qos, allowed)
                for usual, account, partition, most, qos, allowed in associations
                if account == (self._wishes.account or usual).lower() and partition in ("", self.ours.name)
            ),
            default=("", "", "", ""),
        )
        qos = (self._wishes.qos or default or (allowed if allowed and "," not in allowed else "normal")).lower()
        limits, modes = {row[0]: row[1] for row in rows}, {row[0]: row[3] for row in rows}
        most = limits.get(self.ours.qos) or limits.get(qos) or most  # the first that is set overrides the others
        preempted = any(qos in row[2].split(",") for row in rows) and self.says("PreemptType", "qos")
        enforced = most.isdigit() and most != "0" and self.says("AccountingStorageEnforce", "limits")
        return Terms(int(most) if enforced else None, preempted and modes.get(qos) != "off")

    def warnings(self) -> list[str]:
        """For one who fills gaps."""
        ours, warnings = self.ours, []
        if self.blind and not self.preemptible:
            warnings.append(
                "this site hides other users' jobs (PrivateData), so Slurm shapes pilots of an hour at most, "
                "and nodes cannot be given back"
            )
        if not self.says("SchedulerType", "backfill"):
            warnings.append("this site does not backfill, so pilots start only when no other job waits")
        beside = self._beside(ours)
        if not self.preemptible and (better := next(filter(self._preempted_by_tier, beside), None)):
            warnings.append(
                f'partition {better.name} can be preempted: with queue = "{better.name}", Slurm takes nodes back itself'
            )
        elif lower := next((other for other in beside if other.tier < ours.tier), None):
            warnings.append(f"partition {ours.name} has a higher tier than {lower.name}, so pilots go before its jobs")
        return warnings
