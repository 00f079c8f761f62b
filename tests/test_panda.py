"""The real launcher against a PanDA server: always the stand-in, and the real one where it is installed."""

import json
import os
import signal
import ssl
import subprocess
import tarfile
import tempfile
import zlib
from pathlib import Path

import pytest
from helpers import is_alive, until
from panda import FINAL, Front, Real, StandIn, join, put, recorded, script, stored
from storage import Storage

pytestmark = pytest.mark.xdist_group("panda")
needs_real = pytest.mark.skipif(not os.environ.get("PANDA_SCHEMA"), reason="needs PANDA_SCHEMA and PANDA_PYTHON")
both = pytest.mark.parametrize("front", ["stand-in", pytest.param("real", marks=needs_real)], indirect=True)
# The server names an output after its job, and the job learns that name from the list of its outputs.
MAKE = "for name in ${PANDA_OUTPUTS//,/ }; do cat in.dat > $name; done"


def open_folder(public):
    (folder := Path(tempfile.mkdtemp(dir=public))).chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def real(public):
    server = Real(open_folder(public))
    yield server
    server.stop()


@pytest.fixture
def front(request, user):
    panda = request.getfixturevalue("real") if getattr(request, "param", "") == "real" else StandIn()
    with Front(panda) as server:
        join(user, server.url, panda.token)
        yield server
    if isinstance(panda, Real):
        panda.clear()


def work(user, code=0):
    return user("launcher", "start", "--foreground", "--until-done", code=code)


def wait_for(user, name):
    return f"until [ -e {user.folder}/{name} ]; do sleep 0.1; done"


def log_of(user, final):
    [name] = [name for name in json.loads(final["job_output_report"]) if name.endswith("log.tgz")]
    with tarfile.open(stored(user.folder, name)) as archive:
        return {Path(member.name).name: archive.extractfile(member).read() for member in archive}


@both
def test_a_job_is_run_and_fully_reported(user, front):
    report = {"exitCode": 0, "files": {"output": [{"subFiles": [{"name": "NAME", "file_guid": "G-1", "nentries": 7}]}]}}
    lines = f"{MAKE}; echo '{json.dumps(report)}' | sed s/NAME/$name/ > jobReport.json; echo said; ln -s /etc/passwd p"
    inputs = [put(user, "in.dat", b"hello")]
    [job] = front.panda.submit(1, inputs, ["out"], coreCount=2, minRamCount=100, maxWalltime=600, **script(lines))
    work(user)
    assert front.panda.outcomes([job]) == [("finished", 0)]
    payload = user.json("show", f"panda-{job}")
    assert (payload["cores"], payload["memory"], payload["timeout"]) == (2, 100 * 2**20, 600)
    final = front.final(job)
    entries = json.loads(final["job_output_report"])
    assert len(entries) == 2
    for name, entry in entries.items():
        content = stored(user.folder, name).read_bytes()
        assert (entry["fsize"], entry["adler32"]) == (len(content), f"{zlib.adler32(content):08x}")
        assert name.endswith("log.tgz") or (content, entry["guid"]) == (b"hello", "G-1")
    assert (json.loads(final["meta_data"])["exitCode"], final["n_events"], final["trans_exit_code"]) == (0, 7, 0)
    assert len(final["pilot_timing"].split("|")) == 6
    assert final["max_rss"] > 0
    log = log_of(user, final)
    assert set(log) == {"pilotlog.txt", "payload.stdout", "payload.stderr", "jobReport.json"}
    assert log["payload.stdout"] == b"said\n"
    assert set(os.listdir(user.json("list")[0]["sandbox"])) == {"stdout", "stderr", "jobReport.json", "p"}
    assert "retry them there" in user("retry", f"panda-{job}", "--state", "finished", code=2).stderr
    if isinstance(front.panda, Real):
        assert front.panda.sql(f"SELECT metaData FROM ATLAS_PANDA.metaTable WHERE PandaID={job}")


