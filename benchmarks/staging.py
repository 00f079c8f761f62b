"""Stage-in over loopback HTTP, timed as a whole `gapfit run`, from its start to its exit.

small: 500 files from a server that adds 50 ms to each reply must take an eighth of the time that they take one by one.
large: a 2 GB file may take 1.3 times as long as `curl` and then the checksum, in memory that does not grow with it.

Run it with the Python of the environment that has gapfit. It exits 1 if a median misses its target.
"""

import argparse
import contextlib
import http.client
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

GAPFIT = Path(sys.executable).with_name("gapfit")
FILES, DELAY = 500, 0.05


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def send_head(self):
        time.sleep(DELAY * self.path.startswith("/small"))
        return super().send_head()

    def copyfile(self, source, _):
        self.connection.sendfile(source)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder):
    ThreadingHTTPServer.request_queue_size = 256
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        yield f"127.0.0.1:{server.server_port}"
        process.terminate()


def run(scratch, payloads):
    """Seconds, and the peak memory of the process that transfers, in MB. Each run has an empty cache."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        Path(folder, "work.jsonl").write_text("".join(f"{json.dumps(payload)}\n" for payload in payloads))
        began, peak = time.perf_counter(), 0
        with psutil.Popen([GAPFIT, "run", "work.jsonl", "--slots", "2"], cwd=folder, stderr=subprocess.PIPE) as child:
            while child.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    peak = max(peak, child.memory_info().rss)
                time.sleep(0.01)
            seconds = time.perf_counter() - began
            if child.returncode:
                sys.exit(child.stderr.read().decode())
    return seconds, peak / 1e6


def small(scratch, host, repeats):
    names = [f"small{number}" for number in range(FILES)]
    for name in names:
        (scratch / name).write_bytes(os.urandom(10_000))
    began, connection = time.perf_counter(), http.client.HTTPConnection(host)
    for name in names:
        connection.request("GET", f"/{name}")
        connection.getresponse().read()
    serial, met = time.perf_counter() - began, True
    print(f"{FILES} small files one by one, on one connection, with nothing stored: {serial:.2f} s")
    cases = {
        "one payload": [
            {"command": f"[ $(cat small* | wc -c) = {FILES}0000 ]", "inputs": [f"http://{host}/{it}" for it in names]}
        ],
        f"{FILES} payloads": [{"command": ["test", "-s", it], "inputs": [f"http://{host}/{it}"]} for it in names],
    }
    for case, payloads in cases.items():
        seconds = statistics.median(run(scratch, payloads)[0] for _ in range(repeats))
        print(f"  as the inputs of {case}: {seconds:.2f} s, {serial / seconds:.1f} times as fast (target: 8)")
        met &= serial / seconds >= 8
    return met


def large(scratch, host, repeats, megabytes, kind):
    def make(name, count):
        block = os.urandom(1_000_000)
        with open(scratch / name, "wb") as file:
            file.writelines(block for _ in range(count))
            os.fsync(file.fileno())
        digits = subprocess.check_output([f"{kind}sum", scratch / name], text=True).split()[0]
        inputs = [{"url": f"http://{host}/{name}", "checksum": f"{kind}:{digits}"}]
        return [{"command": f"[ $(stat -c %s {name}) = {count}000000 ]", "inputs": inputs}]

    def curl():
        began = time.perf_counter()
        subprocess.run(
            ["curl", "-q", "-sSf", "--noproxy", "*", "-o", scratch / "got", f"http://{host}/large"], check=True
        )
        subprocess.run([f"{kind}sum", scratch / "got"], check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - began
        (scratch / "got").unlink()
        return seconds

    whole, tenth = make("large", megabytes), make("tenth", megabytes // 10)
    turns = [(curl(), *run(scratch, whole)) for _ in range(repeats)]
    floor, seconds, peak = map(statistics.median, zip(*turns, strict=True))
    least = run(scratch, tenth)[1]
    print(f"{megabytes} MB by curl, then {kind}sum: {floor:.2f} s")
    print(
        f"  synced, and copied into a sandbox too: {seconds:.2f} s, {seconds / floor:.2f} times as long (target: 1.3)"
    )
    print(f"  peak memory: {peak:.0f} MB, and {least:.0f} MB for a tenth of the size")
    return seconds / floor <= 1.3 and peak <= 1.25 * least


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=["small", "large"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--megabytes", type=int, default=2000, help="of the large file, which needs 3.1 times the room")
    parser.add_argument("--checksum", choices=["md5", "sha256"], default="md5")
    options, met = parser.parse_args(), True
    os.environ["no_proxy"] = "127.0.0.1"
    with tempfile.TemporaryDirectory(prefix="gapfit-staging-") as scratch, serving(scratch) as host:
        if options.only != "large":
            met &= small(Path(scratch), host, options.repeats)
        if options.only != "small":
            met &= large(Path(scratch), host, options.repeats, options.megabytes, options.checksum)
    return not met


if __name__ == "__main__":
    sys.exit(main())
