"""The submit filter, through the real command. Neither Torque nor Moab runs here: the jobs are made up."""

import os
import pwd
import re
import signal
import subprocess
import sys

import psutil
import pytest
from helpers import ROOT, until
from test_docs import follow

from gapfit.launcher.rules import reader

ME = pwd.getpwuid(os.getuid()).pw_name
DEBUG = '[queue.debug]\nmax_walltime = "30m"\nmax_nodes = 2\n'
LIMITS = 'max_walltime = "1h"\nmax_nodes = 4\n'
DEFAULTS = '[defaults]\nwalltime = "1h"\naccount = "abc"\n'
MSUB = "-W x=SID:Moab;SJID:Moab.88;SRMJID:Moab.88"


class Site:
    def __init__(self, user):
        self.user = user

    def run(self, rules, job, arguments="", system="torque", words=None):
        self.user.write("site.toml", rules)
        argv = ["gapfit", "filter", *(words or [system, "--rules", "site.toml", "--", *arguments.split()])]
        return subprocess.run(argv, input=job, capture_output=True, cwd=self.user.folder, env=self.user.env)

    def output(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def accepts(self, rules, job, *arguments, **options):
        assert self.output(rules, job, *arguments, **options) == job

    def refusal(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert (done.returncode, done.stdout) == (1, b"")
        assert b"sorry, this job was not submitted" in done.stderr
        return done.stderr.decode()


@pytest.fixture
def site(user):
    return Site(user)


def script(*directives):
    return "".join(["#!/bin/sh\n", *(f"#PBS {line}\n" for line in directives), "true\n"]).encode()


def packed(job):
    return b"\\START" + job.replace(b"#", b"\\23").replace(b" ", b"\\20").replace(b"\n", b"\\0a")


def xml(job=b"true\n", more=b""):
    return b"<job><Executable>/a/b.sh</Executable><SubmitString>%b</SubmitString>%b</job>\n" % (packed(job), more)


CAPS = 'limits = [{ max_nodes = 8, max_walltime = "6h" }, { max_nodes = 2, max_walltime = "1h" }]'
RULES = [
    ('require = ["walltime"]', "-l walltime=60", "-l nodes=1", "must give its walltime: please add -l walltime="),
    ('require = ["nodes"]', "-l nodes=1", "-l procs=1", "must give its nodes"),
    ('require = ["queue"]', "-q debug", "-q @server", "must give its queue"),
    ('require = ["name", "account"]', "-N n -A a", "-q debug", "must give its name and account"),
    ('[queue.big]\nrequire = ["account"]', "-q small", "-q big", "every job in queue big must give its account"),
    ('max_walltime = "1h"', "-l walltime=1:00:00", "-l walltime=1:00:01", "the limit at this site is 01:00:00"),
    ("max_nodes = 4", "-l nodes=4", "-l nodes=5", "5 nodes, and the limit at this site is 4"),
    ("[queue.big]\nmin_nodes = 4", "-q big -l nodes=4", "-q big", "1 node, and the least in queue big is 4"),
    (DEBUG, "-q batch -l walltime=31:00", "-q debug -l walltime=31:00", "the limit in queue debug is 00:30:00"),
    (DEBUG, "-q debug -l nodes=2,walltime=60", "-q debug@server -l nodes=3,walltime=60", "in queue debug is 2"),
    ("[account.abc]\nmax_nodes = 1", "-A other -l nodes=2", "-A abc -l nodes=2", "for account abc is 1"),
    (f'[user."{ME}"]\nmax_nodes = 2\n[user.guest]\nmax_nodes = 1', "-l nodes=2", "-l nodes=3", f"for user {ME} is 2"),
    (f'max_nodes = 2\n[user."{ME}"]\nmax_nodes = 9', "-l nodes=2", "-l nodes=3", "at this site is 2"),
    (CAPS, "-l nodes=3,walltime=6:00:00", "-l nodes=2,walltime=6:00:00", "on 2 nodes at this site is 01:00:00"),
    (CAPS, "-l nodes=9,walltime=7:00:00", "-l nodes=8,walltime=7:00:00", "on 8 nodes at this site is 06:00:00"),
    ('defaults.queue = "debug"\n' + DEBUG, "-q batch -l nodes=3", "-l nodes=3", "in queue debug is 2"),
    ('defaults.account = "a"\naccount.a.max_nodes = 1', "-A b -l nodes=2", "-l nodes=2", "for account a is 1"),
]


@pytest.mark.parametrize(("system", "form"), [("torque", bytes), ("moab", xml)])
@pytest.mark.parametrize(("rules", "good", "bad", "reason"), RULES)
def test_each_rule_accepts_and_refuses(site, system, form, rules, good, bad, reason):
    site.user.env |= {"USER": "guest", "LOGNAME": "guest"}
    site.accepts(rules, form(script(good)), system=system)
    assert reason in site.refusal(rules, form(script(bad)), system=system)


def test_qsub_only(site):
    rules = 'submit_with = "qsub"'
    site.accepts(rules, script("-W x=FLAGS:ADVRES"))
    assert "only through qsub" in site.refusal(rules, script(MSUB))
    assert "only through qsub" in site.refusal(rules, xml(), system="moab")


def test_msub_only(site):
    rules = 'submit_with = "msub"'
    site.accepts(rules, script(MSUB))
    site.accepts(rules, xml(), system="moab")
    assert "only through msub" in site.refusal(rules, script() + f"#PBS {MSUB}\n".encode())


def test_arguments_override_directives(site):
    site.accepts(DEBUG, script("-q debug -l walltime=9:00:00"), "job.sh -lwalltime=60")
    assert "09:00:00" in site.refusal(DEBUG, script("-q batch -l walltime=60"), "-Vqdebug -l walltime=9:00:00 job.sh")


def test_the_last_directive_wins_with_a_warning(site):
    done = site.run(LIMITS, job := script("-l walltime=9:00:00", "-l nodes=1", "-l walltime=60", "-v A", "-v B"))
    assert (done.returncode, done.stdout) == (0, job)
    assert done.stderr == b"gapfit: warning: the script gives 'walltime' more than once, and the last wins: '60'\n"
    assert "09:00:00" in site.refusal(LIMITS, script("-l walltime=60", "-l walltime=9:00:00"))


def test_nodes_may_be_given_in_one_place(site):
    site.accepts("", script("-l nodes=1"), "-l walltime=60")
    assert "both in the script and on the command line" in site.refusal("", script("-l nodes=1"), "-l nodes=1")


def test_another_prefix_is_refused(site):
    assert "without -C" in site.refusal("", script(), "-C job.sh")
    site.user.env["PBS_DPREFIX"] = "#X"
    assert "PBS_DPREFIX" in site.refusal("", script())


@pytest.mark.parametrize(
    "job",
    [
        b"",
        b"#PBS -N caf\xe9\r\ntrue\r\n",
        b"#PBS -l walltime=soon",
        b"exit\n" + bytes(range(256)),
        "a".encode("utf-16"),
    ],
)
def test_a_script_comes_back_byte_for_byte(site, job):
    site.accepts("max_nodes = 1", job, "--help")


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (b"#!/bin/sh\necho \xff", b"#!/bin/sh\n#PBS -A abc\n#PBS -l walltime=01:00:00\necho \xff"),
        (b"#!/bin/sh", b"#!/bin/sh\n#PBS -A abc\n#PBS -l walltime=01:00:00\n"),
        (b"#PBS -A x\r\ntrue\r\n", b"#PBS -l walltime=01:00:00\r\n#PBS -A x\r\ntrue\r\n"),
        (b"#PBS -Ax -qdebug\n", b"#PBS -l walltime=00:30:00\n#PBS -Ax -qdebug\n"),
        (b"#PBS -Ax -qbig\n", b"#PBS -l nodes=4:ppn=2\n#PBS -l walltime=48:00:00\n#PBS -Ax -qbig\n"),
    ],
)
def test_defaults_are_filled_in_once(site, job, expected):
    rules = f'require = ["walltime"]\n{DEFAULTS}{DEBUG}[queue.big.defaults]\nnodes = "4:ppn=2"\nwalltime = "2d"'
    assert site.output(rules, job) == expected
    site.accepts(rules, expected)


