"""A web server on loopback, which can be told to misbehave."""

import contextlib
import hashlib
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=(), *, send=None):
        """`send` is how much of the body goes out. A header that is None is left out."""
        self.send_response(status)
        headers = {"Content-Length": len(body), **dict(headers)}
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self.close_connection = send is not None or headers["Content-Length"] is None
        if self.command != "HEAD":
            self.wfile.write(body[:send])

    def serve(self, *, send=None, ranges=True, headers=()):
        if (body := self.server.files.get(self.name)) is None:
            return self.reply(404)
        headers = {"ETag": f'"{hashlib.md5(body).hexdigest()}"', **dict(headers)}
        if not (ranges and "Range" in self.headers):
            return self.reply(200, body, headers, send=send)
        start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        return self.reply(206 if start < len(body) else 416, body[start:], headers, send=send)

    def answer(self):
        server, self.name = self.server, self.path.partition("?")[0][1:]
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append(self.command_line())
        time.sleep(server.delay)
        with contextlib.suppress(ConnectionError):
            if script := server.script[self.command, self.name]:
                script.pop(0)(self)
            elif self.command in ("GET", "HEAD"):
                self.serve()
            elif self.command == "PUT":
                server.files[self.name] = self.body
                self.reply(201)
            elif self.command == "DELETE":
                self.reply(204 if server.files.pop(self.name, None) is not None else 404)
            else:
                self.reply(405)

    def command_line(self):
        certificate = self.connection.getpeercert() if self.server.tls else None
        return self.command, self.name, dict(self.headers) | {"port": self.client_address[1], "client": certificate}

    do_GET = do_HEAD = do_PUT = do_DELETE = do_OPTIONS = do_PROPFIND = do_MKCOL = answer


class Storage(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.tls = tls
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.delay = {}, [], 0.0
        self.script = defaultdict(list)  # by method and name: what to do with the next such requests
        self.go = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.go.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # clients are killed on purpose

    def put(self, name, body, *script):
        self.files[name] = body
        self.script["GET", name] += script
        return f"{self.url}/{name}"

    def seen(self, method, name=None):
        """The headers of each such request."""
        return [headers for verb, path, headers in self.requests if verb == method and name in (None, path)]


def status(code, **headers):
    return lambda handler: handler.reply(code, headers={name.replace("_", "-"): it for name, it in headers.items()})


def cut(after, **options):
    return lambda handler: handler.serve(send=after, **options)


def stall(after):
    """Send so much, and the rest when the server's `go` is set."""

    def act(handler):
        handler.serve(send=after)
        handler.server.go.wait()
        handler.wfile.write(handler.server.files[handler.name][after:])

    return act
