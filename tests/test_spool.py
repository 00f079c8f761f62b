import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from gapfit.pilot import spool
from gapfit.pilot.records import EVENTS, Returned

BATCHES = st.lists(st.lists(st.builds(Returned, st.integers(0, 2**40), st.integers(0, 9)), max_size=4), max_size=6)


@given(BATCHES, st.lists(st.integers(0, 400)), st.booleans())
def test_a_reader_sees_each_record_once_however_the_bytes_arrive(batches, cuts, padded):
    data, seen = b"".join(map(spool.frame, batches)), []
    with tempfile.NamedTemporaryFile() as file:
        reader = spool.Reader(file.name, EVENTS)
        for cut in [*sorted(cuts), len(data)]:
            # NFS can show the new size before the new bytes.
            Path(file.name).write_bytes(data[:cut].ljust(len(data) * padded, b"\0"))
            seen += reader.read()
    assert seen == [record for batch in batches for record in batch]


def test_damage_is_passed_over_only_when_the_writer_is_gone(tmp_path):
    first, spoilt, last = (spool.frame([Returned(number, 1)]) for number in (1, 2, 3))
    (path := tmp_path / "journal").write_bytes(first + spoilt[:-1] + b"\x07" + last + last[:9])
    reader = spool.Reader(str(path), EVENTS)
    assert reader.read() == [Returned(1, 1)]
    assert reader.read(final=True) == [Returned(3, 1)]
