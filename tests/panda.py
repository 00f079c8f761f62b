"""Two PanDA servers that are driven alike: the real one, and a stand-in that answers with its recorded replies."""

import contextlib
import gzip
import hashlib
import itertools
import json
import os
import subprocess
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests
from helpers import ROOT, User

QUEUE, STORAGE = "TEST_HPC", "TEST_DATADISK"
FINAL = ("finished", "failed")


def recorded(scene, step):
    [path] = (ROOT / "tests/recorded/panda").glob(f"{scene:02}_*.json")
    reply = json.loads(path.read_text())["steps"][step]["reply"]
    return reply["status"], reply.get("json", reply.get("text"))


def recorded_jobs():
    return recorded(2, 1)[1]["data"]["jobs"]


class StandIn:
    """It knows only as much of a job's life as the tests ask about."""

    token = "stand-in-token"

    def __init__(self):
        self._jobs, self._waiting, self.finals, self._killed, self._ids = {}, [], {}, set(), itertools.count(1)
        self.secrets = None

    def submit(self, n=1, inputs=(), outputs=(), storage=STORAGE, scope="test", **attributes):
        ids = list(itertools.islice(self._ids, n))
        renamed = {"jobParameters": "jobPars", "AtlasRelease": "swRelease"}
        for number in ids:
            made = [f"job.{number}.{name}" for name in (*outputs, "log.tgz")]
            job = recorded_jobs()[2] | {renamed.get(name, name): value for name, value in attributes.items()}
            job |= {"PandaID": number, "scopeLog": scope, "outFiles": ",".join(made), "logFile": made[-1]}
            job |= {"scopeOut": ",".join([scope] * len(outputs)), "ddmEndPointOut": ",".join([storage] * len(made))}
            job |= {"inFiles": ",".join(it["lfn"] for it in inputs), "scopeIn": ",".join([scope] * len(inputs))}
            job |= {"checksum": ",".join(it["checksum"] for it in inputs)}
            job |= {"ddmEndPointIn": ",".join([storage] * len(inputs))}
            job |= {"secrets": self.secrets} if attributes.get("specialHandling") == "us" else {}
            self._jobs[number] = job
        self._waiting += ids
        return ids

    def set_secret(self, name, value):
        self.secrets = json.dumps({name: value})

    def kill(self, number):
        self._killed.add(number)

    def outcomes(self, ids):
        return [self._outcome(number) for number in ids]

    def _outcome(self, number):
        if not (final := self.finals.get(number)):
            return "activated" if number in self._waiting else "sent", 0
        status = "closed" if final.get("job_sub_status") == "pilot_closed" else final["job_status"]
        if status == "finished" and set(json.loads(final["job_output_report"])) != self._made(number):
            status = "failed"
        return "cancelled" if number in self._killed else status, final.get("pilot_error_code", 0)

    def _made(self, number):
        return set(self._jobs[number]["outFiles"].split(","))

    def answer(self, name, headers, raw):
        if headers["Authorization"] not in (f"Bearer {self.token}", None):
            return recorded(6, 1)
        body = json.loads(gzip.decompress(raw))
        if name == "update_jobs_bulk":
            return 200, recorded(3, 2)[1] | {"data": [self._update(item) for item in body["job_list"]]}
        longest = body.get("remaining_time", float("inf"))
        limits = {it: self._jobs[it]["maxWalltime"] for it in self._waiting}
        given = [it for it, limit in limits.items() if limit == "NULL" or limit <= longest][: body["n_jobs"]]
        self._waiting = [number for number in self._waiting if number not in given]
        data = {"StatusCode": 0, "jobs": [self._jobs[number] for number in given]}
        return (200, recorded(2, 1)[1] | {"data": data}) if given else recorded(1, 0)

    def _update(self, item):
        if (number := item["job_id"]) in self.finals:
            return recorded(8, 2)[1]
        if item["job_status"] in FINAL:
            self.finals[number] = item
        return recorded(4, 2 if number in self._killed else 0)[1]


