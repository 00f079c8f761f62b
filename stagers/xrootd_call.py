"""One call to one XRootD server, as a program of its own.

It reads a request as a line of JSON, and answers with one. A file's bytes follow the answer to `read` and `write`, on
standard output and input. It follows no redirect, so that its credentials go to that server alone.
"""

import json
import os
import sys
from typing import Any

from XRootD import client
from XRootD.client.flags import DirListFlags, OpenFlags, QueryCode, StatInfoFlags

_BLOCK = 4 << 20
_REDIRECT, _CONNECTION = 401, range(100, 300)


def _answer(**fields: Any) -> None:
    print(json.dumps(fields), flush=True)


def _checked(result: tuple[Any, Any], *, late: bool = False) -> Any:
    status, value = result
    if not status.ok:
        if not late:
            _answer(code=status.code, errno=status.errno, error=status.message)
        print(status.message, file=sys.stderr, flush=True)
        os._exit(1)
    return value


def _unredirected(thing: Any) -> Any:
    thing.set_property("FollowRedirects", "false")
    return thing


def _describe(server: Any, path: str, info: Any) -> None:
    folder, checksum = bool(info.flags & StatInfoFlags.IS_DIR), b""
    if not folder:
        status, said = server.query(QueryCode.CHECKSUM, path)
        if status.code in _CONNECTION:  # a passing fault must not leave a file unchecked
            _checked((status, said))
        checksum = said if status.ok else b""
    words = checksum.rstrip(b"\0").decode(errors="replace").split()
    _answer(size=info.size, modified=info.modtime, folder=folder, checksum=":".join(words))


def _stat(server: Any, url: str, path: str) -> None:
    info = _checked(server.stat(path))
    if not info.flags & StatInfoFlags.IS_DIR:
        # A redirector answers that itself, and only the server that has the file has its checksum.
        file = _unredirected(client.File())
        if (opened := file.open(url))[0].code == _REDIRECT:
            _checked(opened)
        elif opened[0].ok:
            file.close()
    _describe(server, path, info)


def _read(server: Any, url: str, path: str, offset: int) -> None:
    file = _unredirected(client.File())
    file.set_property("ReadRecovery", "false")  # it would open the file again, by way of any redirect
    _checked(file.open(url))
    _describe(server, path, info := _checked(file.stat()))
    while offset < info.size and (block := _checked(file.read(offset, _BLOCK), late=True)):
        sys.stdout.buffer.write(block)
        offset += len(block)
    _checked(file.close(), late=True)


def _write(url: str, size: int) -> None:
    file, offset = _unredirected(client.File()), 0
    file.set_property("WriteRecovery", "false")
    _checked(
        file.open(f"{url}{'&' if '?' in url else '?'}oss.asize={size}", OpenFlags.DELETE | OpenFlags.MAKEPATH, 0o644)
    )
    _answer()
    while block := sys.stdin.buffer.read(_BLOCK):
        _checked(file.write(block, offset))
        offset += len(block)
    _checked(file.close())
    _answer()


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    address, path, argument = request["server"], request["path"], request["argument"]
    server = _unredirected(client.FileSystem(address))
    match request["verb"]:
        case "stat":
            _stat(server, f"{address}/{path}", path)
        case "read":
            _read(server, f"{address}/{path}", path, argument)
        case "write":
            _write(f"{address}/{path}", argument)
        case "list":
            listing = _checked(server.dirlist(path, DirListFlags.STAT))
            _answer(names={it.name: bool(it.statinfo.flags & StatInfoFlags.IS_DIR) for it in listing})
        case "rename":
            _checked(server.mv(path, argument))
            _answer()
        case "remove":
            _checked(server.rm(path))
            _answer()
    sys.stdout.flush()
    os._exit(0)  # without waiting for the library's threads


if __name__ == "__main__":
    main()
