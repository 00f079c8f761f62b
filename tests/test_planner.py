import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gapfit.launcher.planner.limits import Limits, staircase, usable
from gapfit.launcher.planner.model import (
    Cancel,
    Demand,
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
from gapfit.launcher.settings import Cap, Settings
from gapfit.workspace.needs import Need
from gapfit.workspace.records import Gap

NOW = 60_000.0
MACHINE = Machine([Step(8, 4)], grain=60, resolution=60, latency=30)
SCENE = [Step(1, 4, NOW + 310), Step(2, 4, NOW + 610), Step(1, 4)]
PLENTY = [Demand(1000, 1, 0, 1)]


def decide(steps=SCENE, demand=PLENTY, pilots=(), staging_out=0, budget=None, **settings):
    return plan(Snapshot(NOW, Settings(**settings), MACHINE, View(steps), demand, list(pilots), staging_out, budget))


def shapes(outcome):
    return [(action.nodes, action.seconds) for action in outcome.actions if isinstance(action, Prepare | Submit)]


def test_steps_add_up_to_gaps():
    assert staircase(SCENE, NOW) == [Gap(4, 310), Gap(3, 610), Gap(1, None)]


def test_the_staircase_is_filled_longest_first_and_clear_of_the_schedulers_rounding():
    assert shapes(decide(min_time=60)) == [(1, 43200), (2, 540), (1, 240)]


def test_a_gap_below_min_time_is_left_and_said():
    outcome = decide()
    assert shapes(outcome) == [(1, 43200), (2, 540)]
    assert "`min_time` is 5m" in outcome.notes[0].text


def test_no_more_nodes_are_taken_than_the_demand_fills():
    assert shapes(decide([Step(8, 4)], [Demand(5, 1, 0, 1)])) == [(2, 43200)]
    assert shapes(decide([Step(8, 4)], [Demand(3, 3, 0, 1)])) == [(2, 43200), (1, 43200)]
    assert shapes(decide([Step(8, 4)], [Demand(200, 1, 0, 0.01)])) == [(1, 43200)]
    assert decide(demand=[]) == ([], [], {})


def test_a_gap_gets_only_payloads_that_fit_it():
    outcome = decide(demand=[Demand(100, 1, 3600, 1)])
    assert shapes(outcome) == [(1, 43200)]
    assert "fits no free gap" in outcome.notes[0].text


def test_free_cores_of_a_running_pilot_count_against_demand():
    demand = [Demand(4, 1, 100, 1)]
    assert not shapes(decide(demand=demand, pilots=[Held(1, Phase.RUNNING, 1, 4, 1000)]))
    assert shapes(decide(demand=demand, pilots=[Held(1, Phase.RUNNING, 1, 4, 1000, busy=1)]))
    assert shapes(decide(demand=demand, pilots=[Held(1, Phase.RUNNING, 1, 4, 50)]))


@pytest.mark.parametrize("limit", ["max_pilots", "max_queued", "max_staging_out"])
def test_each_limit_holds_and_is_named(limit):
    outcome = decide(pilots=[Held(1, Phase.QUEUED, 1, 4, 43200)], staging_out=1, **{limit: 1})
    assert not outcome.actions
    assert f"`{limit}`" in outcome.notes[0].text


def test_a_pilot_that_is_staging_out_does_not_hold_up_the_next():
    assert shapes(decide(staging_out=1, max_pilots=1)) == [(1, 43200)]


def test_nodes_too_few_for_a_pilot_join_the_next_step():
    assert shapes(decide(min_nodes=3)) == [(3, 540)]
    (note,) = decide(demand=[Demand(9, 1, 1800, 1)], min_nodes=2).notes
    assert note.cause == "fewer than min_nodes"  # the endless gap would hold them, but has one node


def test_a_staged_pilot_shrinks_with_its_gap_or_is_dropped():
    staged = [Held(7, Phase.STAGED, 4, 4, 1200)]
    assert shapes(decide([Step(4, 4)], pilots=staged)) == [(4, 1200)]
    assert shapes(decide([Step(3, 4, NOW + 700)], pilots=staged)) == [(3, 600)]
    assert [type(action) for action in decide([], pilots=staged).actions] == [Cancel]


def test_a_pilot_that_does_not_start_is_cancelled_in_backfill_mode_only():
    late = [Held(7, Phase.QUEUED, 1, 4, 600, waited=301)]
    assert Cancel(7, "it did not start within 5m") in decide(pilots=late).actions
    assert not any(isinstance(action, Cancel) for action in decide(pilots=late, mode="queue").actions)
    assert decide(demand=[], pilots=late, mode="queue").actions == [Cancel(7, "no work is left for it")]


def test_queue_mode_needs_no_gap():
    assert shapes(decide([], [Demand(8, 1, 0, 1)], mode="queue")) == [(2, 43200)]


def test_a_small_budget_is_shared_over_the_free_nodes():
    assert shapes(decide([Step(8, 4)], budget=8)) == [(3, 3600), (2, 3600), (2, 3600), (1, 3600)]
    assert shapes(decide([Step(8, 4)], [Demand(100, 1, 7000, 1)], budget=8)) == [(3, 7080), (1, 7080)]
    assert "budget" in decide(budget=0.05).notes[0].text


def test_what_can_never_fit_is_named():
    reach = Limits(Settings(max_time=3600), MACHINE).reach(unspent=0.5)
    assert obstacle(Need(4), 1700, reach) is None
    assert "at most 4" in obstacle(Need(5), 0, reach)
    assert "at most 59m" in obstacle(Need(1), 3600, reach)
    assert "budget" in obstacle(Need(1), 3000, reach)


STEPS = st.builds(Step, st.integers(1, 40), st.sampled_from([4, 16]), st.none() | st.floats(NOW, NOW + 90_000))
DEMAND = st.builds(Demand, st.integers(1, 900), st.integers(1, 20), st.floats(0, 50_000), st.floats(0.001, 1))


@given(st.lists(STEPS, max_size=6), st.lists(DEMAND, max_size=4), st.none() | st.floats(0, 99), st.integers(1, 5))
def test_every_plan_fits_the_gaps_the_limits_and_the_budget(steps, demand, budget, least):
    before = copy.deepcopy((steps, demand))
    pilots = decide(steps, demand, budget=budget, min_nodes=least, max_nodes=9, max_queued=7).actions
    assert (steps, demand) == before
    assert len(pilots) <= 7
    assert budget is None or sum(pilot.nodes * pilot.seconds for pilot in pilots) <= budget * 3600
    for pilot in pilots:
        assert least <= pilot.nodes <= 9
        assert 300 <= pilot.seconds <= 43200
        assert any(kind.cores <= pilot.cores and kind.time <= usable(pilot.seconds) for kind in demand)
        free = [step for step in steps if step.until is None or step.until >= NOW + pilot.seconds]
        assert sum(it.nodes for it in pilots if it.seconds >= pilot.seconds) <= sum(step.nodes for step in free)


def test_a_step_is_cut_into_pilots_of_falling_size_and_finest_where_much_work_is_at_stake():
    def widths(stake):
        return [nodes for nodes, _ in shapes(decide([Step(19, 4)], [Demand(1e6, 1, 0, 1, stake)], max_queued=20))]

    assert widths(0) == [7, 5, 3, 2, 2]
    assert widths(7200) == [7, 5, 3, 2, 1, 1]


def test_the_last_places_go_to_the_steps_that_are_worth_most():
    steps = [Step(1, 4), Step(7, 4, NOW + 4000)]
    assert shapes(decide(steps, max_pilots=2)) == [(1, 43200), (7, 3900)]
    assert shapes(decide(steps, max_pilots=1)) == [(8, 3900)]


def running(nodes, busy, age, time=0):
    return Held(1, Phase.RUNNING, nodes, 4, 30_000, busy, 0, NOW - age, NOW + 30_000, [Work(busy, NOW - age, time)])


def test_a_small_pilot_makes_way_for_a_large_gap_unless_it_would_lose_more():
    assert "max_pilots" in decide([Step(7, 4)], pilots=[running(1, 1, 600)], max_pilots=1).actions[0].reason
    assert not decide([Step(7, 4)], pilots=[running(1, 1, 9000)], max_pilots=1).actions
    assert not decide([Step(7, 4)], pilots=[running(1, 1, 600)], max_pilots=1, max_nodes=1).actions
    assert not decide([Step(7, 4)], [Demand(4, 1, 0, 1)], pilots=[running(1, 1, 600)], max_pilots=1).actions


def test_no_pilot_makes_way_if_that_leaves_no_place():
    pilots = [running(1, 1, 60), running(1, 1, 60)._replace(id=2)]
    assert decide([Step(6, 4)], pilots=pilots, max_pilots=2).actions
    assert not decide([Step(6, 4)], pilots=pilots, max_pilots=1).actions  # as after the site has lowered it


def test_many_nodes_are_not_held_for_a_few_stragglers():
    def ends(pilot, demand=(), **settings):
        return [action.reason for action in decide([], list(demand), [pilot], **settings).actions]

    assert ends(running(8, 0.5, 300)) == ["it holds 8 nodes for a few stragglers"]
    assert ends(running(8, 1, 60, time=7200))
    assert not ends(running(8, 0.5, 20))  # they may be about to finish
    assert not ends(running(8, 1, 7000, time=7200))
    assert not ends(running(8, 3, 300))
    assert not ends(running(8, 0.5, 300), PLENTY)
    assert not ends(running(8, 0.5, 300)._replace(phase=Phase.DRAINING))
    assert not ends(running(8, 0.5, 300), min_nodes=8)  # the next would be as wide
    assert not ends(running(8, 1, 60, time=7200), limits=[Cap(7, 3600)])


def test_wall_time_caps_follow_the_node_count():
    caps = [Cap(2, 1800), Cap(5, 7200)]
    assert shapes(decide([Step(8, 4)], limits=caps)) == [(3, 7200), (2, 1800), (2, 1800), (1, 1800)]
    outcome = decide([Step(8, 4)], [Demand(1000, 1, 3600, 1)], limits=caps)
    assert shapes(outcome) == [(3, 7200), (3, 7200)]
    assert "`limits`" in outcome.notes[0].text
    staged = [Held(7, Phase.STAGED, 4, 4, 7200)]
    assert shapes(decide([Step(2, 4)], pilots=staged, limits=caps)) == [(2, 1800)]
    assert Limits(Settings(limits=[*caps, Cap(8, 600)]), MACHINE).longest == 7200


def test_the_users_other_jobs_count_against_a_sites_caps():
    def count(machine=MACHINE, submitted=0, **settings):
        view = View([Step(8, 4)], own_waiting=2, own_running=3)
        return len(plan(Snapshot(NOW, Settings(**settings), machine, view, PLENTY, [], submitted=submitted)).actions)

    assert count() == 4
    assert count(max_queued=3) == 1
    assert count(replace(MACHINE, max_jobs=7)) == 2
    assert count(submitted=119) == 1


def test_where_jobs_are_hidden_the_scheduler_shapes_pilots_of_an_hour_at_most():
    def actions(pilots=(), **traits):
        machine, view = replace(MACHINE, blind=True, **traits), View([Step(2, 4)])
        return plan(Snapshot(NOW, Settings(), machine, view, [Demand(99, 1, 600, 1)], list(pilots))).actions

    assert [action.seconds for action in actions()] == [3600]
    assert [action.seconds for action in actions(preemptible=True)] == [43200]
    assert [(action.seconds, action.least) for action in actions([Held(7, Phase.STAGED, 2, 4, 3600)])] == [(3600, 660)]
