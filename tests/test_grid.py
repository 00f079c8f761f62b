"""The real program against real XRootD, GridFTP, S3, Rucio and MyProxy servers."""

import os
import random
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

import pytest
from grid import S3_KEYS, Grid, GridUser, proxy_for, why_not
from helpers import ROOT, gate, until

from gapfit.payload.causes import Cause, cause_of

pytestmark = pytest.mark.xdist_group("grid")

ODD, BIG = "a b;$(touch x) %41'é", "big é"
DATA = random.Random(1).randbytes(9_000_000)  # more than one block of XRootD's, and one part of S3's
S3 = "[[credentials.s3]]", {"endpoint": "http://127.0.0.1:18333", "file": "keys"}
MYPROXY = {"myproxy": ["localhost:17599", "localhost:17512"], "myproxy_user": "user", "lifetime": "10h"}


@pytest.fixture(scope="module")
def servers(public):
    if reason := why_not():
        (pytest.fail if os.environ.get("REQUIRE_GRID") else pytest.skip)(reason)
    if running := os.environ.get("TEST_GRID"):  # the folder of a testbed that is already up
        yield Path(running)
        return
    folder = Path(tempfile.mkdtemp(dir=public))
    folder.chmod(0o755)
    grid = Grid(folder)
    yield folder
    grid.stop()


@pytest.fixture
def user(tmp_path, servers):
    someone = GridUser(tmp_path, servers)
    someone.write("data", DATA)
    someone.write("keys", S3_KEYS)
    yield someone
    someone.clean_up()


@pytest.fixture
def place():
    """A name that no other test has used on the servers."""
    return f"t{os.urandom(4).hex()}"


def run(user, *payloads, code=0):
    user("run", user.payloads(*payloads, name=f"{payloads[0]['name']}.jsonl"), "--slots", "2", code=code)
    return user.by_name()


def fetch(name, url):
    return {"name": name, "command": "cmp in $GAPFIT_SUBMIT_DIR/data", "inputs": [{"url": url, "name": "in"}]}


def send(name, url, command="cp $GAPFIT_SUBMIT_DIR/data out"):
    return {"name": name, "command": command, "outputs": [{"name": "out", "url": url}]}


def there_and_back(user, base):
    """A folder goes up, and comes down whole. Its big file comes down alone too."""
    user.write(f"tree/sub/{ODD}", "odd\n")
    user.write(f"tree/{BIG}", DATA)
    run(user, send("up", f"{base}/tree", "cp -r $GAPFIT_SUBMIT_DIR/tree out"))
    down = {"name": "down", "command": "diff -r tree $GAPFIT_SUBMIT_DIR/tree", "inputs": [f"{base}/tree/"]}
    rows = run(user, down, fetch("one", f"{base}/tree/{BIG}"), fetch("absent", f"{base}/nothing"), code=1)
    assert [rows[name]["state"] for name in ("down", "one", "absent")] == ["finished", "finished", "failed"], rows
    assert f"{base}/nothing" in rows["absent"]["error"]
    assert "tried" not in rows["absent"]["error"]  # it is known for a lasting fault
    assert cause_of(rows["absent"]["error"]) == Cause.INPUT_MISSING
    assert not (user.folder / "x").exists()


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_nowhere(user, *secrets):
    """Not in the store, a log, a job script or a sandbox."""
    kept = files_in(user.folder / ".gapfit")
    assert kept
    assert [(name, it) for it in secrets for name, content in kept.items() if it.encode() in content] == []


def key_line(proxy):
    return proxy.read_text().partition("PRIVATE KEY-----\n")[2].splitlines()[3]


def hours_left(user):
    return int(user.shell("grid-proxy-info", "-file", "proxy.pem", "-timeleft").stdout) / 3600


def findings(user, code):
    found = user.json("doctor", code=code)
    return [(it["result"], it["detail"]) for it in found if it["check"] == "credentials"]


@pytest.mark.parametrize(
    ("url", "store"),
    [
        ("root://localhost:11094/", "xrootd"),
        ("davs://localhost:11094", "xrootd"),
        ("gsiftp://localhost:12811{servers}/gridftp", "gridftp"),
    ],
)
def test_files_move_both_ways_with_a_proxy(user, servers, place, url, store):
    proxy = user.proxy()
    user.credentials(proxy_for(), patience="2m")  # gfal crashes now and then
    there_and_back(user, f"{url.format(servers=servers)}/{place}")
    assert files_in(servers / store / place) == {f"tree/{BIG}": DATA, f"tree/sub/{ODD}": b"odd\n"}
    assert_nowhere(user, key_line(proxy))


