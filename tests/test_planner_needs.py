"""Pilots for payloads that need several nodes, GPUs or memory."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gapfit.launcher.pilots.tally import Tally
from gapfit.launcher.planner.estimates import learn_peak, need_of
from gapfit.launcher.planner.limits import Limits
from gapfit.launcher.planner.model import (
    Cancel,
    Demand,
    Drain,
    Held,
    Machine,
    Phase,
    Prepare,
    Snapshot,
    Step,
    Submit,
    View,
    Work,
)
from gapfit.launcher.planner.obstacles import obstacle
from gapfit.launcher.planner.plan import plan
from gapfit.launcher.session import Session
from gapfit.launcher.settings import Cap, Settings
from gapfit.payload.model import Payload
from gapfit.pilot.layout import lay_out
from gapfit.workspace.lease import Role
from gapfit.workspace.needs import Need, Size
from gapfit.workspace.records import Shape, Siblings
from gapfit.workspace.submit import submission

NOW, GIB = 60_000.0, 2**30
NODE = Size(4, 2, 8 * GIB)
MACHINE = Machine([Step(8, 4, None, *NODE[1:])], grain=60, resolution=60)
NARROW = Demand(1000, 1, 0, 1)


def want(count=1, time=0, weight=1, priority=0, **need):
    return Demand(count, need.get("cores", 1), time, weight, need=Need(**need), priority=priority)


def decide(steps, *demand, pilots=(), machine=MACHINE, budget=None, claims=None, now=NOW, swap=True, **settings):
    state = View(steps), list(demand), list(pilots), 0, budget, 0, claims or {}, swap
    return plan(Snapshot(now, Settings(**settings), machine, *state))


def widths(outcome):
    return [action.nodes for action in outcome.actions if isinstance(action, Prepare | Submit)]


def running(number, nodes, phase=Phase.RUNNING, **fields):
    return Held(number, phase, nodes, 4, 40_000, nodes, 0, NOW - 600, NOW + 40_000, **fields)


@pytest.mark.parametrize(
    ("need", "nodes"),
    [
        ({}, 1),
        ({"gpus": 1}, 2),
        ({"gpus": 1, "memory": 5 * GIB}, 4),
        ({"guess": 3 * GIB}, 2),
        ({"guess": 99 * GIB}, 4),
        ({"ranks": 2, "gpus": 2}, 8),
    ],
)
def test_the_node_count_follows_the_scarcest_resource(need, nodes):
    assert sum(widths(decide([Step(8, 4)], want(4, **need)))) == nodes


@pytest.mark.parametrize("mode", ["backfill", "queue"])
def test_a_pilot_is_as_wide_as_its_widest_payload(mode):
    assert widths(decide([Step(8, 4)], want(ranks=21), NARROW, mode=mode))[0] == 6
    assert widths(decide([Step(8, 4)], want(ranks=5, nodes=5, weight=0.001), mode=mode)) == [5]


def test_narrow_work_does_not_take_the_longest_step_from_under_a_wide_payload():
    steps = [Step(1, 4), Step(2, 4, NOW + 1200)]
    [pilot] = decide(steps, want(ranks=12, time=600), NARROW).actions
    assert pilot[:3] == (3, 4, 1200)
    assert widths(decide(steps, want(1000, priority=1), want(ranks=12, time=600))) == [1, 2]


def test_a_wide_payload_that_no_gap_holds_gets_no_pilot_and_keeps_none_from_others():
    assert "waits for 3 nodes" in decide([Step(2, 4)], want(ranks=12)).notes[0].text
    assert widths(decide([Step(2, 4)], want(ranks=12))) == []
    assert widths(decide([Step(2, 4)], want(ranks=12), NARROW)) == [2]


def test_a_small_budget_buys_a_short_wide_pilot():
    assert decide([Step(8, 4)], want(ranks=6, nodes=6, weight=0.01), budget=3).actions[0][:3] == (6, 4, 1800)


def test_only_a_pilot_that_is_wide_enough_covers_it():
    assert widths(decide([Step(4, 4)], want(ranks=8), pilots=[running(1, 1)._replace(busy=0)])) == [2]
    assert widths(decide([Step(4, 4)], want(ranks=8), pilots=[running(1, 2)._replace(busy=0)])) == []


def test_a_staged_pilot_is_neither_shrunk_below_its_payload_nor_left_to_the_scheduler_to_shrink():
    staged, demand = [Held(7, Phase.STAGED, 4, 4, 3600)], (want(ranks=12), NARROW)
    steps = [Step(2, 4), Step(1, 4, NOW + 600)]
    assert decide(steps, *demand, pilots=staged).actions[0][:3] == (7, 3, 600)
    assert isinstance(decide(steps[:1], *demand, pilots=staged).actions[0], Cancel)
    blind = Machine(MACHINE.sizes, blind=True)
    assert decide([Step(4, 4)], *demand, pilots=staged, machine=blind).actions[0].least is None


def test_a_wide_payload_is_no_straggler():
    pilot = running(1, 8, work=[Work(1, NOW - 600, 30_000)])._replace(busy=1)
    assert [type(action) for action in decide([], pilots=[pilot]).actions] == [Cancel]
    assert decide([], pilots=[pilot._replace(wide=True)]).actions == []


def test_our_own_narrow_pilots_make_way_and_their_nodes_are_kept_meanwhile():
    demand = want(ranks=20), NARROW
    first = decide([Step(1, 4)], *demand, pilots=[running(n, 2) for n in (1, 2, 3)])
    assert [(type(action), action.pilot) for action in first.actions] == [(Drain, 1), (Drain, 2)]
    assert "draining" in first.notes[0].text
    assert decide([Step(3, 4)], *demand, pilots=[running(2, 2, Phase.DRAINING), running(3, 2)]).actions == []
    # The scheduler is still cleaning up after the others.
    assert decide([Step(1, 4)], *demand, pilots=[running(3, 2)], claims=first.claims).actions == []
    assert widths(decide([Step(1, 4)], *demand, pilots=[running(3, 2)], claims=first.claims, now=NOW + 600)) == [1]
    assert widths(decide([Step(5, 4)], *demand, pilots=[running(3, 2)])) == [5]


def test_nothing_drains_for_a_payload_that_has_a_pilot_or_would_still_not_fit():
    assert decide([], want(9, ranks=8), NARROW, pilots=[running(1, 2), running(2, 1), running(3, 1)]).actions == []
    assert decide([], want(ranks=20), NARROW, pilots=[running(1, 2), running(2, 2)]).actions == []


def test_nothing_drains_while_no_wider_pilot_may_be_made():
    assert decide([], want(ranks=8), NARROW, pilots=[running(1, 1), running(2, 1)]).actions
    assert not decide([], want(ranks=8), NARROW, pilots=[running(1, 1), running(2, 1)], swap=False).actions


def test_one_pilot_drains_when_max_pilots_is_in_the_way():
    pilots = [running(1, 1), running(2, 1)]
    outcome = decide([], want(ranks=20), NARROW, pilots=pilots, mode="queue", max_pilots=2)
    assert [type(action) for action in outcome.actions] == [Drain]


@pytest.mark.parametrize(
    ("need", "time", "message"),
    [
        (Need(gpus=3), 0, "needs 3 GPUs, but a worker has at most 2: lower `gpus`"),
        (Need(memory=9 * GIB), 0, "needs 9GiB of memory, but a worker has at most 8GiB: lower `memory`"),
        (Need(ranks=10, nodes=2), 0, "needs 5 cores on each node, for 5 ranks, but a worker has at most 4: raise `n"),
        (Need(ranks=7, nodes=7), 0, "needs 7 nodes, but a pilot has at most 6 that will do: lower `nodes`, or raise"),
        (Need(ranks=14, gpus=1), 0, "needs 7 nodes for its 14 ranks, but a pilot has at most 6"),
        (Need(ranks=12), 7200, "at most 59m"),
        (Need(ranks=24), 3000, "budget"),
    ],
)
def test_what_can_never_fit_is_named_with_its_cure(need, time, message):
    settings = Settings(max_nodes=6, limits=[Cap(2, 43200), Cap(8, 3600)])
    reach = Limits(settings, MACHINE).reach(unspent=4)
    assert message in obstacle(need, time, reach)
    assert obstacle(Need(guess=99 * GIB), time, reach) is None


def test_a_pilot_is_full_when_any_resource_is():
    tally = Tally([(NODE, 2)])
    assert [tally.room(it) for it in (Need(), Need(gpus=1), Need(memory=5 * GIB), Need(ranks=3))] == [8, 4, 2, 2]
    tally.add(Need(gpus=2), 3)
    assert [tally.room(it) for it in (Need(), Need(gpus=1))] == [5, -2]
    assert Tally([(NODE, 2)]).room(Need(ranks=8, guess=99 * GIB)) == 1


def test_memory_is_learnt_only_where_none_was_given():
    siblings, shape = Siblings(), Shape(1, 0, 1, 0.0)
    learn_peak(siblings, 20 * 2**20)
    assert need_of(shape, siblings) == Need()
    learn_peak(siblings, GIB)
    learn_peak(siblings, GIB // 2)
    assert GIB < need_of(shape, siblings).guess < 1.2 * GIB
    assert need_of(shape._replace(memory=GIB // 4), siblings).guess == 0


def test_a_guess_is_kept_in_a_pilot_that_has_not_started_and_never_stops_ranks_that_name_one_host():
    assert Need(guess=3 * GIB).kept([(Size(4), 1)]) == 3 * GIB
    assert Need(ranks=4, guess=3 * GIB).kept([(NODE, 2)]) == 3 * GIB
    assert Need(ranks=4, guess=3 * GIB, hosts=1).kept([(NODE, 2)]) == 2 * GIB


def test_many_sizes_of_memory_make_few_shapes_and_none_gets_less_than_it_asked_for(tmp_path):
    sizes = range(GIB, 4 * GIB, 999_999)
    with Session(str(tmp_path)) as session:
        session.create()
        session.keep(Role.RUN)
        session.call(submission((Payload("true", memory=size) for size in sizes), "-", "many"))
        store = session.owner.store
        assert len(store.shapes) < 40
        for row, size in zip(store.rows("id ORDER BY id"), sizes, strict=True):
            need = need_of(store.shapes[row.shape], Siblings())
            assert need.memory <= size <= need.kept([(NODE, 1)]) <= size * 1.13


SIZES = st.builds(Size, st.integers(1, 8), st.integers(0, 4), st.integers(1, 30))
NEEDS = st.builds(Need, *(st.integers(*ends) for ends in [(1, 3), (0, 2), (0, 9), (1, 9), (0, 3), (0, 0), (0, 50)]))


@given(NEEDS.filter(lambda need: need.nodes <= need.ranks), st.lists(SIZES, min_size=1, max_size=5))
def test_what_a_pilot_is_given_it_can_lay_out(need, nodes):
    sizes = [(size, 1) for size in nodes]
    if need.fits(sizes):
        asked = need._replace(memory=need.kept(sizes))
        assert lay_out([[]] * need.ranks, need.nodes, [asked.capacity(size) for size in nodes])
        assert Tally(sizes).room(need) >= 1
