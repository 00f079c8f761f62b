"""Remote inputs and outputs, through the program and real sockets."""

import hashlib
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import gate, until
from storage import Storage, cut, stall, status

DATA = random.Random(1).randbytes(1_000_000)
MD5 = hashlib.md5(DATA).hexdigest()


@pytest.fixture
def web():
    with Storage() as server:
        yield server


def staging(user, **values):
    user.write(
        "gapfit.toml",
        '[batch]\nsystem = "local"\npoll = "1s"\n[staging]\n' + "".join(f"{n} = {v!r}\n" for n, v in values.items()),
    )


def summing(url, **fields):
    return {"command": "md5sum <in", "inputs": [{"url": url, "name": "in", **fields}]}


def sums(user):
    return [user.stdout(row)[:32] for row in user.json("list", "--state", "finished")]


def cached(user):
    return sorted(user.folder.glob(".gapfit/cache/*"))


def test_200_payloads_that_share_an_input_cause_one_download(user, web):
    payload = summing(web.put("shared", DATA)) | {"command": "md5sum <in; echo spoilt >in"}
    user("run", user.payloads(*[payload] * 200), "--slots", 4)
    assert sums(user) == [MD5] * 200
    assert len(web.seen("GET")) == 1


@pytest.mark.parametrize("launcher", [False, True])
def test_the_cache_lasts_until_the_source_changes(user, web, launcher):
    staging(user)
    path = user.payloads(summing(web.put("a", DATA)))
    if launcher:
        user("launcher", "start")
    user("run", path, "--name", "first")
    user("run", path, "--name", "second")
    assert len(web.seen("GET")) == 1
    web.put("a", b"")
    user("run", path, "--name", "third")
    assert sums(user) == [MD5, MD5, hashlib.md5(b"").hexdigest()]
    assert len(cached(user)) == 1


def test_lasting_faults_fail_only_their_payloads_and_show_no_secret(user, web):
    staging(user, patience="1s")
    payloads = (
        summing(web.put("good", DATA), checksum=f"MD5:{MD5.upper()}"),
        summing(web.put("bad", DATA[::-1]), checksum=f"md5:{MD5}"),
        summing(f"{web.url}/not there?signature=hush"),
        summing(web.put("private", DATA, *[status(403)] * 9)),
        summing(web.put("down", DATA, *[status(503)] * 99)),
    )
    done = user("run", user.payloads(*payloads), code=1)
    good, *failed = user.json("list")
    assert good["state"] == "finished"
    assert [row["attempts"] for row in failed] == [0] * 4
    causes = (
        f"bad: its checksum is md5:{hashlib.md5(DATA[::-1]).hexdigest()}",
        "not there?***: the server answered 404",
        "private: the server answered 403",
        "down: the server answered 503",
    )
    for row, cause in zip(failed, causes, strict=True):
        assert row["error"].startswith(f"cannot read its input {web.url}/{cause}")
    assert [path.read_bytes() for path in cached(user)] == [DATA]
    assert "hush" not in done.stderr + user("show", 3).stdout + user("show", 3, "--json").stdout


def test_a_cut_connection_resumes(user, web):
    url = web.put("a", DATA, cut(300_000), status(503, Retry_After=1), cut(300_000))
    user("run", user.payloads(summing(url, checksum=f"md5:{MD5}")))
    assert sums(user) == [MD5]
    assert [it.get("Range") for it in web.seen("GET")] == [None, "bytes=299999-", "bytes=299999-", "bytes=599998-"]


def test_kill_9_in_mid_transfer_leaves_no_short_file_and_the_next_run_resumes(user, web):
    path = user.payloads(summing(url := web.put("a", DATA, stall(400_000))))
    run = user.background("run", path)
    until(lambda: [it.stat().st_size for it in cached(user)] == [400_000])
    expected = {"direction": "in", "url": url, "bytes_done": 400_000, "bytes_total": len(DATA), "waiting": None}
    assert user.json("status")["staging"]["transfers"] == [expected]
    assert f"40% of 1MB, {url}" in user("status").stdout
    run.kill()
    run.wait()
    assert [it.suffix for it in cached(user)] == [".part"]
    user("run", path)
    assert sums(user) == [MD5]
    assert [it.get("Range") for it in web.seen("GET")] == [None, "bytes=399999-"]
    assert [it.read_bytes() for it in cached(user)] == [DATA]


@pytest.fixture
def small_disk(user):
    (disk := user.folder / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], capture_output=True).returncode:
        (pytest.fail if os.environ.get("REQUIRE_MOUNT") else pytest.skip)("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk, leave):
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - leave))


@pytest.mark.parametrize("when", ["before", "in mid-transfer"])
def test_a_full_disk_is_waited_out(user, web, small_disk, when):
    user.env["GAPFIT_DIR"] = str(small_disk / "workspace")
    url = web.put("a", body := DATA * 5, stall(len(DATA)))
    if when == "before":
        fill(small_disk, 4_000_000)
    run = user.background("run", user.payloads(summing(url)))
    if when != "before":
        until(lambda: [it.stat().st_size for it in small_disk.glob("workspace/cache/*")] == [len(DATA)])
        fill(small_disk, 1_000_000)
    web.go.set()
    until(lambda: "disk is full" in user("why").stdout)
    (small_disk / "filler").unlink()
    assert run.wait() == 0, run.output()
    assert sums(user) == [hashlib.md5(body).hexdigest()]


