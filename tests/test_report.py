"""`gapfit report` on real runs, and on stores that are filled by hand to hold hours of round numbers."""

import time
from html.parser import HTMLParser

import pytest
from helpers import gate, until

from gapfit.launcher.session import Session
from gapfit.payload.states import Outcome, State
from gapfit.workspace.lease import Role
from gapfit.workspace.process import Process
from gapfit.workspace.records import Attempt, Launcher, Pilot, PilotState, Row, Shape

T0, HOUR = 1_700_000_000, 3600


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


def pilot(nodes, start, end, limit=12, **fields):
    """Of four cores on each node. Times are hours after T0."""
    times = {"started": T0 + start * HOUR, "ended": T0 + end * HOUR, "seconds": limit * HOUR}
    return Pilot(state=PilotState.DONE, system="slurm", nodes=nodes, cores=4, slots=4 * nodes, **times, **fields)


def plant(user, pilots=(), payloads=(), samples=(), surveyed=None):
    """Each payload is its state, its cores, and the pilot, start, hours and outcome of each attempt."""
    with Session(user.folder / ".gapfit") as session:
        session.create()
        session.keep(Role.RUN)
        store = session.owner.store
        for each in pilots:
            store.ledger.pilots = each.id = store.ledger.pilots + 1
            store.save(each)
        for number, (state, cores, *attempts) in enumerate(payloads, 1):
            row = Row(number, state, 0, store.shape_id(Shape(1, 0, cores, 0.0)))
            for turn, (holder, start, hours, outcome) in enumerate(attempts, 1):
                store.note_sandbox(row)
                row.attempt, row.resume_in = turn, "sandbox" if outcome == Outcome.SAVED else None
                times = T0 + start * HOUR, outcome, hours and hours * HOUR
                store.record(Attempt(number, turn, holder, "n1", 0, *times, cores=cores))
            store.add([row], [])
        for hours, *rest in samples:
            store.query("INSERT INTO samples VALUES (?,?,?,?,?)", T0 + hours * HOUR, *rest)
        if surveyed:
            store.ledger.launcher = Launcher(Process.this(), b"{}", surveyed=T0 + surveyed * HOUR)


def test_an_empty_workspace_has_an_empty_report(user):
    assert "No pilot has run" in user("report", "--html", "page.html").stdout
    report = user.json("report")
    assert (report["start"], report["pilots"], report["timeline"]) == (None, 0, [])
    assert set(report["node_hours"].values()) == {None, 0}
    assert "No pilot has run" in Page(user.folder / "page.html").text
    assert not (user.folder / ".gapfit").exists()


def test_a_local_run_is_one_node_and_payloads_count_by_their_share_of_it(user):
    wide, failing = {"name": "wide", "command": "sleep 1", "cores": 2}, {"name": "bad", "command": "sleep 0.5; false"}
    began = time.time()
    user("run", user.payloads(wide, failing), "--workers", 2, "--slots", 2, code=1)
    took, report, rows = time.time() - began, user.json("report"), user.by_name()
    seconds = {name: value and value * HOUR for name, value in (report["node_hours"] | report["waste"]).items()}
    assert seconds["harvested"] == pytest.approx(rows["wide"]["wall_seconds"] / 2, abs=0.001)
    assert seconds["failed"] == pytest.approx(rows["bad"]["wall_seconds"] / 4, abs=0.001)
    assert seconds["charged"] == pytest.approx(report["end"] - report["start"], abs=0.001)
    assert 1 < seconds["charged"] < took
    assert seconds["charged"] == pytest.approx(seconds["harvested"] + seconds["failed"] + seconds["idle"], abs=0.002)
    assert (seconds["offered"], seconds["running"], seconds["cut_short"], report["pilots"]) == (None, 0, 0, 1)
    assert {tuple(step) for step in report["timeline"]} == {(0, 1, 0)}
    user("retry", "bad", "--cores", 2)
    assert user.json("report")["waste"] == report["waste"]


def test_running_work_is_no_waste_until_it_is_cut_short(user):
    user.settings(system="local", cores=1)
    user("submit", user.commands([gate()]))
    user("launcher", "start")
    until(lambda: user.json("report")["node_hours"]["running"] > 1 / HOUR)
    live = user.json("report")
    hours = live["node_hours"]
    assert hours["wasted"] == pytest.approx(hours["charged"] - hours["running"], abs=1e-6)
    assert (hours["harvested"], live["waste"]["cut_short"]) == (0, 0)
    assert "Still running" in user("report").stdout
    user("launcher", "stop", "--cancel")
    ended = user.json("report")
    assert ended["node_hours"]["running"] == 0
    assert ended["waste"]["cut_short"] >= hours["running"]
    assert ended["node_hours"]["charged"] == pytest.approx(user.json("status")["node_hours_spent"], abs=1e-4)


