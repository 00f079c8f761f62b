"""pm serve and pm send."""

import sys
from typing import Annotated, get_args
lazy from xml.etree.ElementTree import Element

from typer import Argument, Option
lazy from defusedxml.ElementTree import fromstring

from gapfit.cli import options as o
from gapfit.cli.output import emit, plain, tell
from gapfit.launcher.settings import load_settings
from gapfit.payload.errors import GapfitError, InputError
from gapfit.payload.text import STDIN, at
lazy from gapfit.launcher.pm import messages, service, sockets

Socket = Annotated[
    str | None,
    Option("--socket", envvar="GAPFIT_PM_SOCKET", metavar="PATH", help="By default pm-HOST.sock in the workspace."),
]


def serve(
    path: Socket = None,
    events: Annotated[
        str | None, Option(metavar="ADDRESS", help="Announce groups' starts and ends here: a path, or HOST:PORT.")
    ] = None,
    directory: Annotated[
        str | None, Option(metavar="ADDRESS", help="Register with the service directory here.")
    ] = None,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """Start process groups on request, across this allocation or here, until interrupted."""
    path = path or sockets.default_path(folder)
    service.serve(load_settings(config), folder, path, events, directory, lambda text: tell(plain(text)))


def _as_json(node: Element) -> dict[str, object]:
    return {"element": node.tag, **node.attrib, **o.given(message=node.text, children=[*map(_as_json, node)])}


def send(
    file: Annotated[str, Argument(metavar="FILE", help="One XML request; - is standard input.")],
    path: Socket = None,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """Send one request to the service, and print its reply."""
    try:
        with open(sys.stdin.fileno() if file == STDIN else file, "rb") as source:
            request = source.read(messages.LARGEST + 1)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    reply = fromstring(line := sockets.exchange(path or sockets.default_path(folder), request))
    if as_json:
        emit(_as_json(reply))
    else:
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
    if reply.tag == "error":
        kind = InputError if reply.get("code") in get_args(messages.InputCode) else GapfitError
        raise kind(at(file, int(reply.get("line")), reply.text) if reply.get("line") else f"{file}: {reply.text}")