def test_a_token_serves_its_hosts_and_reaches_no_payload(user, servers, place):
    user.write("token", token := user.token())
    user.env |= {"BEARER_TOKEN": token, "AWS_SECRET_ACCESS_KEY": "s3-test-secret", "X509_USER_PROXY": "issuer.pem"}
    user.credentials(("[[credentials.token]]", {"file": "token", "hosts": ["localhost"], "trust": "certificates"}))
    run(
        user,
        send("root", f"root://localhost:11094//{place}/root"),
        send("davs", f"davs://localhost:11094/{place}/davs"),
        {"name": "env", "command": "env"},
    )
    assert files_in(servers / "xrootd" / place) == {"root": DATA, "davs": DATA}
    here, elsewhere = (f"roots://{host}:11094//{place}/davs" for host in ("localhost", "127.0.0.1"))
    rows = run(user, fetch("here", here), fetch("elsewhere", elsewhere), code=1)
    assert (rows["here"]["state"], rows["elsewhere"]["state"]) == ("finished", "failed")
    assert "nothing is set for 127.0.0.1:11094" in rows["elsewhere"]["error"]
    assert "GAPFIT_ID=" in user.stdout(rows["env"])
    assert_nowhere(user, token, "s3-test-secret", "issuer.pem")


def test_a_proxy_follows_no_redirect_to_a_host_that_it_is_not_set_for(user, servers, place):
    (servers / "xrootd" / place).write_bytes(DATA)
    user.env["X509_USER_PROXY"] = str(user.proxy())
    door, gfal = f"root://localhost:11095//{place}", f"gfal+davs://localhost:11094/{place}"
    user.credentials(("[credentials]", {"trust": "certificates"}), proxy_for())
    rows = run(user, fetch("door", door), fetch("gfal", gfal), code=1)
    assert "nothing is set for 127.0.0.1:11094" in rows["door"]["error"]
    assert "`gfal_redirects`" in rows["gfal"]["error"]
    user.credentials(("[credentials]", {"gfal_redirects": True}), proxy_for("localhost", "127.0.0.1"))
    run(user, fetch("door", door), fetch("gfal", gfal), send("up", f"{door}.copy"))
    assert (servers / "xrootd" / f"{place}.copy").read_bytes() == DATA


def test_a_gfal_that_crashes_is_tried_again_and_leaves_nothing_unchecked(user, servers, place):
    (servers / "gridftp" / place).write_bytes(DATA)
    once = f"mkdir {user.folder}/crashed && kill -ABRT $$"
    user.write("bin/gfal-sum", f"#!/bin/sh\nulimit -c 0; {once}\necho $* 00000001\n")
    (user.folder / "bin/gfal-sum").chmod(0o755)
    user.env["PATH"] = f"{user.folder}/bin:{user.env['PATH']}"
    user.proxy()
    user.credentials(proxy_for(), patience="2m")
    rows = run(user, fetch("one", f"gsiftp://localhost:12811{servers}/gridftp/{place}"), code=1)
    assert "should be adler32:00000001" in rows["one"]["error"]


def test_a_name_that_xrootd_would_cut_short_is_refused(user, servers, place):
    user.proxy()
    user.credentials(proxy_for())
    payload = send("up", f"root://localhost:11094//{place}", "mkdir out; echo 1 >'out/a?1'; echo 2 >'out/a?2'")
    assert "cannot spell the `?`" in run(user, payload, code=1)["up"]["error"]
    assert not (servers / "xrootd" / place).exists()


def s3(user, code):
    options = {"endpoint_url": S3[1]["endpoint"], "aws_access_key_id": "testkey"}
    options["aws_secret_access_key"] = "s3-test-secret"
    client = f"import botocore.session as b; s3 = b.Session().create_client('s3', **{options})"
    return user.shell("env", "AWS_EC2_METADATA_DISABLED=true", sys.executable, "-c", f"{client}; {code}").stdout


