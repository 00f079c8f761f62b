"""GPUs and memory, from a payload file to its processes.

The GPUs are only names in the environment. The cgroup is a folder, mounted in a private namespace where the kernel's
would be, and a payload plays the kernel's part in a shortage.
"""

import pytest
from helpers import gate, until

CROWD = 'echo "oom_kill $GAPFIT_ATTEMPT" > cgroup/memory.events; kill -KILL $$'


def take(mebibytes, seconds):
    return ["python", "-c", f"import time; held = b'x' * ({mebibytes} << 20); time.sleep({seconds})"]


@pytest.fixture
def confined(user):
    """In an allocation of 1GiB."""
    user.write("cgroup/memory.max", f"{2**30}\n")
    user.write("cgroup/memory.events", "oom_kill 0\n")
    mount = 'mount --bind cgroup /sys/fs/cgroup && exec "$@"'
    user.prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    return user


def most_at_once(user, numbers):
    attempts = [user.json("show", number)["history"][-1] for number in numbers]
    spans = [(it["started"], it["started"] + it["wall_seconds"] - 0.05) for it in attempts]
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


def test_ranks_get_disjoint_gpus_and_the_next_payload_waits_for_one(user):
    user.env["CUDA_VISIBLE_DEVICES"] = "2,3,5,7"
    command = f'echo "$CUDA_VISIBLE_DEVICES" >> seen; {gate()}'
    needs = {"gpus": 1, "ranks": 2}, {"gpus": 2}, {}, {"gpus": 1, "priority": -1}, {"gpus": 5}
    run = user.background("run", user.payloads(*({"command": command} | need for need in needs)), "--slots", 8)
    until(lambda: len(user.lines("seen")) >= 4)
    user.await_count("running", 3)
    seen = sorted((line.split(",") if line else [] for line in user.lines("seen")), key=len)
    assert [len(devices) for devices in seen] == [0, 1, 1, 2]
    assert sorted(device for devices in seen for device in devices) == ["2", "3", "5", "7"]
    user.write("go", "")
    assert run.wait() == 1
    assert "needs 5 GPUs, but a worker has at most 4" in run.output()
    assert user.counts() == {"finished": 4, "ready": 1}


@pytest.mark.xdist_group("installed")
@pytest.mark.parametrize("cluster", ["GresTypes=gpu"], indirect=True)
def test_on_slurm_ranks_get_the_gpus_and_the_memory_that_their_own_node_granted(cluster):
    user = cluster.user
    cluster.occupy("--exclusive", "-w", "n[3-8]", "-t", "60")
    cluster.occupy("--gres", "gpu:2", "-w", "n1", "-t", "60")
    cluster.configure(cores=2, gpus=2, memory="1G")
    group = {"command": "echo $(hostname) $CUDA_VISIBLE_DEVICES", "ranks": 4, "gpus": 1}
    done = user("run", user.payloads(group, {"command": "true", "memory": "2G"}), code=1)
    assert sorted(user.stdout(user.json("show", 1)).splitlines()) == ["n1 2", "n1 3", "n2 0", "n2 1"]
    assert "needs 2GiB of memory, but a worker has at most 1GiB" in done.stdout + done.stderr


def test_memory_counts_in_packing_up_to_the_cgroups_limit(confined):
    user = confined
    user.payloads(*[{"command": "sleep 1"}] * 4, {"command": "true", "memory": "2G"})
    done = user("run", "work.jsonl", "--memory", "400M", "--slots", 4, code=1)
    assert "needs 2GiB of memory, but a worker has at most 1GiB" in done.stdout + done.stderr
    assert most_at_once(user, range(1, 5)) == 2


def test_a_payload_that_outgrows_its_memory_fails_alone_and_retry_gives_it_more(user):
    user.payloads({"command": take(150, 2), "memory": "100M"}, {"command": "sleep 3"})
    user("run", "work.jsonl", "--slots", 2, code=1)
    greedy, neighbour = user.json("list")
    assert "`memory` is 100" in greedy["error"]
    assert (neighbour["state"], neighbour["attempts"]) == ("finished", 1)
    user("retry", "--memory", "300M")
    user.settings(system="local", cores=1)
    user("launcher", "start", "--foreground", "--until-done")
    assert user.counts() == {"finished": 2}


def test_a_missing_memory_is_learnt_from_siblings(confined):
    user, first = confined, {"command": take(350, 0)}
    user("run", user.payloads(first), "--slots", 4)
    user("run", user.payloads(first, *[{"command": "sleep 1"}] * 4), "--slots", 4)
    assert most_at_once(user, range(2, 6)) == 2


def test_a_payload_that_was_crowded_out_gets_more_room_and_uses_no_retry(confined):
    user = confined
    victim = f"[ $GAPFIT_ATTEMPT = 2 ] && exit; until [ -e here ]; do sleep 0.1; done; {CROWD}"
    user.payloads({"command": victim}, {"command": f"touch here; {gate()}", "memory": "400M"})
    run = user.background("run", "work.jsonl", "--slots", 2)
    until(lambda: user.lines("cgroup/memory.events") == ["oom_kill 1"])
    until(lambda: (row := user.json("show", 1))["attempts"] == 1 and row["state"] == "assigned")
    user.write("go", "")  # until now the neighbour was in its way, though a core was free
    assert run.wait() == 0
    crowded, again = user.json("show", 1)["history"]
    neighbour = user.json("show", 2)["history"][0]
    assert (crowded["outcome"], again["outcome"]) == ("crowded", "succeeded")
    assert again["started"] > neighbour["started"] + neighbour["wall_seconds"] - 0.05


def test_neighbours_of_unknown_size_cannot_make_a_payload_fail(confined):
    user = confined
    victim = f"[ $GAPFIT_ATTEMPT = 3 ] && exit; until [ -e here ]; do sleep 0.1; done; {CROWD}"
    run = user.background("run", user.commands([victim, f"touch here; {gate()}"]), "--slots", 2)
    until(lambda: user.lines("cgroup/memory.events") == ["oom_kill 2"])
    until(lambda: (row := user.json("show", 1))["attempts"] == 2 and row["state"] == "assigned")
    user.write("go", "")
    assert run.wait() == 0
    assert [it["outcome"] for it in user.json("show", 1)["history"]] == ["crowded", "crowded", "succeeded"]


def test_a_payload_that_the_kernel_kills_with_a_node_to_itself_fails(confined):
    confined("run", confined.commands([CROWD]), "--slots", 2, code=1)
    [row] = confined.json("list")
    assert row["attempts"] == 1
    assert "out of memory" in row["error"]


def test_a_payload_whose_child_was_crowded_out_runs_again_but_one_kill_excuses_one_failure(confined):
    user = confined
    victim = "until [ -e here ]; do sleep 0.1; done; echo oom_kill 1 >cgroup/memory.events; exit 3"
    run = user.background("run", user.commands([victim, f"touch here; {gate()}"]), "--slots", 2)
    until(lambda: user.lines("cgroup/memory.events") == ["oom_kill 1"])
    until(lambda: user.json("show", 1)["history"])
    user.write("go", "")
    assert run.wait() == 1
    assert [it["outcome"] for it in user.json("show", 1)["history"]] == ["crowded", "failed"]
