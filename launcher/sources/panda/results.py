"""A job's final update."""

import contextlib
import os
import tempfile
import time
import uuid
from typing import Any
lazy import json  # takes the NaN that Python programs write

import msgspec
from msgspec import Struct

from gapfit import __version__
from gapfit.launcher.sources.base import Ending, Send, Verdict
from gapfit.launcher.sources.panda.archive import JOB_REPORT, write_archive
from gapfit.launcher.sources.panda.jobs import File
from gapfit.launcher.sources.panda.offers import Ticket
from gapfit.payload.causes import Cause, cause_of
from gapfit.payload.files import masked
from gapfit.payload.states import State
from gapfit.stagers.checksums import Digest

LARGEST_METADATA = 10 * 2**20
# The server's rules for trying a job again go by these, so they are those of PanDA's own pilot.
_CODES = {
    Cause.INPUT: 1099,
    Cause.INPUT_MISSING: 1103,
    Cause.NO_REPLICA: 1100,
    Cause.INPUT_CORRUPT: 1171,
    Cause.SETUP: 1110,
    Cause.EXIT: 1305,
    Cause.START: 1305,
    Cause.SIGNAL: 1200,
    Cause.TIME: 1213,
    Cause.MEMORY: 1212,
    Cause.MEMORY_LIMIT: 1235,
    Cause.OUTPUT_MISSING: 1165,
    Cause.OUTPUT: 1137,
    Cause.OUTPUT_CORRUPT: 1172,
    Cause.OTHER: 1220,
}
_KILLED, _TERMINATED, _NO_SCRIPT, _BAD_MD5 = 1144, 1201, 1149, 1145


class _Made(Struct):
    name: str = ""
    file_guid: str | None = None
    nentries: Any = None


class _Kind(Struct):
    subFiles: list[_Made] = []


class _Files(Struct):
    output: list[_Kind] = []


class _JobReport(Struct):
    """The little of it that goes into the update itself."""

    exitCode: int | None = None
    exitMsg: str | None = None
    files: _Files = msgspec.field(default_factory=_Files)


def _job_report(sandbox: str | None) -> tuple[str | None, _JobReport]:
    text, report, path = None, _JobReport(), f"{sandbox}/{JOB_REPORT}"
    with contextlib.suppress(OSError, RecursionError, ValueError, msgspec.MsgspecError):
        if sandbox and os.path.isfile(path) and not os.path.islink(path) and os.path.getsize(path) <= LARGEST_METADATA:
            with open(path, encoding="utf-8-sig") as file:
                parsed = json.loads(content := file.read())
            text = content
            report = msgspec.convert(parsed, _JobReport)
    return text, report


def _code(ticket: Ticket, ending: Ending) -> int:
    error = ending.error or ""
    if ending.state == State.FINISHED:
        return _CODES[Cause.OUTPUT] if ending.unsent else 0
    if ending.state == State.CANCELLED:
        return _KILLED if ending.verdict == Verdict.KILLED else _TERMINATED
    if ticket.script and not ending.attempt and masked(ticket.script) in error:
        return _NO_SCRIPT
    cause = cause_of(error)
    return _BAD_MD5 if cause == Cause.INPUT_CORRUPT and "be md5:" in error else _CODES[cause]


def _entry(file: File, path: str, guid: str | None) -> dict[str, Any]:
    adler32 = str(Digest("adler32").read(path, size := os.path.getsize(path))).partition(":")[2]
    where = {"surl": masked(file.url), "endpoint": file.storage}
    return {"guid": guid or str(uuid.uuid4()), "fsize": size, "adler32": adler32, **where}


def _diagnosis(text: str | None) -> str | None:
    """The server's tables take no NUL, and JSON no lone surrogate."""
    return text and "".join(it if it.isprintable() else " " for it in text[:500])


def _time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds))


def _usage(ticket: Ticket, ending: Ending) -> dict[str, Any]:
    if not (attempt := ending.attempt) or attempt.started is None:
        return {}
    wall, peak = attempt.wall_seconds or 0, (attempt.peak_memory_bytes or 0) // 1024
    stage_out = max(time.time() - attempt.started - wall, 0)
    return {
        "node": attempt.host,
        "batch_id": ending.job,  # only now, since the server refuses a change, and a job may move to another pilot
        "start_time": _time(attempt.started),
        "end_time": _time(attempt.started + wall),
        "pilot_timing": "|".join(str(round(it)) for it in (0, ending.staged, wall, stage_out, 0, 0)),
        "trans_exit_code": attempt.exit_code,
        "core_count": ticket.cores,
        "n_input_files": ticket.data_files,
        "cpu_consumption_time": round(attempt.cpu_seconds or 0),
        "cpu_consumption_unit": "s",
        "cpu_conversion_factor": 1,
        **dict.fromkeys(("max_rss", "max_pss"), peak or None),
    }


def final_update(ticket: Ticket, ending: Ending, queue: str, send: Send) -> dict[str, Any]:
    error = ending.error or (ending.unsent and f"cannot deliver its log: {ending.unsent}")
    update = {"job_status": "failed", "pilot_error_diag": _diagnosis(error)}
    never_ran = ending.state == State.CANCELLED and not (ending.attempt or ending.verdict)
    if ending.verdict == Verdict.RETURNED or never_ran:
        return update | {"job_sub_status": "pilot_closed"}  # `closed` itself is refused
    metadata, report = _job_report(ending.sandbox)
    made = {file.name: file for kind in report.files.output for file in kind.subFiles}
    entries, code = {}, _code(ticket, ending)
    for file in () if code else ticket.outputs:
        if not file.optional or os.path.exists(f"{ending.sandbox}/{file.name}"):
            entries[file.name] = _entry(file, f"{ending.sandbox}/{file.name}", made.get(file.name, _Made()).file_guid)
    if ticket.log and not ending.unsent:
        summary = f"gapfit {__version__}\njob {ticket.id}: {ending.state}{f': {error}' if error else ''}\n"
        with tempfile.NamedTemporaryFile() as archive:
            write_archive(archive.file, f"tarball_PandaJob_{ticket.id}_{queue}", ending.sandbox, ticket, summary)
            archive.flush()
            send(archive.name, ticket.log.url)
            entries[ticket.log.name] = _entry(ticket.log, archive.name, ticket.log_guid)
    return update | {
        **_usage(ticket, ending),
        "job_status": "failed" if code else "finished",
        "pilot_error_code": code,
        "exe_error_code": report.exitCode or None,
        "exe_error_diag": _diagnosis(report.exitMsg) if report.exitCode else None,
        "n_events": max((it.nentries for it in made.values() if type(it.nentries) is int), default=None),
        "job_output_report": msgspec.json.encode(entries).decode(),
        "meta_data": metadata,
    }
