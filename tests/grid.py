"""Real grid servers on this host, in a network namespace of their own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from helpers import ROOT, User

TESTBED = ROOT / "tests/testbeds/grid-testbed"
TOOLS = Path(os.environ.get("GRID_TOOLS", ROOT / ".grid"))
PROGRAMS = ("xrootd", "gfal-copy", "globus-gridftp-server", "myproxy-server", "fetch-crl", "voms-proxy-fake")
S3_KEYS = "[default]\naws_access_key_id = testkey\naws_secret_access_key = s3-test-secret\n"


def why_not():
    if not (TOOLS.exists() and all(shutil.which(program, path="/usr/sbin:/usr/bin") for program in PROGRAMS)):
        return "needs the grid servers: run .ci/install-grid"
    return "needs root, to start private grid servers" if os.geteuid() else None


class Grid:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run(["bash", TESTBED, "start", folder], check=True)

    def stop(self):
        subprocess.run(["bash", TESTBED, "stop", self.folder], check=True)


class GridUser(User):
    """Someone with the servers in reach, and nothing else, who has a certificate."""

    def __init__(self, folder, servers):
        super().__init__(folder, ["bash", TESTBED, "run", servers])
        self.servers = servers
        foreign = ("AWS_", "X509_", "BEARER_", "RUCIO_", "REQUESTS_CA", "SSL_CERT", "CURL_CA")
        self.env = {
            name: value
            for name, value in self.env.items()
            if not (name.startswith(foreign) or name.lower().endswith("_proxy"))
        }
        self.env |= {
            "X509_CERT_DIR": str(shutil.copytree(servers / "certificates", folder / "certificates")),
            "RUCIO_CONFIG": str(servers / "rucio.cfg"),
        }
        self.identity = ["-cert", servers / "user.pem", "-key", servers / "user.key"]

    def python(self, code):
        return self.shell(sys.executable, "-c", code).stdout

    def proxy(self, *options, name="proxy.pem"):
        """A new one, which appears whole."""
        self.shell("grid-proxy-init", "-q", *self.identity, *options, "-out", "new.pem")
        return (self.folder / "new.pem").replace(self.folder / name)

    def voms_proxy(self, *options):
        server = ["-hostcert", self.servers / "host.pem", "-hostkey", self.servers / "host.key"]
        attributes = ["-voms", "testvo", "-uri", "localhost:15000", "-fqan", "/testvo/Role=pilot", *server]
        self.shell("voms-proxy-fake", *self.identity, "-rfc", *attributes, *options, "-out", "proxy.pem")

    def token(self):
        """One that XRootD issues, to the holder of a proxy."""
        request = json.dumps({"caveats": ["activity:DOWNLOAD,UPLOAD,LIST,MANAGE,DELETE"], "validity": "PT1H"})
        options = {"data": request, "headers": {"Content-Type": "application/macaroon-request"}}
        options |= {"cert": str(self.proxy(name="issuer.pem")), "verify": "certificates"}
        reply = self.python(f"import requests; print(requests.post('https://localhost:11094/', **{options}).text)")
        return json.loads(reply)["macaroon"]

    def credentials(self, *tables, patience="5s"):
        """Each is a name and its values."""
        lines = ["[batch]", 'system = "local"', 'poll = "1s"', "[staging]", f'patience = "{patience}"']
        for name, values in tables:
            lines += [name, *(f"{key} = {json.dumps(value)}" for key, value in values.items())]
        self.commands(lines, "gapfit.toml")


def proxy_for(*hosts, **values):
    return "[credentials.proxy]", {"file": "proxy.pem", "hosts": hosts or ["localhost"]} | values
