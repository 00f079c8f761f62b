"""One MPI rank: passes orders to its guardian, and reports to rank 0."""

import os
import select
import signal
import time
from collections import defaultdict
from collections.abc import Callable

import msgspec
from mpi4py import MPI

from gapfit.payload.errors import GapfitError
from gapfit.pilot.cgroup import memory_limit
from gapfit.pilot.channel import Channel
from gapfit.pilot.devices import Device, granted_devices
from gapfit.pilot.grant import Grant, cut_slots
from gapfit.pilot.mail import Mail
from gapfit.pilot.records import Hello, Seat, deadline_before
from gapfit.pilot.shared_memory import free_mapped
lazy from gapfit.pilot.leader import Leader

FASTEST_POLL, SLOWEST_POLL = 0.001, 0.05
DIRECT_POLL = 0.004  # the slowest when a caller waits
LAST_WORDS = 90


def _check_world(world: MPI.Intracomm, grant: Grant) -> None:
    if world.size != len(grant.cores):
        raise GapfitError(
            f"expected {len(grant.cores)} ranks, but this MPI world has {world.size}: "
            "`mpi_launcher` and `mpi_library` must belong to the same MPI, and start one rank on each node"
        )


def _hello(hosts: list[str], seats: list[tuple[list[Device], int]], grant: Grant) -> Hello:
    now = time.time()
    deadline = None if grant.end is None else deadline_before(grant.end, now)
    library = " ".join(MPI.Get_library_version().splitlines()[0].split())
    gpus = [[next(iter(device.values())) for device in devices] for devices, _ in seats]
    return Hello(hosts, grant.cores, now, deadline, library, grant.end, gpus, [memory for _, memory in seats])


def _share_out(hosts: list[str], grants: list[tuple[list[Device], int]]) -> list[tuple[list[Device], int]]:
    """Each worker's GPUs and memory. Workers on one host that were shown the same GPUs take equal parts."""
    alike = defaultdict(list)
    for rank, (host, (devices, _)) in enumerate(zip(hosts, grants, strict=True)):
        alike[host, repr(devices)].append(rank)
    seats = list(grants)
    for ranks in alike.values():
        for index, rank in enumerate(ranks):
            devices, memory = grants[rank]
            seats[rank] = devices[index :: len(ranks)], memory // len(ranks)
    return seats


def work(folder: str, grant: Grant, cpus: list[int], guardian: Channel, guardian_status: Callable[[], int]) -> None:
    world = MPI.COMM_WORLD
    _check_world(world, grant)
    rank, alone, parent = world.rank, world.size == 1, os.getppid()
    # Workers share CPUs if they are on one host and the MPI launcher gave them the same ones.
    found = world.allgather(((os.uname().nodename, cpus), (granted_devices(), min(memory_limit(), grant.memory))))
    free_mapped([os.getpid()])  # now that every rank has it, so that a pilot that is killed leaves nothing
    places: list[tuple[str, list[int]]] = [place for place, _ in found]
    hosts = [host for host, _ in places]
    seats = _share_out(hosts, [granted for _, granted in found])
    neighbours = [other for other, place in enumerate(places) if place == places[rank]]
    slots = cut_slots(cpus, [grant.cores[other] for other in neighbours], neighbours.index(rank))
    variables = list(next(iter(found[rank][1][0]), ()))
    seat = Seat(rank, slots, *seats[rank], grant.direct, variables, hosts.count(hosts[rank]) > 1)
    guardian.send(msgspec.msgpack.encode([seat]))
    leader = None
    if rank == 0:
        leader = Leader(folder, _hello(hosts, seats, grant), grant)
    elif grant.direct:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # srun copies the orders to every rank, and would wait for each
    slowest = DIRECT_POLL if grant.direct else SLOWEST_POLL
    mail, active_at = Mail(world), time.monotonic()
    while not (guardian.closed and not mail.busy and (leader is None or leader.done)):
        # MPI offers nothing to sleep on, so it is polled: quickly after a message, slowly when all is quiet.
        pause = 0 if mail.busy else (time.monotonic() - active_at) / 8
        pause = 5 * SLOWEST_POLL if alone else min(max(pause, FASTEST_POLL), slowest)
        watched = ([] if guardian.closed else [guardian.descriptor]) + (leader.descriptors if leader else [])
        readable, writable, _ = select.select(watched, [guardian.descriptor] if guardian.unsent else [], [], pause)
        if writable:
            guardian.flush()
        reports = guardian.receive() if guardian.descriptor in readable else []
        if guardian.closed and guardian_status():
            raise GapfitError(f"the guardian of rank {rank} was ended")
        if not alone and os.getppid() != parent:
            raise GapfitError("the MPI launcher was ended")
        received = [] if alone else mail.receive()
        if readable or received:
            active_at = time.monotonic()
        if leader:
            for target, message in leader.step(readable, received + [(0, report) for report in reports]):
                guardian.send(message) if target == 0 else mail.send(target, message)
        else:
            for _, message in received:
                guardian.send(message)
            for report in reports:
                mail.send(0, report)
    signal.alarm(LAST_WORDS)  # nobody watches a pilot that has said Bye, so it must not hang on to its nodes
    if leader:
        leader.close()
    MPI.Finalize()