@both
def test_each_failure_has_its_code(user, front):
    good, submit = put(user, "in.dat", b"hello"), front.panda.submit
    join(user, front.url, front.panda.token, more='[software]\n"bad-*" = { setup = "false" }')
    hog = "python3 -c 'import time; held = b\"x\" * 200_000_000; time.sleep(60)'"
    jobs = {
        1305: submit(**script("echo broken >&2; exit 3")),
        1200: submit(**script("kill -SEGV $$")),
        1213: submit(maxWalltime=1, **script("sleep 60")),
        1235: submit(minRamCount=20, **script(hog)),
        1165: submit(outputs=["out"]),
        1110: submit(AtlasRelease="bad-1"),
        1103: submit(inputs=[good | {"lfn": "absent"}]),
        1171: submit(inputs=[good | {"checksum": "ad:00000001"}]),
        1145: submit(inputs=[good | {"checksum": f"md5:{'0' * 32}"}]),
        1149: submit(transformation=f"{front.url}/absent.sh"),
    }
    work(user, code=1)
    assert front.panda.outcomes([job for (job,) in jobs.values()]) == [("failed", code) for code in jobs]
    assert front.final(jobs[1305][0])["trans_exit_code"] == 3
    assert log_of(user, front.final(jobs[1305][0]))["payload.stderr"] == b"broken\n"
    assert b"absent" in log_of(user, front.final(jobs[1103][0]))["pilotlog.txt"]


@both
def test_a_storage_that_takes_nothing_fails_the_job_and_keeps_its_output(user, front):
    user.write("storage/test", "a file, where a folder should be")
    with_output, without = (front.panda.submit(outputs=it, **script(f"touch in.dat; {MAKE}")) for it in (["out"], []))
    work(user, code=1)
    assert front.panda.outcomes(with_output + without) == [("failed", 1137)] * 2
    assert list(Path(user.by_name()[f"panda-{with_output[0]}"]["sandbox"]).glob("*.out"))


@both
def test_a_kill_ends_that_job_alone(user, front):
    doomed, spared = front.panda.submit(2, **script(f"echo $$ > {user.folder}/pid.$PandaID; {wait_for(user, 'go')}"))
    user("launcher", "start")
    until(lambda: {doomed, spared} <= {item["job_id"] for item in front.updates("running")})
    until(lambda: user.lines(f"pid.{doomed}") and user.lines(f"pid.{spared}"))
    front.panda.kill(doomed)
    until(lambda: front.final(doomed))
    assert [is_alive(int(user.lines(f"pid.{job}")[0])) for job in (doomed, spared)] == [False, True]
    user.write("go", "")
    user("launcher", "drain", "--wait")
    assert front.panda.outcomes([doomed, spared]) == [("cancelled", 1144), ("finished", 0)]


@both
def test_what_cannot_run_is_handed_back_and_one_pilot_mixes_releases(user, front):
    software = """[software]
    "new-*" = { setup = 'export WHICH="new: $PANDA_RELEASE"' }
    "docker://*" = { wrapper = ["env", "WHICH=in {container}"] }"""
    join(user, front.url, front.panda.token, more=software)
    submit, says = front.panda.submit, script(f'echo "$WHICH"; {wait_for(user, "go")}')
    runs = submit(AtlasRelease="new-$(id)", **says) + submit(container_name="docker://x y", **says)
    user("launcher", "start")
    user.await_count("running", 2)
    refused = submit(coreCount=5) + submit(AtlasRelease="old-1")
    until(lambda: all(map(front.final, refused)))
    user.write("go", "")
    user("launcher", "drain", "--wait")
    assert front.panda.outcomes(runs + refused) == [("finished", 0)] * 2 + [("closed", 0)] * 2
    rows = [user.by_name()[f"panda-{job}"] for job in runs + refused]
    assert [user.stdout(row) for row in rows[:2]] == ["new: new-$(id)\n", "in docker://x y\n"]
    assert "needs 5 cores" in rows[2]["error"]
    assert "matches 'old-1'" in front.final(refused[1])["pilot_error_diag"]


