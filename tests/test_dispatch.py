import itertools

from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from gapfit.payload.states import Outcome
from gapfit.pilot.dispatch import Dispatcher
from gapfit.pilot.records import Assign, Assignment, Define, Drain, Finished, Kill, Recall, Report, Returned, Save, Stop


class Bench:
    """A dispatcher, with workers that do as a test says."""

    def __init__(self, cores, deadline=None):
        self.dispatcher = Dispatcher(cores, deadline)
        self.dispatcher.obey(Define(1, Raw()))
        self.placed = {}
        self.other_orders = []
        self.now = 0.0
        self._ids = itertools.count(1)

    def add(self, count=1, cores=1, priority=0, time=0.0, company=0, grace=0.0):
        ids = list(itertools.islice(self._ids, count))
        terms = 1, 1, priority, cores, time, company, 1, Raw(), grace
        self.dispatcher.obey(Assign([Assignment(n, *terms) for n in ids]))
        return ids

    def step(self):
        self.dispatcher.advance(self.now)
        while self.dispatcher.orders:
            rank, orders = self.dispatcher.orders.popitem()
            for order in orders:
                if isinstance(order, Assign):
                    self.placed |= {given.id: (rank, given.cores) for given in order.assignments}
                elif not isinstance(order, Define):
                    self.other_orders.append(order)
        return sorted(self.placed)

    def answer(self, event):
        self.dispatcher.hear(self.placed.pop(event.id)[0], Report([event]), self.now)
        return self.step()

    def finish(self, number, wall=100.0):
        return self.answer(Finished(number, 1, 0, 0.0, Outcome.SUCCEEDED, wall, 0.0, 0, 0, None))

    def returned(self):
        return sorted(event.id for event in self.dispatcher.events if isinstance(event, Returned))


def test_work_is_spread_and_long_payloads_are_not_queued_ahead():
    bench = Bench([2, 2, 2])
    bench.add(3)
    bench.step()
    assert sorted(rank for rank, _ in bench.placed.values()) == [0, 1, 2]
    bench.add(20)
    assert len(bench.step()) == 6
    assert len(bench.finish(1)) == 6


def test_a_worker_that_finishes_quickly_gets_work_in_advance_until_it_gives_some_back():
    bench = Bench([1])
    bench.add(100)
    for _ in range(10):
        bench.finish(bench.step()[0], wall=0.001)
    assert len(bench.placed) > 5
    for number in sorted(bench.placed)[:0:-1]:
        bench.answer(Returned(number, 1))
    assert bench.step() == [11]
    assert bench.finish(11) == [12]
    assert bench.returned() == []


def test_priority_goes_first():
    bench = Bench([1])
    bench.add(2)
    urgent = bench.add(priority=1)
    assert bench.step() == urgent


def test_narrow_payloads_fill_the_cores_that_wide_ones_leave():
    bench = Bench([4])
    narrow, wide = bench.add(3), bench.add(2, cores=3)
    assert bench.step() == [narrow[0], wide[0]]
    assert bench.finish(narrow[0]) == [narrow[1], wide[0]]
    assert bench.finish(wide[0]) == [narrow[1], wide[1]]


def test_narrow_payloads_do_not_starve_a_wide_one():
    bench = Bench([2])
    bench.add(50)
    bench.step()
    wide = bench.add(cores=2)
    assert bench.finish(1) == [2]
    assert bench.finish(2) == wide


def test_only_what_should_fit_is_started_and_the_deadline_stops_the_rest():
    bench = Bench([1], deadline=100)
    too_long, fits, will_not = bench.add(time=101), bench.add(time=60), bench.add(time=60)
    too_wide = bench.add(cores=2)
    assert bench.step() == fits
    bench.now = 50
    assert bench.finish(fits[0]) == []
    assert bench.returned() == too_long + will_not + too_wide
    bench.now = 100
    bench.step()
    assert bench.other_orders == [Stop(expired=True, grace=0)]


def test_each_checkpoint_is_asked_for_once_its_own_grace_before_the_deadline():
    bench = Bench([3], deadline=100)
    slow, quick, _ = bench.add(time=60, grace=30), bench.add(time=10, grace=5), bench.add()
    for bench.now in 0, 69, 70, 71:
        bench.step()
    assert bench.other_orders == [Save(slow, expired=True)]
    bench.dispatcher.shorten(76)
    bench.step()
    assert bench.other_orders[1:] == [Save(quick, expired=True)]


def test_a_kill_holds_even_if_the_payload_was_already_on_its_way_back():
    bench = Bench([1])
    bench.add(2)
    bench.step()
    bench.dispatcher.obey(Kill([1, 2]))
    assert bench.answer(Returned(1, 1)) == []
    assert bench.returned() == [1, 2]


def test_draining_waits_for_what_runs():
    bench = Bench([1])
    bench.add(2)
    bench.step()
    bench.dispatcher.obey(Drain())
    bench.step()
    assert (bench.returned(), bench.other_orders) == ([2], [Recall([1])])
    bench.finish(1)
    assert bench.other_orders[-1] == Stop()


def test_a_suspect_runs_last_and_alone():
    bench = Bench([4, 4])
    suspects, others = bench.add(2, company=1), bench.add(2)
    assert bench.step() == others
    bench.finish(others[0])
    assert bench.finish(others[1]) == suspects[:1]
    bench.add(3)
    assert bench.step() == suspects[:1]


KINDS = st.tuples(
    st.integers(1, 4), st.integers(1, 5), st.integers(0, 2), st.just(0.0), st.sampled_from([0, 0, 0, 1, 2])
)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.lists(KINDS, max_size=8), st.randoms())
def test_no_worker_is_overfilled_and_everything_ends_once(cores, kinds, random):
    bench, added = Bench(cores), []
    while kinds or bench.step():
        if kinds and (not bench.placed or random.random() < 0.4):
            added += bench.add(*kinds.pop())
            bench.step()
        else:
            bench.finish(random.choice(sorted(bench.placed)))
        for rank, count in enumerate(cores):
            assert sum(width for at, width in bench.placed.values() if at == rank) <= count
    assert sorted(event.id for event in bench.dispatcher.events) == added
    assert bench.dispatcher.idle
