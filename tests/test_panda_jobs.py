"""Recorded jobs and replies, and the settings, without a launcher."""

import json
from collections import Counter

import pytest
from panda import STORAGE, Front, StandIn, recorded, recorded_jobs

from gapfit.launcher.session import Session
from gapfit.launcher.sources.appetite import Experience, Opening, Prospect, want
from gapfit.launcher.sources.base import Answer, Update, Want, open_source
from gapfit.launcher.sources.holdings import Holdings
from gapfit.launcher.sources.settings import SourceSettings
from gapfit.payload.files import Input
from gapfit.payload.states import State
from gapfit.stagers import CredentialError, PassingError, StagingError
from gapfit.stagers.credentials import Credentials, CredentialSettings
from gapfit.workspace.lease import Role
from gapfit.workspace.needs import Size

BASE = "root://se.example.org//data"


def source(**values):
    settings = SourceSettings("panda", queue="TEST_HPC", storage={STORAGE: BASE, "OTHER": "/other"}, **values)
    return open_source(settings, Credentials(CredentialSettings()))


def offers(*jobs):
    return source().unpack(json.dumps({"success": True, "data": {"jobs": jobs}}).encode())


@pytest.fixture
def answering(tmp_path):
    """A source whose server gives this reply."""
    (tmp_path / "token").write_text("token")
    with Front(StandIn()) as front:

        def answer(reply):
            front.before = lambda *_: reply
            return source(url=front.url, token_file=str(tmp_path / "token"), origin="wlcg.production")

        yield answer


def test_the_recorded_jobs():
    full, plain, bare = (offer.payload for offer in offers(*recorded_jobs()))
    assert (full.name, full.command, full.cores, full.memory) == ("panda-1", "/bin/echo hello", 8, 16000 * 2**20)
    assert (full.time, full.timeout, plain.time, plain.timeout, plain.memory) == (3600, 3600, None, None, 0)
    assert [it.checksum for it in full.inputs] == ["adler32:062c0215", "md5:5d41402abc4b2a76b9719d911017c592"]
    assert [it.name for it in full.outputs] == ["job.c60a8276.a.root", "job.c60a8276.b.root"]
    assert (bare.inputs, bare.outputs) == ([], [])


def test_scopes_line_up_wherever_the_log_stands():
    files = {"outFiles": "a,log,file.root", "logFile": "log", "scopeOut": "mc.16,user.ann", "allowNoOutput": "a"}
    [offer] = offers(recorded_jobs()[2] | files | {"ddmEndPointOut": f"OTHER,OTHER,{STORAGE}"})
    first, second = offer.payload.outputs
    assert (first.url.split("/")[:3], first.optional, second.optional) == (["", "other", "mc.16"], True, False)
    assert second.url == f"{BASE}/user/ann/32/93/file.root"


def test_a_script_is_fetched_and_lists_are_written():
    job = {"transformation": "https://example.org/trf/run Gen", "writeToFile": "one:a,b^two:c"}
    [offer] = offers(recorded_jobs()[2] | job)
    assert offer.payload.inputs == [Input("https://example.org/trf/run Gen", "run Gen")]
    assert offer.payload.command == "chmod +x './run Gen' && './run Gen' hello"
    assert offer.files == {"one": b"a\nb\n", "two": b"c\n"}