def test_s3(user, place):
    s3(user, f"s3.create_bucket(Bucket='{place}')")
    user.credentials(S3)
    there_and_back(user, f"s3://{place}/run")
    listing = s3(user, f"print([(it['Key'], it['Size']) for it in s3.list_objects_v2(Bucket='{place}')['Contents']])")
    assert listing.strip() == str([(f"run/tree/{BIG}", len(DATA)), (f"run/tree/sub/{ODD}", 4)])
    user.write("keys", S3_KEYS.replace("s3-test-secret", "wrong-secret"))
    # That XRootD refuses it shows that TLS was set up, from a folder of authorities.
    tls = {"endpoint": "https://localhost:11094", "buckets": "tls", "trust": "certificates"}
    user.credentials(S3, (S3[0], tls))
    rows = run(user, send("refused", f"s3://{place}/refused"), send("tls", "s3://tls/a"), code=1)
    assert "403" in rows["refused"]["error"]
    assert "the server answered" in rows["tls"]["error"]
    assert_nowhere(user, "s3-test-secret", "wrong-secret")


def test_s3_takes_keys_from_the_environment_and_never_from_a_metadata_service(user, servers, place):
    s3(user, f"s3.create_bucket(Bucket='{place}'); s3.put_object(Bucket='{place}', Key='a', Body=open('data', 'rb'))")
    listener = f"http://127.0.0.1:18000/{place}"  # the testbed's web server, which logs what it is asked
    user.env |= dict.fromkeys(("AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_CONTAINER_CREDENTIALS_FULL_URI"), listener)
    user.env |= {"AWS_ENDPOINT_URL": S3[1]["endpoint"], "AWS_DEFAULTS_MODE": "auto"}
    user.write(".aws/config", "[default]\nrole_arn = arn:aws:iam::1:role/a\ncredential_source = Ec2InstanceMetadata\n")
    user.credentials()
    assert "403" in run(user, fetch("a", f"s3://{place}/a"), code=1)["a"]["error"]
    user.env |= {"AWS_ACCESS_KEY_ID": "testkey", "AWS_SECRET_ACCESS_KEY": "s3-test-secret"}
    run(user, fetch("a", f"s3://{place}/a"))
    assert place not in (servers / "log/crl").read_text()
    assert_nowhere(user, "s3-test-secret")


RUCIO = """
from rucio.client import Client
client = Client()
client.add_scope("root", PLACE)
for name, scheme, port in STORES:
    client.add_rse(rse := f"{PLACE}_{name}".upper())
    domain = {"read": 1, "write": 1, "delete": 1, "third_party_copy_read": 1, "third_party_copy_write": 1}
    protocol = {"scheme": scheme, "hostname": "localhost", "port": port, "prefix": f"/{PLACE}/{name}/"}
    client.add_protocol(rse, protocol | {"impl": "rucio.rse.protocols.gfal.Default", "domains": {"wan": domain}})
    client.add_rse_attribute(rse, "lfn2pfn_algorithm", "identity")
    client.set_local_account_limit("root", rse, -1)
    for file in FILES:
        client.add_replica(rse, PLACE, file, SIZE, ADLER32)
"""


PANDA = """
import sys
sys.path.insert(0, TESTS)
from pathlib import Path
from helpers import User
from panda import Front, StandIn, join, script
with Front(StandIn()) as front:
    join(user := User(Path.cwd()), front.url, front.panda.token, more=PROXY)
    inputs = [{"lfn": "in", "checksum": f"ad:{ADLER32}"}]
    jobs = front.panda.submit(1, inputs, ["out"], storage=STORAGE, scope=PLACE, **script("cp in $PANDA_OUTPUTS"))
    user("launcher", "start", "--foreground", "--until-done")
    print(front.panda.outcomes(jobs))
"""


def test_a_panda_job_finds_its_storage_through_rucio(user, servers, place):
    values = {"PLACE": place, "STORES": [("one", "root", 11094)], "FILES": ["in"], "SIZE": len(DATA)}
    values |= {"ADLER32": f"{zlib.adler32(DATA):08x}", "TESTS": str(ROOT / "tests"), "STORAGE": f"{place}_ONE".upper()}
    values |= {"PROXY": '[credentials.proxy]\nfile = "proxy.pem"\nhosts = ["localhost"]'}
    (folder := servers / "xrootd" / place / "one" / place).mkdir(parents=True)
    shutil.chown(folder, "nobody")
    (folder / "in").write_bytes(DATA)
    user.proxy()
    assert user.python(f"globals().update({values}){RUCIO}{PANDA}") == "[('finished', 0)]\n"
    assert (folder / "job.1.out").read_bytes() == DATA
    assert (folder / "job.1.log.tgz").exists()


