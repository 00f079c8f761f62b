"""Inputs and outputs, as local paths."""

import os
import tempfile
from pathlib import Path

import pytest


def test_each_attempt_gets_its_own_copy_of_each_input(user):
    user.write("data/shared file", "clean\n")
    user.write("data/tree/deep/leaf", "leaf\n")
    inputs = [{"url": "data/shared file", "name": "in/a"}, "data/tree"]
    command = "cat in/a tree/deep/leaf; echo spoilt | tee in/a >tree/deep/leaf; [ $GAPFIT_ATTEMPT = 2 ]"
    user("run", user.payloads(*[{"command": command, "inputs": inputs, "retries": 1}] * 5), "--slots", 2)
    assert {user.stdout(row) for row in user.json("list")} == {"clean\nleaf\n"}
    assert user.lines("data/shared file") == ["clean"]


def test_an_input_on_another_file_system_is_cached_once_and_again_when_it_changes(user):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as far:
        for word in ("one", "two"):
            user.write(tool := f"{far}/kit/bin/tool", f"#!/bin/sh\necho {word}\n")
            Path(tool).chmod(0o755)
            path = user.commands(["kit/bin/tool", "./tool"])
            user("run", path, "--name", word, "--input", tool, "--input", f"{far}/kit")
            assert len(list(user.folder.glob(".gapfit/cache/*"))) == 2
    assert [user.stdout(row) for row in user.json("list")] == ["one\n", "one\n", "two\n", "two\n"]


def test_a_missing_input_fails_only_its_payload(user):
    user("run", user.payloads({"command": "true", "inputs": ["absent"]}, {"command": "true"}), code=1)
    bad, good = user.json("list")
    assert (bad["error"], bad["attempts"]) == (
        f"cannot read its input {user.folder}/absent: No such file or directory",
        0,
    )
    assert good["state"] == "finished"


def test_files_folders_and_globs_are_delivered(user):
    user.write("out/plots/older", "kept")
    outputs = [
        {"name": "a", "url": "out/new/renamed"},
        {"name": "plots", "url": "out/"},
        {"name": "runs/*/x.dat", "url": "out/all/"},
        {"name": "runs/**/y", "url": (user.folder / "out/any depth").as_uri() + "/"},
        {"name": "r[1]", "url": "out/"},
        "stays",
    ]
    command = "mkdir -p plots runs/{1,2/3}; echo 1 | tee a plots/p runs/{1,2}/x.dat runs/{.,1,2/3}/y 'r[1]' stays"
    user("run", user.payloads({"command": command, "outputs": outputs}))
    delivered = {str(path.relative_to(user.folder / "out")) for path in user.folder.glob("out/**/*") if path.is_file()}
    deep = {f"any depth/{name}" for name in ("y", "1/y", "2/3/y")}
    assert delivered == deep | {"r[1]", "new/renamed", "plots/older", "plots/p", "all/1/x.dat", "all/2/x.dat"}
    assert user.lines("out/new/renamed") == ["1"]
    assert Path(user.json("show", 1)["sandbox"], "stays").exists()


def test_a_missing_output_fails_the_payload_and_a_failure_delivers_nothing(user):
    payloads = (
        {"command": "true", "outputs": ["result"]},
        {"command": "touch result; false", "outputs": [{"name": "result", "url": "out/"}]},
    )
    user("run", user.payloads(*payloads), code=1)
    assert "did not make its output 'result'" in user.json("show", 1)["error"]
    assert not (user.folder / "out").exists()


def test_a_failed_delivery_is_repeated_without_running_the_payload_again(user):
    user.write("out", "a file where a folder should be")
    path = user.payloads({"command": "echo $RANDOM > r", "outputs": [{"name": "r", "url": "out/"}]})
    assert "cannot deliver its output 'r'" in user("run", path, code=1).stderr
    (user.folder / "out").unlink()
    user("run", path)
    [row] = user.json("list")
    assert row["attempts"] == 1
    assert (user.folder / "out/r").read_text() == Path(row["sandbox"], "r").read_text()


def test_an_output_replaces_no_pipe_or_device(user):
    os.mkfifo(pipe := user.folder / "pipe")
    path = user.payloads({"command": "touch r", "outputs": [{"name": "r", "url": "pipe"}]})
    assert "neither a file nor a folder" in user("run", path, code=1).stderr
    assert pipe.is_fifo()


def test_an_output_that_cannot_be_read_is_made_again(user):
    command = "if [ $GAPFIT_ATTEMPT = 1 ]; then ln -s r r; else touch r; fi"
    path = user.payloads({"command": command, "outputs": [{"name": "r", "url": "out/"}]})
    user("run", path, code=1)
    user("run", path)
    assert (user.folder / "out/r").exists()


@pytest.mark.parametrize("size", [10, 1_000_000])
def test_only_copies_that_are_unchanged_and_no_output_are_removed(user, size):
    names = ["same", "written", "moved", "output", "linked", "orphan"]
    for name in names:
        user.write(name, "x" * size)
    outputs = ["output", {"name": "link", "url": "out/"}]
    command = f"printf y 1<>written; mv moved away; ln -s linked link; rm {user.folder}/orphan; cmp same output"
    user("run", user.payloads({"command": command, "inputs": names, "outputs": outputs}))
    left = set(os.listdir(user.json("show", 1)["sandbox"]))
    assert left == {"stdout", "stderr", "written", "away", "output", "linked", "link", "orphan"}
    assert (user.folder / "out/link").read_text() == (user.folder / "same").read_text() == "x" * size


def test_a_folder_of_inputs_keeps_what_is_new_and_a_failure_keeps_all(user):
    for name in ("gone/a", "deep/a", "deep/b", "c"):
        user.write(f"tree/{name}", "x")
    payloads = (
        {"command": "cp -p tree/c tree/new; mkdir out; ln -s ../tree/deep/b out", "outputs": ["out"]},
        {"command": f"rm -r tree/deep; ln -s {user.folder}/tree/deep tree"},
        {"command": "false"},
        {"command": "true", "checkpoint": {"signal": "USR1"}},
        {"command": "sleep 0.$((GAPFIT_RANK * 3)); cat tree/c", "ranks": 2},
    )
    user("run", user.payloads(*({**it, "inputs": ["tree"]} for it in payloads)), "--slots", 1, "--workers", 2, code=1)
    rows = user.json("list")
    trees = [Path(row["sandbox"], "tree") for row in rows]
    left = [{str(it.relative_to(tree)) for it in tree.rglob("*") if it.is_file()} for tree in trees]
    whole = {"gone/a", "deep/a", "deep/b", "c"}
    assert left == [{"new", "deep/b"}, set(), whole, whole, set()]
    assert [row["state"] for row in rows] == ["finished", "finished", "failed", "finished", "finished"]
    assert user.lines("tree/deep/a") == ["x"]


def test_an_input_that_cannot_be_copied_is_named(user):
    user.write("tree/a", "x")
    (user.folder / "tree/link").symlink_to("nowhere")
    user.write("ring/a", "x")
    (user.folder / "ring/link").symlink_to(".")
    user("run", user.payloads(*({"command": "true", "inputs": [name]} for name in ("tree", "ring"))), code=1)
    rows = user.json("list")
    assert [row["error"] for row in rows] == [
        "cannot copy its input 'tree': No such file or directory",
        "cannot copy its input 'ring': it holds a link that leads in a circle",
    ]
    assert not [path for row in rows for path in Path(row["sandbox"]).rglob("a")]
