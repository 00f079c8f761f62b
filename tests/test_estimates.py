import sqlite3
from contextlib import closing

from helpers import gate, until

from gapfit.launcher.planner.estimates import after_cut, estimate, learn
from gapfit.workspace.records import Shape, Siblings

UNTIMED, TIMED = Shape(1, 0, 1, 0.0), Shape(1, 0, 1, 1200.0)


def siblings(walls, time=0.0):
    learnt = Siblings()
    for wall in walls:
        learn(learnt, wall, time)
    return learnt


def test_a_payload_without_time_gets_what_nine_in_ten_of_its_siblings_needed():
    assert estimate(UNTIMED, Siblings()) == (0, 0)
    assert estimate(UNTIMED, siblings([300])) == (300, 300)
    assert estimate(UNTIMED, siblings([9000, *range(100, 300, 10)])).time == 280
    assert estimate(UNTIMED, siblings([100] * 1000 + [500] * 100)).time == 500
    assert len(siblings([100] * 1000).runs) < 64


def test_a_guess_never_keeps_a_payload_out_of_the_longest_pilot_nor_overrules_time():
    assert estimate(UNTIMED, siblings([9000]), longest=600).time == 600
    assert estimate(TIMED, siblings([9000] * 30, 1200)) == (1200, 1200)


def test_a_shorter_try_needs_many_quick_siblings_and_two_thirds_of_the_estimate():
    assert estimate(TIMED, siblings([900] * 19, 1200)) == (1200, 1200)
    assert estimate(TIMED, siblings([900] * 20, 1200)) == (1200, 900)
    assert estimate(TIMED, siblings([1] * 20, 1200)) == (1200, 800)


def test_each_cut_earns_a_longer_gap_up_to_the_longest():
    quick, shape, given = siblings([200] * 30, 300), UNTIMED, []
    for _ in range(6):
        known = estimate(shape, quick)
        given.append(round(known.least))
        shape = after_cut(shape, known, known.least, longest=900)
    assert given == [133, 200, 300, 450, 720, 900]


def test_an_early_cut_does_not_hide_what_siblings_show_later():
    untimed, timed = (after_cut(shape, estimate(shape, Siblings()), 2, 43_000) for shape in (UNTIMED, TIMED))
    assert estimate(untimed, Siblings()) == (3, 3)
    assert estimate(untimed, siblings([9000])) == (9000, 9000)
    assert estimate(timed, siblings([9000])) == (1200, 1200)


def test_a_payload_whose_pilot_is_ended_asks_for_longer_but_for_no_more_than_can_be_had(user):
    user.settings(system="local", cores=1)
    user("submit", user.commands([f"sleep 5; touch long; {gate()}"]))
    user("launcher", "start")
    until((user.folder / "long").exists)
    user("launcher", "stop", "--cancel")
    (path,) = user.folder.glob(".gapfit/store/*/gapfit.db")
    with closing(sqlite3.connect(path)) as store:
        assert store.execute("SELECT time FROM shapes JOIN payloads ON shape = shapes.id").fetchone()[0] >= 8
    user.settings(system="local", cores=1, max_time="10s")
    user("launcher", "start")
    until(lambda: user.json("list")[0]["attempts"] > 1)


def test_a_pilot_does_not_start_what_its_siblings_say_would_be_cut(user):
    user.settings(system="local", cores=1, max_time="21s")
    user("run", user.commands(["sleep 10.1", "sleep 10.1", "true"]))
    assert [row["attempts"] for row in user.json("list")][::2] == [1, 1]
    assert user.json("list")[2]["pilot"] > 1
