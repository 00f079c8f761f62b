"""Which of Grid Engine's hosts and parallel environments a job may use, be it a pilot or another's."""

from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from gapfit.launcher.batch import shell
from gapfit.launcher.batch.formats import document
from gapfit.launcher.batch.gridengine_status import ask, host_of, parse_config, unreached
from gapfit.launcher.batch.submitter import user_name
from gapfit.launcher.settings import Settings
from gapfit.payload.errors import FieldError, suggest

ONE_HOST, FILL_UP, ROUND_ROBIN = "$pe_slots", "$fill_up", "$round_robin"
# A pilot's name, size and log are gapfit's to choose: the budget and the finding of lost pilots depend on them.
_RESERVED = ("-N", "-t", "-o", "-e", "-j", "-b", "-r", "-S", "-C", "-wd", "-cwd", "-sync", "-clear", "-verify", "-@")

Question = tuple[str, str]  # an option of qselect, and its value


class Environment(NamedTuple):
    """A parallel environment."""

    name: str
    rule: str  # by which its slots are spread over hosts: one of the three above, or so many on each
    slots: int
    tight: bool  # a job may start tasks on its other hosts with qrsh


class Wishes:
    """What the settings ask for."""

    def __init__(self, settings: Settings) -> None:
        for name, example in (("memory", "h_vmem=4G"), ("gpus", "gpu=1")):
            if getattr(settings, name):
                cure = f'put it in `submit_args`, like ["-l", "{example}"]'
                raise FieldError(name, f"each Grid Engine site has its own resource for `{name}`: {cure}")
        self.queue, self.environment = settings.queue, None
        self.resources: list[str] = []
        self.passed: list[str] = []  # the words that qsub gets as they stand
        words, hard = list(settings.submit_args), True
        while words:
            word = words.pop(0)
            hard = word == "-hard" or (hard and word != "-soft")
            if word in _RESERVED:
                raise self._clash(word)
            if word == "-ar" and settings.backfill:
                raise FieldError("submit_args", 'a reservation has no gaps to fill: set mode = "queue" to run in it')
            if word == "-pe":
                if not words or (words[1:] and words[1].lstrip("-")[:1].isdigit()):
                    raise FieldError("submit_args", 'gapfit decides the slots: give only a name, like ["-pe", "mpi"]')
                self.environment = words.pop(0)
            elif word == "-q" and hard and words:
                self.queue = words.pop(0)
            else:
                self.passed.append(word)
                self.resources += words[0].split(",") if word == "-l" and hard and words else []
        if limit := next((it for it in self.resources if it.startswith(("h_rt=", "s_rt="))), None):
            raise self._clash(limit[:4])

    @staticmethod
    def _clash(word: str) -> FieldError:
        cure = "shape pilots with `min_nodes`, `max_nodes`, `max_time` and `cores`"
        return FieldError("submit_args", f"`submit_args` cannot hold {word}, which gapfit decides: {cure}")


def _found(*argv: str) -> str:
    """These commands fail, in many words or none, when they have nothing to list."""
    try:
        return ask(*argv)
    except shell.ExitError as error:
        if unreached(error) or error.status < 0:
            raise
        return ""


def _measured(resource: str) -> list[str]:
    output = _found("qhost", "-xml", "-l", resource)
    return [host.get("name", "") for host in document(output, "qhost", "qhost")] if output else []


class Site:
    """What seldom changes. Each question is asked once."""

    def __init__(self, settings: Settings, wishes: Wishes) -> None:
        self._settings = settings
        self._wishes = wishes
        self._environments: dict[str, Environment] = {}
        self.known: dict[Question, frozenset[str]] = {}

    @cached_property
    def tuning(self) -> dict[str, str]:
        return parse_config(ask("qconf", "-ssconf"))

    @cached_property
    def environment_names(self) -> list[str]:
        return _found("qconf", "-spl").split()

    def environment(self, name: str) -> Environment:
        if name not in self._environments:
            config = parse_config(ask("qconf", "-sp", name))
            tight = config.get("control_slaves", "").upper() == "TRUE"
            self._environments[name] = Environment(name, config["allocation_rule"], int(config["slots"]), tight)
        return self._environments[name]

    def matching(self, pattern: str) -> list[str]:
        return [name for name in self.environment_names if fnmatchcase(name, pattern)]

    def hosts(self, question: Question) -> frozenset[str]:
        if question not in self.known:
            found = _found("qselect", *question).split()
            if not found and question[0] == "-l":  # qselect passes over measured values, such as mem_free
                found = _measured(question[1])
            self.known[question] = frozenset(map(host_of, found))
        return self.known[question]

    @cached_property
    def queue(self) -> str:
        known = ask("qconf", "-sql").split()
        name = self._wishes.queue or ("all.q" if "all.q" in known or len(known) != 1 else known[0])
        if self.hosts(("-q", name)):
            return name
        if not self._wishes.queue:
            raise FieldError("system", f"Grid Engine has no default queue: set `queue` to one of {', '.join(known)}")
        raise FieldError("queue", f"Grid Engine has no queue {name!r}: {suggest(name, known)}")

    def _select(self, *options: str) -> dict[str, str]:
        names = _found("qselect", "-q", self.queue, "-U", user_name(), *options).split()
        return {host_of(name): name for name in names}

    @cached_property
    def offered(self) -> dict[Environment, dict[str, str]]:
        """The environments that pilots could use, each with its queue instances by host."""
        named, share = self._wishes.environment, self._settings.cores
        names = self.matching(named) if named else self.environment_names
        offered = {self.environment(name): found for name in names if (found := self._select("-pe", name))}
        if named and not offered:
            cure = suggest(named, self.environment_names)
            raise FieldError("submit_args", f"{self.queue} offers you no parallel environment {named!r}: {cure}")
        spans = named or self._settings.mpi_launcher  # the bundled mpiexec reaches other hosts only through qrsh
        return {
            it: found
            for it, found in offered.items()
            if it.slots >= (share or 1) and (it.rule == ONE_HOST or it.tight or spans)
        }

    @cached_property
    def main(self) -> Environment | None:
        """Best is one that gives each host just a pilot's cores. Without any, a pilot is a job of one slot."""
        rules = [str(self._settings.cores), FILL_UP, ONE_HOST, ROUND_ROBIN]

        def rank(it: Environment) -> tuple[int, int]:
            return rules.index(it.rule) if it.rule in rules else len(rules), -len(self.offered[it])

        fitting = [it for it in self.offered if it.rule in rules or not self._settings.cores]
        if not fitting and self._wishes.environment:
            raise FieldError("cores", f"{self._wishes.environment} cannot give a host that many slots: change `cores`")
        return min(fitting, key=rank, default=None)

    def environment_for(self, nodes: int) -> Environment | None:
        """One that keeps a pilot of one node from being scattered, if there is such."""
        single = (
            it for it, found in self.offered.items() if it.rule == ONE_HOST and found.keys() >= self.usable.keys()
        )
        return next(single, self.main) if nodes == 1 else self.main

    @cached_property
    def usable(self) -> dict[str, str]:
        """The queue instance on each host that pilots may take."""
        found = self.offered[self.main] if self.main else self._select()
        for resource in self._wishes.resources:
            found = {host: name for host, name in found.items() if host in self.hosts(("-l", resource))}
            if not found:
                cure = "`qhost -F` shows what they have"
                raise FieldError("submit_args", f"no host of queue {self.queue} satisfies -l {resource}: {cure}")
        if not found:
            raise FieldError("queue", f"you may not use the queue {self.queue}: set `queue` to another")
        return found
