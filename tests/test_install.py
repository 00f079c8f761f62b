"""gapfit as a newcomer gets it: installed outside the checkout."""

import subprocess

import pytest
from conftest import install
from helpers import User

pytestmark = pytest.mark.xdist_group("installed")


@pytest.fixture
def git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message=test"]):
        subprocess.run([*git, *arguments], check=True)
    return f"git+file://{source}"


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_an_installed_copy_runs_without_its_venv_on_the_path(request, tmp_path, origin):
    gapfit = install(tmp_path / "venv", request.getfixturevalue(origin)) / "gapfit"
    user = User(tmp_path, programs="/nowhere")
    user.write("random.py", "raise SystemExit('a file of the user's was imported')")
    user.commands(f"echo {n} >> ran" for n in range(200))
    user.shell(gapfit, "run", "work.txt")
    user.shell(gapfit, "run", "work.txt", "--workers", "3", "--name", "again")
    assert sorted(map(int, user.lines("ran"))) == sorted([*range(200)] * 2)
