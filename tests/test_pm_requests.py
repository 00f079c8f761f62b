"""Each request of `pm serve`, through its socket."""

import getpass
import os
import signal
from pathlib import Path

import psutil
import pytest
from helpers import User, is_alive, until
from pm_service import Service, creation, pattern, reply_on, shell, xml

from gapfit.launcher.pm.messages import Reader

pytestmark = pytest.mark.xdist_group("pm")
HOST = os.uname().nodename
ALL = pattern(pgid="*")
SLEEP = xml("process-spec", xml("arg", idx=1, value=600), exec="sleep")
TRUE = '<process-spec exec="true"/>'


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("pm"))
    with Service(user) as service:
        yield service
    user.clean_up()


@pytest.fixture
def pm(running):
    yield running
    running.groups("kill-process-group", ALL)
    running.groups("del-process-group-info", ALL)


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)


def await_lines(path, count=1):
    until(lambda: path.exists() and path.read_text().count("\n") >= count)
    return path.read_text().splitlines()


@pytest.mark.parametrize(("value", "first"), [("value", 0), ("val", 1)])
def test_each_range_has_its_own_program_arguments_environment_and_directory(pm, tmp_path, value, first):
    for name in ("head", "tail"):
        script(tmp_path / "programs" / name, f'echo "{name} $GAPFIT_RANK/$GAPFIT_SIZE $* $COLOUR $PWD"')
    request = f"""<?xml version="1.0"?>
        <create-process-group pgid="job23" submitter="someone" totalprocs="3" output="local">
          <process-spec range="{first + 1}-{first + 2}" exec="tail" cwd="/" path="/nowhere:{tmp_path}/programs">
            <env name="COLOUR" {value}="blue"/>
          </process-spec>
          <process-spec range="{first}" exec="head" cwd="{tmp_path}" path="programs" user="{getpass.getuser()}">
            <arg idx="10" {value}="1000"/> <arg idx="9" {value}="-loops"/> <env name="COLOUR" {value}="red"/>
          </process-spec>
          <host-spec>{HOST}
            {HOST}</host-spec>
        </create-process-group>"""
    assert pm(request).attrib == {"pgid": "job23"}
    files = pm.files("job23")
    assert [files[f"stdout.{rank}"] for rank in range(3)] == [
        [f"head 0/3 -loops 1000 red {tmp_path}"],
        ["tail 1/3  blue /"],
        ["tail 2/3  blue /"],
    ]


def test_output_is_dropped_merged_or_labelled(pm):
    talk = shell("echo out $GAPFIT_RANK; echo err >&2")
    assert sorted(pm.files(pm.create(talk, totalprocs=2))["stdout"]) == ["out 0", "out 1"]
    files = pm.files(pm.create(talk, totalprocs=2, output="labelled"))
    assert sorted(files["stdout"] + files["stderr"]) == ["[0] err", "[0] out 0", "[1] err", "[1] out 1"]
    before = set(pm.user.folder.rglob("std*"))
    assert pm.wait(pgid := pm.create(talk, output="discard")).attrib == {"pgid": pgid, "exit-code": "0"}
    assert set(pm.user.folder.rglob("std*")) == before


@pytest.mark.parametrize(("chosen", "readers"), [({}, "0"), ({"stdin_rank": 2}, "2"), ({"stdin_rank": "all"}, "012")])
def test_standard_input_goes_to_the_chosen_ranks(pm, tmp_path, chosen, readers):
    (tmp_path / "in").write_text("hello\n")
    pgid = pm.create(shell("cat"), totalprocs=3, output="labelled", stdin=tmp_path / "in", **chosen)
    assert sorted(pm.files(pgid)["stdout"]) == [f"[{rank}] hello" for rank in readers]


