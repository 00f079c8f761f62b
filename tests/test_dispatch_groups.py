"""Where the dispatcher puts groups, GPUs and memory, and how a rank is shown its GPUs. No process runs here."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw, msgpack

from gapfit.payload.model import Part, Payload
from gapfit.payload.states import Outcome
from gapfit.pilot import devices
from gapfit.pilot.dispatch import Dispatcher
from gapfit.pilot.pmi import process_mapping
from gapfit.pilot.records import Assign, Assignment, Define, Finished, Report


class Bench:
    def __init__(self, sizes):
        """`sizes` has each worker's cores, GPUs and memory."""
        cores, gpus, memory = map(list, zip(*sizes, strict=True))
        self.dispatcher = Dispatcher(cores, None, [f"n{n}.site" for n in range(len(sizes))], gpus, memory)
        self.dispatcher.obey(Define(1, Raw()))
        self.shares = {}  # by payload and worker
        self.count = 0

    def add(self, cores=1, ranks=1, nodes=0, gpus=0, memory=0, priority=0, hosts=()):
        self.count += 1
        spec = Raw(msgpack.encode(Payload("", ranks=ranks, parts=[Part(ranks=ranks, hosts=list(hosts))])))
        needs = {"ranks": ranks, "nodes": nodes, "gpus": gpus, "memory": memory}
        self.dispatcher.obey(Assign([Assignment(self.count, 1, 1, priority, cores, 0.0, 0, 1, spec, **needs)]))
        self.step()
        return self.count

    def step(self):
        self.dispatcher.advance(0.0)
        while self.dispatcher.orders:
            worker, orders = self.dispatcher.orders.popitem()
            for order in orders:
                self.shares |= {(one.id, worker): one for one in getattr(order, "assignments", ())}

    def finish(self, number, worker, wall=100.0):
        del self.shares[number, worker]
        result = Finished(number, 1, worker, 0.0, Outcome.SUCCEEDED, wall, 0.0, 0, 0, None)
        self.dispatcher.hear(worker, Report([result]), 0.0)
        self.step()

    def ranks_on(self, worker):
        here = [one for (_, at), one in self.shares.items() if at == worker]
        return [one for one in here for _ in range(one.share.workers.count(worker) if one.share else 1)]

    def layout(self, number):
        return next((one.share.workers for (n, _), one in self.shares.items() if n == number), None)


def test_ranks_take_few_nodes_or_as_many_as_asked_or_those_named():
    bench = Bench([(8, 0, 0)] * 3)
    assert bench.layout(bench.add(ranks=3)) == [0, 0, 0]
    assert sorted(Counter(bench.layout(bench.add(ranks=7, nodes=3))).values()) == [2, 2, 3]
    assert bench.layout(bench.add(ranks=3, hosts=["n2", "n0.site"])) == [2, 0, 2]
    bench.add(ranks=2, hosts=["n"])
    assert "'n' is not among the hosts" in bench.dispatcher.events[-1].error


@pytest.mark.parametrize("wall", [100.0, 0.001], ids=["long", "so short that they are queued ahead"])
@pytest.mark.parametrize("shape", [{"ranks": 4}, {"nodes": 1, "hosts": ["n0"]}])
def test_an_endless_supply_of_narrow_payloads_does_not_starve_a_group(wall, shape):
    bench = Bench([(2, 0, 0)] * 2)
    for _ in range(12):
        bench.add(priority=-1)
        bench.add(priority=-1)
        bench.finish(*min(bench.shares), wall)
    ahead, group = len(bench.shares), bench.add(**shape)
    for _ in range(ahead):
        if not bench.layout(group):
            bench.add(priority=-1)
            bench.finish(*min(bench.shares), wall)
    assert bench.layout(group)


def test_narrow_payloads_use_the_cores_that_a_waiting_gpu_payload_will_not_need():
    bench = Bench([(4, 1, 0)])
    bench.add(gpus=1)
    waiting = bench.add(cores=2, gpus=1)
    for _ in range(5):
        bench.add()
    assert len(bench.shares) == 3
    bench.finish(1, 0)
    assert (waiting, 0) in bench.shares


SIZES = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 2), st.integers(4, 8)), min_size=1, max_size=4)
NEEDS = st.tuples(*(st.integers(*ends) for ends in [(1, 2), (1, 5), (0, 3), (0, 1), (0, 3), (0, 1)]))


@given(SIZES, st.lists(NEEDS.filter(lambda need: need[2] <= need[1]), max_size=12), st.randoms())
def test_no_worker_is_overfilled_and_every_group_ends_once(sizes, needs, random):
    bench = Bench(sizes)
    while needs or bench.shares:
        if needs and (not bench.shares or random.random() < 0.5):
            bench.add(*needs.pop())
        else:
            bench.finish(*random.choice(sorted(bench.shares)))
        for worker, size in enumerate(sizes):
            for field, limit in zip(("cores", "gpus", "memory"), size, strict=True):
                assert sum(getattr(rank, field) for rank in bench.ranks_on(worker)) <= limit
        assert all(one.nodes in (0, len(one.share.hosts)) for one in bench.shares.values() if one.share)
    assert sorted(event.id for event in bench.dispatcher.events) == list(range(1, bench.count + 1))
    assert bench.dispatcher.idle


def test_the_map_of_ranks_to_hosts_is_in_mpichs_form():
    assert process_mapping([*"aabbc", "a"]) == "(vector,(0,2,2),(2,1,1),(0,1,1))"


@pytest.mark.parametrize(
    ("granted", "second", "none"),
    [
        ({"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, ["GPU-b"], [""]),
        ({"ZE_AFFINITY_MASK": "0.0,0.1"}, ["0.1"], ["9999"]),
        ({"ROCR_VISIBLE_DEVICES": "4,6", "HIP_VISIBLE_DEVICES": "0,1"}, ["6", "0"], ["", ""]),
    ],
)
def test_a_rank_sees_only_its_own_gpus(monkeypatch, granted, second, none):
    monkeypatch.setattr(devices.os, "environ", granted)
    monkeypatch.setattr(devices.os.path, "exists", lambda _: "ROCR_VISIBLE_DEVICES" in granted)  # AMD's driver
    found = devices.granted_devices()
    assert list(devices.visibility(found[1:], list(granted)).values()) == second
    assert list(devices.visibility([], list(granted)).values()) == none