def test_rucio_tries_each_replica_and_registers_outputs(user, servers, place):
    adler32, spoilt = f"{zlib.adler32(DATA):08x}", DATA[::-1]
    stores = [("down", "root", 11099), ("one", "root", 11094), ("two", "davs", 11094)]
    copies = {"first": (DATA, spoilt), "second": (spoilt, DATA), "lone": (None, DATA), "bad": (spoilt, DATA[1:])}
    values = {"PLACE": place, "STORES": stores, "FILES": list(copies), "SIZE": len(DATA), "ADLER32": adler32}
    user.python(f"globals().update({values}){RUCIO}")
    for name, contents in copies.items():
        for store, content in zip(("one", "two"), contents, strict=True):
            (folder := servers / "xrootd" / place / store / place).mkdir(parents=True, exist_ok=True)
            shutil.chown(folder, "nobody")
            if content:
                (folder / name).write_bytes(content)
    user.proxy()
    user.credentials(("[credentials]", {"rucio_rse": f"{place}_ONE".upper()}), proxy_for(), patience="0s")
    outputs = [send("up", f"rucio://{place}:results/"), send("taken", f"rucio://{place}:first", "echo other >out")]
    rows = run(user, *(fetch(name, f"rucio://{place}:{name}") for name in [*copies, "unknown"]), *outputs, code=1)
    assert {name for name, row in rows.items() if row["state"] == "finished"} == {"first", "second", "lone", "up"}, rows
    assert f"should be adler32:{adler32}" in rows["bad"]["error"]
    assert [cause_of(rows[name]["error"]) for name in ("bad", "unknown")] == [Cause.INPUT_CORRUPT, Cause.NO_REPLICA]
    assert "never replaces" in rows["taken"]["error"]
    stored = files_in(servers / "xrootd" / place / "one" / place)
    assert (stored["out"], stored["first"]) == (DATA, DATA)
    assert stored.keys() == {"out", "first", "second", "bad"}
    rules = f"[rule['state'] for rule in Client().list_did_rules('{place}', 'results')]"
    assert user.python(f"from rucio.client import Client; print({rules})") == "['OK']\n"
    dataset = {"name": "set", "command": "cmp results/out $GAPFIT_SUBMIT_DIR/data"}
    run(user, dataset | {"inputs": [f"rucio://{place}:results/"]})
    assert_nowhere(user, "rucio-test-secret", (servers / "rucio-token").read_text())


def deposit(user, *options, stdin=None):
    identity = ["-C", user.servers / "user.pem", "-y", user.servers / "user.key"]
    user.shell("myproxy-init", "-s", "localhost", "-p", "17512", *identity, "-t", "12", *options, stdin=stdin)


def test_the_launcher_keeps_crls_and_renews_from_the_first_myproxy_that_answers(user, servers, place):
    deposit(user, "-l", "user", "-n", "-x", "-R", "/O=Test/CN=user")
    old = key_line(user.proxy("-valid", "0:05"))
    crls = "[credentials.crls]", {"every": "1s", "command": "echo $X509_CERT_DIR >>fetched"}
    user.credentials(("[credentials]", {"retry_every": "1s"}), proxy_for(**MYPROXY), crls)
    user("submit", user.payloads(send("up", f"root://localhost:11094//{place}")))
    user("launcher", "start")
    user("wait")
    assert (servers / "xrootd" / place).read_bytes() == DATA
    assert hours_left(user) > 9
    user.proxy("-valid", "1:00")  # as if time had passed
    until(lambda: hours_left(user) > 9)
    assert user.lines("fetched")[:2] == [user.env["X509_CERT_DIR"]] * 2
    user("launcher", "stop")
    assert "renewed the proxy from MyProxy localhost:17512" in (user.folder / ".gapfit/launcher.log").read_text()
    assert_nowhere(user, old)