@both
def test_it_takes_what_fits_and_hands_back_the_rest_on_drain(user, front):
    batch = {"system": "local", "cores": 4, "poll": "1s", "max_time": "1h"}
    join(user, front.url, front.panda.token, batch)
    submit, waits = front.panda.submit, script(wait_for(user, "go"))
    too_long = submit(maxWalltime=7200, currentPriority=900)
    # The second kind is larger than the first gives reason to expect, so some are taken in vain.
    jobs = submit(1, currentPriority=800, **waits) + submit(10, coreCount=3, **waits)
    user("launcher", "start")
    until(lambda: len({item["job_id"] for item in front.updates("starting", "running")}) == 4)
    until(lambda: user.counts().get("running") == 2)
    user("launcher", "drain")
    until(lambda: len(front.updates("failed")) == 2)
    user.write("go", "")
    user("launcher", "drain", "--wait")
    statuses = [status for status, _ in front.panda.outcomes(too_long + jobs)]
    assert statuses[0] == "activated"
    assert [statuses.count(it) for it in ("finished", "closed", "activated")] == [2, 2, 8]


def test_without_backfill_a_job_waits_for_as_long_as_the_server_lets_it(user, front):
    join(user, front.url, front.panda.token, {"system": "local", "cores": 4, "poll": "1s", "mode": "queue"})
    submit = front.panda.submit
    submit(1, **script(wait_for(user, "go")))
    haste = "from gapfit.launcher.sources import link; from gapfit.launcher.sources.panda.source import Panda"
    haste += "; link.HOLD = 1; own = Panda.longest_wait; Panda.longest_wait = lambda *it: own(*it) / 3600"
    user.patched(haste, "launcher", "start", "--foreground")
    until(lambda: front.updates("running"))
    with front.lock:
        [usual], [urgent] = submit(coreCount=4), submit(coreCount=4, currentPriority=800)
    assert "did not start within 3s" in until(lambda: front.final(urgent))["pilot_error_diag"]
    assert usual in {item["job_id"] for item in front.updates("starting")}
    assert not front.final(usual)


def test_a_job_that_does_not_start_in_time_is_handed_back(user, front):
    join(user, front.url, front.panda.token, hold="3s")
    jobs = front.panda.submit(1, **script(wait_for(user, "go")))
    user("launcher", "start")
    user.await_count("running", 1)
    jobs += front.panda.submit(1, coreCount=4)
    assert "did not start within 3s" in until(lambda: front.final(jobs[1]))["pilot_error_diag"]
    user("launcher", "stop", "--cancel")
    assert front.panda.outcomes(jobs) == [("closed", 0)] * 2


@both
def test_pilots_work_on_while_the_server_is_away(user, front):
    jobs = front.panda.submit(3, **script(wait_for(user, "go")))
    user("launcher", "start")
    user.await_count("running", 3)
    front.before = lambda *_: (503, "down")
    user.write("go", "")
    user.await_count("finished", 3)
    until(lambda: "results wait" in user("why").stdout)
    assert user.json("status")["unreported"] == 3
    user("launcher", "stop")
    user.settings(system="local")
    assert "yet to get 3 results" in user("launcher", "start", "--foreground", code=2).stderr
    join(user, front.url, front.panda.token)
    front.before = lambda *_: None
    work(user)
    assert front.panda.outcomes(jobs) == [("finished", 0)] * 3


