"""Stand-ins for PBS's commands, which answer with what a real OpenPBS said, or with edits of that."""

import getpass
import json

from replay import Replay, Reply, recorded

RECORDED_AT = 1799087678  # the staircase scene


def records(name, key):
    return json.loads(recorded(f"openpbs/{name}").stdout)[key]


def listing(key, found):
    document = {"timestamp": RECORDED_AT, "pbs_version": "23.06.06", "pbs_server": "ctl"}
    return Reply(json.dumps(document | ({key: found} if found else {}), indent=4))


def waiting_job(**changes):
    return records("hole-qstat-json", "Jobs")["4.ctl"] | changes


def as_pilot(job, name):
    return job | {"Job_Name": name, "Job_Owner": f"{getpass.getuser()}@ctl"}


class PbsReplay(Replay):
    """The staircase scene. Edit `server`, `queues`, `vnodes` or `jobs`, and call `show`."""

    def __init__(self, user):
        super().__init__(user)
        self.server, self.queues = records("server-json", "Server")["ctl"], records("queue-json", "Queue")
        self.vnodes, self.jobs = records("hole-pbsnodes-json", "nodes"), records("hole-qstat-json", "Jobs")
        self.on("pbs_rstat -f", recorded("openpbs/hole-pbs_rstat"))
        self.on("qselect", Reply())
        self.on("qdel", Reply())
        self.show()

    def show(self):
        self.on("qstat -B", listing("Server", {"ctl": self.server}))
        self.on("qstat -Q", listing("Queue", self.queues))
        self.on("qstat", listing("Jobs", self.jobs))
        self.on("pbsnodes", listing("nodes", self.vnodes))
