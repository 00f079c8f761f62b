"""A running `gapfit pm serve`, and a client of it that shares no code with it."""

import contextlib
import socket
import tempfile
import threading
from pathlib import Path
from xml.etree.ElementTree import fromstring
from xml.sax.saxutils import quoteattr

from helpers import until


def xml(tag, *children, **attributes):
    pairs = "".join(f" {name.replace('_', '-')}={quoteattr(str(value))}" for name, value in attributes.items())
    return f"<{tag}{pairs}>{''.join(children)}</{tag}>"


def shell(script, *children, **attributes):
    arguments = xml("arg", idx=1, value="-c"), xml("arg", idx=2, value=script)
    return xml("process-spec", *arguments, *children, exec="bash", **attributes)


def creation(*children, totalprocs=1, **attributes):
    return xml("create-process-group", *children, totalprocs=totalprocs, **attributes)


def pattern(*processes, **attributes):
    return xml("process-group", *(xml("process", **process) for process in processes), **attributes)


def reply_on(connection):
    with connection, connection.makefile("rb") as lines:
        [line] = lines.read().decode().splitlines()
    return fromstring(line)


class Service:
    def __init__(self, user, *options):
        self.user = user
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")  # pytest's own paths may be too long for a socket
        self.path = Path(self._folder.name, "pm.sock")
        self.process = user.background("pm", "serve", "--socket", self.path, *options)
        until(lambda: "Serving" in self.process.output() or self.process.poll() is not None)
        assert self.process.poll() is None, self.process.output()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()
        self._folder.cleanup()
        assert "Traceback" not in self.process.output()

    def begin(self, request):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(self.path))
        connection.settimeout(25)  # less than a stalled client is given
        connection.sendall(request if isinstance(request, bytes) else request.encode())
        return connection

    def __call__(self, request):
        return reply_on(self.begin(request))

    def create(self, *children, **attributes):
        reply = self(creation(*children, **attributes))
        assert (reply.tag, list(reply.attrib)) == ("process-group", ["pgid"]), reply.text
        return reply.get("pgid")

    def groups(self, tag, *patterns, **attributes):
        reply = self(xml(tag, *patterns, **attributes))
        assert reply.tag == "process-groups", reply.text
        return list(reply)

    def pgids(self, tag, *patterns, **attributes):
        return [group.get("pgid") for group in self.groups(tag, *patterns, **attributes)]

    def pids(self, pgid):
        [group] = self.groups("get-process-group-info", pattern({"pid": "*"}, pgid=pgid))
        return [int(process.get("pid")) for process in group]

    def wait(self, pgid):
        asked = pattern({"exit_code": "*"}, pgid=pgid, exit_code="*", error="*", sandbox="*")
        [group] = self.groups("wait-process-group", asked)
        return group

    def files(self, pgid):
        """The lines of each file that a group wrote, once it has succeeded."""
        group = self.wait(pgid)
        assert group.get("exit-code") == "0", group.attrib
        return {path.name: path.read_text().splitlines() for path in Path(group.get("sandbox")).iterdir()}


class Listener:
    """An event manager or a service directory. It takes nothing until it is told to `listen`."""

    def __init__(self, family, address):
        self._socket = socket.socket(family)
        self._socket.bind(address)
        self.address = address if family == socket.AF_UNIX else "{}:{}".format(*self._socket.getsockname())
        self.heard = []

    def stall(self):
        self._socket.listen(0)

    def listen(self):
        self._socket.listen()
        threading.Thread(target=self._take, daemon=True).start()
        return self

    def _take(self):
        with contextlib.suppress(OSError):
            while True:
                self.heard.append(reply_on(self._socket.accept()[0]))

    def close(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