def test_moab_elements_override_directives(site):
    def request(seconds, *counts):
        groups = b"".join(
            b"<TaskGroup><Requested><NodeCount>%d</NodeCount></Requested></TaskGroup>" % n for n in counts
        )
        return b"<Requested><WallDuration>%d</WallDuration></Requested>%b" % (seconds, groups)

    site.accepts(LIMITS, xml(b"#MSUB -l walltime=9:00:00\n", request(3600, 2, 2)), system="moab")
    assert "01:00:01" in site.refusal(LIMITS, xml(script("-l walltime=60"), request(3601)), system="moab")
    assert "5 nodes" in site.refusal(LIMITS, xml(more=request(60, 2, 3)), system="moab")


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (xml(b"#MSUB -l nodes=5\n"), "5 nodes"),
        (xml(more=b"<Request>nodes=5,walltime=60</Request>"), "5 nodes"),
        (xml(more=b'<Request NodeCount="5"/>'), "5 nodes"),
        (b"<job><SubmitString>msub\\20-l\\20nodes=5\\20job.sh</SubmitString></job>", "5 nodes"),
        (xml(more=b"<Requested><Processors>64</Processors></Requested>"), "a count of processors"),
        (xml(more=b"<Queue>a</Queue><Requested><Queue>b</Queue></Requested>"), "more than one queue"),
        (b"<job><SubmitString>", "XML cannot be read"),
        (b'<!DOCTYPE job [<!ENTITY a "b">]><job>&a;</job>', "XML cannot be read"),
        (b"<Data/>", "not a job"),
    ],
)
def test_other_moab_jobs_that_are_refused(site, job, reason):
    assert reason in site.refusal(LIMITS, job, system="moab")


