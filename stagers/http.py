"""HTTP(S) and WebDAV."""

import base64
import contextlib
import os
import re
import zlib
from collections.abc import Iterator
from urllib.parse import quote, unquote, urljoin, urlsplit

import urllib3
from requests import Response
lazy from defusedxml import ElementTree

from gapfit.payload import files
from gapfit.payload.errors import InputError
from gapfit.stagers import CorruptError, PassingError, StagingError
from gapfit.stagers.base import CHUNK, Entry, Reading, Stager, Upload
from gapfit.stagers.credentials import Credentials
from gapfit.stagers.web import Web, check, explain, plain_url

_DIGEST = {"Want-Digest": "adler32, sha-256;q=0.5, md5;q=0.3"}
_LATER = (401, 429, 502, 503, 504)  # to OPTIONS, these say nothing of what the server can do
_PROPERTIES = b'<?xml version="1.0"?><propfind xmlns="DAV:"><prop><resourcetype/></prop></propfind>'


def _checksum(response: Response) -> str | None:
    for part in response.headers.get("Digest", "").split(","):
        kind, _, value = part.strip().partition("=")
        kind = kind.lower().replace("-", "")
        with contextlib.suppress(InputError, ValueError):
            is_hex = kind == "adler32" or len(value) == files.DIGITS.get(kind)
            return files.checksum(f"{kind}:{value if is_hex else base64.b64decode(value).hex()}")
    return None


def _is_xrootd(response: Response) -> bool:
    """It takes and gives names without escapes, in MOVE and in listings."""
    return response.headers.get("Server", "").lower().startswith("xrootd")


def _is_packed(url: str, response: Response) -> bool:
    """Compressed on the way, though we ask for no such thing. Some servers say so of any .gz file that they hold."""
    coding = response.headers.get("Content-Encoding", "").strip().lower()
    if coding in ("", "identity") or ("gzip" in coding and urlsplit(url).path.endswith((".gz", ".tgz"))):
        return False
    if coding in ("gzip", "x-gzip", "deflate"):
        return True
    if coding in ("br", "zstd", "compress") or "gzip" in coding:
        raise StagingError(f"the server sends it encoded as {coding}, which cannot be undone here")
    return False  # a character set, put there by mistake


def _entry(url: str, response: Response) -> Entry:
    headers, packed = response.headers, _is_packed(url, response)
    if files.is_folder(response.url) and not files.is_folder(url):
        raise StagingError("it is a folder: end its url with /")
    length = headers.get("Content-Length", "")
    if response.status_code == 206:
        length = headers.get("Content-Range", "").rpartition("/")[2]
    size = int(length) if length.isdecimal() and not packed else None
    tag, modified = headers.get("ETag"), headers.get("Last-Modified")
    version = f"{tag} {modified} {size}" if tag or modified else None
    unsettled = modified is not None and modified == headers.get("Date")
    return Entry(size, version, None if packed else _checksum(response), unsettled=unsettled)


def _raw(response: Response) -> Iterator[bytes]:
    try:
        while chunk := response.raw.read1(CHUNK, decode_content=False):
            yield chunk
    except urllib3.exceptions.HTTPError as error:
        raise explain(error) from None
    if response.raw.length_remaining:
        raise PassingError("the connection was cut")