class Real:
    """The published server over PostgreSQL. `prefix` runs a command where it is to be reached."""

    def __init__(self, folder, prefix=()):
        self._user = User(folder, prefix)
        script = [os.environ["PANDA_PYTHON"], ROOT / "tests/testbeds/panda-testbed.py"]
        with open(folder / "server.log", "w") as log:
            command = [*prefix, *script, "--schema", os.environ["PANDA_SCHEMA"], "--state", folder / "state"]
            self._process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, cwd=folder)
        self.url = json.loads(next(line for line in self._process.stdout if line.startswith('{"url"')))["url"]
        self._headers = self._post("oracle/token", {})
        self.token = self._headers["Authorization"].removeprefix("Bearer ")

    def stop(self):
        self._process.terminate()
        self._process.communicate()

    def _post(self, path, body, headers=None):
        lines = {"Content-Type": "application/json", "Accept": "application/json"} | (headers or {})
        options = [f"-H{name}: {value}" for name, value in lines.items()]
        command = ["curl", "-sSf", "--noproxy", "*", *options, "--data-binary", "@-", f"{self.url}/{path}"]
        return json.loads(self._user.shell(*command, stdin=json.dumps(body)).stdout)

    def sql(self, statement):
        return self._post("oracle/sql", {"sql": statement})

    def submit(self, n=1, inputs=(), outputs=(), **attributes):
        return self._post("oracle/submit", {"n": n, "inputs": inputs, "outputs": outputs, **attributes})

    def set_secret(self, name, value):
        self._post("oracle/secret", {"key": name, "value": value})

    def kill(self, *ids):
        self._post("api/v1/job/kill", {"job_ids": ids}, self._headers)

    def clear(self):
        if left := self.sql("SELECT PandaID FROM ATLAS_PANDA.jobsActive4 WHERE jobStatus='activated'"):
            self.kill(*(number for (number,) in left))

    def outcomes(self, ids):
        self._post("oracle/adder", {})
        tables = (f"ATLAS_PANDA.{name}" for name in ("jobsActive4", "jobsArchived4"))
        rows = self.sql(" UNION ".join(f"SELECT PandaID, jobStatus, pilotErrorCode FROM {it}" for it in tables))
        found = {number: (status, code or 0) for number, status, code in rows}
        return [found[number] for number in ids]

    def answer(self, name, headers, raw):
        with requests.Session() as session:
            session.trust_env = False
            reply = session.post(f"{self.url}/api/v1/pilot/{name}", raw, headers=dict(headers))
        return reply.status_code, reply.text


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        front, name = self.server, self.path.rpartition("/")[2]
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(raw))
        with front.lock:
            front.calls.append((name, body))
            front.clients.append(self.connection.getpeercert() if front.tls else None)
            reply = front.before(name, body) or front.panda.answer(name, self.headers, raw)
            front.after(name, body)
        content = (reply[1] if isinstance(reply[1], str) else json.dumps(reply[1])).encode()
        with contextlib.suppress(OSError):
            self.send_response(reply[0])
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)


class Front(ThreadingHTTPServer):
    """Stands before either server, to count calls and to spoil them. `before` may answer in the server's place."""

    def __init__(self, panda, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.panda, self.tls, self.calls, self.clients, self.lock = panda, tls, [], [], threading.Lock()
        self.before = self.after = lambda name, body: None
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def asked(self):
        return [body for name, body in self.calls if name == "acquire_jobs"]

    def updates(self, *statuses):
        items = (item for _, body in list(self.calls) for item in body.get("job_list", ()))
        return [item for item in items if item["job_status"] in statuses]

    def final(self, number):
        return next((item for item in self.updates(*FINAL) if item["job_id"] == number), None)


def stored(folder, name):
    digest = hashlib.md5(f"test:{name}".encode()).hexdigest()
    return folder / "storage/test" / digest[:2] / digest[2:4] / name


def put(user, name, content):
    """A file in the storage, as a job names it."""
    user.write(stored(user.folder, name), content)
    return {"lfn": name, "fsize": len(content), "checksum": f"ad:{zlib.adler32(content):08x}"}


def join(user, url, token, batch=None, more="", **source):
    """Write the settings of a site."""
    user.settings(**batch or {"system": "local", "cores": 4, "poll": "1s"})
    source = {"kind": "panda", "url": url, "queue": QUEUE, "interval": "1s"} | source
    source |= {"token_file": user.write("token", f"{token}\n"), "origin": "wlcg.production"} if token else {}
    lines = ["[source]", *(f"{name} = {json.dumps(value)}" for name, value in source.items() if value)]
    user.commands([*user.lines("gapfit.toml"), *lines, "[storage]", f'{STORAGE} = "storage"', more], "gapfit.toml")


def script(lines):
    """The attributes of a job that runs shell code."""
    return {"transformation": "true", "jobParameters": f"; {lines}"}