@both
def test_kill_9_at_each_step_loses_nothing_and_repeats_nothing(user, front):
    jobs = front.panda.submit(3, outputs=["out"], **script(f"echo $PandaID >> {user.folder}/runs; >in.dat; {MAKE}"))

    def die_when(condition):
        launcher = user.background("launcher", "start", "--foreground")
        front.after = lambda name, body: condition(body) and launcher.kill()
        assert launcher.wait(120) == -signal.SIGKILL
        front.after = lambda *_: None

    # A reply is stored, and then the launcher dies before it has looked at it.
    asked = json.dumps({"site_name": "TEST_HPC", "n_jobs": 3}).encode()
    headers = {"Authorization": f"Bearer {front.panda.token}", "Origin": "wlcg.production"}
    headers |= {"Content-Type": "application/json", "Accept": "application/json", "Content-Encoding": "gzip"}
    reply = front.panda.answer("acquire_jobs", headers, zlib.compress(asked, wbits=31))[1]
    user("launcher", "start")
    until(front.asked)
    os.kill(user.launcher_pid(), signal.SIGKILL)
    path = user.write(".gapfit/source/1.reply", reply if isinstance(reply, str) else json.dumps(reply))
    content = (user.folder / path).read_bytes()
    # The server takes each kind of update, and the launcher never hears so.
    die_when(lambda body: body.get("job_list"))
    user.write(path, content)  # as if it had died between committing the jobs and removing their reply
    die_when(lambda body: any(item["job_status"] in FINAL for item in body.get("job_list", ())))
    work(user)
    assert front.panda.outcomes(jobs) == [("finished", 0)] * 3
    assert sorted(map(int, user.lines("runs"))) == jobs
    finals = front.updates(*FINAL)
    assert len(finals) > 3
    assert all(item == front.final(item["job_id"]) for item in finals)


def test_an_update_that_is_not_stored_is_sent_again_and_holds_up_no_other(user, front):
    jobs = front.panda.submit(4)
    not_stored = [recorded(9, 1)[1], recorded(3, 0)[1]["data"][1]]

    def spoil(name, body):
        items = body.get("job_list", ())
        if any(item["job_id"] == jobs[0] for item in items) and not all(map(has_ended, jobs[1:])):
            return recorded(3, 3)
        if {item["job_id"] for item in items} == {jobs[0]} and items[0]["job_status"] in FINAL and not_stored:
            return 200, recorded(3, 0)[1] | {"data": [not_stored.pop()] * len(items)}
        return None

    def has_ended(job):
        return front.panda.outcomes([job]) == [("finished", 0)]

    join(user, front.url, front.panda.token, interval="0.1s")
    front.before = spoil
    work(user)
    assert all(map(has_ended, jobs))
    assert not not_stored


def test_a_refused_result_is_sent_again_whole_beside_heartbeats(user, front):
    refusals, (_, not_stored) = [], recorded(9, 1)

    def spoil(name, body):
        """As when the server's database is away for a while."""
        if len(refusals) < 5 and any(item["job_status"] in FINAL for item in body.get("job_list", ())):
            refusals.append(body)
            return 200, {"success": True, "data": [not_stored] * len(body["job_list"])}
        return None

    join(user, front.url, front.panda.token, interval="0.05s")
    front.before = spoil
    [job] = front.panda.submit(**script("echo {} > jobReport.json"))
    front.panda.submit(**script(wait_for(user, "go")))
    user("launcher", "start")
    until(lambda: front.panda.outcomes([job]) == [("finished", 0)])
    assert front.panda.finals[job]["meta_data"] == "{}\n"


@both
def test_no_report_or_message_of_a_job_holds_up_its_result(user, front):
    join(user, front.url, front.panda.token, interval="0.1s")
    reports = ["[" * 100_000, r'{"exitCode": 1, "exitMsg": "\ud800\u0000"}', '{"exitCode": 99999999999}']
    copies = [f"cp {user.folder / user.write(f'{n}.json', it)} jobReport.json" for n, it in enumerate(reports)]
    jobs = [front.panda.submit(**script(it))[0] for it in (*copies, r"printf 'a\0b' >&2; exit 1")]
    work(user, code=1)
    assert front.panda.outcomes(jobs) == [("finished", 0)] * 3 + [("failed", 1305)]


