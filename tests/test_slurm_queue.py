"""What the testbed lacks, as lines in the format of Slurm's commands: GPUs, counted memory, accounting."""

import os
import time

import pytest

from gapfit.launcher.batch import shell
from gapfit.launcher.batch.base import BatchError
from gapfit.launcher.batch.slurm import Slurm
from gapfit.launcher.batch.slurm_jobs import NICE, Listed, Request
from gapfit.launcher.batch.zones import Occupancy, build_queue
from gapfit.launcher.settings import Settings

LATER = int(time.time()) + 86400
CONFIG = {"SelectType": "select/cons_tres", "SelectTypeParameters": "CR_CORE_MEMORY"}


class Site:
    """Nodes of 16 cores and 64,000 MB. Our pilot holds c1 to c4, g1 and g2."""

    def __init__(self):
        self.config, self.accounting, self.listed, self.requests = dict(CONFIG), {}, [], []
        self.nodes = [f"c{n}|alloc|16/0/0/16|64000|64000|(null)|(null)|cpu" for n in range(1, 5)]
        self.nodes += [f"g{n}|alloc|16/0/0/16|64000|64000|gpu:a100:4(S:0)|gpu:a100:0(IDX:N/A)|gpu" for n in (1, 2)]
        self.job(state="RUNNING", hosts="c[1-4],g[1-2]", user=str(os.getuid()), name="p-1")

    def job(self, **fields):
        number = str(len(self.listed) + 1)
        usual = {"id": number, "array": number, "user": "77", "state": "PENDING", "partitions": "all", "end": LATER}
        line = dict.fromkeys(Listed._fields, "") | usual | {"reason": "Priority"} | fields
        self.listed.append("|".join(map(str, line.values())))
        return number

    def wait(self, cpus=1, memory=1000, nodes=1, total=None, eligible="N/A", **fields):
        totals = f"cpu={cpus},mem={total or memory * nodes}M,node={nodes}"
        usual = {"time": "10:00", "sharing": "OK", "cpus": cpus, "tasks": cpus, "min_memory": f"{memory}M"}
        line = dict.fromkeys(Request._fields, "") | usual | {"totals": totals} | fields
        self.requests.append("|".join(map(str, (self.job(), 5, "(null)", "(null)", eligible, *line.values()))))

    def mixed(self, cores, memory, gpus=0):
        """A node with another user's job, and this much left."""
        used = f"{16 - cores}/{cores}/0/16|64000|{64000 - memory}"
        self.nodes.append(f"m1|mix|{used}|gpu:a100:4|gpu:a100:{4 - gpus}(IDX:0-1,3)|gpu")
        self.job(state="RUNNING", hosts="m1")

    def run(self, argv, *_):
        replies = {
            "show partition": ["PartitionName=all Default=YES Nodes=c[1-4],g[1-2],m1 MaxTime=UNLIMITED QoS=part"],
            "show config": [f"{name} = {value}" for name, value in self.config.items()],
            "show reservation": [],
            "sinfo": self.nodes,
            "--format=%A": self.listed,
            "--Format=JobID": self.requests,
        } | self.accounting
        for words, lines in replies.items():
            if words in " ".join(argv):
                return "".join(f"{line}\n" for line in lines)
        raise BatchError(f"{argv[0]} exited 1")

    def wanted(self, **settings):
        """For each job: its nodes, and how many of ours it could use."""
        zones, waiting, _ = Slurm(Settings(**settings)).view("p-", queue=True).queue
        return [(job.nodes, min(sum(zones[zone].ours.values()) for zone in job.zones)) for job in waiting]


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(shell, "run", (fake := Site()).run)
    return fake


@pytest.mark.parametrize(
    ("job", "wanted"),
    [
        ({"node_gres": "gres:gpu:2"}, [(1, 2)]),
        ({"node_gres": "gres/gpu:a100=4"}, [(1, 2)]),
        ({"node_gres": "gres/gpu:v100:1"}, []),
        ({"job_gres": "gres/gpu:6"}, [(2, 2)]),
        ({"cpus": 3, "task_gres": "cpu=1,gres/gpu=2"}, [(2, 2)]),
        ({"job_gres": "gres/gpu:9"}, []),
        ({"memory": 65000}, []),
        ({"cpus": 16, "memory": 16000, "total": 256000}, [(4, 6)]),
        ({"cpus": 30, "min_cpus": 10}, [(3, 6)]),
        ({"cpus": 8, "tasks_per_node": 2}, [(4, 6)]),
        ({"cpus": 40, "nodes": 2, "max_nodes": 2}, []),
        ({"features": "cpu|fpga"}, [(1, 4)]),
    ],
)
def test_a_job_needs_the_nodes_that_hold_what_it_asks_for(site, job, wanted):
    site.wait(**job)
    assert site.wanted() == wanted