def test_payloads_that_share_an_input_do_not_fill_the_disk_with_copies(user, web, small_disk):
    user.env["GAPFIT_DIR"] = str(small_disk / "workspace")
    user("run", user.payloads(*[summing(web.put("a", DATA))] * 30), "--slots", 2)
    assert sums(user) == [MD5] * 30
    (small_disk / "large").write_bytes(DATA * 9)
    user("run", user.payloads(summing(str(small_disk / "large"))), "--name", "large", code=1)
    assert user.json("show", 31)["error"] == "cannot copy its input 'in': No space left on device"


def test_an_output_waits_for_room_on_a_full_disk(user, small_disk):
    staging(user, patience="0s")
    fill(small_disk, 100_000)
    outputs = [{"name": "r", "url": "disk/"}]
    run = user.background("run", user.payloads({"command": "head -c 1000000 /dev/zero >r", "outputs": outputs}))
    until(lambda: "No space left on device" in user("why").stdout)
    assert not (small_disk / "r").exists()
    (small_disk / "filler").unlink()
    assert run.wait() == 0
    assert {it.name: it.stat().st_size for it in small_disk.iterdir()} == {"r": 1_000_000}


def test_more_inputs_than_the_cache_holds_pass_through_it(user, web):
    staging(user, cache_size="2.5MB")
    urls = [web.put(f"f{n}", DATA) for n in range(12)]
    command = 'cat f* | wc -c; du -cb "$GAPFIT_SUBMIT_DIR"/.gapfit/cache/* 2>/dev/null | tail -1 | cut -f1; true'
    payloads = [{"command": command, "inputs": [urls[n], urls[-1 - n]]} for n in range(6)]
    payloads += [{"command": "true", "inputs": inputs} for inputs in ([web.put("huge", DATA * 3)], urls[:3])]
    user("run", user.payloads(*payloads), "--slots", 4, code=1)
    *fine, huge, many = user.json("list")
    for row in fine:
        read, held = map(int, user.stdout(row).split())
        assert read == 2_000_000 <= held <= 2_500_000
    assert huge["error"].endswith("huge: its 3MB do not fit the cache's 2.5MB: raise `cache_size` under [staging]")
    assert "its inputs together do not fit" in many["error"]


def test_what_a_pilot_holds_stays_in_the_cache_across_a_restart(user, web):
    staging(user, cache_size="1.5MB")
    user("launcher", "start")
    user("submit", user.payloads(summing(web.put("a", DATA)) | {"command": gate()}))
    user.await_count("running", 1)
    held = cached(user)
    os.kill(user.launcher_pid(), 9)
    until(lambda: user.json("status")["launcher"]["state"] == "dead")
    other = user.background("run", user.payloads(summing(web.put("b", DATA)), name="b.jsonl"), "--slots", 1)
    until(lambda: "the cache is full of inputs that are in use" in user("why").stdout)
    assert cached(user) == held
    user.write("go", "")
    assert other.wait() == 0


@pytest.mark.parametrize("where", [["--slots", 1], []], ids=["lent pilot", "launcher"])
def test_slow_and_failing_inputs_hold_up_no_other_payload(user, web, where):
    staging(user, transfers=4)

    def busy(handler):
        if handler.server.go.is_set():
            return handler.serve()
        handler.server.script["GET", handler.name].append(busy)
        return handler.reply(503)

    with Storage() as slow:
        payloads = [summing(slow.put("stalled", DATA, stall(9)))] * 4
        payloads += [summing(slow.put(f"busy{n}", DATA, busy)) for n in range(8)]
        run = user.background("run", user.payloads(*payloads, summing(web.put("quick", DATA))), *where)
        user.await_count("finished", 1)
        assert user.json("show", 13)["state"] == "finished"
        until(lambda: "Will try again to fetch" in user("why").stdout)
        slow.go.set()
        assert run.wait() == 0, run.output()
        assert len(slow.seen("GET", "stalled")) == 1
    assert sums(user) == [MD5] * 13


def test_inputs_are_fetched_ahead_of_the_pilots(user, web):
    payloads = [{"command": gate(), "inputs": [web.put(f"f{n}", b"x")]} for n in range(10)]
    run = user.background("run", user.payloads(*payloads), "--slots", 1)
    until(lambda: len(cached(user)) == 10)
    assert user.counts()["ready"] == 8
    user.write("go", "")
    assert run.wait() == 0
    assert len(web.seen("GET")) == 10


def test_killing_a_payload_ends_its_download(user, web):
    run = user.background("run", user.payloads(summing(web.put("a", DATA, stall(9)))))
    until(lambda: cached(user))
    user("kill", 1)
    assert run.wait() == 1
    assert user.counts() == {"cancelled": 1}