def test_patterns(pm):
    mixed = shell("sleep 600", range=0), SLEEP.replace("exec=", 'range="1-2" exec=')
    pm.create(*mixed, pgid="a", submitter="first", totalprocs=3)
    pm.create(SLEEP, pgid="b", submitter="second")

    def get(*patterns):
        return [(group.attrib, [p.attrib for p in group]) for group in pm.groups("get-process-group-info", *patterns)]

    assert get(pattern(pgid="*", totalprocs="*")) == [
        ({"pgid": "a", "totalprocs": "3"}, []),
        ({"pgid": "b", "totalprocs": "1"}, []),
    ]
    assert get(pattern(submitter="second")) == [({"submitter": "second"}, [])]
    assert get(pattern(submitter="second", totalprocs=3)) == []
    assert get(pattern(totalprocs=3), pattern(pgid="b"), pattern(submitter="first")) == [
        ({"submitter": "first", "totalprocs": "3"}, []),
        ({"pgid": "b"}, []),
    ]
    programs = [{"exec": "bash"}, {"exec": "sleep"}, {"exec": "sleep"}]
    assert get(pattern({"exec": "bash"}, {"exec": "sleep"})) == [({}, programs)]
    assert get(pattern({"exec": "bash"}, {"host": "elsewhere"})) == []
    assert get(pattern({"exec": "bash", "pid": pm.pids("a")[1]})) == []
    [pid] = pm.pids("b")
    assert psutil.Process(pid).cmdline() == ["sleep", "600"]
    process = {"host": HOST, "pid": str(pid), "session": str(os.getsid(pid))}
    assert get(pattern({"host": "*", "pid": pid}, pgid="*")) == [({"pgid": "b"}, [process])]
    [(group, _), (_, [only])] = get()
    assert (group["state"], only) == ("running", process | {"rank": "0", "exec": "sleep"})

    restricted = xml("process-group", xml("process-group-restriction", exec="bash"), pgid="*")
    [group] = pm.groups("get-process-groups", restricted)
    assert (group.get("pgid"), [process.tag for process in group]) == ("a", ["process"] * 3)


def test_signals_by_name_or_number_reach_only_the_chosen_groups(pm):
    chosen, other = pm.create(SLEEP, totalprocs=2, submitter="this"), pm.create(SLEEP)
    ranks = [psutil.Process(pid) for pid in pm.pids(chosen)]
    for name, status in (("SIGSTOP", psutil.STATUS_STOPPED), ("cont", psutil.STATUS_SLEEPING)):
        assert pm.pgids("signal-process-group", pattern(pgid="*", submitter="this"), signal=name) == [chosen]
        until(lambda status=status: all(rank.status() == status for rank in ranks))
    pm.groups("signal-process-group", pattern(pgid=chosen), signal=int(signal.SIGHUP))
    assert pm.wait(chosen).get("exit-code") == str(128 + signal.SIGHUP)
    assert pm.pgids("signal-process-group", ALL, signal="CONT") == [other]


@pytest.mark.parametrize(("given", "name"), [({}, "USR1"), ({"signal": "USR2"}, "USR2")])
def test_checkpoint_delivers_its_signal(pm, tmp_path, given, name):
    saver = f"trap 'echo saved $GAPFIT_RANK >> log' {name}; echo up >> log; while :; do sleep 0.05; done"
    pgid = pm.create(shell(saver, cwd=tmp_path), totalprocs=2)
    await_lines(tmp_path / "log", 2)
    assert pm.pgids("checkpoint-process-group", pattern(pgid=pgid), **given) == [pgid]
    assert sorted(await_lines(tmp_path / "log", 4)[2:]) == ["saved 0", "saved 1"]
    assert all(map(is_alive, pm.pids(pgid)))


def test_checkpoint_ends_no_process_that_does_not_handle_it(pm, tmp_path):
    script(tmp_path / "saver", "trap 'echo saved >> log; exit' USR1; echo up >> log; while :; do sleep 0.05; done")
    wrapped = shell("./saver; echo went on >> log", cwd=tmp_path)
    deaf = shell("echo up >> log; until grep -q went log; do sleep 0.05; done", cwd=tmp_path)
    pgid = pm.create(wrapped, deaf, totalprocs=2)
    await_lines(tmp_path / "log", 2)
    pm.groups("checkpoint-process-group", ALL)
    assert pm.wait(pgid).get("exit-code") == "0"
    assert await_lines(tmp_path / "log")[2:] == ["saved", "went on"]


@pytest.mark.parametrize("spelling", ["co_process", "coprocess"])
def test_a_coprocess_starts_once_on_a_host_with_the_ranks_pids(pm, tmp_path, spelling):
    script(tmp_path / "monitor", "echo $GAPFIT_PIDS >> seen; exec sleep 600")
    specs = [shell("sleep 600", range=n, cwd=tmp_path, path=".:/bin", **{spelling: "monitor"}) for n in (0, 1)]
    pids = pm.pids(pm.create(*specs, totalprocs=2))
    await_lines(tmp_path / "seen")
    pm.groups("kill-process-group", ALL)
    assert await_lines(tmp_path / "seen") == [" ".join(map(str, pids))]