def test_a_drain_needs_no_live_launcher(user, front):
    jobs = front.panda.submit(1, **script(wait_for(user, "go")))
    user("launcher", "start")
    user.await_count("running", 1)
    jobs += front.panda.submit(3, coreCount=4)
    until(lambda: user.json("status")["unreported"] == 4)
    os.kill(user.launcher_pid(), signal.SIGKILL)
    assert "yet to get 4 results" in user("launcher", "stop").stdout
    drain = user.background("launcher", "drain")
    until(lambda: all(map(front.final, jobs[1:])))
    user.write("go", "")
    assert drain.wait(60) == 0
    assert front.panda.outcomes(jobs) == [("finished", 0)] + [("closed", 0)] * 3


def test_a_thousand_results_go_in_few_requests(user, front):
    join(user, front.url, front.panda.token, interval=None)
    jobs = front.panda.submit(1000, transformation="true")
    work(user)
    assert set(front.panda.outcomes(jobs)) == {("finished", 0)}
    assert len([name for name, _ in front.calls if name == "update_jobs_bulk"]) <= 20


def test_a_site_where_all_fails_stops_taking_jobs(user, front):
    jobs = front.panda.submit(200, transformation="/absent")
    work(user, code=1)
    assert front.panda.outcomes(jobs).count(("activated", 0)) >= 170  # 20 fail, and those held by then


def test_a_long_job_need_not_end_to_show_that_the_site_works_again(user, front):
    join(user, front.url, front.panda.token, {"system": "local", "cores": 4, "poll": "0.2s"}, interval="0.2s")
    front.panda.submit(20, transformation="/absent")
    user("launcher", "start")
    until(lambda: len(front.updates("failed")) == 20)
    before = len(front.asked())
    until(lambda: len(front.asked()) > before)
    assert front.asked()[-1]["n_jobs"] == 1
    front.panda.submit(4, **script(wait_for(user, "go")))
    user.await_count("running", 4)


@both
def test_secrets_reach_the_job_and_nothing_else(user, front):
    front.panda.set_secret("KEY", "hush-hush")
    lines = "stat -c %a panda_secrets.json; grep -c hush panda_secrets.json; cp panda_secrets.json copy; env"
    [job] = front.panda.submit(specialHandling="us", **script(lines))
    user.env["MY_PASSWORD"] = "hush-hush"
    log = work(user).stderr
    sandbox = Path(user.json("list")[0]["sandbox"])
    assert (sandbox / "stdout").read_text().split()[:2] == ["600", "1"]
    (sandbox / "copy").unlink()
    files = [path.read_bytes() for path in (user.folder / ".gapfit").rglob("*") if path.is_file()]
    for content in (log.encode(), *files, *log_of(user, front.final(job)).values()):
        assert b"hush-hush" not in content
        assert front.panda.token.encode() not in content


@both
def test_a_bad_token_is_named_and_a_new_one_is_taken_up(user, front):
    [job] = front.panda.submit()
    assert "accepts our credential" in user("doctor", "--no-pilot").stdout
    user.write("token", "bad.token")
    assert "403" in user("doctor", "--no-pilot", code=1).stdout
    user("launcher", "start")
    until(lambda: "Token authentication failed" in user("status").stdout)
    user.write("token", front.panda.token)
    until(lambda: front.final(job))


def test_an_empty_queue_is_no_error_and_is_asked_ever_more_seldom(user, front):
    times = []
    front.after = lambda *_: times.append(os.times().elapsed)
    join(user, front.url, front.panda.token, interval="0.2s")
    user("launcher", "start")
    until(lambda: len(times) >= 5)
    assert times[4] - times[3] >= 1.5
    assert "has nothing" in user("why").stdout
    assert "cannot" not in (user.folder / ".gapfit/launcher.log").read_text()


