"""What a schedule alone cannot show: that the simulated planner is the real one, and plays by the rules."""

import inspect
import random
from bisect import bisect_right

import pytest

from gapfit.launcher import fleet
from gapfit.launcher.planner.model import Phase
from gapfit.launcher.planner.plan import plan
from gapfit.launcher.settings import Settings
from gapfit.launcher.simulator.engine import replay
from gapfit.launcher.simulator.mixes import MIXES, Mix
from gapfit.launcher.simulator.model import LoggedJob

NODES, HOUR = 24, 3600


def log(seed=1, count=300):
    draw, now, jobs = random.Random(seed), 0, []
    for number in range(count):
        now, request = now + draw.randrange(1, 2400), draw.choice([600, HOUR, 4 * HOUR, 8 * HOUR])
        jobs.append(LoggedJob(now, str(number), draw.choice([1, 1, 2, 4, 6, 16]), draw.randint(5, request), request))
    return jobs


def seen(jobs, mix="long"):
    snapshots = []
    replay(jobs, NODES, Settings(), mix, 0, planner=lambda snapshot: snapshots.append(snapshot) or plan(snapshot))
    return snapshots


def scene(arrival, mix):
    """One node: busy for 1,000 s, then idle until a job arrives."""
    jobs = [LoggedJob(0, "first", 1, 1000, HOUR), LoggedJob(arrival, "next", 1, 9 * HOUR, 9 * HOUR)]
    return replay([*jobs, LoggedJob(arrival + HOUR, "last", 1, 1, 1)], 1, Settings(), mix, 0)


def test_the_launcher_and_the_simulator_ask_one_planner():
    assert inspect.signature(replay).parameters["planner"].default is fleet.plan


def test_the_planner_sees_no_true_run_time_and_no_future_arrival():
    jobs = log()
    moment = jobs[150].submit
    ends = {span.id: span.end for span in replay(jobs, NODES, Settings(), "long", 0).natives}
    # Another future: what has not ended by then runs to its limit, and other jobs arrive.
    changed = [job._replace(run=job.request) if ends[job.id] >= moment else job for job in jobs[:150]]
    assert changed != jobs[:150]
    changed += [job._replace(submit=job.submit + moment) for job in log(2, 100)]
    ours, theirs = seen(jobs), seen(changed)
    before = sum(snapshot.now < moment for snapshot in ours)
    assert before > 300
    assert ours[:before] == theirs[:before]
    assert ours[before : before + 50] != theirs[before : before + 50]


def test_the_planner_sees_only_the_estimates_of_payloads():
    pilots = [pilot for snapshot in seen(log()) for pilot in snapshot.pilots if pilot.phase == Phase.RUNNING]
    assert min(work.time for pilot in pilots for work in pilot.work) == 132 * 60


def test_the_planner_acts_a_minute_late_and_a_pilot_works_a_minute_later_still():
    result = scene(12_000, "long")
    assert [(span.start, span.end) for span in result.pilots] == [(1060, 12_060)]
    assert result.work[0].start == 1120
    assert result.natives[1].start == 12_060


def test_a_payload_that_is_cut_loses_all_or_with_a_checkpoint_two_minutes():
    assert scene(5000, "long").work == []
    assert [(span.start, span.end) for span in scene(5000, "checkpointed").work] == [(1120, 5060 - 120)]
    assert scene(1150, "checkpointed").work == []
    assert [(span.start, span.end) for span in scene(5000, Mix([1500], 0)).work] == [(1120, 2620), (2620, 4120)]


def test_a_checkpointed_payload_resumes_with_what_it_saved():
    jobs = [LoggedJob(time, str(time), 1, 100, 100) for time in (0, 1000, 9000)]
    first, second = replay(jobs, 1, Settings(), Mix([2000], 0, checkpoint=True), 0).work[:2]
    assert (first.end - first.start, second.end - second.start) == (720, 1280)


def easy_breaches(jobs, result):
    """Judged from the schedule alone: the first in line starts when it fits, and no later than it was due."""
    pairs = list(zip(jobs, result.natives, strict=True))
    moments = sorted({span.end for span in result.natives + result.pilots} | {job.submit for job in jobs})
    for now in moments:
        running = [span for span in result.natives + result.pilots if span.start <= now < span.end]
        free = NODES - sum(span.nodes for span in running)
        head, span = next(((job, span) for job, span in pairs if job.submit <= now < span.start), (None, None))
        if free < 0 or (head and head.nodes <= free):
            yield f"at {now}, {free} nodes are free and the first in line is {head}"
        if head:
            # Its reservation, as it would be without pilots.
            limits = [(job.request + it.start, job.nodes) for job, it in pairs if it.start <= now < it.end]
            due = min(
                end for end, _ in [(now, 0), *limits] if NODES - sum(n for e, n in limits if e > end) >= head.nodes
            )
            if span.start > max(due, now) + 60 and not sneaked(pairs, head, now):
                yield f"{head} was due at {due}, and started at {span.start}"


def sneaked(pairs, head, now):
    """Whether a later job started before the planner could lower the limits that stood in the head's way."""
    return any(job.submit > head.submit and now < span.start <= now + 60 for job, span in pairs)


@pytest.mark.parametrize("mix", [None, *MIXES])
def test_easy_order_holds_with_pilots_present(mix):
    jobs = log()
    result = replay(jobs, NODES, Settings(), mix, 0)
    assert list(easy_breaches(jobs, result)) == []
    starts = [span.start for span in result.natives]
    assert starts != sorted(starts)  # some were backfilled
    assert bool(result.given_back) == bool(mix)


def test_pilots_that_never_give_way_would_fail_that_check():
    jobs = log()
    assert any("was due" in it for it in easy_breaches(jobs, replay(jobs, NODES, Settings(yields=False), "long", 0)))


def test_the_caps_hold():
    settings = Settings(max_pilots=3, max_submissions=2, max_time=3 * HOUR, max_nodes=5)
    pilots = replay(log(), NODES, settings, "mixed", 0).pilots
    starts = sorted(span.start for span in pilots)
    assert max(bisect_right(starts, start + HOUR - 1) - place for place, start in enumerate(starts)) == 2
    assert max(sum(it.start <= start < it.end for it in pilots) for start in starts) == 3
    assert max(span.end - span.start for span in pilots) <= 3 * HOUR
    assert max(span.nodes for span in pilots) == 5