def test_kill_answers_when_coprocesses_and_descendants_are_gone(pm, tmp_path):
    script(tmp_path / "stubborn", "trap '' TERM; echo $$ >> pids; exec sleep 600")
    spec = shell("(setsid ./stubborn &); exec ./stubborn", cwd=tmp_path, co_process="./stubborn")
    pgid, other = pm.create(spec, totalprocs=2), pm.create(SLEEP)
    pids = await_lines(tmp_path / "pids", 5)
    [group] = pm.groups("kill-process-group", pattern(pgid=pgid, state="*"))
    assert [pid for pid in pids if is_alive(int(pid))] == []
    assert group.attrib == {"pgid": pgid, "state": "ended"}
    assert is_alive(*pm.pids(other))


def test_a_failed_rank_ends_its_group(pm):
    group = pm.wait(pm.create(shell("sleep 600"), shell("exit 7"), totalprocs=2))
    assert (group.get("exit-code"), group[1].get("exit-code")) == ("7", "7")


def test_only_records_of_ended_groups_are_dropped_and_their_names_are_then_free(pm):
    pm.wait(pm.create(TRUE, pgid="done"))
    pm.create(SLEEP, pgid="busy")
    assert pm(creation(TRUE, pgid="done")).get("code") == "duplicate-pgid"
    assert pm.pgids("del-process-group-info", ALL) == ["done"]
    assert pm.pgids("get-process-group-info", ALL) == ["busy"]
    pm.create(TRUE, pgid="done")


def test_a_number_that_a_sender_chose_is_not_given_out(pm):
    taken = pm.create(TRUE, pgid=int(pm.create(TRUE)) + 1)
    assert int(pm.create(TRUE)) == int(taken) + 1


def test_a_group_starts_whole_or_not_at_all(pm):
    reply = pm(creation(SLEEP, '<process-spec exec="no-such-program"/>', totalprocs=2))
    assert (reply.get("code"), "no-such-program" in reply.text) == ("not-found", True)
    assert pm.user.processes("sleep") == []
    assert pm.groups("get-process-group-info") == []


def ranges(*texts, total):
    return creation(*(xml("process-spec", exec="true", range=text) for text in texts), totalprocs=total)


BAD = [
    ("<create-process-group></oops>", "malformed", "mismatched tag"),
    (b"\xff\x00\x01 garbage", "malformed", "not well-formed"),
    ("<get-process-groups/><get-process-groups/>", "malformed", "one request at a time"),
    ('\n<?xml version="1.0"?><get-process-groups/>', "malformed", "even blank lines"),
    ('<?xml version="1.0" encoding="nonesuch"?><a/>', "malformed", "UTF-8"),
    ('<!DOCTYPE a [<!ENTITY b "c">]><get-process-groups>&b;</get-process-groups>', "malformed", "entities"),
    ("<get-process-groups>&b;</get-process-groups>", "malformed", "undefined entity"),
    (creation(TRUE, submitter="x" * 3_000_000), "too-large", "at most"),
    ("<a>" * 50_000 + "</a>" * 50_000, "unknown-request", "no such request"),
    ("<kill-process-groups/>", "unknown-request", "did you mean `kill-process-group`"),
    ("<kill-process-group/>", "invalid", "names no group"),
    (xml("kill-process-group", pattern(pgdi="1")), "invalid", "did you mean `pgid`"),
    (xml("kill-process-group", ALL, pgid="1"), "invalid", "takes no attributes"),
    (xml("kill-process-group", "<process-group>1</process-group>"), "invalid", "values go in attributes"),
    (xml("kill-process-group", xml("process-group", "<proces/>")), "invalid", "did you mean `process`"),
    (xml("signal-process-group", ALL), "invalid", "`signal` is missing"),
    (xml("signal-process-group", ALL, signal="NOISE"), "invalid", "no signal 'NOISE'"),
    (xml("checkpoint-process-group", ALL, signal="KILL"), "invalid", "no program can save on SIGKILL"),
    (ranges("0", "2", total=3), "bad-range", "no range has 1"),
    (ranges("0-1", "1-2", total=3), "bad-range", "two ranges have 1"),
    (ranges("2-4", total=3), "bad-range", "no range has 1"),
    (ranges("0-3", total=3), "bad-range", "the ranges have 4"),
    (ranges("1-2", total=3), "bad-range", "the ranges have 2"),
    (ranges("2-1", total=2), "invalid", "backwards"),
    (creation(TRUE, TRUE, totalprocs=3), "bad-range", "add a `range`"),
    (creation(), "invalid", "nothing to run"),
    (creation(TRUE, totalprocs=10**12), "invalid", "totalprocs"),
    (creation(TRUE, pgid="*"), "invalid", "cannot be a name"),
    (creation(TRUE, output="printer"), "invalid", "discard"),
    (creation(TRUE, stdin="in", stdin_rank=1), "invalid", "no rank 1"),
    (creation(shell("true", xml("arg", idx=2, value="again"))), "invalid", "another `arg`"),
    (creation(shell("true", xml("env", name="A=B", value=""))), "invalid", "name of a variable"),
    (creation(shell("true", user="daemon")), "forbidden", "no privilege"),
    (creation(shell("true", user="no such user")), "forbidden", "no privilege"),
    (creation(shell("true", path="/nowhere")), "not-found", "/nowhere"),
    (creation(shell("true", cwd="/nowhere")), "not-found", "/nowhere"),
    (creation(xml("process-spec", exec=os.devnull)), "cannot-start", "Permission denied"),
    (creation(TRUE, xml("host-spec", "elsewhere")), "unknown-host", "'elsewhere'"),
    (creation(TRUE, xml("hostspec", name="ccn-%03d:64-999999999")), "unknown-host", "'ccn-064'"),
    (creation(TRUE, xml("hostspec", name="ccn-%s:1-2")), "invalid", "ccn-%d:64-73"),
]