def test_outputs_leave_while_the_pilot_runs_and_a_failed_upload_is_repeated_alone(user, web):
    web.script["PUT", "out/passing"] += [status(503)]
    web.script["PUT", "out/lasting"] += [status(400)]
    payloads = [
        {"command": f"echo $RANDOM >{name}", "outputs": [{"name": name, "url": f"{web.url}/out/"}]}
        for name in ("passing", "lasting")
    ]
    run = user.background("run", path := user.payloads(*payloads, {"command": gate()}), "--slots", 3)
    until(lambda: user.counts() == {"finished": 1, "failed": 1, "running": 1})
    user.write("go", "")
    assert run.wait() == 1
    assert f"to {web.url}/out/lasting: the server answered 400" in user.json("show", 2)["error"]
    user("run", path)
    for row, name in zip(user.json("list"), ("passing", "lasting"), strict=False):
        assert row["attempts"] == 1
        assert web.files[f"out/{name}"] == Path(row["sandbox"], name).read_bytes()


def test_two_spellings_of_one_url_are_refused(user):
    urls = "https://Store.invalid:443/a//x%20y", "davs://store.invalid/a/"
    path = user.payloads(*({"command": "true", "outputs": [{"name": "x y", "url": url}]} for url in urls))
    assert "work.jsonl:2: the payload at line 1 also writes" in user("submit", path, code=2).stderr


@pytest.mark.parametrize(
    ("url", "cure"),
    [
        ("http://store.invalid/run#1", "%23"),
        ("file://out/r", "file:///PATH"),
        ("http://me:hush@a.invalid/r", "[credentials]"),
    ],
)
def test_an_address_that_would_be_misread_is_refused(user, url, cure):
    refusal = user("submit", user.payloads({"command": "true", "outputs": [{"name": "r", "url": url}]}), code=2).stderr
    assert cure in refusal
    assert "hush" not in refusal


def test_an_address_that_another_campaign_has_yet_to_write_is_refused(user):
    path = user.payloads({"command": "true", "outputs": [{"name": "r", "url": "out/"}]})
    user("submit", path, "--name", "first")
    user("submit", path, "--name", "first")
    refusal = user("submit", path, "--name", "second", code=2).stderr
    assert f"payload 1 of the campaign first has yet to write {user.folder}/out/r" in refusal
    assert user.counts() == {"ready": 1}
    user("kill", 1)
    user("submit", path, "--name", "second")


def test_globs_that_turn_out_to_meet_replace_nothing(user):
    payloads = [{"command": f"echo {n} >r.dat", "outputs": [{"name": "*.dat", "url": "out/"}]} for n in (1, 2)]
    payloads += [
        {"command": "mkdir a b; touch {a,b}/x", "outputs": [{"name": f"{it}/*", "url": "out/"} for it in "ab"]}
    ]
    user("run", user.payloads(*payloads), code=1)
    *pair, alone = user.json("list")
    failed, finished = sorted(pair, key=lambda row: row["state"])
    assert f"payload {finished['id']} also writes {user.folder}/out/r.dat" in failed["error"]
    assert "would both be written to" in alone["error"]
    assert {it.name: it.read_text() for it in user.folder.glob("out/*")} == {"r.dat": f"{finished['id']}\n"}


@pytest.mark.parametrize("how", ["kill", "kill -9", "another url"])
def test_a_delivery_that_waits_can_be_ended(user, web, how):
    def payloads(name):
        return user.payloads(
            {"name": "a", "command": "echo 1 >r", "outputs": [{"name": "r", "url": f"{web.url}/{name}"}]}
        )

    web.script["PUT", "full"] += [status(507)] * 99
    run = user.background("run", path := payloads("full"))
    until(lambda: web.seen("PUT"))
    if how == "another url":
        user("run", payloads("roomy"))
    elif how == "kill":
        user("kill", "a")
    else:
        run.kill()
    run.wait()
    web.script.clear()
    user("run", path)
    assert web.files == {"roomy" if how == "another url" else "full": b"1\n"}
    assert user.json("list")[0]["attempts"] == 1 + (how == "another url")


def test_no_link_leads_an_output_out_of_its_sandbox(user):
    user.write("private/key", "secret")
    commands = {
        "r": "ln -s $HOME/private/key r",
        "d": "mkdir d; touch d/a; ln -s $HOME/private d/b",
        "via/key": "ln -s $HOME/private via",
        "p": "mkfifo p",
        "loop": "mkdir loop; ln -s . loop/again",
        "inside": "echo fine >real; ln -s real inside",
    }
    payloads = ({"command": it, "outputs": [{"name": name, "url": "out/"}]} for name, it in commands.items())
    user("run", user.payloads(*payloads), code=1)
    errors = [row["error"] or "" for row in user.json("list")]
    assert ["leads out of its sandbox" in it for it in errors] == [True] * 3 + [False] * 3
    assert os.listdir(user.folder / "out") == ["inside"]
    assert user.lines("out/inside") == ["fine"]