@pytest.mark.parametrize(("then", "kept"), [("exit 0", [True, True]), ("exit 1", [False, False, True])])
def test_a_checkpoint_is_harvested_unless_its_payload_begins_afresh(user, then, kept):
    first = "trap exit USR1; touch armed; while :; do sleep 0.1; done"
    command = f"sleep 0.3; case $GAPFIT_ATTEMPT in 1) {first};; 2) {then};; esac"
    user.settings(system="local", cores=1)
    user("submit", user.payloads({"name": "p", "command": command, "checkpoint": True, "retries": 1}))
    user("launcher", "start")
    until((user.folder / "armed").exists)
    user("launcher", "stop", "--cancel")
    saved = user.json("report")["node_hours"]["harvested"]
    user("launcher", "start", "--foreground", "--until-done")
    history = user.json("show", "p")["history"]
    hours = [attempt["wall_seconds"] / HOUR for attempt in history]
    assert (history[0]["outcome"], saved) == ("saved", pytest.approx(hours[0], abs=1e-6))
    expected = sum(each for each, counts in zip(hours, kept, strict=True) if counts)
    assert user.json("report")["node_hours"]["harvested"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.xdist_group("installed")
def test_a_backfill_run_shows_the_machine_and_what_it_gave_back(cluster):
    user = cluster.user
    cluster.occupy("--exclusive", "-N", "2", "-t", "60")
    cluster.configure()
    user("submit", user.commands([gate()] * 40))
    user("launcher", "start")
    until(lambda: user.json("report")["timeline"][-1:] == [[2, 6, 0]])
    user.await_count("running", 24)
    cluster.occupy("--exclusive", "-N", "6", "-t", "60")
    until(lambda: user.json("report")["timeline"][-1] == [8, 0, 0])
    user("launcher", "stop", "--cancel")
    report = user.json("report", "--html", "page.html")
    hours = report["node_hours"]
    assert report["pilots_given_back"] > 0
    assert 0 < report["waste"]["cut_short"] < hours["charged"] == hours["wasted"] < hours["given_back"]
    assert hours["charged"] == pytest.approx(user.json("status")["node_hours_spent"], abs=1e-4)
    assert 0 < hours["offered"] <= 6 * (report["end"] - report["start"]) / HOUR
    assert "Others' jobs" in Page(user.folder / "page.html").text


def test_every_node_hour_of_a_cluster_run_is_accounted_for(user):
    never_started = Pilot(state=PilotState.DONE, system="slurm", nodes=9, cores=4, slots=36, seconds=HOUR)
    never_started.given_back = True
    plant(
        user,
        pilots=[pilot(4, 0, 2, limit=5, given_back=True), pilot(2, 6, 9, limit=2), never_started],
        payloads=[
            (State.FINISHED, 4, (1, 0, 2, Outcome.SAVED), (2, 6, 1, Outcome.SUCCEEDED)),
            (State.FAILED, 4, (1, 0, 1, Outcome.SAVED), (2, 6, 0.5, Outcome.FAILED)),
            (State.FINISHED, 2, (1, 0, 2, Outcome.CUT), (2, 7, 1, Outcome.SUCCEEDED)),
            (State.READY, 1, (2, 7, None, Outcome.LOST)),
        ],
        samples=[(0, 5, 4, 1, "max_pilots"), (2, 10, 0, 0, ""), (3, 0, 0, 0, "no work"), (6, 5, 2, 3, "budget")],
        surveyed=7,  # and then the launcher died
    )
    report = user.json("report")
    expected = {"offered": 15, "charged": 12, "harvested": 3.5, "running": 0, "wasted": 8.5, "given_back": 12}
    assert report["node_hours"] == expected
    assert report["waste"] == {"cut_short": 1.25, "failed": 1.5, "idle": 5.75}
    assert list(report["idle"].items()) == [("budget", 3), ("max_pilots", 2)]
    assert (report["pilots"], report["pilots_given_back"], report["end"] - report["start"]) == (2, 1, 8 * HOUR)
    steps = report["timeline"]
    at = [steps[int(len(steps) * hour / 8)] for hour in (1, 2.5, 4, 6.5, 7.5)]
    assert at == [[5, 4, 1], [10, 0, 0], [0, 0, 0], [5, 2, 3], [0, 2, 0]]


def test_the_page_is_small_and_whole_and_keeps_text_as_text(user):
    cause = "<b>&amp;</b><script>"
    samples = [(minute / 60, 90 - minute % 7, minute % 7, 10, cause) for minute in range(30_000)]
    plant(user, samples=[*samples, (500, 0, 0, 0, "stopped")])
    (user.folder / ".gapfit").rename(user.folder / "<img src=x>")
    assert user.json("report", "--dir", "<img src=x>", "--html", "page.html")["idle"] == {cause: 5000}
    page = Page(user.folder / "page.html")
    assert (user.folder / "page.html").stat().st_size < 100_000
    assert "svg" in page.tags
    assert not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href"}
    assert "url(" not in page.text
    assert [text for text in (cause, "<img src=x>", "5,000", "Idle", "Pilots") if text not in page.text] == []


def test_a_file_that_is_no_saved_run_is_refused(user):
    assert "--save" in user("report", user.write("log.swf", "1 0 0 5 1\n"), code=2).stderr
    assert "cannot write" in user("report", "--html", "missing/page.html", code=2).stderr
