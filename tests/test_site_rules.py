"""Reading the rules file, and reading a job as Torque's qsub does."""

import pytest

from gapfit.launcher.rules import qsub, torque
from gapfit.launcher.rules.model import Refusal
from gapfit.launcher.rules.reader import load_rules
from gapfit.payload.errors import InputError


@pytest.fixture
def rules(tmp_path):
    def load(text):
        (path := tmp_path / "site.toml").write_text(text)
        return load_rules(str(path))

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[queue.a]\nmax_nodes = 1\n[queue.b]\nmax_nodes = 0", ":4: `max_nodes`: expected a whole number"),
        ("[user.a]\nmax_nodes = 1\n[queue.a]\nmax_nodes = 0", ":4: `max_nodes`: expected a whole number"),
        ("\nmax_walltime = 30", ":2: `max_walltime`: 30 is not a duration"),
        ('require = ["waltime"]', "did you mean `walltime`?"),
        ("[queues.debug]", ":1: unknown rule `queues`: did you mean `queue`?"),
        ("[queue]\nmax_nodes = 2", ":2: `max_nodes` is out of place"),
        ('[queue."*"]', "exact name"),
        ("[user.a.b]\nmax_nodes = 2", 'write [user."a.b"]'),
        ('[launcher]\nsubmit_with = "qsub"', ":2: `submit_with` is out of place"),
        ("min_nodes = 3\nmax_nodes = 2", "above `max_nodes`"),
        ("limits = [{ max_nodes = 2 }]", "each needs both fields"),
        ('[launcher]\nmode = "queue"\nyield = true', ":3: only backfill pilots yield"),
        ('[defaults]\naccount = "a\\n#PBS -q other"', ":2: `account`: expected a name"),
        ('[defaults]\naccount = "a\\n"', "expected a name"),
        ('[defaults]\nqueue = "a</job>"', "expected a name"),
        ('[defaults]\nqueue = "-h"', "expected a name"),
        ('[defaults]\nnodes = "1,walltime=9"', "expected a number of nodes"),
        ('output_format = "%s is 5% done"', "only % is one %s"),
    ],
)
def test_a_bad_rule_is_named_with_its_line_and_cure(rules, text, message):
    with pytest.raises(InputError) as error:
        rules(text)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "seconds"),
    {"90": 90, "1:30": 90, "0:90:00": 5400, "1:0:0:1": 86401, "1::": 3600, "1.4": 1, "1.5": 2, "60-2:00": 120}.items(),
)
def test_walltimes(text, seconds):
    assert qsub.seconds(text) == seconds


@pytest.mark.parametrize(
    ("text", "nodes"), {"2:ppn=4+3": 5, "n1+n2:ppn=8+n3.example": 3, "007": 7, "4#excl": 4, "2:gpus=1:fast": 2}.items()
)
def test_node_counts(text, nodes):
    assert qsub.count(text) == nodes


@pytest.mark.parametrize(
    ("script", "queue"),
    [
        (b"#!/bin/sh\n\n  # note\n: colon\n \t#PBS-qa\n", "a"),
        (b"#PBS -q a\ntrue\n#PBS -q b\n", "a"),
        (b"#PBS -q a\n : indented\n#PBS -q b\n", "a"),
        (b"##PBS -q a\n# PBS -q a\n#pbs -q a\n#MSUB -q a\n# \r#PBS -q a\n", None),
        (b"#PBS -q a # was -q b\n", "b"),
        (b"#PBS -V \\\n  -q \\\na\n#PBS -N n\n", "a"),
        (b"#PBS -N '-q' -F \"x -q b\" -q 'a'\\ b\r\n", "a b"),
        (b"#PBS -N -q a\n#PBS -- -q a", None),
    ],
)
def test_which_lines_and_words_count(script, queue):
    (job := qsub.Job()).read_script(script)
    assert job.options.get("queue") == queue


@pytest.mark.parametrize(
    ("directive", "reason"),
    [
        ("-l nodes=1", "gives no walltime"),
        ("-l walltime=0", "not a time limit"),
        ("-l walltime=", "not a time limit"),
        ("-l walltime=-5", "not a time limit"),
        ("-l walltime=1h", "not a time limit"),
        ("-l walltime=1:00:00:00", "24:00:00"),
        ("-l walltime=60,walltime=9999", "02:46:39"),
        ("-l 'mem=1gb, walltime = 9999'", "02:46:39"),
        ("-l \"var='a,b',walltime='9999'\"", "02:46:39"),
        ("-l walltime=60 -l \"var='a'walltime=9999\"", "cannot be read"),
        ("-l walltime=60,nodes=2:ppn=4+3", "5 nodes"),
        ("-l walltime=60 -lnodes=a+b+c+d+e", "5 nodes"),
        ("-l walltime=60,nodes=n[1-9]", "cannot be counted"),
        ("-l walltime=60,nodes=0", "cannot be counted"),
        ("-l walltime=60,nodes=1 -l procs=900", "-l procs hides them"),
        ("-l walltime=60,mppwidth=900", "-l mppwidth hides them"),
        ("-l walltime=60 -L tasks=900", "-L hides them"),
        ("-l walltime=60 -W x=HOSTLIST:a+b+c+d+e", "x=HOSTLIST hides them"),
        ("-l walltime=60 -W depend=afterok:1,x=FLAGS:ADVRES;trl=9@9999", "x=trl hides them"),
        ("-l walltime=60 -W Resource_List.walltime=9999", "hides its walltime"),
        ("-l walltime=60 -W Account_Name=abc", "please use -A 'abc'"),
        ("-l walltime=60 -A ''", "account is empty"),
        ("-l walltime=60 -N it's", "unmatched quote"),
        pytest.param("-l walltime=60\n#" + " " * 32766 + "#PBS -l walltime=9999", "bytes long", id="long line"),
    ],
)
def test_no_other_spelling_gets_round_a_limit(rules, directive, reason):
    with pytest.raises(Refusal) as error:
        torque.apply(rules('max_walltime = "1h"\nmax_nodes = 4'), f"#PBS {directive}\n".encode(), [], print)
    assert reason in str(error.value)


@pytest.mark.parametrize(
    ("script", "ignored"),
    [
        (b"#PBS -N a\ncd\n#PBS -A a\n", 1),
        (b"\xef\xbb\xbf#PBS -A a\n", 1),
        (b"#!/bin/sh\r#PBS -A a\r", 1),
        (b"#PBS -V", 0),
    ],
)
def test_a_refusal_points_out_directives_that_qsub_ignores(rules, script, ignored):
    warnings = []
    with pytest.raises(Refusal, match="must give its account"):
        torque.apply(rules('require = ["account"]'), script, [], warnings.append)
    assert ["ignores 1 #PBS line " in warning for warning in warnings] == [True] * ignored


def test_other_sizes_pass_where_no_rule_counts_nodes(rules):
    script = b"#PBS -l procs=900,walltime=60\n"
    assert torque.apply(rules('max_walltime = "1h"\ndefaults.nodes = 1'), script, [], print) == script
