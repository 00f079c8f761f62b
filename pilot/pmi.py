"""PMI-1, through which MPICH and its relatives find their world: lines of `key=value` words on a socket."""

import contextlib
import itertools
import os
import socket
from collections.abc import Callable, Iterator

from gapfit.pilot.libc import Action, Env
from gapfit.pilot.shared_memory import free_world
from gapfit.pilot.switchboard import Switchboard

Pairs = dict[str, str]
DESERTED = "a rank ended while others waited for it in MPI_Init or MPI_Finalize"
_LONGEST_VALUE = 1024
_DESCRIPTOR = 100  # above those that shell scripts take for themselves


def process_mapping(hosts: list[str]) -> str:
    """Which ranks share a host, as blocks of (first host, hosts, ranks on each)."""
    numbers = {host: number for number, host in enumerate(dict.fromkeys(hosts))}
    blocks: list[list[int]] = []
    for host, run in itertools.groupby(hosts):
        count = len(list(run))
        if blocks and blocks[-1][2] == count and blocks[-1][0] + blocks[-1][1] == numbers[host]:
            blocks[-1][1] += 1
        else:
            blocks.append([numbers[host], 1, count])
    return f"(vector,{','.join(f'({first},{length},{count})' for first, length, count in blocks)})"


class Pmi:
    """Serves one worker's ranks of a group. `meet` is a barrier with its other workers that pools their pairs."""

    def __init__(
        self,
        board: Switchboard,
        name: str,
        hosts: list[str],
        ranks: list[int],
        meet: Callable[[Pairs, Callable[[Pairs], None]], None],
        fail: Callable[[int, str], None],
        on_init: Callable[[], None],
    ) -> None:
        self.waiting: set[int] = set()  # at the barrier, for a rank of this worker
        self.joined: set[int] = set()
        self._board, self._name, self._hosts, self._ranks = board, name, hosts, ranks
        self._meet, self._fail, self._on_init = meet, fail, on_init
        self._sockets: dict[int, int] = {}
        self._parts: dict[int, int] = {}
        self._unread: dict[int, bytes] = {}
        self._active: set[int] = set()  # between init and finalize
        self._deserted = False
        self._new: Pairs = {}
        mapping = process_mapping(hosts)  # without it, MPICH compares host names
        self._known: Pairs = {"PMI_process_mapping": mapping} if len(mapping) < _LONGEST_VALUE else {}

    @contextlib.contextmanager
    def connect(self, rank: int, part: int, env: Env) -> Iterator[Action]:
        """How to give a child this rank's socket. It must come last, as it may replace another of our descriptors."""
        self._parts[rank] = part
        if len(self._hosts) > 1:
            # Open MPI ignores PMI-1: each rank would be a world of one, and succeed. This makes its MPI_Init fail.
            env.setdefault(b"OMPI_MCA_op", b"gapfit-needs-the-launcher-field-for-open-mpi")
        ours, theirs = socket.socketpair()
        with theirs:
            self._sockets[rank] = ours.detach()
            self._board.add(self._sockets[rank], lambda: self._read(rank))
            number = _DESCRIPTOR + (theirs.fileno() == _DESCRIPTOR)  # before glibc 2.29, a dup2 onto itself is lost
            env[b"PMI_FD"], env[b"PMI_RANK"], env[b"PMI_SIZE"] = b"%d" % number, b"%d" % rank, b"%d" % len(self._hosts)
            env[b"MPI_LOCALRANKID"], env[b"MPI_LOCALNRANKS"] = b"%d" % self._ranks.index(rank), b"%d" % len(self._ranks)
            yield os.POSIX_SPAWN_DUP2, theirs.fileno(), number

    def left(self, rank: int) -> bool:
        """It has ended. Returns whether the others may still expect it."""
        self._read(rank)
        self._deserted = True
        return rank in self._active and len(self._hosts) > 1

    def close(self) -> None:
        while self._sockets:
            self._board.close(self._sockets.popitem()[1])
        if self._active:
            free_world(self._name)

    def _read(self, rank: int) -> None:
        try:
            data = os.read(self._sockets[rank], 1 << 16)
        except KeyError, BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self._board.close(self._sockets.pop(rank))
            return
        *lines, rest = (self._unread.get(rank, b"") + data).split(b"\n")
        self._unread[rank] = rest[: 4 * _LONGEST_VALUE]
        for line in filter(None, lines):
            words, _, value = line.decode("latin-1").partition(" value=")
            if answer := self._answer(rank, dict(word.partition("=")[::2] for word in words.split()), value):
                self._send(rank, answer)

    def _send(self, rank: int, answer: str) -> None:
        with contextlib.suppress(KeyError, OSError):  # it has gone, or does not read its answers
            os.write(self._sockets[rank], f"cmd={answer}\n".encode("latin-1"))

    def _answer(self, rank: int, request: Pairs, value: str) -> str | None:
        key = request.get("key", "")
        match request.get("cmd") or request.get("mcmd"):
            case "init" if request.get("pmi_version") == "1":
                self._active.add(rank)
                self.joined.add(rank)
                self._on_init()
                return "response_to_init pmi_version=1 pmi_subversion=1 rc=0"
            case "get_maxes":
                return f"maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max={_LONGEST_VALUE}"
            case "get_appnum":
                return f"appnum rc=0 appnum={self._parts[rank]}"
            case "get_my_kvsname":
                return f"my_kvsname rc=0 kvsname={self._name}"
            case "get_universe_size":
                return f"universe_size rc=0 size={len(self._hosts)}"
            case "put":
                self._new[key] = self._known[key] = value
                return "put_result rc=0"
            case "get" if key in self._known:
                return f"get_result rc=0 value={self._known[key]}"
            case "get":
                return "get_result rc=-1 msg=key_not_found"
            case "barrier_in":
                self._arrive(rank)
            case "finalize":
                self._active.discard(rank)
                return "finalize_ack rc=0"
            case "abort":
                code = request.get("exitcode", "")
                status = int(code) % 256 if code.removeprefix("-").isdecimal() else 1
                self._fail(status or 1, f"rank {rank} called MPI_Abort with code {code}")
            case "spawn":
                self._fail(1, f"rank {rank} called MPI_Comm_spawn, which is not served: start all ranks at once")
            case _:
                asked = " ".join(map("=".join, request.items()))[:80]
                self._fail(1, f"rank {rank} asked for {asked!r}, which is not served: name its MPI's `launcher`")
        return None

    def _arrive(self, rank: int) -> None:
        if self._deserted:
            self._fail(1, DESERTED)
            return
        self.waiting.add(rank)
        if len(self.waiting) == len(self._ranks):
            new, self._new, self.waiting = self._new, {}, set()
            self._meet(new, self._release)

    def _release(self, pairs: Pairs) -> None:
        self._known |= pairs
        for rank in self._ranks:
            self._send(rank, "barrier_out rc=0")