@pytest.mark.parametrize(("request_", "code", "words"), BAD, ids=[f"{code}-{words}" for _, code, words in BAD])
def test_a_bad_request_gets_an_error_and_changes_nothing(pm, request_, code, words):
    pgid = pm.create(SLEEP)
    reply = pm(request_)
    assert (reply.tag, reply.get("code")) == ("error", code), reply.text
    assert words in reply.text
    groups = pm.groups("get-process-group-info", pattern(pgid="*", state="*"))
    assert [group.attrib for group in groups] == [{"pgid": pgid, "state": "running"}]


def test_text_stays_text(pm, tmp_path):
    text = "\"/><error a='&amp;'>]]> $(touch x) `id` é\t\r\n\x85\u2028\x9b\U0001f600"
    keep = shell('printf %s "$0" "$TEXT" > kept', xml("arg", idx=3, value=text), xml("env", name="TEXT", value=text))
    pm.wait(pm.create(keep.replace("exec=", f'cwd="{tmp_path}" exec='), pgid=text, submitter=text))
    assert Path(tmp_path, "kept").read_bytes() == 2 * text.encode()
    [group] = pm.groups("get-process-group-info", pattern(pgid=text, submitter="*"))
    assert group.attrib == {"pgid": text, "submitter": text}


@pytest.mark.parametrize(("length", "piece"), [(100, 1), (100, 50), (70_000, 4096), (900_000, 65_536)])
def test_a_request_is_complete_with_its_last_piece(length, piece):
    request, reader = creation(TRUE, submitter="é" * (length // 2)).encode(), Reader()
    *early, root = [reader.feed(request[start : start + piece]) for start in range(0, len(request), piece)]
    assert not any(early)
    assert (root.attributes["submitter"], len(root.children)) == ("é" * (length // 2), 1)


def test_stalled_and_waiting_clients_hold_up_no_other(pm):
    pm.wait(pm.create(TRUE, submitter="x" * 900_000))
    pgid = pm.create(SLEEP)
    silent, halfway, deaf = pm.begin(""), pm.begin("<get-process-groups><process-gr"), pm.begin("<get-process-groups/>")
    waiting = pm.begin(xml("wait-process-group", pattern(pgid=pgid, state="*")))
    pm.wait(pm.create(TRUE))
    halfway.sendall(f'oup pgid="{pgid}" state="*"/></get-process-groups>'.encode())
    assert reply_on(halfway)[0].get("state") == "running"
    pm.groups("kill-process-group", ALL)
    assert reply_on(waiting)[0].get("state") == "ended"
    assert len(reply_on(deaf)[0].get("submitter")) == 900_000
    silent.close()


def test_a_wait_that_is_given_up_frees_its_connection(pm):
    service, pgid = psutil.Process(pm.process.pid), pm.create(SLEEP)
    before = service.num_fds()
    clients = [pm.begin(xml("wait-process-group", pattern(pgid=pgid))) for _ in range(50)]
    until(lambda: service.num_fds() > before + 40)
    for client in clients:
        client.close()
    until(lambda: service.num_fds() <= before)
    assert is_alive(*pm.pids(pgid))