def test_moab_defaults_go_into_the_script_and_the_elements(site):
    filled = b"#!/bin/sh\n#PBS -A abc\n#PBS -l walltime=01:00:00\ntrue\n"
    time, account = b"<WallDuration>3600</WallDuration>", b"<ProjectId>abc</ProjectId>"
    expected = xml(filled, account + b"<Requested>%b</Requested>" % time)
    assert site.output(DEFAULTS, xml(script()), system="moab") == expected
    site.accepts(DEFAULTS, expected, system="moab")
    expected = xml(filled, b"<Request a='>'>%b</Request>%b" % (time, account))
    assert site.output(DEFAULTS, xml(script(), b"<Request a='>'/>"), system="moab") == expected


def test_the_message_is_added_as_text_and_nothing_else_changes(site):
    rules = 'output_format = "Job %s is in <debug> & waits"'
    start = (
        b"<?xml version='1.0'?>\r\n<job ><SubmitExecutable>msub</SubmitExecutable><E a='1'>\xe9\x1b&#65;</E><F/>\r\n"
    )
    message = b"<OutputFormat>Job %s is in &lt;debug&gt; &amp; waits</OutputFormat>"
    end = b"</job><!-- </job> -->"
    assert site.output(rules, start + end, system="moab") == start + message + end
    site.accepts(rules, start + message + end, system="moab")
    site.accepts(rules, script())


def test_bad_rules_and_bad_usage_refuse(site):
    assert "site.toml:2: unknown rule `max_node`" in site.refusal("[queue.debug]\nmax_node = 2", script())
    assert "gone.toml: No such file" in site.refusal("", script(), words=["torque", "--rules=gone.toml"])
    for words in (["torque"], ["slurm", "--rules", "site.toml"], ["torque", "--rules", "site.toml", "--help"]):
        assert "usage: gapfit filter" in site.refusal("", script(), words=words)


def test_the_size_limit(site):
    site.accepts("", b"x" * 16 * 2**20)
    assert "over 16 MiB" in site.refusal("", b"x" * (16 * 2**20 + 1))


def test_an_internal_fault_refuses(site):
    site.user.write("broken/tomllib.py", "raise MemoryError")
    site.user.env["PYTHONPATH"] = "broken"
    assert "filter failed. Please tell the site: MemoryError" in site.refusal("", script())


def test_a_job_that_cannot_be_written_is_refused(user):
    user.write("site.toml", "")
    done = user.shell("sh", "-c", "gapfit filter torque --rules site.toml >/dev/full", stdin="true\n", code=1)
    assert "No space left" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGXCPU, signal.SIGRTMAX])
def test_a_signal_refuses(user, number):
    argv = ["gapfit", "filter", "torque", "--rules", user.write("site.toml", "")]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(argv, cwd=user.folder, env=user.env, **pipes) as child:
        child.stdin.write(b"x" * 2**20)  # more than a pipe holds, so the filter is reading by now
        until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING)
        child.send_signal(number)
        assert (child.wait(), child.stdout.read()) == (1, b"")
        assert f"stopped by signal {number}".encode() in child.stderr.read()


def test_the_filter_loads_no_other_command(user):
    argv = [sys.executable, "-Ximporttime", "-m", "gapfit", "filter", "torque", "--rules", user.write("site.toml", "")]
    loaded = user.shell(*argv, stdin="").stderr
    assert "gapfit.launcher.rules.judge" in loaded
    assert [name for name in ("typer", "gapfit.workspace", "jinja2", "xml.") if name in loaded] == []


def test_the_operators_page(user):
    page = (ROOT / "docs/site.md").read_text()
    assert f"```text\n{follow('docs/site.md', user)}```" in page
    names = {*reader._SCOPE, *reader._TOP, *reader._LAUNCHER, *reader._DEFAULTS}
    assert names - set(re.findall(r"`\[?(\w+)", page)) == set()

    wrapper = re.search(r"```bash\n(.*?)```", page, re.DOTALL)[1]
    user.write("wrapper", wrapper.replace("/opt/gapfit/bin/python", sys.executable).replace("/etc/gapfit/", ""))
    user.write("broken/tomllib.py", "raise MemoryError")
    user.env["PYTHONPATH"] = "broken"
    assert "#PBS -q batch\n" in user.shell("sh", "wrapper", "-A", "abc123", "job.sh", stdin="true\n").stdout
    with subprocess.Popen(["sh", "wrapper"], cwd=user.folder, env=user.env, stdin=subprocess.PIPE) as shell:
        until(psutil.Process(shell.pid).children)[0].kill()
        assert shell.wait() == 1
