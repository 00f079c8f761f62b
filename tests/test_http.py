"""Servers that answer oddly, and a real WebDAV server. The stagers are called directly, which is quicker."""

import gzip
import hashlib
import math
import os
import random
import ssl
import subprocess
import threading
import zlib
from pathlib import Path

import pytest
from cheroot import wsgi
from storage import Storage, cut, status
from wsgidav.wsgidav_app import WsgiDAVApp

from gapfit.payload.files import Input, Output
from gapfit.stagers import CorruptError, PassingError, StagingError
from gapfit.stagers.base import Stagers
from gapfit.stagers.cache import Cache
from gapfit.stagers.credentials import Credential
from gapfit.stagers.deliver import deliver, parcels
from gapfit.stagers.fetch import Fetcher
from gapfit.stagers.meter import Meter

DATA = random.Random(2).randbytes(200_000)


class Client:
    def __init__(self, folder):
        self.folder, self.credentials = folder, {}
        self.stagers = Stagers(self)
        self.cache = Cache(f"{folder}/cache", 10**7, 1, lambda _: math.inf, lambda: None)

    def for_url(self, url):
        return next((it for origin, it in self.credentials.items() if url.startswith(f"{origin}/")), Credential())

    def fetch(self, url, checksum=None):
        return Path(Fetcher(self.stagers, self.cache, 4).fetch(Input(url, "in", checksum), Meter()).path)

    def send(self, files, name, url):
        for path, body in files.items():
            (path := self.folder / "sandbox" / path).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(body)
        for parcel in parcels(f"{self.folder}/sandbox", Output(name, url)):
            deliver(self.stagers[url], parcel, lambda: None, Meter())


@pytest.fixture
def client(tmp_path):
    return Client(tmp_path)


@pytest.fixture
def web():
    with Storage() as server:
        yield server


def answer(body, **headers):
    return lambda handler: handler.reply(200, body, {name.replace("_", "-"): it for name, it in headers.items()})


PACKED = gzip.compress(DATA)
CHUNKED = b"%x\r\n%b\r\n" % (len(DATA), DATA)
IN_CHUNKS = {"Content_Length": None, "Transfer_Encoding": "chunked"}
ODD = {
    "ignores Range": [cut(9000), cut(None, ranges=False)],
    "has no versions": [cut(9000, headers={"ETag": None}), *[cut(None, headers={"ETag": None})] * 2],
    "gives no length": [answer(DATA, Content_Length=None)],
    "sends chunks": [answer(CHUNKED + b"0\r\n\r\n", **IN_CHUNKS)],
    "cuts its chunks short": [answer(CHUNKED[:9000], **IN_CHUNKS)],
    "compresses unasked": [answer(PACKED, Content_Encoding="gzip")],
    "cuts a compressed reply short": [answer(PACKED[:9000], Content_Encoding="gzip", Content_Length=None)],
    "has another file after a cut": [lambda it: it.reply(200, bytes(200_000), {"ETag": "0"}, send=9000)],
    "redirects": [status(302, Location="/a?again")],
}


@pytest.mark.parametrize("script", ODD.values(), ids=ODD)
def test_the_file_arrives_whole_from_a_server_that(client, web, script):
    assert client.fetch(web.put("a", DATA, *script)).read_bytes() == DATA
    assert client.cache.used == len(DATA)


def test_a_gz_file_is_not_unpacked(client, web):
    assert client.fetch(web.put("a.tar.gz", b"", answer(PACKED, Content_Encoding="gzip"))).read_bytes() == PACKED


def test_a_reply_without_a_length_cannot_outgrow_the_cache(client, web):
    with pytest.raises(StagingError, match="do not fit the cache"):
        client.fetch(web.put("a", b"", answer(bytes(11 * 10**6), Content_Length=None)))


@pytest.mark.parametrize("kind", ["adler32", "md5", "sha256"])
def test_each_kind_of_checksum_is_checked(client, web, kind):
    digits = f"{zlib.adler32(DATA):08x}" if kind == "adler32" else hashlib.new(kind, DATA).hexdigest()
    url = web.put("a", DATA, answer(DATA[::-1]), cut(9000))
    with pytest.raises(CorruptError):
        client.fetch(url, f"{kind}:{digits}")
    assert os.listdir(client.cache.folder) == []
    assert client.fetch(url, f"{kind}:{digits}").read_bytes() == DATA


def test_a_checksum_from_the_server_is_checked_both_ways(client, web):
    wrong = answer(DATA, Digest="adler32=1234")
    with pytest.raises(CorruptError, match="should be adler32:00001234"):
        client.fetch(web.put("a", DATA, wrong))
    web.script["HEAD", "b"] += [status(404), wrong]
    with pytest.raises(CorruptError, match="arrived with the checksum adler32:00001234"):
        client.send({"b": DATA}, "b", f"{web.url}/")
    assert "b" not in web.files


