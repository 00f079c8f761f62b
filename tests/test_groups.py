"""Process groups on one real pilot of three workers, which the tests share."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from helpers import is_alive, until
from test_processes import SPRAWL

from gapfit.launcher.groups.direct import DirectPilot, StartError
from gapfit.launcher.place import Place
from gapfit.launcher.settings import Settings
from gapfit.payload.model import ALL_RANKS, Part, Payload, Streams
from gapfit.payload.states import Outcome

# Ranks on one worker are served by their guardian alone. On several, rank 0 of the pilot keeps them in step.
layouts = pytest.mark.parametrize("nodes", [1, 2])
SUM = """
from mpi4py import MPI
world = MPI.COMM_WORLD
print(f"{world.rank} {world.size} {world.allreduce(world.rank + 1)} {world.Get_attr(MPI.APPNUM)}\\n", end="")
"""


def python(code):
    return [sys.executable, "-c", code]


class Groups:
    def __init__(self, pilot, folder):
        self.pilot, self.folder = pilot, folder

    def create(self, command="", env=None, **fields):
        fields.setdefault("ranks", sum(part.ranks for part in fields.get("parts", [Part()])))
        env = {"UCX_TLS": "self,sm"} | (env or {})  # so that MPICH opens no port
        self.last = self.pilot.create(Payload(command, cwd=str(self.folder), env=env, **fields))
        return self.last

    def start(self, *command, **fields):
        self.pilot.await_start(group := self.create(*command, **fields))
        return group

    def wait(self, group):
        return until(lambda: (self.pilot.poll(0.5), group.result)[1])

    def run(self, *command, **fields):
        return self.wait(self.create(*command, **fields))

    def log(self, name="stdout"):
        return sorted(Path(self.last.sandbox, name).read_text().splitlines())

    def pids(self, count, name="pids"):
        path = self.folder / name
        until(lambda: path.exists() and len(path.read_text().split()) >= count)
        return [int(pid) for pid in path.read_text().split()]


@pytest.fixture(scope="module")
def pilot(tmp_path_factory):
    with DirectPilot(Settings(), str(tmp_path_factory.mktemp("pilot")), Place([1, 1, 1])) as started:
        yield started


@pytest.fixture
def groups(pilot, tmp_path):
    return Groups(pilot, tmp_path)


@layouts
def test_each_range_of_ranks_has_its_own_program_variables_and_directory(groups, nodes):
    parts = [Part(env={"A": "own"}), Part(["sh", "-c", "echo other $GAPFIT_RANK $A $(pwd)"], 2, cwd="/")]
    result = groups.run("echo $GAPFIT_RANK/$GAPFIT_SIZE $A $(pwd)", {"A": "common"}, parts=parts, nodes=nodes)
    assert (result.outcome, result.exit_code, result.exits) == (Outcome.SUCCEEDED, 0, [0, 0, 0])
    assert groups.log() == [f"0/3 own {groups.folder}", "other 1 common /", "other 2 common /"]


def test_the_host_and_pid_of_each_rank_are_told_and_ranks_are_spread_evenly(groups):
    group = groups.start(["sleep", "600"], ranks=6, nodes=3)
    processes = [psutil.Process(member.pid) for member in group.members]
    assert [process.environ()["GAPFIT_RANK"] for process in processes] == list("012345")
    assert {member.host for member in group.members} == {os.uname().nodename}
    guardians = [process.ppid() for process in processes]
    assert (guardians[::2], len(set(guardians))) == (guardians[1::2], 3)
    groups.pilot.kill(group)
    assert groups.wait(group).outcome == Outcome.KILLED


@layouts
@pytest.mark.parametrize(
    ("bad", "code", "cause"),
    [
        (Part(["no-such-program"]), "not-found", "no-such-program: No such file"),
        (Part(["/etc/passwd"]), "cannot-start", "/etc/passwd: Permission denied"),
        (Part(["true"], cwd="/no/such/folder"), "not-found", "/no/such/folder: No such file"),
    ],
)
def test_a_group_starts_whole_or_not_at_all(groups, nodes, bad, code, cause):
    with pytest.raises(StartError, match=cause) as raised:
        groups.start(parts=[Part("touch ran", 3), bad], nodes=nodes)
    assert (raised.value.code, groups.last.result.exits) == (code, [None] * 4)
    assert not (groups.folder / "ran").exists()


@layouts
def test_a_program_that_only_the_kernel_refuses_ends_the_ranks_before_it(groups, nodes):
    (groups.folder / "junk").write_bytes(b"\0\1")
    (groups.folder / "junk").chmod(0o755)
    with pytest.raises(StartError, match="Exec format error"):
        groups.start(parts=[Part(["sleep", "600"]), Part(["./junk"])], nodes=nodes)


def test_a_host_that_is_not_the_pilots_is_refused(groups):
    with pytest.raises(StartError, match="'elsewhere' is not among the hosts") as raised:
        groups.create(parts=[Part("true", hosts=["elsewhere"])])
    assert raised.value.code == "unknown-host"


@layouts
@pytest.mark.parametrize(
    ("ending", "error"),
    [("exit 7", "rank 1: exit status 7"), ("kill -SEGV $$", "rank 1: ended by signal 11 (Segmentation fault)")],
)
def test_when_one_rank_fails_nothing_is_left_of_the_others(groups, nodes, ending, error):
    failing = f"ulimit -c 0; until [ -e go ]; do sleep 0.05; done; {ending}"
    group = groups.start(parts=[Part(f"{SPRAWL}; wait"), Part(failing)], nodes=nodes)
    pids = groups.pids(4)
    (groups.folder / "go").touch()
    result = groups.wait(group)
    assert (result.outcome, result.error, result.exit_code) == (Outcome.FAILED, error, result.exits[1])
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize("timeout", [None, 3])
def test_a_kill_or_a_timeout_leaves_no_descendant_and_spares_the_neighbours(groups, timeout):
    neighbour = groups.start("(setsid env -i sleep 600 & echo $! >> spared); sleep 600", ranks=2, nodes=2)
    group = groups.start(f"{SPRAWL}; wait", ranks=2, nodes=2, coprocesses=[Part(f"{SPRAWL}; wait")], timeout=timeout)
    pids, spared = groups.pids(16), groups.pids(2, "spared")
    if not timeout:
        groups.pilot.kill(group)
    assert groups.wait(group).error == ("timeout: killed after 3s" if timeout else "killed on request")
    assert not any(map(is_alive, pids))
    assert all(map(is_alive, spared))
    groups.pilot.kill(neighbour)
    groups.wait(neighbour)
    assert not any(map(is_alive, spared))


def test_stop_and_cont_reach_every_process_and_a_stopped_group_can_be_killed(groups):
    group = groups.start("(setsid sleep 600 & echo $! >> pids); exec sleep 600", ranks=2, nodes=2)
    processes = [psutil.Process(pid) for pid in (*groups.pids(2), *(member.pid for member in group.members))]
    for number, status in [(signal.SIGSTOP, "stopped"), (signal.SIGCONT, "sleeping"), (signal.SIGSTOP, "stopped")]:
        groups.pilot.signal(group, number)
        until(lambda status=status: {process.status() for process in processes} == {status})
    groups.pilot.kill(group)
    assert groups.wait(group).exits == [128 + signal.SIGTERM] * 2


@layouts
def test_output_is_merged_labelled_kept_by_rank_or_dropped(groups, nodes):
    command, shape = "echo out$GAPFIT_RANK; printf err >&2", {"ranks": 2, "nodes": nodes}
    groups.run("true", **shape)
    assert groups.log() == groups.log("stderr") == []
    groups.run(command, **shape)
    assert (groups.log(), groups.log("stderr")) == (["out0", "out1"], ["errerr"])
    groups.run(command, streams=Streams.LABELLED, **shape)
    assert (groups.log(), groups.log("stderr")) == (["[0] out0", "[1] out1"], ["[0] err", "[1] err"])
    groups.run(command, streams=Streams.LOCAL, **shape)
    assert [groups.log(name) for name in ("stdout.0", "stdout.1", "stderr.1")] == [["out0"], ["out1"], ["err"]]
    assert groups.run(command, streams=Streams.DISCARD, **shape).exit_code == 0
    assert not os.path.exists(groups.last.sandbox)


def test_no_line_is_lost_or_torn_in_more_output_than_may_be_under_way(groups):
    groups.run(["seq", "300000"], ranks=3, nodes=3, streams=Streams.LABELLED)
    assert groups.log() == sorted(f"[{rank}] {n}" for rank in range(3) for n in range(1, 300001))


@pytest.mark.parametrize(("reader", "heard"), [(0, "0"), (2, "2"), (ALL_RANKS, "012")])
def test_standard_input_goes_to_one_rank_or_to_all(groups, reader, heard):
    (groups.folder / "in").write_text("text\n")
    groups.run(["cat"], ranks=3, nodes=2, streams=Streams.LABELLED, stdin="in", stdin_rank=reader)
    assert groups.log() == [f"[{rank}] text" for rank in heard]


def test_a_named_pipe_is_refused_as_input_since_opening_it_would_block_the_node(groups):
    os.mkfifo(groups.folder / "pipe")
    assert "pipe: a named pipe" in groups.run(["cat"], stdin="pipe").error


def test_a_coprocess_gets_its_workers_pids_and_lasts_as_long_as_the_whole_group(groups):
    watcher = Part("echo $GAPFIT_RANKS: $GAPFIT_PIDS; echo $$ >> pids; exec sleep 600")
    parts = [Part("true", 2), Part("until [ -e go ]; do sleep 0.05; done", 2)]
    group = groups.start(parts=parts, nodes=2, coprocesses=[watcher])
    watchers, ranks = groups.pids(2), [member.pid for member in group.members]
    until(lambda: not any(map(is_alive, ranks[:2])))
    assert all(map(is_alive, watchers))
    (groups.folder / "go").touch()
    assert groups.wait(group).outcome == Outcome.SUCCEEDED
    assert groups.log() == ["0 1: {} {}".format(*ranks[:2]), "2 3: {} {}".format(*ranks[2:])]
    assert not any(map(is_alive, watchers))


@layouts
def test_mpich_programs_get_one_world(groups, nodes):
    assert groups.run(python(SUM), parts=[Part(), Part(ranks=2)], nodes=nodes).error is None
    assert groups.log() == ["0 3 6 0", "1 3 6 1", "2 3 6 1"]


@layouts
@pytest.mark.parametrize(
    ("code", "error", "status"),
    [
        ("from mpi4py import MPI; MPI.COMM_WORLD.Abort(9)", "rank 1 called MPI_Abort with code 9", 9),
        ("from mpi4py import MPI; MPI.COMM_SELF.Spawn('true')", "rank 1 called MPI_Comm_spawn, which is not served", 1),
        ("from mpi4py import MPI; import os; os._exit(0)", "rank 1: it ended without calling MPI_Finalize", 1),
        ("pass", "a rank ended while others waited for it in MPI_Init", 1),
    ],
    ids=["abort", "spawn", "no finalize", "no init"],
)
def test_an_mpi_program_that_would_hang_fails_with_the_cause(groups, nodes, code, error, status):
    waiting = "from mpi4py import MPI; import time; time.sleep(600)"
    result = groups.run(parts=[Part(python(waiting)), Part(python(code))], nodes=nodes)
    assert error in result.error
    assert result.exit_code == status


def test_a_rank_may_call_mpiexec_itself(groups):
    mpiexec = [str(Path(sys.executable).with_name("mpiexec")), "-launcher", "fork", "-hosts", "localhost", "-n", "2"]
    assert groups.run([*mpiexec, *python(SUM)], ranks=2, nodes=2).error is None
    assert groups.log() == ["0 2 3 0", "0 2 3 0", "1 2 3 0", "1 2 3 0"]


@layouts
def test_a_rank_whose_processes_together_outgrow_its_memory_is_ended_and_neighbours_live(groups, nodes):
    eater = f"{sys.executable} -c 'import time; held = b\"x\" * 30_000_000; time.sleep(600)'"
    neighbour = groups.start(eater, ranks=2, nodes=nodes, memory=80 << 20)
    greedy = f"{eater} & (setsid {eater} &); {eater}"
    result = groups.run(parts=[Part(["sleep", "600"]), Part(greedy)], nodes=nodes, memory=80 << 20)
    assert result.error.startswith("out of memory: it took ")
    assert result.peak > 80 << 20
    groups.pilot.kill(neighbour)
    assert groups.wait(neighbour).outcome == Outcome.KILLED
