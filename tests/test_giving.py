"""The planner and other users' jobs."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from gapfit.launcher.planner.giving import loss
from gapfit.launcher.planner.model import (
    Cancel,
    Demand,
    Held,
    Machine,
    Phase,
    Prepare,
    Queue,
    Snapshot,
    Step,
    Trim,
    View,
    Waiting,
    Work,
    Zone,
)
from gapfit.launcher.planner.plan import plan
from gapfit.launcher.settings import Settings
from gapfit.launcher.simulator.easy import Easy

NOW, HOUR = 600_000.0, 3600.0
PLENTY = [Demand(1000, 1, 0, 1)]


def pilot(number, nodes, age, left=10 * HOUR, saved=False, phase=Phase.RUNNING):
    """All its nodes have worked for `age` on payloads of two hours."""
    work = [Work(nodes, NOW - age, 2 * HOUR, saved)]
    return Held(number, phase, nodes, 1, left, nodes, 0, NOW - 2 * HOUR, NOW + left, work)


def queue_of(pilots, *jobs, free=0, changes=(), depth=1):
    return Queue([Zone(free, changes, {it.id: it.nodes for it in pilots})], jobs, depth)


def decide(pilots, queue, *, steps=(), now=NOW, claims=None, machine=None, **settings):
    machine = machine or Machine([Step(8, 1)])
    view = View(list(steps), queue)
    return plan(Snapshot(now, Settings(**settings), machine, view, PLENTY, pilots, claims=claims or {}))


def ended(outcome):
    return {action.pilot for action in outcome.actions if isinstance(action, Cancel) and action.given_back}


def limits(outcome):
    return {it.pilot: it.seconds - 2 * HOUR for it in outcome.actions if isinstance(it, Trim)}


def test_the_pilots_that_lose_least_give_way():
    pilots = [pilot(1, 4, 3000), pilot(2, 2, 6000), pilot(3, 1, 60), pilot(4, 1, 5000)]
    for nodes, expected in {1: {3}, 2: {3, 4}, 4: {1}, 5: {1, 3}, 8: {1, 2, 3, 4}}.items():
        assert ended(decide(pilots, queue_of(pilots, Waiting("j", nodes, HOUR)))) == expected


def test_checkpointed_work_is_given_up_first():
    pilots = [pilot(1, 4, 600), pilot(2, 4, 6000, saved=True)]
    assert ended(decide(pilots, queue_of(pilots, Waiting("j", 4, HOUR)))) == {2}


def test_free_nodes_and_leaving_pilots_count_first():
    pilots = [pilot(1, 2, 60), pilot(2, 2, 600), Held(3, Phase.LEAVING, 2, 1, 0)]
    outcome = decide(pilots, queue_of(pilots, Waiting("j", 4, HOUR), free=2), steps=[Step(2, 1)])
    assert outcome.actions == []
    assert outcome.notes[0].text == "the free nodes are left for a waiting job"


def test_a_draining_pilot_gives_way_too():
    pilots = [pilot(1, 8, 60, phase=Phase.DRAINING)]
    assert ended(decide(pilots, queue_of(pilots, Waiting("j", 1, HOUR)))) == {1}


def test_a_job_that_must_wait_for_others_only_lowers_the_limits_in_its_way():
    pilots = [pilot(1, 2, 600), pilot(2, 2, 6600)]  # the second finishes its payloads in ten minutes
    queue = queue_of(pilots, Waiting("j", 6, HOUR), changes=[(NOW + 1800, 4)])
    outcome = decide(pilots, queue)
    assert (ended(outcome), limits(outcome)) == (set(), {2: 1800})
    assert decide(pilots, queue, machine=Machine([Step(8, 1)], trims=False)).actions == []
    assert (
        decide(pilots, queue, yields=False).actions == decide(pilots, queue, mode="queue", max_pilots=2).actions == []
    )


def test_a_lowered_limit_is_clear_of_the_schedulers_rounding():
    pilots = [pilot(1, 4, 600)]
    slurm = Machine([Step(8, 1)], grain=60, resolution=300)
    assert limits(decide(pilots, queue_of(pilots, Waiting("j", 8, 9), changes=[(NOW + 890, 4)]), machine=slurm)) == {
        1: 600
    }
    assert ended(decide(pilots, queue_of(pilots, Waiting("j", 8, 9), changes=[(NOW + 290, 4)]), machine=slurm)) == {1}


def test_nothing_is_given_to_a_job_that_the_scheduler_would_hold_back():
    pilots = [pilot(1, 4, 600, left=1000)]
    head, changes = Waiting("head", 8, HOUR), [(NOW + 1800, 4)]
    assert not ended(decide(pilots, queue_of(pilots, head, Waiting("long", 1, 1801), changes=changes)))
    assert ended(decide(pilots, queue_of(pilots, head, Waiting("short", 1, 1800), changes=changes)))
    maintenance = [(NOW + 1800, -4), (NOW + 9000, 4)]
    assert not decide(pilots, queue_of(pilots, Waiting("long", 1, 1801), changes=maintenance)).actions


def test_a_conservative_scheduler_keeps_nodes_for_later_jobs_too():
    pilots = [pilot(1, 2, 600, left=1000)]
    jobs = Waiting("first", 6, 600), Waiting("second", 8, 600), Waiting("third", 2, HOUR)
    assert ended(decide(pilots, queue_of(pilots, *jobs, changes=[(NOW + 1800, 6)])))
    assert not ended(decide(pilots, queue_of(pilots, *jobs, changes=[(NOW + 1800, 6)], depth=2)))


def test_a_job_that_needs_certain_nodes_ends_only_pilots_on_those():
    pilots, job = [pilot(1, 4, 60), pilot(2, 2, 6000)], Waiting("gpu", 2, HOUR, zones=(0, 1))
    everywhere = Zone(0, [(NOW + 11 * HOUR, 2)], {1: 4, 2: 2})
    assert ended(decide(pilots, Queue([everywhere, Zone(0, [], {2: 2})], [job]))) == {2}
    assert not decide(pilots, Queue([everywhere, Zone(0, [(NOW + 11 * HOUR, 2)], {})], [job])).actions


def test_new_pilots_end_before_a_job_that_the_scheduler_has_not_yet_planned():
    queue = queue_of([], Waiting("j", 7, HOUR), free=4, changes=[(NOW + 1800, 4)])
    actions = decide([], queue, steps=[Step(4, 1)]).actions
    assert all(isinstance(action, Prepare) for action in actions)
    assert [(action.nodes, action.seconds) for action in actions] == [(1, 43200), (2, 1800), (1, 1800)]


def test_a_job_that_does_not_start_after_all_is_tried_ever_more_seldom_and_so_is_its_kind():
    pilots, claims, tries = [pilot(1, 1, 60, left=99 * HOUR)], {}, []
    queue = queue_of(pilots, *(Waiting(str(n), 1, HOUR, "alike") for n in range(5)))
    for minute in range(10 * 60):
        outcome = decide(pilots, queue, now=NOW + 60 * minute, claims=claims)
        claims = outcome.claims
        tries += [minute] * bool(outcome.actions)
    assert tries == [0, 1, 2, 61, 62, 63, 182, 183, 184, 423, 424, 425]  # each lasts until the job has had its chance
    other = queue_of(pilots, *queue.waiting, Waiting("9", 1, HOUR, "other"))
    assert ended(decide(pilots, other, now=NOW + 10 * HOUR, claims=claims))
    assert decide(pilots, queue_of(pilots), claims=claims).claims == {}


SIZES = st.integers(1, 12)
PILOTS = st.lists(st.tuples(SIZES, st.integers(0, 7000), st.integers(100, 30_000)), min_size=1, max_size=7)
JOBS = st.lists(st.tuples(SIZES | st.integers(1, 60), st.integers(100, 30_000)), max_size=8)


@given(PILOTS, JOBS, JOBS, st.integers(0, 9))
def test_after_its_plan_the_scheduler_does_just_what_it_would_without_pilots(shapes, running, waiting, free):
    pilots = [pilot(number, *shape) for number, shape in enumerate(shapes)]
    nodes = free + sum(size for size, *_ in shapes + running)
    with_us, without = Easy(nodes), Easy(nodes)
    for scheduler in with_us, without:
        scheduler.waiting += [Waiting("running", *shape) for shape in running]
        scheduler.schedule(NOW)
    assert all(with_us.admit(it.id, it.nodes, it.end) for it in pilots)
    for scheduler in with_us, without:
        scheduler.waiting += [Waiting(str(n), min(size, nodes), time, str(n)) for n, (size, time) in enumerate(waiting)]
    for action in decide(pilots, with_us.queue()).actions:
        if isinstance(action, Trim):
            with_us.trim(action.pilot, NOW - 2 * HOUR + action.seconds)
        else:
            with_us.release(action.pilot)
    assert with_us.schedule(NOW) == without.schedule(NOW)
    assert with_us.reservation()[0] == without.reservation()[0]


@given(PILOTS, st.integers(1, 40))
def test_what_is_given_up_is_needed_and_never_twice_the_least_possible(shapes, need):
    pilots = [pilot(number, *shape) for number, shape in enumerate(shapes)]
    need = min(need, sum(it.nodes for it in pilots))
    chosen = [pilots[number] for number in ended(decide(pilots, queue_of(pilots, Waiting("j", need, HOUR))))]
    sets = (some for count in range(len(pilots)) for some in itertools.combinations(pilots, count + 1))
    least = min(sum(loss(it, NOW) for it in some) for some in sets if sum(it.nodes for it in some) >= need)
    assert 0 <= sum(it.nodes for it in chosen) - need < min(it.nodes for it in chosen)
    assert sum(loss(it, NOW) for it in chosen) < 2 * least
