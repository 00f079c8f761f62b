"""Which host gets which credential, and what users are told of bad ones."""

import base64
import json

import pytest
from helpers import ROOT

from gapfit.payload.files import below, parent_and_name
from gapfit.stagers import CredentialError
from gapfit.stagers.credentials import Credentials, read_settings
from gapfit.stagers.secrets import read_keys


def jwt(**claims):
    return f"eyJhbGciOiJub25lIn0.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.c2ln"


@pytest.fixture
def credentials(tmp_path):
    (tmp_path / "token").write_text("first-secret\n")
    hosts = ["SE.example.org", "*.grid.example", "door.example:1094", "http://plain.example"]
    return Credentials(read_settings({"token": {"file": "token", "hosts": hosts}}, str(tmp_path)))


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        ("https://se.example.org/a", True),
        ("davs://Se.Example.org:2880?x", True),
        ("gfal+https://a.b.grid.example/a", True),
        ("root://me@door.example//a", True),
        ("http://plain.example/a", True),
        ("http://se.example.org/a", False),
        ("https://door.example/a", False),
        ("https://grid.example/a", False),
        ("https://offgrid.example/a", False),
        ("https://se.example.org.other.example/a", False),
        ("https://se.example.org@other.example/a", False),
        ("https://other.example\\@se.example.org/a", False),
        ("https://other.example/https://se.example.org/", False),
        ("root://other.example,a.grid.example//a", False),
    ],
)
def test_a_token_goes_only_to_its_hosts(credentials, url, sent):
    assert credentials.for_url(url).token == ("first-secret" if sent else None)


def test_a_token_is_read_again_when_it_changes(credentials, tmp_path):
    url = "https://se.example.org/a"
    assert credentials.for_url(url).token == "first-secret"
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfother-secret\r\n")
    assert (credentials.for_url(url).token, credentials.tend()) == ("other-secret", None)


@pytest.mark.parametrize(
    ("content", "cause"), [("", "one token"), ("one-secret\ntwo-secret", "one token"), (jwt(exp=1), "expired")]
)
def test_a_bad_token_is_named_and_not_shown(credentials, tmp_path, content, cause):
    (tmp_path / "token").write_text(content)
    assert cause in (problem := credentials.tend().replace(str(tmp_path), ""))
    assert not any(part in problem for part in content.split())
    with pytest.raises(CredentialError, match=cause):
        credentials.for_url("https://se.example.org/a")


@pytest.mark.parametrize("content", ["aws_secret_access_key = hush", "[default]\nhush", "[other]\na = hush"])
def test_a_bad_key_file_is_not_quoted(tmp_path, content):
    (tmp_path / "keys").write_text(content)
    with pytest.raises(CredentialError, match="needs the lines") as caught:
        read_keys(str(tmp_path / "keys"), "default")
    assert "hush" not in str(caught.value)


TOKEN = '[[credentials.token]]\nfile = "a"\nhosts = ["a.example"]\n'
PROXY = '[credentials.proxy]\nfile = "a"\nhosts = ["a.example"]\n'


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (TOKEN + TOKEN.replace("a.example", "*"), 6, "each must be one host"),
        (TOKEN + PROXY + "lifetime = 3\n", 7, "not a duration"),
        (TOKEN + '[credentials.proxy]\nfile = "a"\n', 4, "has no `hosts`"),
        (PROXY + 'myproxy = "m.example"\n', 4, "needs `myproxy_user`"),
        (PROXY + 'comand = "x"\n', 4, "did you mean `command`"),
        ('[credentials]\ntoken = "hush"\n', 2, "holds no secret"),
        ('[[credentials.s3]]\nendpoint = "https://me:hush@s3.example"\n', 2, "no keys in it"),
    ],
)
def test_bad_settings_name_their_line(user, text, line, cause):
    user.write("gapfit.toml", text)
    said = user("run", user.commands(["true"]), "--slots", "1", code=2).stderr
    assert f"gapfit.toml:{line}:" in said
    assert cause in said
    assert "hush" not in said


def test_a_missing_extra_gives_the_command_that_installs_it(user):
    user.write("gapfit.toml", '[batch]\nsystem = "local"\n' + PROXY)
    user.write("hidden/cryptography.py", "raise ModuleNotFoundError(name='cryptography')")
    user.env["PYTHONPATH"] = str(user.folder / "hidden")
    assert user.json("doctor", code=1)[-1]["detail"].endswith(f"-m pip install -e '{ROOT}[x509]'")


@pytest.mark.parametrize(
    ("origin", "wanted"),
    [
        ({"url": "file:///my%20code/gapfit", "dir_info": {}}, "'/my code/gapfit[s3]'"),
        (
            {"url": "https://git.example/gapfit", "vcs_info": {"vcs": "git", "commit_id": "1f"}},
            "'gapfit[s3] @ git+https://git.example/gapfit@1f'",
        ),
    ],
)
def test_that_command_names_where_gapfit_came_from(user, origin, wanted):
    user.write("hidden/gapfit-1.dist-info/direct_url.json", json.dumps(origin))
    user.write("hidden/botocore.py", "raise ModuleNotFoundError(name='botocore')")
    user.env["PYTHONPATH"] = str(user.folder / "hidden")
    user("run", user.payloads({"command": "true", "inputs": ["s3://a/b"]}), "--slots", "1", code=1)
    assert user.json("list")[0]["error"].endswith(f"-m pip install {wanted}")


def test_an_srm_path_stays_behind_its_question_mark():
    folder = "srm://se.example:8443/srm/managerv2?SFN=/data/"
    assert parent_and_name(below(folder, "a")) == (folder, "a")
    assert below(folder, "a").endswith("SFN=/data/a")
