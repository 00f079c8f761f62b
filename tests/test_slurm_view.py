"""What the back end makes of a real Slurm's queue."""

import time

import pytest
from contract import Bed
from helpers import until

from gapfit.launcher.batch.base import JobState

pytestmark = pytest.mark.xdist_group("installed")
PREFIX = "gapfit-test-"


def bed_of(cluster):
    return Bed(cluster.user, system="slurm", nodes=8, cores=4, held=None, refused=None, down=None, full=None)


def start_pilot(bed, number, nodes, **options):
    bed.ask("submit", bed.order(name := f"{PREFIX}{number}", nodes=nodes), **options)
    return bed.await_running(PREFIX, name)


@pytest.mark.parametrize("cluster", ["PartitionName=high Nodes=n[1-6] PriorityTier=5 MaxTime=60"], indirect=True)
def test_only_jobs_that_wait_for_nodes_are_shown_in_order_with_their_sizes_and_nodes(cluster):
    bed = bed_of(cluster)
    cluster.control("update nodename=n[1-2] availablefeatures=fast")
    cluster.control("update nodename=n8 state=drain reason=test")
    cluster.control("create reservation reservationname=own starttime=now+2hours duration=60 nodes=n7 users=daemon")
    pilot = start_pilot(bed, 1, 7)

    def wait(options, **who):
        return cluster.occupy("-t", "5", *options.split(), running=False, **who)

    for options in ("-H", f"-d afterok:{pilot.id}", "--begin=now+1hour", "-p high -t 90", "--reservation=own", "-N8"):
        wait(options)
    wait("-w n8")
    wait("--nice=1000000000 -J gapfit-theirs-1")
    wait("-H -a 1-3", user=cluster.user)
    late = wait("--nice=50 -N2 --exclusive")
    tasks = wait("-n10")
    ranged = wait("-N2-5 --exclusive -t 60 --time-min=3")
    fast = wait("-C fast --exclusive")
    named = wait("-w n3 -N2 --exclusive")
    excluding = wait("-x n[1-4] --exclusive")
    array = wait("-a 4-90:2%2 --exclusive")
    small = wait("-a 1-5 -c2")
    both = wait("-p batch,high -N7 --exclusive")
    high = wait("-p high -N2 --exclusive")
    expected = [
        *[(high, 2, 6), (tasks, 3, 7), (ranged, 2, 7), (fast, 1, 2), (named, 2, 2), (excluding, 1, 3)],
        *[(f"{array}_{index}", 1, 7) for index in (4, 6)],
        *[(f"{small}_{index}", 1, 7) for index in (1, 3, 5)],
        *[(both, 7, 7), (late, 2, 7)],
    ]
    for _ in ("at once", "when both schedulers have given their reasons"):
        view = bed.ask("view", PREFIX, queue=True)
        zones, waiting, depth = view.queue
        assert [(job.id, job.nodes, min(zones[zone].ours[1] for zone in job.zones)) for job in waiting] == expected
        until(lambda: cluster.field(late, "%r") != "Resources" and cluster.field(high, "%S") != "N/A")
    assert [job.seconds for job in waiting[1:3]] == [300, 180]
    assert [change for _, change in zones[0].changes] == [-1, 1]
    assert (zones[0].free, depth, view.own_waiting, view.own_running) == (0, 50, 3, 0)
    assert bed.ask("view", PREFIX)[1:] == (None, 3, 0)

    for seconds, limit in ((3600, "10:00"), (179, "2:00"), (0, "1:00")):
        bed.ask("trim", f"{PREFIX}1", seconds)
        assert cluster.field(pilot.id, "%l") == limit
    bed.ask("trim", f"{PREFIX}2", 60)
    assert "higher tier than batch" in bed.ask("machine", settings={"queue": "high"}).warnings[0]


PREEMPTION = """PreemptType=preempt/partition_prio
PreemptMode=SUSPEND,GANG
PrivateData=jobs
PartitionName=ends Nodes=n[1-3] PriorityTier=0 PreemptMode=CANCEL
PartitionName=pauses Nodes=n4 PriorityTier=0"""


@pytest.mark.parametrize("cluster", [PREEMPTION], indirect=True)
def test_a_hidden_queue_lets_slurm_shape_pilots_and_preemption_is_told_from_other_ends(cluster):
    bed = bed_of(cluster)
    machine, low = bed.ask("machine"), bed.ask("machine", settings={"queue": "ends"})
    assert (machine.blind, machine.preemptible, low.preemptible) == (True, False, True)
    assert 'queue = "ends"' in machine.warnings[1]
    assert bed.ask("view", PREFIX, queue=True).queue is None

    cluster.occupy("--exclusive", "-w", "n1")
    order = bed.order(f"{PREFIX}1", nodes=3)._replace(least=120)
    bed.ask("submit", order, settings={"queue": "ends"})
    until((arguments := cluster.user.folder / order.name / "arguments").exists)
    words = arguments.read_text().split("\0")[:-1]
    assert (words[words.index("-n") + 1], words[-2]) == ("2", "4(x2)")
    assert 60 < float(words[-1]) - time.time() <= 600

    start_pilot(bed, 2, 1, settings={"queue": "pauses"})
    cluster.occupy("--exclusive", "-w", "n[2-4]")
    states = [JobState.PREEMPTED, JobState.SUSPENDED]
    until(lambda: [job.state for _, job in sorted(bed.ask("jobs", PREFIX).items())] == states)


def test_a_deferred_job_is_not_waiting_whatever_its_reason_says(cluster):
    bed = bed_of(cluster)
    start_pilot(bed, 1, 8)
    cluster.occupy("-N6", "--exclusive", "--begin=now+1hour", running=False)
    due = cluster.occupy("-N2", "--exclusive", running=False)
    # As Slurm has it for a moment after the submission.
    cluster.wrap("squeue", 'set -o pipefail; $real "$@" | sed s/BeginTime/Resources/')
    assert [job.id for job in bed.ask("view", PREFIX, queue=True).queue.waiting] == [due]