@pytest.mark.parametrize(("limit", "asked"), [(3000, 300), ("NULL", None)])
def test_long_jobs_that_wait_keep_no_short_gap_empty_unless_it_would_bring_more(tmp_path, limit, asked):
    short, long = Opening(303, Size(4), 2), Opening(7200, Size(4), 1)
    job = recorded_jobs()[2] | {"coreCount": 4, "maxWalltime": limit, "maxCpuCount": 3000}
    with Session(tmp_path / "workspace") as session:
        session.create()
        session.keep(Role.COMMAND)
        store = session.owner.store
        rows = Holdings(store).admit(offers(*(job | {"PandaID": number} for number in range(3))))
        # The server sifts by the limit alone, so a job without one comes for any gap.
        (experience := Experience(store)).note(7200 if asked else 300, Counter(row.shape for row in rows))
        assert want(store, Prospect(0, 0, [long, short]), experience) == (asked and Want(2, Size(4), asked))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"eventService": "True"}, "eventService"),
        ({"outFiles": "regex|.*"}, "pattern"),
        ({"inFiles": "../../x"}, "leads out"),
        ({"inFiles": "stdout"}, "taken"),
        ({"scopeIn": "../.."}, "not inside"),
        ({"writeToFile": "/etc/x:a"}, "not inside"),
        ({"checksum": "ad:zz"}, "checksum"),
        ({"coreCount": "many"}, "coreCount"),
        ({"jobPars": "a\0b"}, "NUL"),
        ({"transformation": "NULL"}, "no transformation"),
        ({"container_name": "image.sif"}, "[software]"),
        ({"ddmEndPointIn": "ELSEWHERE"}, "'ELSEWHERE' is not under [storage]"),
    ],
)
def test_a_bad_job_is_refused_alone(change, cause, monkeypatch):
    monkeypatch.setenv("RUCIO_CONFIG", "/nonexistent")
    bad, good = offers(recorded_jobs()[1] | change, recorded_jobs()[0])
    assert cause in bad.refusal
    assert good.refusal is None


@pytest.mark.parametrize(
    ("scene", "step", "kind", "cause"),
    [
        (5, 0, StagingError, "Type error"),
        (5, 7, PassingError, "500"),
        (5, 8, PassingError, "as a PanDA server does"),
        (6, 0, StagingError, "SSL secure connection"),
        (6, 1, CredentialError, "Signature has expired"),
        (6, 4, StagingError, "role"),
    ],
)
def test_a_refusal_is_no_empty_queue(answering, scene, step, kind, cause):
    want = Want(1, Size(4), 60)
    assert answering(recorded(1, 0)).acquire(want) is None
    with pytest.raises(kind, match=cause):
        answering(recorded(scene, step)).acquire(want)


def test_each_item_of_a_reply_is_checked(answering):
    def answers(reply):
        ticket = offers(recorded_jobs()[0])[0].ticket
        found = answering(reply).report([Update(ticket, State.RUNNING, None, None)] * 3)
        return [answer if isinstance(answer, Answer) else None for answer in found]

    assert answers(recorded(3, 0)) == answers(recorded(3, 1)) == [Answer.TAKEN, None, Answer.TAKEN]
    assert answers(recorded(3, 2)) == [Answer.TAKEN, Answer.UNWANTED, Answer.TAKEN]
    assert answers(recorded(3, 3)) == [None] * 3
    items = [recorded(*where)[1] for where in ((4, 6), (4, 8), (9, 1))]
    assert answers((200, {"success": True, "data": items})) == [Answer.TAKEN, Answer.UNWANTED, None]
    already = recorded(8, 2)[1]
    assert answers((200, {"success": True, "data": [already] * 3})) == [Answer.UNWANTED] * 3


@pytest.mark.parametrize(
    ("lines", "line", "cause"),
    [
        ('kind = "panda"\nqueue = "Q"', 4, "needs `url`"),
        ('url = "https://example.org"', 3, "no `kind`"),
        ('kind = "panda"\nurl = "http://example.org"', 5, "use https://"),
        ('kind = "panda"\nurl = "https://example.org"\nqueue = "Q"\ntoken_file = "t"', 7, "needs `origin`"),
        ('[storage]\nA = "rot://x/y"', 5, "did you mean `root`"),
        ('[software]\nAtlas-21.0 = { setup = "x" }', 5, "needs quotes"),
    ],
)
def test_bad_settings_name_their_line(user, lines, line, cause):
    user.write("gapfit.toml", f'[batch]\nsystem = "local"\n[source]\n{lines}\n')
    said = user("launcher", "start", code=2).stderr
    assert cause in said
    assert f"gapfit.toml:{line}" in said or f"line {line}" in said
