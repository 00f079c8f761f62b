"""The docs' examples are run as they stand, and the reference must name all that exists.

A fenced block with a title is written to that file. An `sh` block is run. Other blocks are sample output.
"""

import re
import shutil

import pytest
import typer
from helpers import ROOT, until

from gapfit.cli.main import app
from gapfit.launcher.settings import Settings
from gapfit.payload.model import Payload

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def follow(page, user):
    """Returns all that the commands printed."""
    printed, text = "", (ROOT / page).read_text()
    for language, title, body in re.findall(r'^```(\w+)(?: title="(.+)")?\n((?s:.*?))^```$', text, re.MULTILINE):
        if title:
            user.shell("tee", title, stdin=body)
        elif language == "sh":
            printed += user.shell("bash", "-e", "-o", "pipefail", "-c", body).stdout
    return printed


@pytest.mark.xdist_group("installed")
def test_the_tutorial(cluster):
    cluster.staircase_scene()
    printed = follow("docs/tutorial.md", cluster.user)
    assert "1 node with no limit" in printed
    assert cluster.user.counts() == {"finished": 103}
    assert cluster.user.lines("results/beta.txt") == ["beta at 310 K"]
    until(lambda: not cluster.pilots())


def test_the_readme(user):
    assert "squared is 49" in follow("README.md", user)


def test_the_payload_reference(user):
    follow("docs/payloads.md", user)
    assert set(user.counts()) == {"finished"}
    assert user.lines("results/0.5-2.txt") == ["grid", "0.5 2"]
    assert "007: it's; $HOME" in map(str.strip, map(user.stdout, user.json("list")))


def test_the_page_on_processes(user):
    printed = set(follow("docs/processes.md", user).splitlines())
    assert printed == {"[0] ocean", "[1] atmosphere at 40 levels", "[2] atmosphere at 40 levels", "100"}


def test_the_demo(user):
    shutil.copytree(ROOT / "examples", user.folder / "examples")
    user("run", "examples/pi/pi.toml")
    printed = user.shell("python", "examples/pi/combine.py", stdin=user("list", "--json").stdout).stdout
    assert printed.startswith("pi is about 3.141")


def test_the_reference_names_every_command_option_field_and_setting():
    def words(command):
        yield from (option for parameter in command.params for option in parameter.opts if option.startswith("--"))
        for name, child in getattr(command, "commands", {}).items():
            yield from [name, *words(child)]

    expected = {
        "commands": set(words(typer.main.get_command(app))),
        "payloads": set(Payload.__struct_fields__),
        "settings": set(Settings.__struct_encode_fields__) - {"path"},
    }
    for page, names in expected.items():
        code = " ".join(re.findall(r"`([^`\n]+)`", (ROOT / f"docs/{page}.md").read_text()))
        assert names - set(re.findall(r"[\w-]+", code)) == set()


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
