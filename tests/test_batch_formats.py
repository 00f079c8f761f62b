"""Grid Engine's recorded output, and samples written from Torque's, Moab's and Maui's documented formats."""

import math

import pytest
from replay import Replay, Reply, recorded

from gapfit.launcher.batch import gridengine_status, moab, systems, torque_status
from gapfit.launcher.batch.base import BatchError, JobState, Order, QueueFullError, RefusedError
from gapfit.launcher.batch.gridengine import GridEngine
from gapfit.launcher.batch.moab import Window
from gapfit.launcher.batch.submitter import user_name
from gapfit.launcher.batch.torque import Torque
from gapfit.launcher.settings import Settings
from gapfit.payload.errors import FieldError

TABLE = """\
Partition     Tasks  Nodes      Duration   StartOffset       StartDate
---------     -----  -----  ------------  ------------  --------------
ALL              48      3    1:02:00:00      00:00:00  09:15:00_03/02
ALL              16      1      INFINITY      00:00:00  09:15:00_03/02
east             48      3    1:02:00:00      00:00:00  09:15:00_03/02  ReqID=0
east             16      1      INFINITY      00:00:00  09:15:00_03/02  ReqID=0
east            160     10      INFINITY       3:00:00  12:15:00_03/02  ReqID=0
"""
SWAPPED = """\
NOTE: maintenance on Friday

Partition     Procs  Nodes   StartOffset      Duration       StartDate
---------     -----  -----  ------------  ------------  --------------
ALL              48      3      00:00:00    1:02:00:00  09:15:00_03/02
ReqID=0
ALL              16      1      00:00:00      INFINITY  09:15:00_03/02
ReqID=0
ALL             160     10       3:00:00      INFINITY  12:15:00_03/02
"""
XML = """\
<Data><Object>cluster</Object><job User="someone" time="1800000000"></job>
<par Name="template"><range duration="9" nodecount="9" proccount="9" starttime="1800000000"></range></par>
<par Name="east">
<range duration="93600" index="0" nodecount="3" proccount="48" reqid="0" starttime="1800000000"></range>
<range duration="340000000" index="1" nodecount="1" proccount="16" reqid="0" starttime="1800000000"></range>
<range duration="340000000" index="2" nodecount="10" proccount="160" reqid="0" starttime="1800010800"></range>
</par></Data>
"""
MAUI = """\
backfill window (user: 'someone' group: 'staff' partition: ALL) Tue Mar  2 09:15:00

 52 procs available for      00:05:00

partition east:
 48 procs available for    1:02:00:00
 16 procs available with no timelimit

partition west:
  1 node available for      INFINITY
"""


@pytest.fixture
def replay(user, monkeypatch):
    made = Replay(user)
    monkeypatch.setenv("PATH", user.env["PATH"])
    monkeypatch.setenv("LOGNAME", "not-this-user")
    return made


@pytest.mark.parametrize("output", [TABLE, SWAPPED, XML])
def test_each_of_moabs_formats_gives_the_same_windows(output):
    assert moab.parse_showbf(output) == [[Window(3, 48, 93600), Window(1, 16, math.inf)]]


def test_mauis_sentences_count_processors_or_nodes():
    east, west = moab.parse_showbf(MAUI)
    assert (east, west) == ([Window(None, 48, 93600), Window(None, 16, math.inf)], [Window(1, None, math.inf)])
    assert moab.parse_showbf("backfill window (user: 'someone')\n\nno procs available\n") == []
    assert moab.parse_showbf(TABLE.partition("\n")[0]) == []


@pytest.mark.parametrize(
    "output", ["", "ERROR: server rejected request", XML[:-20], XML.replace("nodecount", "n"), TABLE.replace("Dur", "")]
)
def test_an_answer_that_is_not_understood_is_not_taken_for_no_gap(output):
    with pytest.raises(BatchError):
        moab.parse_showbf(output)


@pytest.mark.parametrize(
    ("nodes", "processors", "loose", "whole"),
    [
        (3, 48, [], 3),
        (3, 48, [8, 8], 3),
        (4, 48, [8, 8], 2),
        (None, 48, [8, 8], 2),
        (4, None, [8], 3),
        (2, 16, [8, 8], 0),
    ],
)
def test_loose_processors_do_not_pass_for_whole_nodes(nodes, processors, loose, whole):
    assert moab.whole_nodes(Window(nodes, processors, 60), 16, loose) == whole


def test_torques_nodes_in_old_and_new_spelling(replay):
    rows = [("free", "0/7.a, 1/7.a, 2/8[1].a"), ("free", "0-2,5/7.a,3/9.a"), ("down,job-exclusive", "")]
    nodes = "".join(f"<Node><state>{state}</state><np>8</np><jobs>{jobs}</jobs></Node>" for state, jobs in rows)
    replay.on("pbsnodes", Reply(f"<Data>{nodes}</Data>"))
    found = [(node.up, node.jobs) for node in torque_status.nodes()]
    assert found == [(True, {"7.a": 2, "8[1].a": 1}), (True, {"7.a": 4, "9.a": 1}), (False, {})]


