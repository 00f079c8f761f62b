"""Messages between ranks, without ever blocking: a blocking MPI call spins, and would burn a payload's core."""

from collections import deque

from mpi4py import MPI


class Mail:
    def __init__(self, world: MPI.Intracomm) -> None:
        self._world = world
        self._sending: list[tuple[MPI.Request, bytes]] = []
        self._receiving: deque[tuple[MPI.Request, int, bytearray]] = deque()
        self._status = MPI.Status()

    @property
    def busy(self) -> bool:
        """A large message moves only while both sides call MPI."""
        return bool(self._sending or self._receiving)

    def send(self, rank: int, message: bytes) -> None:
        self._sending.append((self._world.Isend(message, rank), message))

    def receive(self) -> list[tuple[int, bytes]]:
        """Each message that has arrived whole, with its sender, in order."""
        world, status = self._world, self._status
        self._sending = [entry for entry in self._sending if not entry[0].Test()]
        # The first probe after a sleep misses a waiting message, on MPICH and Open MPI alike.
        while matched := world.Improbe(status=status) or world.Improbe(status=status):
            buffer = bytearray(status.Get_count())
            self._receiving.append((matched.Irecv(buffer), status.source, buffer))
        messages = []
        while self._receiving and self._receiving[0][0].Test():
            _, rank, buffer = self._receiving.popleft()
            messages.append((rank, bytes(buffer)))
        return messages