def _unpacked(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Not left to urllib3, which takes a stream that stops short for a whole one."""
    stream = None
    for chunk in chunks:
        while chunk:
            if stream is None or stream.eof:
                stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
            try:
                yield stream.decompress(chunk, CHUNK)
            except zlib.error:
                raise CorruptError("it does not unpack as its Content-Encoding says") from None
            chunk = stream.unused_data if stream.eof else stream.unconsumed_tail
    if stream:
        yield stream.flush()
        if not stream.eof:
            raise PassingError("the connection was cut")


def _chunks(url: str, response: Response) -> Iterator[bytes]:
    return _unpacked(_raw(response)) if _is_packed(url, response) else _raw(response)


class Http(Stager):
    def __init__(self, credentials: Credentials) -> None:
        super().__init__(credentials)
        self._web = Web(credentials)
        self._is_dav: dict[str, bool] = {}

    def stat(self, url: str) -> Entry:
        if files.is_folder(url):
            return Entry(folder=True)
        with self._web.ask("HEAD", url, _DIGEST) as response:
            if response.status_code not in (400, 403, 405, 501):  # an address may be signed for GET alone
                return _entry(url, check(response))
        with self.read(url, 0) as reading:
            return reading.entry

    @contextlib.contextmanager
    def read(self, url: str, offset: int) -> Iterator[Reading]:
        if offset:
            with self._web.ask("GET", url, _DIGEST | {"Range": f"bytes={offset}-"}) as response:
                span = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", response.headers.get("Content-Range", ""))
                if response.status_code not in (206, 416):
                    yield Reading(_entry(url, check(response)), 0, _chunks(url, response))
                    return
                if span and int(span[1]) == offset and not _is_packed(url, response):
                    yield Reading(_entry(url, response), offset, _raw(response))
                    return
        with self._web.ask("GET", url, _DIGEST) as response:
            if response.status_code == 500 and _is_xrootd(response):  # its answer when there is no file to sum
                with self._web.ask("HEAD", url) as plain:
                    check(plain)
            if check(response).status_code not in (200, 203):
                raise PassingError(f"the server answered {response.status_code} {response.reason}, and not the file")
            yield Reading(_entry(url, response), 0, _chunks(url, response))

    def renames(self, url: str) -> bool:
        parts = urlsplit(url)
        # A query may sign this name alone. And some servers cut the name that MOVE is given at one of these marks.
        if parts.query or re.search("[?#;]", unquote(parts.path)):
            return False
        if "%" in plain_url(url):
            with self._web.ask("OPTIONS", url) as response:
                if response.status_code in _LATER:
                    check(response)
                if _is_xrootd(response):
                    return False
        if parts.netloc not in self._is_dav and not parts.scheme.startswith("dav"):
            self._is_dav[parts.netloc] = self._offers_move(url)
        return parts.scheme.startswith("dav") or self._is_dav[parts.netloc]

    def _offers_move(self, url: str) -> bool:
        with self._web.ask("OPTIONS", url) as response:
            if response.status_code in _LATER:
                check(response)
            if response.status_code != 404 or not urlsplit(url).path.strip("/"):
                return "DAV" in response.headers or "MOVE" in response.headers.get("Allow", "")
        return self._offers_move(files.parent_and_name(url)[0])

    def write(self, url: str, upload: Upload) -> None:
        try:
            with self._web.ask("PUT", url, body=upload) as response:
                if response.status_code not in (404, 409):
                    check(response)
                    return
        except PassingError:
            if not self.renames(url):
                raise
            # A server that lacks the folder may hang up in the middle of a long body.
            self.make_folder(files.parent_and_name(url)[0])
            raise
        self.make_folder(files.parent_and_name(url)[0])
        with self._web.ask("PUT", url, body=upload) as response:
            check(response)

    def make_folder(self, url: str) -> None:
        """Its answer is not judged: another upload may have made it just now, and the PUT will tell."""
        url = files.below(url, "")
        with self._web.ask("MKCOL", url) as response:
            if response.status_code not in (404, 409) or not urlsplit(url).path.strip("/"):
                return
        self.make_folder(files.parent_and_name(url)[0])
        with self._web.ask("MKCOL", url):
            pass

    def rename(self, url: str, to: str) -> None:
        with self._web.ask("PROPFIND", to, {"Depth": "0"}, _PROPERTIES) as response:
            # MOVE would remove it, with all that is in it.
            if response.status_code == 207 and any(folder for _, folder in _members(response)):
                raise StagingError("it is a folder (to copy into it, end the url with /)")
        with self._web.ask("MOVE", url, {"Destination": plain_url(to), "Overwrite": "T"}) as response:
            check(response)

    def remove(self, url: str) -> None:
        with self._web.ask("DELETE", url) as response:
            check(response)

    def list(self, url: str) -> dict[str, bool]:
        with self._web.ask("PROPFIND", url, {"Depth": "1"}, _PROPERTIES) as response:
            if response.status_code in (200, 405, 501):
                raise StagingError("a url that ends in / is a folder, and only a WebDAV server can list one")
            members, own = _members(check(response)), _path(response.url)
        if stray := next((path for path, _ in members if own not in (path, os.path.dirname(path))), None):
            raise StagingError(f"its listing names {stray!r}, which is not in it")
        return {os.path.basename(path): folder for path, folder in members if path != own}


def _path(url: str) -> str:
    return "/" + "/".join(filter(None, unquote(urlsplit(url).path, errors="surrogateescape").split("/")))


def _members(response: Response) -> list[tuple[str, bool]]:
    """The paths in an answer to PROPFIND, each with whether it is a folder."""
    try:
        root = ElementTree.fromstring(b"".join(_chunks("", response)))
    except (ElementTree.ParseError, ValueError) as error:
        raise StagingError(f"its listing cannot be read: {error}") from None
    escape = quote if _is_xrootd(response) else str.strip
    return [
        (
            _path(urljoin(response.url, escape(it.findtext("{DAV:}href", "")))),
            it.find(".//{DAV:}collection") is not None,
        )
        for it in root.iter("{DAV:}response")
    ]


STAGER = Http