def test_torques_states_are_read_though_another_job_breaks_the_xml(replay):
    cases = {
        ("W", ""): JobState.QUEUED,
        ("E", "0"): JobState.RUNNING,
        ("S", ""): JobState.SUSPENDED,
        ("C", "1"): JobState.EXITED,
        ("C", "-11"): JobState.REMOVED,
        ("C", ""): JobState.REMOVED,
    }
    jobs = [
        f"<Job><Job_Id>{n}.a</Job_Id><Job_Name>p-{n}</Job_Name><Job_Owner>{user_name()}@a</Job_Owner>"
        f"<job_state>{state}</job_state><exit_status>{status}</exit_status></Job>"
        for n, (state, status) in enumerate(cases)
    ]
    other = "<Job><Job_Name>p-0</Job_Name><Job_Owner>b@a</Job_Owner><Variable_List>A=\x1b[0m&b</Variable_List></Job>"
    replay.on("qstat", Reply(f"Welcome!\n<Data>{''.join(jobs)}{other}</Data>"))
    torque = Torque(Settings(system="torque"))
    assert [job.state for _, job in sorted(torque.jobs("p-").items())] == list(cases.values())
    replay.on("qdel", Reply(stderr="qdel: nonexistent job id: 0.a", status=153))
    torque.cancel(["p-0", "p-3"])
    assert replay.calls("qdel") == ["qdel 0.a"]
    replay.on("qdel", Reply(stderr="qdel: Unauthorized Request  0.a", status=159))
    with pytest.raises(BatchError):
        torque.cancel(["p-0"])
    replay.on("qstat", Reply())
    assert torque.jobs("p-") == {}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("err-down-qsub", BatchError),
        ("err-queue-limit", QueueFullError),
        ("err-too-many-slots", RefusedError),
        ("err-unknown-queue", RefusedError),
    ],
)
def test_what_grid_engines_recorded_failures_to_submit_mean(replay, name, kind):
    replay.on("qconf -spl", Reply(stderr="no parallel environment defined\n", status=1))
    replay.on("qconf -sql", Reply("all.q\n"))
    replay.on("qselect", Reply("all.q@n1\n"))
    replay.on("qsub", reply := recorded(f"gridengine/{name}"))
    with pytest.raises(kind, match="qsub exited") as caught:
        GridEngine(Settings(system="gridengine")).submit(Order("p-1", "/pilot", 1, 1, 60))
    assert isinstance(caught.value, QueueFullError | RefusedError) == (kind is not BatchError), reply


def test_a_job_that_grid_engine_no_longer_knows_is_no_error(replay):
    grid = GridEngine(Settings(system="gridengine"))
    replay.on("qdel", recorded("gridengine/err-unknown-job-qdel"))
    grid.cancel(["p-1"])
    listing = recorded("gridengine/qstat-xml").stdout.replace(">big<", ">p-1<").replace(">qw<", ">Eqw<")
    replay.on("qstat", Reply(listing.replace(">sh<", ">p-2<")))
    for name in ("err-unknown-job-xml", "err-unknown-job"):
        replay.on("qstat -j", recorded(f"gridengine/{name}"))
        jobs = grid.jobs("p-")
        assert jobs["p-1"].state == JobState.UNRUNNABLE
        assert jobs["p-2"][:4] == ("4", JobState.RUNNING, 1799087963, 1799087963 + 300)


def test_grid_engine_answers_when_it_is_down_but_not_when_it_was_never_set_up(replay):
    replay.on("qconf", recorded("gridengine/err-down-qstat"))
    assert GridEngine.answers()
    replay.on("qconf", Reply(stderr='error: cell directory "/var/lib/gridengine/default" doesn\'t exist', status=1))
    assert not GridEngine.answers()


def test_a_serial_job_on_a_host_that_the_master_refuses_is_still_an_allocation(replay, monkeypatch):
    replay.on("qstat", Reply(stderr='denied: host "n1" is neither submit nor admin host', status=1))
    monkeypatch.setenv("JOB_ID", "7")
    assert systems.allocation() is None
    monkeypatch.setenv("SGE_JOB_SPOOL_DIR", "/spool/7.1")
    assert systems.allocation() == ("gridengine", [1], None, [])


def test_a_half_written_pass_loses_no_planned_start():
    schedule = recorded("gridengine/schedule-file").stdout
    for text in (schedule, schedule + "::::::::\n1:1:RUNNING:1799087951:660:P:mpi:sl"):
        assert list(gridengine_status.planned(text)) == [("2", 1799088611, "n1")]


@pytest.mark.parametrize("words", [["-N", "x"], ["-l", "a=1,h_rt=60"], ["-pe", "mpi", "8"], ["-pe"], ["-ar", "1"]])
def test_grid_engine_options_that_gapfit_decides_are_refused(words):
    with pytest.raises(FieldError):
        GridEngine(Settings(system="gridengine", submit_args=words))
