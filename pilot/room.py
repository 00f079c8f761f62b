"""What rank 0 knows of a worker's room."""

from typing import NamedTuple


class Need(NamedTuple):
    """Of one rank."""

    cores: int
    gpus: int
    memory: int


def _count(need: Need, cores: int, gpus: int, memory: int) -> int:
    count = cores // need.cores
    if need.gpus:
        count = min(count, gpus // need.gpus)
    if need.memory:
        count = min(count, memory // need.memory)
    return max(count, 0)


class Worker:
    def __init__(self, rank: int, cores: int, gpus: int, memory: int) -> None:
        self.rank = rank
        self.cores, self.gpus, self.memory = cores, gpus, memory
        self.load = self.gpu_load = self.memory_load = self.ranks = 0  # of what it runs and holds
        self.pace = 0.0  # cores that it freed lately, fading over a moment
        self.paced_at = 0.0
        self.origins: set[int] = set()
        self.kept: list[Need] = []  # the ranks that it is kept for
        self.overtakers: dict[int, list[Need]] = {}  # the ranks of what was put on it since

    def add(self, need: Need, count: int) -> None:
        self.ranks += count
        self.load += need.cores * count
        self.gpu_load += need.gpus * count
        self.memory_load += need.memory * count

    def capacity(self, need: Need) -> int:
        """How many such ranks it could run if it were empty."""
        return _count(need, self.cores, self.gpus, self.memory)

    def room(self, need: Need, *, ahead: bool = False, overtaking: bool = False) -> int:
        """How many it can take now, or `ahead` of their time. Those that overtake leave what it is kept for."""
        cores = self.cores + ahead * int(self.pace)
        gpus, memory = self.gpus * cores // self.cores, self.memory * cores // self.cores
        room = _count(need, cores - self.load, gpus - self.gpu_load, memory - self.memory_load)
        if overtaking and self.kept and room:
            claims = [*self.kept, *(claim for ranks in self.overtakers.values() for claim in ranks)]
            cores, gpus, memory = map(sum, zip(*claims, strict=True))
            room = min(room, _count(need, self.cores - cores, self.gpus - gpus, self.memory - memory))
        return room
