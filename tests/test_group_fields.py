"""Groups, GPUs and memory, as users write them."""

import json
import subprocess

import pytest

from gapfit.payload.errors import InputError
from gapfit.payload.model import ALL_RANKS, Part, Payload, Streams
from gapfit.payload.reader import read_payloads


@pytest.fixture
def read(user, monkeypatch):
    monkeypatch.chdir(user.folder)

    def read(content, name="a.jsonl", table=None, **flags):
        text = content if isinstance(content, str) else json.dumps(content)
        return list(read_payloads(user.write(name, text), flags, table and user.write("table.csv", table)))

    return read


def test_parts_are_put_in_rank_order_whichever_way_they_are_written(read, user):
    text = """
        [defaults]
        ranks = 16
        memory = "2G"
        [[payload]]
        command = "rest"
        stdin = "in.txt"
        stdin_rank = "all"
        streams = "labelled"
        coprocesses = [{ command = "watch" }]
        [[payload.parts]]
        range = "1-2"
        hosts = ["n1", "n2"]
        [[payload.parts]]
        ranks = 3
        env = { A = 1.10 }
        [[payload.parts]]
        range = 0
        command = ["first"]
        cwd = "sub"
    """
    parts = [Part(["first"], cwd=f"{user.folder}/sub"), Part(ranks=2, hosts=["n1", "n2"])]
    streams = {"streams": Streams.LABELLED, "stdin": "in.txt", "stdin_rank": ALL_RANKS}
    parts.append(Part(ranks=3, env={"A": "1.10"}))
    assert read(text, "a.toml") == [
        Payload("rest", ranks=6, memory=2**31, parts=parts, coprocesses=[Part("watch")], **streams)
    ]


def test_nodes_alone_give_one_rank_each_and_flags_are_defaults(read):
    assert read({"command": "x", "nodes": 3})[0].ranks == 3
    assert read({"command": "x", "gpus": 0}, ranks=4, gpus=1, memory="1GB") == [Payload("x", ranks=4, memory=10**9)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"parts": [{"range": "0"}, {"range": "3-4"}]}, "no part has ranks 1-2"),
        ({"parts": [{"range": "1-4"}]}, "no part has rank 0: ranks count from 0"),
        ({"parts": [{"range": "0-2"}, {"range": "2-4"}]}, "parts 1 and 2 both have rank 2"),
        ({"parts": [{"range": "3-1"}]}, "in part 1, `range`: expected one rank or a rising range"),
        ({"parts": [{"range": "0-1", "ranks": 3}]}, "leave out its `ranks`"),
        ({"parts": [{}, {"comand": "x"}]}, "in part 2, unknown field `comand`: did you mean `command`?"),
        ({"parts": ["x"]}, "each must be a table"),
        ({"parts": [{"hosts": ["a", "b"]}]}, "more `hosts` than its 1 rank"),
        ({"parts": [{"hosts": "n[1-2]"}]}, "not the name of a host"),
        ({"parts": [{"hosts": "a"}, {"hosts": "b"}], "nodes": 1}, "the parts name 2 hosts"),
        ({"parts": [{"ranks": 2}], "ranks": 3}, "`ranks` is 3, but the parts have 2"),
        ({"parts": [{"command": "x"}, {}], "command": None}, "a part has no `command`"),
        ({"ranks": 2, "nodes": 3}, "2 ranks cannot be spread over 3 nodes"),
        ({"ranks": 0}, "from 1 to"),
        ({"memory": 4096}, "write it with a unit"),
        ({"memory": "0G"}, "at least 1MB"),
        ({"stdin": "x", "ranks": 2, "stdin_rank": 2}, "there is no rank 2"),
        ({"stdin_rank": "all"}, "name a file in `stdin`"),
        ({"streams": "labeled"}, "did you mean `labelled`?"),
        ({"coprocesses": [{"env": {}}]}, "each needs a `command`"),
    ],
)
def test_an_impossible_group_is_refused(read, fields, message):
    with pytest.raises(InputError, match=r"^a\.jsonl:1: ") as error:
        read({"command": "x"} | fields)
    assert message in str(error.value)


def test_cells_stay_text_in_the_command_of_each_part_and_coprocess(read):
    commands = [{"command": "echo {note}", "ranks": "{n}"}, {"command": 'echo "{note}"'}]
    note = "it's; $(false) `false`"
    [payload] = read({"parts": commands, "coprocesses": {"command": "echo '{note}'"}}, table=f"n,note\n3,{note}\n")
    assert payload.ranks == 4
    for part in payload.parts + payload.coprocesses:
        assert subprocess.check_output(["bash", "-c", part.command], text=True) == f"{note}\n"
    with pytest.raises(InputError, match="backticks"):
        read({"parts": [{"command": "echo `echo {note}`"}]}, table="note\nx\n")


def test_the_ranks_are_content_and_their_place_is_not(read):
    def content(part=(), **fields):
        return read({"command": "x", "parts": [{"ranks": 2} | dict(part)]} | fields)[0].content()

    assert content() == content({"hosts": "n1"}, nodes=2, gpus=1, memory="1G", cores=2)
    assert content() != content({"ranks": 3})
    assert content() != content({"env": {"A": "1"}})
