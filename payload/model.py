"""A payload as it is stored and run: checked, with absolute paths and times in seconds."""

from enum import StrEnum
from signal import SIGUSR1

from msgspec import Struct, msgpack, structs

from gapfit.payload.files import Input, Output

ALL_RANKS = -1


class Checkpoint(Struct, frozen=True):
    signal: int = int(SIGUSR1)
    grace: float = 30.0


class Part(Struct, frozen=True, omit_defaults=True):
    """The next range of a group's ranks, or a coprocess. What it leaves out is the payload's."""

    command: str | list[str] | None = None
    ranks: int = 1
    env: dict[str, str] = {}  # on top of the payload's
    cwd: str | None = None
    hosts: list[str] = []  # of its ranks in turn, starting over if they are fewer; "" is any host


class Streams(StrEnum):
    """What becomes of the ranks' standard output and error."""

    MERGED = "merged"  # in the sandbox's `stdout` and `stderr`
    LABELLED = "labelled"  # likewise, with `[RANK] ` before each line
    LOCAL = "local"  # each rank writes its own `stdout.RANK` and `stderr.RANK` there
    DISCARD = "discard"


class Payload(Struct, frozen=True, omit_defaults=True, gc=False):
    """A process group, usually of one. `cores`, `gpus` and `memory` are for each rank."""

    command: str | list[str]  # may be empty if every part has its own
    name: str | None = None
    env: dict[str, str] = {}
    setup: str | None = None
    wrapper: list[str] = []
    cwd: str | None = None
    inputs: list[Input] = []
    outputs: list[Output] = []
    cores: int = 1
    time: float | None = None
    timeout: float | None = None
    retries: int = 0
    priority: int = 0
    checkpoint: Checkpoint | None = None
    ranks: int = 1
    nodes: int = 0  # the ranks are spread evenly over exactly this many; 0: wherever they fit
    gpus: int = 0
    memory: int = 0  # bytes, beyond which it is ended; 0: no limit
    leeway: float = 1.0  # for a `memory` that is only an estimate: it is ended beyond so many times that
    parts: list[Part] = []  # if there are any, their ranks add up to `ranks`
    coprocesses: list[Part] = []  # each starts on every host, with that host's ranks in GAPFIT_PIDS
    streams: Streams = Streams.MERGED
    stdin: str | None = None  # a file; a relative one is in the rank's directory
    stdin_rank: int = 0  # which reads it, or ALL_RANKS
    launcher: list[str] = []  # the site's, such as ["srun", "--mpi=pmix"], to start the ranks in the pilot's place

    def content(self) -> tuple[object, ...]:
        """What it computes. The other fields say how to schedule it, and changing them reruns nothing."""
        parts = self.parts and [structs.replace(part, hosts=[]) for part in self.parts]
        group = self.ranks, parts, self.coprocesses, self.streams, self.stdin, self.stdin_rank, self.launcher
        return self.command, self.env, self.setup, self.wrapper, self.cwd, self.inputs, self.outputs, *group

    def hosts(self) -> list[str]:
        """The host that each rank asks for, or "" for any."""
        parts = self.parts or [Part(ranks=self.ranks)]
        return [part.hosts[n % len(part.hosts)] if part.hosts else "" for part in parts for n in range(part.ranks)]


decode_payload = msgpack.Decoder(Payload).decode


class Origin(Struct, frozen=True):
    """Where, and with what environment, a campaign was submitted."""

    folder: str  # empty: its payloads start in their sandboxes
    env: dict[bytes, bytes]


def sandbox_path(pilot_folder: str, payload: int, attempt: int) -> str:
    """Sharded, since parallel file systems are slow in large directories."""
    return f"{pilot_folder}/sandboxes/{payload // 1000}/{payload}.{attempt}"
