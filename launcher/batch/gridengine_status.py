"""What Grid Engine prints: hosts, jobs and plans."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple
from xml.etree.ElementTree import Element

from gapfit.launcher.batch import shell
from gapfit.launcher.batch.base import BatchError
from gapfit.launcher.batch.formats import document, parse_seconds
from gapfit.payload.environment import outside_job

_CLUSTER = (b"SGE_ROOT", b"SGE_CELL", b"SGE_ARCH", b"SGE_CLUSTER_NAME", b"SGE_QMASTER_PORT", b"SGE_EXECD_PORT")
_PASS = "::::::::\n"  # between the scheduler's passes, in the schedule file
_TAIL = 8 * 2**20  # of that file, which grows without end


class Instance(NamedTuple):
    """A queue on one host."""

    name: str
    slots: int
    available: int  # also within the host's own limit
    reserved: int  # in advance, and for now
    state: str  # letters, any of which keeps jobs away
    limit: float  # of a job's run time


class Entry(NamedTuple):
    """A job, or some tasks of an array."""

    id: str
    name: str
    owner: str
    state: str
    slots: int  # the least that it asks for; once it runs, what it has here
    tasks: int
    start: float | None
    seconds: float | None
    environment: str | None
    queues: tuple[str, ...]
    resources: tuple[str, ...]  # name=value, without its time limit


class Listing(NamedTuple):
    instances: dict[str, Instance]
    placed: dict[str, list[tuple[Entry, Instance]]]  # by host
    waiting: list[Entry]  # in the scheduler's order


def ask(*argv: str, stdin: str = "", limit: float = shell.TIME_LIMIT) -> str:
    env = outside_job() | {name: os.environb[name] for name in _CLUSTER if name in os.environb}
    zone = {} if argv[0] == "qsub" else {b"TZ": b"UTC0"}  # times are printed without their zone
    return shell.run(argv, env | zone, stdin, limit)


def unreached(error: BatchError) -> bool:
    """Whether the master gave no answer, rather than an unwelcome one."""
    return bool(re.search(r"commlib|unable to (send|contact)|failed receiving|did not answer", str(error), re.I))


def qstat(*options: str) -> Element:
    return document(ask("qstat", "-xml", *options), "job_info", "qstat")


def host_of(instance: str) -> str:
    """Commands differ in whether they print a host's domain."""
    return instance.rpartition("@")[2].partition(".")[0]


def parse_config(output: str) -> dict[str, str]:
    """What qconf shows."""
    return dict(re.findall(r"^(\w+) +(.*)$", output.replace("\\\n", " "), re.MULTILINE))


def _epoch(text: str | None) -> float | None:
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() if text else None


def _count(tasks: str) -> int:
    """`1-9:2,12` is six tasks."""
    runs = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", tasks)
    return sum(len(range(int(first), int(last or first) + 1, int(step or 1))) for first, last, step in runs) or 1


def parse_entry(job: Element) -> Entry:
    requests = {request.get("name"): request.text or "" for request in job.iterfind("hard_request")}
    seconds = min(parse_seconds(requests.pop(name, "")) for name in ("h_rt", "s_rt"))
    environment = job.find("requested_pe")
    return Entry(
        job.findtext("JB_job_number", ""),
        job.findtext("JB_name", ""),
        job.findtext("JB_owner", ""),
        job.findtext("state", ""),
        int(job.findtext("slots") or 1),
        _count(job.findtext("tasks", "")),
        _epoch(job.findtext("JAT_start_time")),
        None if seconds == math.inf else seconds,
        None if environment is None else environment.get("name"),
        tuple(queue.text or "" for queue in job.iterfind("hard_req_queue")),
        tuple(f"{name}={value}" for name, value in requests.items()),
    )


def _instance(queue: Element) -> Instance:
    values = {resource.get("name"): resource.text or "" for resource in queue.iterfind("resource")}
    slots, used, reserved = (int(queue.findtext(f"slots_{name}") or 0) for name in ("total", "used", "resv"))
    available = min(slots - used - reserved, int(float(values.get("slots", slots))))
    limit = min(parse_seconds(values.get(name, "")) for name in ("h_rt", "s_rt"))
    return Instance(queue.findtext("name", ""), slots, max(available, 0), reserved, queue.findtext("state", ""), limit)


def listing() -> Listing:
    """Everything in one answer, so that hosts and jobs agree."""
    root = qstat("-F", "slots,h_rt,s_rt", "-r", "-u", "*", "-s", "prs")
    instances, placed = {}, defaultdict[str, list[tuple[Entry, Instance]]](list)
    for queue in root.iter("Queue-List"):
        instance = _instance(queue)
        instances[instance.name] = instance
        placed[host_of(instance.name)] += [(parse_entry(job), instance) for job in queue.iterfind("job_list")]
    return Listing(instances, dict(placed), [parse_entry(job) for job in root.iterfind("job_info/job_list")])


def error_of(job: str) -> str:
    """Why it is in the error state. It may just have gone, which must not hide the other jobs."""
    try:
        said = document(ask("qstat", "-xml", "-j", job), "detailed_job_info", "qstat").findtext(".//QIM_message")
    except BatchError:
        said = None
    return (said or "").split("]: ")[-1] or "it is in the error state"


def read_schedule() -> str | None:
    """The scheduler's latest plans, where the site lets it write them and us read them."""
    root, cell = os.environ.get("SGE_ROOT", "/var/lib/gridengine"), os.environ.get("SGE_CELL", "default")
    try:
        with open(f"{root}/{cell}/common/schedule", "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - _TAIL, 0))
            return file.read().decode(errors="replace")
    except OSError:
        return None


def planned(schedule: str) -> Iterator[tuple[str, float, str]]:
    """Job, start and host. The last pass may be half written, so the one before it fills in for missing jobs."""
    seen: set[str] = set()
    for text in reversed(schedule.rsplit(_PASS, 2)[-2:]):
        lines = re.findall(r"^(\d+):\d+:RESERVING:(\d+):\d+:Q:([^:]+):slots:", text, re.MULTILINE)
        yield from ((job, float(start), host_of(name)) for job, start, name in lines if job not in seen)
        seen = {job for job, _, _ in lines}


def reservations() -> Iterator[tuple[float, float, set[str]]]:
    """Start, end and hosts of each advance reservation."""
    ids = [it.text or "" for it in document(ask("qrstat", "-xml", "-u", "*"), "qrstat", "qrstat").iter("id")]
    if ids:
        for it in document(ask("qrstat", "-xml", "-ar", ",".join(ids)), "qrstat", "qrstat"):
            hosts = {host_of(slots.get("queue_instance", "")) for slots in it.iter("granted_slots")}
            yield _epoch(it.findtext("start_time")) or 0.0, _epoch(it.findtext("end_time")) or math.inf, hosts
