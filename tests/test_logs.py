"""Reading schedulers' logs. The sacct samples are written after its manual and source, not recorded."""

import gzip
import time

import pytest

from gapfit.launcher.simulator.logs import read_log
from gapfit.payload.errors import InputError

SWF = """\
; Computer: Test
; MaxNodes: 4
; MaxProcs: 16
7  50 0 100  5 -1 -1  5  90 -1 1 1 1 1 1 1 -1 -1
8  20 0  30 16 -1 -1 16  60 -1 1 1 1 1 1 1 -1 -1
9  20 0  10  1 -1 -1  1  60 -1 1 1 1 1 1 1 -1 -1

10 60 0   0  1 -1 -1  1  60 -1 5 1 1 1 1 1 -1 -1
11 60 0  10  1 -1 -1  1  -1 -1 1 1 1 1 1 1 -1 -1
12 60 0  10 -1 -1 -1  1  60 -1 1 1 1 1 1 1 -1 -1
13 60 0  10 17 -1 -1 17  60 -1 1 1 1 1 1 1 -1 -1
"""
SACCT = """\
JobID|Submit|Eligible|Elapsed|Timelimit|NNodes
101|2024-03-01T00:00:00|2024-03-01T00:10:00|01:00:05|01:00:00|1.50K
101.batch|2024-03-01T00:10:00|2024-03-01T00:10:00|01:00:05||1
102_4|2024-03-01T00:05:00|Unknown|1-02:00:00|UNLIMITED|2
103+0|2024-03-01T00:20:00|2024-03-01T00:20:00|05:00|Partition_Limit|1K
104|2024-03-01T00:30:00|Unknown|00:00:00|2-00:00:00|3
"""
FIXED = """\
JobID           JobName              Submit            Eligible    Elapsed  Timelimit   NNodes
------------ ---------- ------------------- ------------------- ---------- ---------- --------
101           two words 2024-03-01T00:00:00 2024-03-01T00:10:00   01:00:05   01:00:00    1.50K
101.batch         batch 2024-03-01T00:10:00 2024-03-01T00:10:00   01:00:05                   1
102_4                   2024-03-01T00:05:00             Unknown 1-02:00:00  UNLIMITED        2
12345678_12+      batch 2024-03-01T00:05:00 2024-03-01T00:05:00 1-02:00:00                   2
103+0                 x 2024-03-01T00:20:00 2024-03-01T00:20:00   00:05:00 Partition+       1K
104                   y 2024-03-01T00:30:00             Unknown   00:00:00 2-00:00:00        3
"""
MARCH = time.mktime((2024, 3, 1, 0, 0, 0, 0, 0, -1))


@pytest.fixture
def read(tmp_path):
    def read(content, *machine, name="log"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(str(tmp_path / name), *machine)

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log", SWF),
        ("log.swf.gz", gzip.compress(SWF.encode(), mtime=0)),
        ("log", "\ufeff" + SWF.replace("\n", "\r\n")),
        ("log", SWF.replace("Test", "Umeå").encode("latin-1")),
    ],
    ids=["plain", "gzip", "windows", "latin-1"],
)
def test_swf_jobs_take_whole_nodes_and_end_at_their_limit(read, name, content):
    log = read(content, name=name)
    assert (log.nodes, log.jobs) == (4, [(20, "8", 4, 30, 60), (20, "9", 1, 10, 60), (50, "7", 2, 90, 90)])
    reasons = "with no run time", "with no time limit", "with no size", "bigger than the machine"
    assert log.dropped == dict.fromkeys(reasons, 1)


@pytest.mark.parametrize(
    ("without", "given", "nodes", "size"),
    [
        ("", (8, None), 8, 2),
        ("", (None, 2), 8, 3),
        ("", (20, 1), 20, 5),
        ("MaxNodes", (None, None), 16, 5),
        ("MaxNodes", (2, None), 2, 1),
        ("MaxProcs", (None, 4), 4, 2),
    ],
)
def test_the_swf_header_supplies_what_is_not_given(read, without, given, nodes, size):
    log = read(SWF.replace(without or "Computer", "Note"), *given)
    assert (log.nodes, {job.id: job.nodes for job in log.jobs}["7"]) == (nodes, size)


@pytest.mark.parametrize(
    "content",
    [
        SACCT,
        SACCT.replace("\n", "|\n"),
        SACCT.replace("|", ","),
        SACCT.replace("\n103", f"\n{SACCT.split()[0]}\n103"),
        FIXED,
        "".join(f'"{line}"\n' for line in SACCT.replace("|", '"|"').splitlines()),
    ],
    ids=["parsable2", "parsable", "delimiter", "joined", "fixed", "quoted"],
)
def test_sacct_in_each_layout(read, content):
    log = read(content, 2000)
    longest = 2 * 86400
    assert log.jobs == [
        (MARCH + 300, "102_4", 2, 93600, longest),
        (MARCH + 600, "101", 1536, 3600, 3600),
        (MARCH + 1200, "103+0", 1024, 300, longest),
    ]
    assert log.dropped == {"with no run time": 1}


def test_sacct_with_other_columns_and_epoch_times(read):
    rows = "AllocNodes|JobName|JobIDRaw|End|Start|Submit|TimelimitRaw", "2|a|b|5|1700000900|1700000300|1700000000|30"
    unfinished = "1|running|6|Unknown|1700000300|1700000000|30", "0|cancelled|7|1700000900|None|1700000000|30"
    log = read("\n".join([*rows, *unfinished]), 4)
    assert (log.jobs, log.dropped) == ([(1700000000, "5", 2, 600, 1800)], {"with no run time": 2})


@pytest.mark.parametrize(
    ("content", "nodes", "message"),
    [
        ("", 4, "is empty"),
        ("hello\n", 4, "log:1: this is neither SWF nor"),
        (SWF.encode("utf-16"), 4, "log:1: .* UTF-8"),
        (SWF + "14 70 0 10\n", 4, "log:12: .* has 4"),
        (SWF.replace("100", "nan"), 4, "log:4: field 4, the run time, is 'nan'"),
        (SWF.replace("Max", "No"), None, "give --nodes"),
        ("1 0 0 10 1 -1 -1 1 -1\n", 4, "no job that can be replayed: 1 with no time limit"),
        (SACCT, None, "give --nodes"),
        ("JobID|State|Elapsed\n", 4, "log:1: there is no column for Submit, Timelimit, NNodes: .*`sacct --allusers"),
        (SACCT.replace("2024-03-01T00:10:00", "Ystday 00:10"), 4, "log:2: .*SLURM_TIME_FORMAT"),
        (SACCT.replace("1.50K", "1.536"), 4, "log:2: cannot read '1.536' in the column nnodes: save"),
        ("JobID|Submit|Elapsed|Timelimit|NNodes\n7.0|1700000000|05:00|10:00|1\n", 4, "only job steps"),
        (SACCT + "105|2024-03", 4, "log:7: 2 columns under a header of 6"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_log_is_refused_with_its_line_and_the_cure(read, content, nodes, message):
    with pytest.raises(InputError, match=message):
        read(content, nodes)


def test_a_cut_off_archive_is_refused(read):
    with pytest.raises(InputError, match="ended before"):
        read(gzip.compress(SWF.encode())[:-20], name="log.gz")
