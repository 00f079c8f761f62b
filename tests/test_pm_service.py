"""`pm serve` from start to end: its socket, its announcements and `pm send`."""

import os
import signal
import socket
import stat
import tempfile
from xml.etree.ElementTree import fromstring

import pytest
from helpers import is_alive, until
from hypothesis import given
from hypothesis import strategies as st
from pm_service import Listener, Service, creation, pattern, reply_on, shell, xml
from test_docs import follow

from gapfit.launcher.pm import announcer
from gapfit.launcher.pm.messages import element

STUBBORN = shell("(setsid sleep 600 &); echo up >> log; exec sleep 600")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be a second user")


@pytest.fixture
def listeners():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        both = Listener(socket.AF_UNIX, f"{folder}/listener"), Listener(socket.AF_INET, ("127.0.0.1", 0))
        yield both
        for listener in both:
            listener.close()


def test_the_manual(user):
    printed = follow("docs/pm.md", user)
    assert '<process-group pgid="demo" exit-code="0"/>' in printed
    assert "[2] hello" in printed


def test_events_and_registration(user, listeners):
    events, directory = (listener.listen() for listener in listeners)
    with Service(user, "--events", events.address, "--directory", directory.address) as pm:
        pm.wait(pm.create(shell("exit 3"), pgid="a\n<b>", submitter="me"))
        assert pm(creation('<process-spec exec="no-such-program"/>')).tag == "error"
        [pid] = pm.pids(pm.create(shell("sleep 600"), pgid="left"))
        until(lambda: directory.heard)
    until(lambda: len(events.heard) == 4 and len(directory.heard) == 2)
    assert [(event.get("type"), event.get("pgid"), event[0].get("exit-code")) for event in events.heard] == [
        ("start", "a\n<b>", None),
        ("end", "a\n<b>", "3"),
        ("start", "left", None),
        ("end", "left", "143"),
    ]
    assert events.heard[2][0][0].get("pid") == str(pid)
    assert [(line.tag, line.get("socket")) for line in directory.heard] == [
        ("register", str(pm.path)),
        ("deregister", str(pm.path)),
    ]


def test_listeners_that_are_away_or_slow_hold_up_nothing_and_catch_up(user, listeners):
    events, directory = listeners
    events.stall()
    with Service(user, "--events", events.address, "--directory", directory.address) as pm:
        pgids = [pm.wait(pm.create(shell("true"), submitter="x" * 500_000)).get("pgid") for _ in range(3)]
        until(lambda: f"cannot reach {directory.address}" in pm.process.output())
        events.listen()
        directory.listen()
        until(lambda: len(events.heard) == 6 and directory.heard)
        assert [event.get("pgid") for event in events.heard] == [pgid for pgid in pgids for _ in range(2)]


def test_a_listener_that_stays_away_loses_the_oldest_lines(listeners, monkeypatch):
    monkeypatch.setattr(announcer, "BACKLOG", 25)
    listener, warnings = listeners[0], []
    sender = announcer.Announcer(listener.address, warnings.append)
    sender.send("<first/>")
    until(lambda: warnings)
    for number in range(10, 20):
        sender.send(f"<line{number}/>")
    listener.listen()
    sender.close()
    until(lambda: len(listener.heard) == 3)
    assert [line.tag for line in listener.heard] == ["first", "line18", "line19"]
    assert sum("dropped" in warning for warning in warnings) == 1


@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [
        ("service", signal.SIGTERM, 0),
        ("service", signal.SIGINT, 0),
        ("service", signal.SIGKILL, -signal.SIGKILL),
        ("gapfit.pilot", signal.SIGKILL, 1),
        ("gapfit.pilot.guardian", signal.SIGKILL, 1),
    ],
)
def test_no_process_is_left_however_it_ends(user, listeners, victim, number, status):
    with Service(user, "--events", listeners[0].address) as pm:
        pgid = pm.create(STUBBORN, totalprocs=2)
        waiting = pm.begin(xml("wait-process-group", pattern(pgid=pgid, state="*")))
        pids = pm.pids(pgid)
        until(lambda: len(user.lines("log")) == 2)
        (pm.process if victim == "service" else user.processes(victim)[0]).send_signal(number)
        assert pm.process.wait() == status
        if status == 0:
            assert not any(map(is_alive, pids))
        if status >= 0:
            assert reply_on(waiting)[0].get("state") == "ended"
            assert not pm.path.exists()
        waiting.close()
        until(lambda: not user.processes())


