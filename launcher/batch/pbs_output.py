"""Running PBS's commands, and reading the forms in which they answer."""

import json
import os
import re
from calendar import timegm
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from gapfit.launcher.batch import shell
from gapfit.launcher.batch.base import BatchError
from gapfit.launcher.batch.formats import parse_seconds
from gapfit.payload.environment import outside_job

Record = dict[str, Any]  # a job, vnode, queue or server. Numbers are kept as text

# These say how to reach the server, not which job we are in.
_CLUSTER = re.compile(rb"PBS_(CONF_|DEFAULT|SERVER|EXEC|HOME|PRIMARY|SECONDARY|BATCH_SERVICE|AUTH_|ENCRYPT_|TMPDIR)")
_GONE = re.compile(r"Unknown Job Id|Job has finished|Delete already in progress|not configured to maintain job history")
_PAIR = re.compile(r'^(\s*"[^"\\]*":\s*)([^\s{\[].*?)(,?)$', re.MULTILINE)
_MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"
_IDS_AT_ONCE = 500


def environment() -> dict[bytes, bytes]:
    return outside_job() | {name: value for name, value in os.environb.items() if _CLUSTER.match(name)}


def ask(*argv: str, limit: float = shell.TIME_LIMIT) -> str:
    """The clients print times without a zone, so they are given one that has no daylight saving."""
    env = environment() | {b"TZ": b"UTC0", b"LC_ALL": b"C"}
    if submitters := os.environb.get(b"PBS_O_PATH"):  # a job's own PATH may lack them, or have another qstat first
        env[b"PATH"] = submitters + b":" + env.get(b"PATH", b"/usr/bin")
    return shell.run(argv, env, limit=limit)


def ask_about(ids: Sequence[str], *argv: str) -> list[str]:
    """Jobs that have ended meanwhile are no error. The others in the same call are still dealt with."""
    outputs = []
    for first in range(0, len(ids), _IDS_AT_ONCE):
        try:
            outputs.append(ask(*argv, *ids[first : first + _IDS_AT_ONCE]))
        except shell.ExitError as error:
            said = [line for line in error.stderr.splitlines() if line.strip()]
            if not (said and all(map(_GONE.search, said))):
                raise
            outputs.append(error.stdout)
    return outputs


def _mend(pair: re.Match[str]) -> str:
    try:
        json.loads(pair[2], strict=False)
    except ValueError:
        return f"{pair[1]}{json.dumps(pair[2])}{pair[3]}"
    return pair[0]


def _gather(pairs: list[tuple[str, Any]]) -> Record:
    """A limit such as max_queued comes once for each of its entries, under the same key."""
    record: Record = {}
    for name, value in pairs:
        record[name] = f"{record[name]},{value}" if name in record and isinstance(value, str) else value
    return record


def parse(output: str, key: str) -> dict[str, Record]:
    """The records of a `-F json` listing, which has no such key if there are none."""
    decoder = json.JSONDecoder(strict=False, parse_int=str, parse_float=str, object_pairs_hook=_gather)
    text = output[max(output.find("{"), 0) :]  # after any notice of the site's
    try:
        try:
            document = decoder.raw_decode(text)[0]
        except ValueError:  # some releases leave a user's variable badly quoted, which must not hide all other jobs
            document = decoder.raw_decode(_PAIR.sub(_mend, text))[0]
    except ValueError as error:
        raise BatchError(f"PBS's listing is not valid JSON ({error}): {output.strip()[:100]!r}") from None
    if not (isinstance(document, dict) and "pbs_version" in document):
        raise BatchError(f"this is not a listing of PBS's: {output.strip()[:100]!r}")
    return dict(document.get(key, {}))


def listing(key: str, *argv: str) -> dict[str, Record]:
    return parse(ask(*argv, "-F", "json"), key)


def described(ids: Sequence[str], *, history: bool = False) -> dict[str, Record]:
    """Those of these jobs that the server still knows. Without -E, OpenPBS may print only the first as JSON."""
    outputs = ask_about(ids, "qstat", "-E", *["-x"] * history, "-f", "-F", "json")
    return {number: job for output in outputs for number, job in parse(output, "Jobs").items()}


def reservations(output: str) -> list[Record]:
    """From `pbs_rstat -f`, which has no JSON."""
    blocks = re.split(r"^Resv ID: ", output, flags=re.MULTILINE)[1:]
    return [dict(re.findall(r"^\s*([\w.]+) = (.*)$", block, re.MULTILINE)) for block in blocks]


def moment(text: str | None) -> float | None:
    """`Mon Jan  4 18:44:33 2027`. Unlike strptime, this does not depend on our locale."""
    if not (found := re.fullmatch(r"\w{3} (\w{3}) +(\d+) (\d+):(\d+):(\d+) (\d+)", text or "")):
        return float(text) if text and text.isdigit() else None
    day, hour, minute, second, year = map(int, found.groups()[1:])
    return timegm((year, _MONTHS.find(found[1]) // 3 + 1, day, hour, minute, second))


def span(text: str | None) -> float | None:
    """Of an attribute that may be unset."""
    return parse_seconds(text) if text and re.fullmatch(r"\d+(:\d+){0,2}(\.\d*)?", text) else None


@lru_cache(maxsize=4096)
def amount(text: str) -> float | None:
    """A count, or a size like `512mb` in bytes."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)(?:([kmgtp]?)([bw]))?", text.lower())):
        return None
    return float(found[1]) * float(1024 ** " kmgtp".index(found[2] or " ")) * (8 if found[3] == "w" else 1)


def is_on(record: Record, name: str) -> bool:
    return str(record.get(name)).lower() == "true"


def owner(job: Record) -> str:
    return str(job.get("Job_Owner")).partition("@")[0]


def end_of(job: Record) -> float | None:
    """When the time limit of a job that has started runs out."""
    start, limit = moment(job.get("stime")), span(job.get("Resource_List", {}).get("walltime"))
    return None if start is None or limit is None else start + limit
