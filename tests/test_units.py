import pytest
from hypothesis import given
from hypothesis import strategies as st

from gapfit.payload.errors import InputError
from gapfit.payload.units import format_duration, parse_duration, parse_size
from gapfit.pilot.grant import cut_slots, parse_cores


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("15m", 900), ("2h", 7200), ("1d", 86400), ("01:02:03", 3723), ("2-00:00:01", 172801),
     ("1h30m", 5400), ("1.5 H", 5400), ("10 minutes", 600), ("36:00:00", 129600)],
)  # fmt: skip
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("value", [90, "90", "1:30", "", "-5m", "5ms", "1:61:00", "soon"])
def test_an_ambiguous_duration_is_refused(value):
    with pytest.raises(InputError, match="write it with a unit"):
        parse_duration(value)


@given(st.integers(1, 10**8))
def test_a_shown_duration_reads_back_nearly_the_same(seconds):
    assert 0.95 * seconds <= parse_duration(format_duration(seconds)) <= seconds


def test_sizes():
    assert [parse_size(text) for text in ("512MB", "4GiB", "4G")] == [512 * 10**6, 4 * 2**30, 4 * 2**30]
    with pytest.raises(InputError):
        parse_size(4096)


def test_slurms_counts_of_cores():
    assert parse_cores("4(x2),1,16(x3)") == [4, 4, 1, 16, 16, 16]


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(1, 40))
def test_slots_of_neighbours_never_share_a_cpu(workers, count):
    cpus = list(range(100, 100 + count))
    slots = [slot for index in range(len(workers)) for slot in cut_slots(cpus, workers, index)]
    assert len(slots) == sum(workers)
    if count >= sum(workers):
        assert all(slots)
        assert [cpu for slot in slots for cpu in slot] == cpus
    else:
        assert not any(slots)