@pytest.mark.parametrize(
    ("job", "nodes"),
    [
        ({"cpus": 8}, []),
        ({"cpus": 8, "sharing": "NO"}, [1]),
        ({"cpus": 8, "memory": 9000}, [1]),
        ({"memory": 0}, [1]),
        ({"node_gres": "gres:gpu:1"}, []),
        ({"node_gres": "gres:gpu:2"}, [1]),
        ({"cpus": 24, "total": 24000}, [1]),
        ({"cpus": 25, "total": 25000}, [2]),
        ({"cpus": 6, "nodes": 3, "max_nodes": 3}, [2]),
        ({"required": "c2"}, [1]),
    ],
)
def test_a_job_that_can_share_takes_the_room_beside_others_first(site, job, nodes):
    site.mixed(cores=8, memory=8000, gpus=1)
    site.wait(**job)
    assert [count for count, _ in site.wanted()] == nodes


def test_small_jobs_fill_the_room_and_then_one_node_after_another(site):
    site.mixed(cores=8, memory=64000)
    for count in range(1, 12):
        site.wait(cpus=4, min_cpus=4)
        assert len(site.wanted()) == (count + 1) // 4


def test_room_that_is_kept_for_a_big_job_is_no_room(site):
    site.mixed(cores=8, memory=8000)
    site.job(start=int(time.time()) + 60, planned="m1")
    site.wait()
    assert site.wanted() == [(1, 6)]


def test_a_pilot_with_a_share_of_a_node_is_in_the_way_only_of_jobs_that_would_fit_without_it(site):
    site.job(state="RUNNING", hosts="c1")
    site.nodes[0] = "c1|alloc|16/0/0/16|64000|2000|(null)|(null)|cpu"
    site.wait(sharing="NO")
    site.wait(cpus=5, min_cpus=5)
    site.wait(cpus=4, min_cpus=4)
    assert site.wanted(cores=4) == [(1, 5), (1, 5), (1, 6)]


def test_launchers_free_a_wide_jobs_nodes_in_proportion(site):
    site.listed[0] = site.listed[0].replace("c[1-4],g[1-2]", "c[1-4]")
    site.job(state="RUNNING", hosts="g[1-2]", name="gapfit-theirs-1", nice=NICE)
    for nodes in (4, 5, 6):
        site.wait(nodes=nodes, max_nodes=nodes, sharing="NO")
    assert site.wanted() == [(4, 4)] * 3
    site.listed[1] = site.listed[1].replace(str(NICE), "0")
    assert site.wanted() == [(4, 4), (5, 4), (6, 4)]


def test_completing_nodes_are_free_and_silent_ones_are_gone(site):
    site.listed.clear()
    site.job(state="COMPLETING", hosts="c[1-2]")
    site.nodes = [f"c{n}|{state}|0/16/0/16|64000|0|||" for n, state in enumerate(("comp", "idle*", "idle~", "resv"), 1)]
    assert Slurm(Settings()).view("p-", queue=True).queue.zones[0].free == 2


def test_a_node_is_taken_once_by_jobs_and_reservations_that_overlap():
    reserved = [(10, 30, {"a", "b", "c"}), (20, 40, {"a"})]
    occupancy = Occupancy({"a"}, {1: {"d"}, 2: {"d"}}, {"b": 5, "c": 35}, reserved)
    zone = build_queue(set("abcd"), occupancy, [], 1).zones[0]
    assert zone == (1, [(5, 1), (10, -2), (30, 1), (35, 1), (40, 1)], {2: 1})


@pytest.mark.parametrize(
    ("settings", "max_jobs", "preemptible"),
    [
        ({}, 30, False),
        ({"account": "Other"}, 7, False),
        ({"submit_args": ["--qos=low"]}, 100, True),
        ({"submit_args": ["-A", "scavengers"]}, 100, True),
    ],
)
def test_the_cap_on_jobs_and_preemption_come_from_the_account_and_its_qos(site, settings, max_jobs, preemptible):
    site.config |= {"AccountingStorageType": "accounting_storage/slurmdbd", "PreemptType": "preempt/qos"}
    site.config["AccountingStorageEnforce"] = "associations,limits"
    assert Slurm(Settings(**settings)).machine().max_jobs is None  # the database is down
    site.accounting = {
        "show user": ["own|own||30||low,normal", "own|other||9||normal", "own|other|all|7||", "own|scavengers||||low"],
        "show qos": ["normal||low|cluster", "low|100||cancel", "part|||cluster"],
    }
    machine = Slurm(Settings(**settings)).machine()
    assert (machine.max_jobs, machine.preemptible) == (max_jobs, preemptible)