@pytest.mark.parametrize(("written", "left"), [(DATA[:9000], None), (b"older", b"older")], ids=["part", "nothing"])
def test_a_cut_upload_leaves_no_short_file_and_spares_an_older_one(client, web, written, left):
    def hang_up(handler):
        web.files["b"], handler.close_connection = written, True

    web.put("b", b"older")
    web.script["PUT", "b"].append(hang_up)
    with pytest.raises(PassingError):
        client.send({"b": DATA}, "b", f"{web.url}/")
    assert web.files.get("b") == left


def test_connections_are_used_again(client, web):
    for name in "abcabc":
        client.fetch(web.put(name, DATA))
    assert len({headers["port"] for _, _, headers in web.requests}) == 1


def test_a_closed_port_is_a_passing_fault(client):
    with Storage() as gone:
        pass
    with pytest.raises(PassingError, match=r"^Connection refused$"):
        client.fetch(f"{gone.url}/a?token=hush")


@pytest.mark.parametrize("href", ["/d/..", "/d/%2e%2e", "/d/..%2f..%2fx", "/d/a%00", "/etc/x", "/d/a/../../x"])
def test_no_name_in_a_listing_leads_out_of_the_cache(client, web, href):
    listing = f'<multistatus xmlns="DAV:"><response><href>{href}</href></response></multistatus>'.encode()
    web.script["PROPFIND", "d/"].append(lambda handler: handler.reply(207, listing))
    with pytest.raises(StagingError, match="its listing"):
        client.fetch(f"{web.url}/d/")
    assert list(client.folder.rglob("*")) == [client.folder / "cache"]


def test_a_redirect_carries_no_credential_to_another_host(client, tmp_path, monkeypatch):
    pem, names = tmp_path / "both.pem", "subjectAltName=IP:127.0.0.1"
    make = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test", "-addext", names]
    subprocess.run(["openssl", *make, "-keyout", pem, "-out", pem], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem)
    tls.load_cert_chain(pem)
    tls.verify_mode = ssl.CERT_OPTIONAL
    (tmp_path / "netrc").write_text("default login me password hush\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with Storage(tls) as ours, Storage(tls) as other:
        url = ours.put("a", b"", *[status(307, Location=other.put("b", DATA), Set_Cookie="a=b")] * 2)
        client.credentials[ours.url] = Credential("token", str(pem), str(pem))
        with pytest.raises(StagingError, match="certificate is not trusted"):
            client.fetch(url)
        client.credentials[other.url] = Credential(trust=str(pem))
        assert client.fetch(url).read_bytes() == DATA
    assert all(it["Authorization"] == "Bearer token" and it["client"] for it in ours.seen("GET"))
    [there] = other.seen("GET")
    assert not there["client"]
    assert not {"Authorization", "Cookie"} & set(there)


@pytest.fixture
def dav(tmp_path):
    (root := tmp_path / "dav").mkdir()
    settings = {"provider_mapping": {"/": str(root)}, "simple_dc": {"user_mapping": {"*": True}}, "verbose": 0}
    server = wsgi.Server(("127.0.0.1", 0), WsgiDAVApp(settings))
    server.prepare()
    threading.Thread(target=server.serve, daemon=True).start()
    yield root, f"127.0.0.1:{server.bind_addr[1]}"
    server.stop()


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_cached_folder_that_a_purge_has_thinned_is_fetched_again(client, dav):
    root, host = dav
    files = {"a": b"1", "deep/b": b"2"}
    client.send({f"r/{name}": body for name, body in files.items()}, "r", f"dav://{host}/")
    for name in files:
        os.utime(root / "r" / name, (1e9, 1e9))
    (client.fetch(f"dav://{host}/r/") / "deep/b").unlink()
    assert tree(client.fetch(f"dav://{host}/r/")) == files


@pytest.mark.parametrize("scheme", ["dav", "http"])
def test_a_folder_goes_to_webdav_and_comes_back(client, dav, scheme):
    root, host = dav
    files = {"large": DATA * 40, "deep/er/a b#?%41é": b"odd", "deep/empty": b""}
    client.send({f"r/{name}": body for name, body in files.items()}, "r", f"{scheme}://{host}/new/place/")
    assert tree(root / "new/place/r") == files
    url = f"{scheme}://{host}/new/place/r/"
    assert tree(client.fetch(url)) == files
    client.send({"x": b"changed"}, "x", f"{url}large")
    assert tree(client.fetch(url)) == files | {"large": b"changed"}
    with pytest.raises(StagingError, match="end the url with /"):
        client.send({}, "x", f"{url}deep")
    assert tree(root / "new/place/r") == files | {"large": b"changed"}
    with pytest.raises(StagingError, match="end its url with /"):
        client.fetch(f"{url}deep")