def test_send_prints_the_reply_and_tells_an_error_by_its_status(user):
    folder = "deep" * 40  # too long for a socket's address
    good = user.write("good.xml", creation(shell("true"), pgid="é").encode("utf-16"))
    assert "start one with `gapfit pm serve`" in user("pm", "send", good, "--dir", folder, code=1).stderr
    for _ in range(2):  # the second finds the socket of the first
        service = user.background("pm", "serve", "--dir", folder)
        until(lambda service=service: "Serving" in service.output())
        assert user("pm", "send", good, "--dir", folder).stdout == '<process-group pgid="é"/>\n'
        user.env["GAPFIT_DIR"] = folder
        if _ == 0:
            service.kill()
            service.wait()
    assert "already" in user("pm", "serve", code=2).stderr
    assert "not a socket" in user("pm", "serve", "--socket", good, code=2).stderr
    assert "HOST:PORT" in user("pm", "serve", "--events", "host:port", code=2).stderr

    bad = user("pm", "send", user.write("bad.xml", creation("\n\n", shell("true", user="daemon"))), code=2)
    assert fromstring(bad.stdout).get("code") == "forbidden"
    assert bad.stderr.startswith("gapfit: bad.xml:3: ")
    assert "too-large" in user("pm", "send", user.write("big.xml", "<a>" + " " * 2_000_000), code=2).stdout
    assert "no element found" in user("pm", "send", "-", stdin="<get-process-groups>", code=2).stdout
    assert "not-found" in user("pm", "send", "-", stdin=creation('<process-spec exec="nonesuch"/>'), code=1).stdout
    assert user.json("pm", "send", "-", stdin=xml("get-process-groups", pattern(pgid="*"))) == {
        "element": "process-groups",
        "children": [{"element": "process-group", "pgid": "é"}],
    }


@pytest.mark.xdist_group("installed")
def test_in_an_allocation_a_group_spans_the_hosts_that_it_names(cluster):
    user = cluster.user
    user.write(
        "rank.py",
        """import os, time
from mpi4py.MPI import COMM_WORLD as world
print(os.uname().nodename, world.allreduce(world.rank), flush=True)
time.sleep(600)""",
    )
    user.write("bin/monitor", "#!/bin/sh\necho $GAPFIT_PIDS > seen.$(hostname); exec sleep 600\n")
    (user.folder / "bin/monitor").chmod(0o755)
    user.shell("sbatch", "-N", "2", "-t", "5", "-o", "log", "--wrap", "exec gapfit pm serve --socket pm.sock")
    until(lambda: "Serving on pm.sock, with processes on n1 n2." in user.lines("log"))

    def send(request):
        return fromstring(user("pm", "send", "-", "--socket", "pm.sock", stdin=request).stdout)

    spec = xml("process-spec", xml("arg", value="rank.py"), exec="python", coprocess="monitor")
    send(creation(spec, xml("host-spec", "n2"), xml("hostspec", name="n%d:1-2"), totalprocs=3, output="labelled"))
    [group] = send(xml("get-process-group-info", pattern({"host": "n2", "pid": "*"}, sandbox="*")))
    assert [process.get("host") for process in group] == ["n2", "n1", "n2"]
    pids, output = [process.get("pid") for process in group], f"{group.get('sandbox')}/stdout"
    until(lambda: len(user.lines(output)) == 3 and user.lines("seen.n1") and user.lines("seen.n2"))
    assert sorted(user.lines(output)) == ["[0] n2 3", "[1] n1 3", "[2] n2 3"]
    assert user.lines("seen.n1") + user.lines("seen.n2") == [pids[1], f"{pids[0]} {pids[2]}"]
    send(xml("kill-process-group", pattern(pgid="*")))
    assert user.processes("rank.py") + user.processes("600") == []


def as_nobody(action):
    os.seteuid(65534)
    try:
        return action()
    finally:
        os.seteuid(0)


@as_root
def test_another_user_is_kept_out_by_the_mode_and_by_their_uid(user):
    with Service(user) as pm:
        assert stat.S_IMODE(pm.path.stat().st_mode) == 0o600
        pm.path.parent.chmod(0o755)
        with pytest.raises(PermissionError):
            as_nobody(lambda: pm.begin(""))
        pm.path.chmod(0o666)
        assert as_nobody(lambda: pm(creation(shell("true")))).get("code") == "forbidden"
        assert pm.groups("get-process-groups") == []


@as_root
def test_send_tells_another_users_socket_nothing(user, listeners):
    as_nobody(listeners[0].stall)
    assert "another user's" in user("pm", "send", "-", "--socket", listeners[0].address, stdin="<a/>", code=1).stderr


@given(st.binary().map(os.fsdecode) | st.text())
def test_any_text_makes_one_line_of_xml(text):
    [line] = element("a", {"b": text}).splitlines()
    read = fromstring(line.encode())
    assert list(read.attrib) == ["b"]
    assert read.get("b") == text or not text.isprintable()
