"""What backfill asks of a running pilot. The pilots are real; the test is their launcher."""

import time

import pytest
from helpers import gate, until

from gapfit.launcher.pilots import grant
from gapfit.launcher.pilots.service import Pilots
from gapfit.launcher.session import Session
from gapfit.launcher.settings import load_settings
from gapfit.payload.reader import read_payloads
from gapfit.pilot.records import Hello
from gapfit.workspace.lease import Role
from gapfit.workspace.records import Pilot
from gapfit.workspace.submit import submission

STARTED = "echo >> starts"
PLAIN = {"command": f"{STARTED}; {gate()}"}
SAVER = {"command": f"trap 'exit 0' USR1; {STARTED}; {gate()}", "checkpoint": {"grace": "2s"}}


class Launcher:
    def __init__(self, user, payloads, cores):
        user.settings(system="local", cores=cores, max_time="1h")
        user("submit", user.payloads(*payloads))
        self.session = Session(user.folder / ".gapfit", load_settings(str(user.folder / "gapfit.toml")))
        self.session.keep(Role.LAUNCHER)
        self.store = self.session.owner.store
        [self.pilots] = [service for service in self.session.owner.services if isinstance(service, Pilots)]
        self.serve_until(lambda: len(user.lines("starts")) == cores and self.store.pilots[1].hosts)
        self.pilot = self.store.pilots[1]

    def serve_until(self, condition):
        until(lambda: self.session.serve(0.05) or condition())

    def outcomes(self):
        return dict(self.store.query("SELECT payload, outcome FROM attempts WHERE pilot=1"))

    def failed(self):
        return self.store.count(["failed"])


@pytest.fixture
def launch(user, monkeypatch):
    monkeypatch.setenv("TEST_FOLDER", str(user.folder))
    made = []
    yield lambda *payloads, cores: made.append(Launcher(user, payloads, cores)) or made[0]
    for launcher in made:
        launcher.session.drop()


def test_giving_nodes_back_caps_every_grace(launch):
    deaf = f"trap : USR1 TERM; {STARTED}; {gate()}"
    long = {"checkpoint": {"grace": "10m"}}
    launcher = launch(SAVER | long, {"command": deaf} | long, {"command": deaf}, cores=3)
    pilot = launcher.pilot
    launcher.pilots.cancel(pilot, "stopped")
    assert pilot.gone_by == pytest.approx(pilot.cancelled + 605)
    launcher.serve_until(lambda: launcher.outcomes().get(1))
    launcher.pilots.cancel(pilot, "for a waiting job", grace=1, given_back=True)
    assert pilot.gone_by <= time.time() + 6
    launcher.serve_until(lambda: not pilot.live)
    assert launcher.outcomes() == {1: "saved", 2: "cut", 3: "cut"}
    assert (pilot.given_back, pilot.barren, launcher.failed()) == (True, False, 0)


def test_a_checkpoint_payload_fits_a_pilot_whatever_its_time(launch, user):
    launcher = launch(PLAIN, cores=1)
    user.write("more.jsonl", '{"command": "true", "time": "9d"}\n{"command": ":", "time": "9d", "checkpoint": true}')
    launcher.session.call(submission(read_payloads(path := str(user.folder / "more.jsonl")), path, None))
    launcher.serve_until(lambda: launcher.store.count(["assigned"]))
    user.write("go", "")
    launcher.serve_until(lambda: not launcher.pilot.live)
    assert launcher.outcomes() == {1: "succeeded", 3: "succeeded"}


def test_a_preempted_pilot_counts_no_crash(launch, user):
    launcher = launch(PLAIN, cores=1)
    launcher.pilot.given_back = True
    user.workers()[0].kill()
    launcher.serve_until(lambda: not launcher.pilot.live)
    assert launcher.store.query("SELECT crashes FROM payloads") == [(0,)]


def test_a_trimmed_pilot_saves_in_time_starts_only_what_fits_and_fails_nothing(launch):
    launcher = launch(SAVER | {"priority": 1}, PLAIN | {"priority": 1}, {"command": "true", "time": "1m"}, cores=2)
    pilot = launcher.pilot
    pilot.longest = 1.0  # so that the plain one would count as outlasting any pilot
    launcher.pilots.trim(pilot, seconds := time.time() - pilot.started + 5)
    assert pilot.deadline < pilot.started + seconds
    launcher.serve_until(lambda: not pilot.live)
    assert launcher.outcomes() == {1: "saved", 2: "expired"}
    assert (pilot.seconds, launcher.failed()) == (pytest.approx(seconds, abs=0.01), 0)


def test_a_pilot_drains_when_the_heartbeat_stops(launch, user):
    launcher = launch(SAVER | {"priority": 1}, PLAIN | {"priority": 1}, PLAIN, cores=2)
    pilot = launcher.pilot
    for _ in range(12):  # for longer than the limit
        launcher.pilots.beat(pilot, 2)
        launcher.session.serve(0.25)
    assert pilot.takes_work
    launcher.serve_until(lambda: launcher.outcomes().get(1))
    assert (launcher.outcomes(), pilot.takes_work) == ({1: "saved", 2: None}, False)
    user.write("go", "")
    launcher.serve_until(lambda: not pilot.live)
    assert launcher.outcomes() == {1: "saved", 2: "succeeded"}
    assert "heartbeat" in pilot.note


@pytest.mark.parametrize(
    ("started", "greeted", "expires", "seconds", "late"),
    [
        (1010, 1015, 4610, 3600, False),
        (1010, 1015, 1610, 600, False),  # granted less
        (None, 1015, 1610, 595, False),
        (1010, 1200, 1610, 600, True),  # and slow to start
        (None, 1200, 4610, 3600, True),
    ],
)
def test_the_granted_shape_is_adopted(started, greeted, expires, seconds, late):
    pilot = Pilot(system="slurm", nodes=4, cores=8, slots=32, seconds=3600, submitted=1000, started=started)
    grant.adopt(pilot, Hello(["a", "b"], [8, 8], greeted, expires - 5, "", expires))
    assert (pilot.nodes, pilot.slots, pilot.seconds, pilot.late) == (2, 16, seconds, late)


def test_a_start_that_the_scheduler_tells_later_corrects_the_guess():
    pilot = Pilot(system="slurm", nodes=1, cores=8, slots=8, seconds=3600, submitted=1000)
    grant.adopt(pilot, Hello(["a"], [8], 3005, 4795, "", 4800))
    pilot.started = 3000
    assert grant.measure(pilot)
    assert (pilot.seconds, pilot.late) == (1800, False)
