"""Stands in for qsub, qstat, qdel and pbsnodes: python torque-stand-in.py FOLDER COMMAND ARGUMENT...

It is not Torque. Its formats and messages follow Torque 6.1's source. It has four nodes of two cores, all this host.
Jobs start in order when nodes are free, and really run. The files `down`, `full` and `filter` in FOLDER change it.
"""

import contextlib
import fcntl
import getopt
import getpass
import html
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

NODES, CORES = ["n1", "n2", "n3", "n4"], 2
SERVER = "Server: head\n    server_state = Active\n    default_queue = batch\n    query_other_jobs = True\n"
QUEUES = """\
Queue: batch
    queue_type = Execution
    max_user_queuable = 50
    resources_max.nodect = 3
    resources_max.walltime = 24:00:00
    started = True

Queue: debug
    queue_type = Execution
    resources_max.walltime = 00:30:00
    resources_min.walltime = 00:10:00
    resources_default.neednodes = fast
    started = True

Queue: route
    queue_type = Route
    route_destinations = debug,
\tbatch
    started = True
"""
folder, command, *arguments = sys.argv[1:]
folder = Path(folder)


def fail(message, status):
    print(message, file=sys.stderr)
    sys.exit(status)


def xml(name, value):
    if not isinstance(value, dict):
        return f"<{name}>{html.escape(str(value), quote=False)}</{name}>"
    return f"<{name}>{''.join(xml(*item) for item in value.items())}</{name}>"


def start(job, hosts):
    stem = folder / job["Job_Id"]
    Path(f"{stem}.nodes").write_text("".join(f"{host}\n" * job["cores"] for host in hosts))
    hours, minutes, seconds = map(int, job["Resource_List"]["walltime"].split(":"))
    env = job["env"] | {"PBS_JOBID": job["Job_Id"], "PBS_NODEFILE": f"{stem}.nodes", "PBS_VERSION": "TORQUE-6.1.3"}
    env["PBS_WALLTIME"] = str(hours * 3600 + minutes * 60 + seconds)
    argv = ["/bin/bash", "-c", 'bash "$0.sh"; echo $? >"$0.part"; mv "$0.part" "$0.status"', stem]
    with open(f"{stem}.out", "w") as out:
        process = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=out, process_group=0)
    job |= {"job_state": "R", "start_time": int(time.time()), "hosts": hosts, "pid": process.pid}


def schedule(jobs):
    for job in jobs:
        if job["job_state"] == "R" and (path := folder / f"{job['Job_Id']}.status").exists():
            job |= {"job_state": "C", "exit_status": int(path.read_text()), "comp_time": int(time.time()), "hosts": []}
    for job in (job for job in jobs if job["job_state"] == "Q"):
        free = [node for node in NODES if all(node not in it["hosts"] for it in jobs)]
        if len(free) < job["nodes"]:
            break
        start(job, free[: job["nodes"]])


def qsub(jobs):
    script = sys.stdin.read()
    if (folder / "filter").exists():  # through a shell and unquoted, as the real one does
        line = " ".join([str(folder / "filter"), *arguments])
        done = subprocess.run(line, shell=True, input=script, stdout=subprocess.PIPE, text=True)
        script = done.stdout
        if done.returncode:
            fail("qsub: submit filter returned an error code, aborting job submission.", 1)
    head = re.match(r"(?:(?:#.*)?\n)*", script)[0]
    words = [word for line in re.findall(r"^#PBS (.*)", head, re.M) for word in shlex.split(line)]
    pairs = getopt.getopt(words + arguments, "A:hj:l:m:N:o:p:q:r:S:u:v:W:")[0]
    options = dict(pairs)
    resources = dict(it.split("=", 1) for name, value in pairs if name == "-l" for it in value.split(","))
    if resources.keys() - {"nodes", "walltime", "feature", "mem", "qos"}:
        fail("qsub: submit error (Unknown resource type )", 1)
    if (folder / "full").exists():
        fail("qsub: submit error (Maximum number of jobs already in queue for user MSG=total number exceeded)", 1)
    nodes, cores = map(int, re.match(r"(\d+):ppn=(\d+)", resources["nodes"]).groups())
    passed = ["HOME", "TEST_FOLDER", *options.get("-v", "PATH").split(",")]
    job = {"Job_Id": f"{len(jobs) + 1}.head", "Job_Name": options.get("-N", "STDIN"), "qtime": int(time.time())}
    job |= {"Job_Owner": f"{options.get('-u', getpass.getuser())}@head", "job_state": "H" if "-h" in options else "Q"}
    job |= {"queue": options.get("-q", "batch"), "Resource_List": resources, "Priority": options.get("-p", 0)}
    job |= {"nodes": nodes, "cores": cores, "hosts": [], "env": {name: os.environ[name] for name in passed}}
    job |= {"Account_Name": options.get("-A", ""), "arguments": arguments}
    (folder / f"{job['Job_Id']}.sh").write_text(script)
    jobs.append(job)
    print(job["Job_Id"])


def qstat(jobs):
    if "-x" not in arguments:
        print(SERVER if "-B" in arguments else QUEUES)
        return
    private = ("nodes", "cores", "hosts", "env", "pid", "arguments")
    shown = ({name: value for name, value in job.items() if name not in private} for job in jobs)
    print(f'<?xml version="1.0"?>\n<Data>{"".join(xml("Job", job) for job in shown)}</Data>')


def qdel(jobs):
    job = next(job for job in jobs if job["Job_Id"] == arguments[0])
    if job["job_state"] == "C":
        fail(f"qdel: Request invalid for state of job MSG=invalid state for job - COMPLETE {arguments[0]}", 170)
    if job["job_state"] == "R":
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job["pid"], signal.SIGKILL)
        job["exit_status"] = 271
    job |= {"job_state": "C", "comp_time": int(time.time()), "hosts": []}


def pbsnodes(jobs):
    nodes = []
    for name in NODES:
        node = {"name": name, "state": "free", "np": CORES, "properties": "fast" if name == "n4" else "slow"}
        for job in (job for job in jobs if name in job["hosts"]):
            node["state"] = "job-exclusive" if job["cores"] == CORES else "free"
            node["jobs"] = f"{'0-1' if job['cores'] == CORES else '0'}/{job['Job_Id']}"
        nodes.append(xml("Node", node | {"status": "opsys=linux,physmem=4194304kb,ncpus=2"}))
    print(f"<Data>{''.join(nodes)}</Data>")


if (folder / "down").exists():
    cause = ", error=111 (Connection refused)" if command == "pbsnodes" else " (errno=111) Connection refused"
    fail(f"{command}: cannot connect to server head{cause}", 111)
with open(folder / "lock", "w") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    state = folder / "jobs.json"
    known = json.loads(state.read_text()) if state.exists() else []
    schedule(known)
    try:
        {"qsub": qsub, "qstat": qstat, "qdel": qdel, "pbsnodes": pbsnodes}[command](known)
    finally:
        schedule(known)
        (folder / "jobs.new").write_text(json.dumps(known))
        (folder / "jobs.new").replace(state)