def test_a_proxy_is_presented_in_place_of_a_token(user):
    def certify(name, subject, extension, *more):
        key = ["-newkey", "rsa:2048", "-nodes", "-keyout", name, "-out", name, "-config", os.devnull]
        user.shell("openssl", "req", "-x509", *key, "-subj", subject, "-addext", extension, *more)
        return (user.folder / name).read_text()

    certify("ca.pem", "/CN=authority", "basicConstraints=critical,CA:true", "-addext", "keyUsage=keyCertSign")
    certify("host.pem", "/CN=host", "subjectAltName=IP:127.0.0.1", "-CA", "ca.pem")
    own = certify("user.pem", "/CN=pilot", "basicConstraints=CA:false", "-CA", "ca.pem")
    proxy = certify(
        "proxy.pem", "/CN=pilot/CN=1", "proxyCertInfo=critical,language:id-ppl-inheritAll", "-CA", "user.pem"
    )
    user.write("proxy.pem", proxy + own[own.index("-----BEGIN CERTIFICATE") :])
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=user.folder / "ca.pem")
    tls.load_cert_chain(user.folder / "host.pem")
    tls.verify_mode, tls.verify_flags = ssl.CERT_REQUIRED, ssl.VERIFY_ALLOW_PROXY_CERTS
    with Front(StandIn(), tls) as front:
        jobs = front.panda.submit()
        join(user, front.url, None)
        assert "no credential" in user("doctor", "--no-pilot", code=1).stdout
        table = '[credentials.proxy]\nfile = "proxy.pem"\ntrust = "ca.pem"\nhosts = ["127.0.0.1"]'
        join(user, front.url, None, more=table)
        user("doctor", "--no-pilot")
        work(user)
        assert front.panda.outcomes(jobs) == [("finished", 0)]
        assert {client["subject"][0] for client in front.clients} == {(("commonName", "pilot"),)}


@needs_real
@pytest.mark.timeout(600)
def test_a_hundred_jobs_through_slurm(cluster, public, request):
    user, panda = cluster.user, Real(open_folder(public), cluster.root.prefix)
    request.addfinalizer(panda.stop)
    batch = {"system": "slurm", "budget_node_hours": 1000, "poll": "1s", "min_time": "1m"}
    join(user, panda.url, panda.token, batch)
    inputs = [put(user, "in.dat", b"hello")]
    subprocess.run(["chown", "-R", "nobody", user.folder], check=True)
    [killed] = panda.submit(currentPriority=900, **script("sleep 600"))
    good = panda.submit(100, inputs, ["out"], maxWalltime=120, **script(MAKE))
    others = panda.submit(**script("exit 3")) + panda.submit(coreCount=64)
    launcher = user.background("launcher", "start", "--foreground", "--until-done")
    until(lambda: panda.outcomes([killed])[0][0] == "running", 200)
    panda.kill(killed)
    launcher.wait()
    assert panda.outcomes(good) == [("finished", 0)] * 100
    assert panda.outcomes([*others, killed]) == [("failed", 1305), ("closed", 0), ("cancelled", 1144)]
    assert len(list((user.folder / "storage").rglob("*.out"))) == 100
    assert len({row["host"] for row in user.json("list")} - {None}) > 1


def test_a_later_job_gets_the_new_script_from_a_server_without_versions(user, front):
    def unversioned(word):
        return lambda handler: handler.reply(200, f"#!/bin/sh\necho {word} >>{user.folder}/said\n".encode())

    with Storage() as web:
        url = web.put("script", b"", unversioned("old"), unversioned("new"))
        web.script["HEAD", "script"].append(unversioned(""))
        user("launcher", "start")
        for _ in range(2):
            jobs = front.panda.submit(transformation=url, jobParameters="")
            until(lambda jobs=jobs: front.panda.outcomes(jobs) == [("finished", 0)])
    assert user.lines("said") == ["old", "new"]
