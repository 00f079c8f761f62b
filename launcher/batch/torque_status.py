"""What Torque prints, and what the settings ask of it."""

import math
import re
import shlex
from collections import Counter
from typing import NamedTuple
from xml.etree.ElementTree import Element

from gapfit.launcher.batch import shell
from gapfit.launcher.batch.formats import document, parse_seconds
from gapfit.launcher.batch.pbs_output import environment
from gapfit.launcher.rules import qsub
from gapfit.launcher.rules.model import Refusal
from gapfit.launcher.settings import Settings
from gapfit.payload.errors import FieldError

# A pilot's size, name and log are gapfit's to choose: the budget and the finding of lost pilots depend on them.
_RESERVED = ("name", "nodes", "walltime", "-o", "-e", "-j", "-t", "-r", "-S", "-K")


class Node(NamedTuple):
    name: str
    cores: int
    open: bool  # to more jobs
    up: bool
    jobs: Counter[str]  # the cores of each
    properties: frozenset[str]
    gpus: int
    memory: float


class Entry(NamedTuple):
    id: str
    name: str
    owner: str
    state: str
    queue: str
    submitted: float
    start: float | None
    end: float | None  # by its limit, until it has ended
    seconds: float
    status: int | None
    resources: dict[str, str]
    comment: str


def ask(*argv: str, stdin: str = "", limit: float = shell.TIME_LIMIT) -> str:
    return shell.run(argv, environment(), stdin, limit)


def _number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"-?\d+", text) else None


def _node(node: Element) -> Node:
    jobs = Counter[str]()
    for cores, job in re.findall(r"([\d,-]+)/([^,\s]+)", node.findtext("jobs", "")):  # 0/7.x,1/7.x or 0-1,3/7.x
        jobs[job] += sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)-?(\d*)", cores))
    states = set(node.findtext("state", "").split(","))
    memory = re.search(r"physmem=(\d+)kb", node.findtext("status", ""))
    return Node(
        name := node.findtext("name", ""),
        _number(node.findtext("np")) or 1,
        states == {"free"},
        states <= {"free", "job-exclusive", "job-sharing", "busy", "reserve"},
        jobs,
        frozenset([name, *node.findtext("properties", "").split(",")]),
        _number(node.findtext("gpus")) or 0,
        int(memory[1]) * 1024 if memory else math.inf,
    )


def nodes() -> list[Node]:
    return [_node(node) for node in document(ask("pbsnodes", "-x"), "Data", "pbsnodes").iterfind("Node")]


def _entry(job: Element) -> Entry:
    resources = {it.tag: it.text or "" for it in job.iterfind("Resource_List/*")}
    seconds = parse_seconds(resources.get("walltime", ""))
    start = _number(job.findtext("start_time"))
    return Entry(
        job.findtext("Job_Id", ""),
        job.findtext("Job_Name", ""),
        job.findtext("Job_Owner", "").rpartition("@")[0],
        job.findtext("job_state", ""),
        job.findtext("queue", ""),
        _number(job.findtext("qtime")) or 0,
        start,
        _number(job.findtext("comp_time")) or (start + seconds if start and seconds < math.inf else None),
        seconds,
        _number(job.findtext("exit_status")),
        resources,
        job.findtext("comment", ""),
    )


def entries(*options: str) -> list[Entry]:
    output = ask("qstat", "-x", *options)  # older versions print nothing when there are no jobs
    return [_entry(job) for job in document(output, "Data", "qstat").iterfind("Job")] if output.strip() else []


def records(option: str) -> dict[str, dict[str, str]]:
    """The server (-B) or the queues (-Q), which have no XML form. A long value goes on after a tab."""
    parts = re.split(r"^(?:Server|Queue): (\S+)$", ask("qstat", option, "-f").replace("\n\t", ""), flags=re.MULTILINE)
    attributes = (dict(re.findall(r"^ +(\S+) = (.*)$", part, re.MULTILINE)) for part in parts[2::2])
    return dict(zip(parts[1::2], attributes, strict=True))


def has_features(node: Node, features: str) -> bool:
    """All of `a:b`, or any of `a|b`."""
    return all(not node.properties.isdisjoint(it.split("|")) for it in features.split(":") if it)


def directive(field: str, *words: str) -> str:
    """qsub takes quotes as a shell does and expands nothing, but a line's end would start another directive."""
    if not all(word.isprintable() and word for word in words):
        raise FieldError(field, f"`{field}` cannot hold an empty word, a line break or a tab on Torque: take it out")
    return f"#PBS {shlex.join(words)}"


class Wishes:
    """What the settings ask for."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        given = qsub.Job()
        try:
            given.read(settings.submit_args)
        except Refusal as refusal:
            raise FieldError("submit_args", f"`submit_args`: {refusal}") from None
        clashes = [name for name in _RESERVED if name in given.options] + list(given.unclear.values())
        if clashes := clashes + [word for word in settings.submit_args if word in ("-I", "-z")]:
            cure = "shape pilots with `max_nodes`, `max_time`, `cores` and -l feature=NAME"
            raise FieldError("submit_args", f"`submit_args` cannot hold {clashes[0]}, which gapfit decides: {cure}")
        self.options = given.options
        self.queue = given.options.get("queue", settings.queue)
        self.account = given.options.get("account", settings.account)
        self.features = given.options.get("-l feature", "")
        self.directives = [directive("submit_args", *settings.submit_args)] if settings.submit_args else []
        if self.account and "account" not in given.options:
            self.directives.append(directive("account", "-A", self.account))

    def allow(self, node: Node) -> bool:
        settings = self._settings
        enough = node.cores >= (settings.cores or 1) and node.gpus >= (settings.gpus or 0)
        return enough and node.memory >= (settings.memory or 0) and has_features(node, self.features)