def test_a_passphrase_renews_a_proxy_that_is_gone(user, place):
    deposit(user, "-l", place, "-S", stdin="a long passphrase\n")
    user.credentials(proxy_for(**MYPROXY | {"myproxy_user": place, "myproxy_passphrase_file": "phrase"}))
    user.write("phrase", "not the passphrase\n")
    ((result, detail),) = findings(user, 1)
    assert result == "failed"
    assert "localhost:17599" in detail
    assert "invalid credential passphrase" in detail
    assert "not the passphrase" not in detail
    user.write("phrase", "a long passphrase\r\n")
    assert findings(user, 0)[0][0] == "ok"
    assert hours_left(user) > 9


def test_a_bad_proxy_holds_work_and_outputs_until_it_is_good(user, servers, place):
    user.proxy()
    command = 'test -e allow || { cat "$X509_USER_PROXY" >&2; exit 7; }; cp good.pem "$X509_USER_PROXY"'
    user.credentials(("[credentials]", {"retry_every": "1s"}), proxy_for(command=command))
    url = f"root://localhost:11094//{place}"
    user("submit", user.payloads(send("held", url, f"echo ran >>$GAPFIT_SUBMIT_DIR/runs; {gate()}; echo a >out")))
    user("launcher", "start")
    user.await_count("running", 1)
    user.proxy(name="good.pem")
    secret = key_line(user.proxy("-limited"))
    until(lambda: "is a limited proxy" in user("status").stdout)
    user("submit", user.payloads({"name": "new", "command": "true"}, name="new.jsonl"))
    user.write("go", "")
    user.await_count("staging-out", 1)
    assert "is a limited proxy" in (why := user("why").stdout)
    assert "exited 7" in why
    assert user.counts() == {"staging-out": 1, "ready": 1}
    assert not (servers / "xrootd" / place).exists()
    user.write("allow", "")
    user("wait")
    assert (servers / "xrootd" / place).read_text() == "a\n"
    assert user.lines("runs") == ["ran"]
    user("launcher", "stop")
    assert_nowhere(user, secret)


def test_doctor_checks_both_lifetimes(user):
    user.credentials(proxy_for(min_lifetime="2h"))
    user.voms_proxy("-hours", "12", "-vomslife", "1")
    assert "left on its VOMS attributes" in findings(user, 1)[0][1]
    user.voms_proxy("-hours", "1", "-pastproxy", "7200", "-vomslife", "12")
    assert "proxy.pem expired 1h ago" in findings(user, 1)[0][1]
    user.proxy().chmod(0o644)
    assert "chmod" in findings(user, 1)[0][1]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("sleep 600", "did not answer in 1s"),
        ('cp limited.pem "$X509_USER_PROXY"', "the new proxy is a limited proxy"),
        ('cp plain.pem "$X509_USER_PROXY"', "the new proxy has no VOMS attributes"),
        ('echo half >"$X509_USER_PROXY"', "the new proxy is not an RFC 3820 proxy"),
    ],
)
def test_a_renewal_that_goes_wrong_leaves_the_old_proxy(user, command, cause):
    user.proxy("-limited", name="limited.pem")
    user.proxy(name="plain.pem")
    user.voms_proxy("-hours", "1", "-vomslife", "1")
    before = (user.folder / "proxy.pem").read_bytes()
    limit = "1s" if command.startswith("sleep") else "1m"
    user.credentials(("[credentials]", {"time_limit": limit}), proxy_for(command=command, min_lifetime="2h"))
    assert cause in findings(user, 1)[0][1]
    assert (user.folder / "proxy.pem").read_bytes() == before
    assert not user.processes()


def test_crls_are_fetched_and_judged_by_their_dates(user, servers):
    (crl,) = (user.folder / "certificates").glob("*.r0")
    authority = ["-config", servers / "ca.conf", "-cert", servers / "ca.pem", "-keyfile", servers / "ca.key"]
    dates = ["-crl_lastupdate", "20200101000000Z", "-crl_nextupdate", "20200102000000Z"]
    user.shell("openssl", "ca", *authority, "-gencrl", *dates, "-out", crl)
    os.utime(crl, (0, 0))
    user.proxy()
    user.credentials(proxy_for(), ("[credentials.crls]", {"command": "true"}))
    assert "the CRL of CN=Test CA,O=Test" in findings(user, 1)[-1][1]
    user.credentials(proxy_for(), ("[credentials.crls]", {}))
    assert [result for result, _ in findings(user, 0)] == ["ok", "ok"]
    assert crl.read_text().strip() == (servers / "crl/ca.crl").read_text().strip()
