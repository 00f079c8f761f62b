import pytest

from gapfit.payload.errors import InputError
from gapfit.payload.files import Input, Output
from gapfit.payload.model import Payload
from gapfit.payload.reader import read_payloads


@pytest.fixture
def read(user, monkeypatch):
    monkeypatch.chdir(user.folder)
    return lambda name, content, **flags: list(read_payloads(user.write(name, content), flags))


def test_a_list_skips_blank_lines_and_comments(read):
    assert read("a.sh", "#!/bin/sh\n\n  # note\necho 1 # one\n  echo 2  ") == [
        Payload("echo 1 # one"),
        Payload("echo 2"),
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "echo é\necho 2\n"),
        ("a.JSONL", '{"command": "echo é"}\n\n{"command": "echo 2"}\n'),
        ("a.toml", '[[payload]]\ncommand = """echo é"""\n[[payload]]\ncommand = "echo 2"\n'),
    ],
)
def test_a_file_from_windows_reads_as_a_clean_one(read, name, text):
    assert read(name, "\ufeff" + text.replace("\n", "\r\n")) == [Payload("echo é"), Payload("echo 2")]


def test_a_payload_wins_over_flags_and_flags_over_defaults(read):
    text = """
        [defaults]
        cores = 2
        time = "1h"
        retries = 1
        env = { A = "default", B = 1.10 }
        [[payload]]
        command = ["sleep", 1]
        time = "5m"
        env = { A = true }
    """
    [payload] = read("a.toml", text, cores=3, time="1s")
    assert payload == Payload(["sleep", "1"], env={"A": "true", "B": "1.10"}, cores=3, time=300, retries=1)


def test_paths_start_from_the_payload_file(read, user):
    text = """{"command": "x", "cwd": "run", "inputs": ["data/", {"url": "/b", "name": "in/c"}], "outputs": ["o", {"name": "*.h5", "url": "../out/"}]}"""  # noqa: E501
    [payload] = read("sub/a.jsonl", text)
    assert payload.cwd == f"{user.folder}/sub/run"
    assert payload.inputs == [Input(f"{user.folder}/sub/data", "data"), Input("/b", "in/c")]
    assert payload.outputs == [Output("o"), Output("*.h5", f"{user.folder}/out/")]


GOOD = '{"command": "true"}\n'


@pytest.mark.parametrize(
    ("name", "content", "line", "cure"),
    [
        ("a.jsonl", GOOD + '{"comand": "x"}', 2, "did you mean `command`"),
        ("a.jsonl", GOOD + '{"command": "x",}', 2, "one object a line"),
        ("a.jsonl", '[{"command": "x"}]', 1, "one object a line"),
        ("a.jsonl", '{"name": "x"}', 1, "has no `command`"),
        ("a.jsonl", '{"command": []}', 1, "is empty"),
        ("a.jsonl", '{"command": "a\\u0000"}', 1, "NUL"),
        ("a.jsonl", '{"command": "x", "time": 90}', 1, "with a unit"),
        ("a.jsonl", '{"command": "x", "cores": 0}', 1, "whole number from 1"),
        ("a.jsonl", '{"command": "x", "cores": 1.5}', 1, "whole number"),
        ("a.jsonl", '{"command": "x", "wrapper": "env A=1"}', 1, "list of words"),
        ("a.jsonl", '{"command": "x", "wrapper": [""]}', 1, "must name a program"),
        ("a.jsonl", '{"command": "x", "env": {"A=B": "c"}}', 1, "name of a variable"),
        ("a.jsonl", '{"command": "x", "name": "n"}\n' * 2, 2, "already used at line 1"),
        ("a.jsonl", '{"command": "x", "inputs": ["a/f", "b/f"]}', 1, "another `name`"),
        ("a.jsonl", '{"command": "x", "inputs": ["stdout"]}', 1, "another `name`"),
        ("a.jsonl", '{"command": "x", "inputs": [{"url": "a", "name": "stderr/a"}]}', 1, "another `name`"),
        ("a.jsonl", '{"command": "x", "inputs": [{"url": "a", "name": "../b"}]}', 1, "not inside the sandbox"),
        ("a.jsonl", '{"command": "x", "inputs": ["htps://example.org/a"]}', 1, "did you mean `https`"),
        ("a.jsonl", '{"command": "x", "outputs": ["/etc/passwd"]}', 1, "not inside the sandbox"),
        ("a.jsonl", '{"command": "x", "outputs": [{"name": "*", "url": "f"}]}', 1, "end it with /"),
        ("a.jsonl", '{"command": "x", "outputs": [{"name": "f", "url": "d/"}]}\n' * 2, 2, "line 1 also writes"),
        ("a.toml", '[[payload]]\ncommand = "x"\n\n[[payload]]\ncommand = "y"\ntimout = "1m"', 6, "mean `timeout`"),
        ("a.toml", '[defaults]\n\ntime = "1:30"\n[[payload]]\ncommand = "x"', 3, "with a unit"),
        ("a.toml", '[[payload]]\ncommand = "x"\nname = unquoted', 3, "needs quotes"),
        ("a.toml", "[[payload]]\ncommand = \u201cx\u201d\n", 2, "curly quotes"),
        ("a.toml", '\n[payload]\ncommand = "x"', 2, "double brackets"),
        ("a.toml", '\n[[payloads]]\ncommand = "x"', 2, "did you mean `payload`"),
        ("a.toml", '[[payload]]\ncommand = "x"\neach = { n = [] }', 3, "combinations"),
        ("a.txt", "true\necho a \\\n b", 2, "join them"),
        ("a.txt", "true\necho é".encode("latin-1"), 2, "save the file as UTF-8"),
        ("a.txt", "true".encode("utf-16"), 1, "save the file as UTF-8"),
        ("a.txt", "# nothing\n", 1, "no payloads"),
    ],
)
def test_bad_input_names_its_line_and_cure(read, name, content, line, cure):
    with pytest.raises(InputError, match=f"^{name}:{line}: ") as caught:
        read(name, content)
    assert cure in str(caught.value)


def test_bad_input_exits_2_and_queues_nothing(user):
    user("submit", user.commands(["true"]))
    done = user("submit", user.payloads({"command": "true"}, {"command": "true", "core": 2}), code=2)
    assert done.stderr == "gapfit: work.jsonl:2: unknown field `core`: did you mean `cores`?\n"
    assert user.counts() == {"ready": 1}


def test_bad_input_makes_no_workspace(user):
    assert "missing.txt: No such file" in user("run", "missing.txt", code=2).stderr
    assert "with a unit" in user("run", user.commands(["true"]), "--time", "5", code=2).stderr
    assert user.json("list") == []
    assert not (user.folder / ".gapfit").exists()
