"""status, list, show, logs and why."""

import io
import itertools
import os
import shutil
import sys
import time
from typing import Annotated, BinaryIO

import msgspec
from typer import Option

from gapfit.cli import options as o
from gapfit.cli.output import command_text, counted, emit, gap_text, label, plain, table, tell
from gapfit.launcher.explain import absence
from gapfit.launcher.session import Session
from gapfit.payload.errors import InputError
from gapfit.payload.groups import span
from gapfit.payload.model import ALL_RANKS, Part, Payload, Streams
from gapfit.payload.states import UNFINISHED
from gapfit.payload.units import format_duration, format_size, plural
from gapfit.workspace.records import Rank
from gapfit.workspace.requests import Detail, Overview, Show, StagingStatus, Status, Why


def _open(folder: str) -> Session:
    if not (session := Session(folder)).exists():
        tell(f"There is no workspace at {session.root}: nothing was submitted here.")
    return session


def _staging_rows(staging: StagingStatus) -> list[tuple[str, str]]:
    rows = [("On hold", f"no new work, and no outputs: {plain(staging.hold)}")] if staging.hold else []
    if staging.cache_bytes:
        rows.append(("Cache", f"{format_size(staging.cache_bytes)} of {format_size(staging.cache_size or 0)}"))
    for it in staging.transfers:
        far = format_size(it.bytes_done)
        if it.bytes_total:
            far = f"{100 * it.bytes_done // it.bytes_total}% of {format_size(it.bytes_total)}"
        note = f" (waiting: {it.waiting})" if it.waiting else ""
        rows.append(("Fetching" if it.direction == "in" else "Sending", plain(f"{far}, {it.url}{note}")))
    rest = "more" if staging.transfers else "waiting"
    return rows + [("Transfers", f"{staging.more_transfers} {rest}")] * bool(staging.more_transfers)


def _status_text(overview: Overview) -> str:
    launcher = overview.launcher
    rows = [("Payloads", counted(overview.payloads)), ("Pilots", counted(overview.pilots))]
    if launcher.state in ("running", "draining"):
        rows.append(("Launcher", f"{launcher.state}, as pid {launcher.pid} on {launcher.host}"))
    else:
        rows.append(("Launcher", absence(launcher) or "" if launcher.state == "dead" else "not running"))
    if launcher.error:
        rows.append(("Scheduler", plain(launcher.error)))
    rows += [("Source", plain(news)) for news in launcher.source]
    if overview.unreported:
        rows.append(("Source", f"It has yet to get {plural(overview.unreported, 'result')}."))
    if launcher.surveyed:
        age = format_duration(round(time.time() - launcher.surveyed))
        rows.append(("Gaps", f"{'; '.join(map(gap_text, launcher.gaps)) or 'none'} ({age} ago)"))
    if overview.node_hours_spent:
        rows.append(("Spent", f"{overview.node_hours_spent:g} node-hours"))
    rows += _staging_rows(overview.staging)
    for campaign in overview.campaigns:
        rows.append(
            ("Campaign", f"{plain(campaign.name)}: {counted(campaign.payloads)}{' (paused)' * campaign.paused}")
        )
    return table(rows)


def status(
    watch: Annotated[bool, Option("--watch", help="Keep it up to date, until Ctrl-C.")] = False,
    campaign: o.Campaign = None,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """Counts of payloads and pilots, and the launcher's state."""
    session, request = _open(folder), Status(o.selection(None, campaign).campaign)
    while True:
        overview = session.call(request)
        clear = "\x1b[H\x1b[2J" * (watch and sys.stdout.isatty())
        emit(overview) if as_json else print(clear + _status_text(overview), flush=True)
        if not watch:
            return
        time.sleep(2)


def list_(
    targets: o.Targets = None,
    states: o.States = None,
    campaign: o.Campaign = None,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """One line for each payload."""
    pages = _open(folder).payloads(o.selection(targets, campaign, states))
    if as_json:
        lead = b"["
        for page in pages:
            sys.stdout.buffer.write(lead + msgspec.json.encode(page)[1:-1])
            lead = b","
        sys.stdout.buffer.write(b"]\n" if lead == b"," else b"[]\n")
        return
    rows: list[tuple[object, ...]] = [("ID", "STATE", "EXIT", "TRIES", "TIME", "HOST", "PAYLOAD", "ERROR")]
    for page in pages:
        for it in page:
            wall = None if it.wall_seconds is None else format_duration(it.wall_seconds)
            others = len({rank.host for rank in it.processes} - {it.host, None})
            host = f"{it.host}+{others}" if others else it.host
            rows.append((it.id, it.state, it.exit_code, it.attempts, wall, host, label(it), plain(it.error or "")))
        print(table(rows))
        rows = []


def _flat(detail: Detail) -> dict[str, object]:
    history = [
        msgspec.structs.asdict(attempt) | {"sandbox": sandbox, "processes": ranks}
        for (attempt, sandbox), ranks in zip(detail.history, detail.processes, strict=True)
    ]
    rest = {"submit_dir": detail.submit_dir, "retries_left": detail.retries_left, "history": history}
    return msgspec.structs.asdict(detail.payload) | msgspec.structs.asdict(detail.summary) | rest


def _part_rows(title: str, part: Part) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = [(title, command_text(part.command or "the payload's command"))]
    rows += [("  env", f"{name}={value}") for name, value in part.env.items()]
    return [*rows, ("  cwd", part.cwd), ("  hosts", " ".join(part.hosts))]


def _group_rows(payload: Payload) -> list[tuple[str, object]]:
    rows, first = [], 0
    for part in payload.parts:
        rows += _part_rows(span(first, first + part.ranks - 1), part)
        first += part.ranks
    rows += [row for part in payload.coprocesses for row in _part_rows("coprocess", part)]
    reader = "every rank" if payload.stdin_rank == ALL_RANKS else f"rank {payload.stdin_rank}"
    return [
        *rows,
        ("launcher", command_text(payload.launcher)),
        ("stdin", payload.stdin and f"{payload.stdin}, to {reader}"),
        ("streams", payload.streams != Streams.MERGED and payload.streams),
        ("ranks", payload.ranks > 1 and payload.ranks),
        ("nodes", payload.nodes),
    ]


def _rank_text(rank: Rank) -> str:
    facts = {"pid": rank.pid, "on": rank.host, "exit code": rank.exit_code}
    return " ".join(f"{name} {value}" for name, value in facts.items() if value is not None).replace(" exit", ", exit")


def _detail_text(detail: Detail) -> str:
    summary, payload, saves = detail.summary, detail.payload, detail.payload.checkpoint
    rows = [
        ("id", summary.id),
        ("name", summary.name),
        ("campaign", summary.campaign),
        ("state", summary.state),
        ("error", summary.error),
        ("command", command_text(payload.command)),
        ("wrapper", command_text(payload.wrapper)),
        ("setup", payload.setup),
        *(("env", f"{name}={value}") for name, value in payload.env.items()),
        ("cwd", payload.cwd),
        *(("input", f"{item.name} <- {item.url}") for item in payload.inputs),
        *(("output", f"{item.name} -> {item.url or 'stays in the sandbox'}") for item in payload.outputs),
        *_group_rows(payload),
        ("cores", payload.cores),
        ("gpus", payload.gpus),
        ("memory", payload.memory and format_size(payload.memory)),
        ("time", payload.time and format_duration(payload.time)),
        ("timeout", payload.timeout and format_duration(payload.timeout)),
        ("checkpoint", saves and f"signal {saves.signal}, {format_duration(saves.grace)} ahead"),
        ("retries", payload.retries and f"{detail.retries_left} left of {payload.retries}"),
        ("priority", payload.priority),
        ("submitted in", detail.submit_dir),
    ]
    for (attempt, sandbox), ranks in zip(detail.history, detail.processes, strict=True):
        text = (
            f"{attempt.outcome or 'running'}{f' ({attempt.error})' if attempt.error else ''}, in pilot {attempt.pilot}"
        )
        text += f", worker {attempt.rank} on {attempt.host}" if attempt.host else ""
        rows.append((f"attempt {attempt.number}", text))
        if attempt.started:
            rows.append(("  started", time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(attempt.started))))
        if attempt.wall_seconds is not None:
            times = f"{format_duration(attempt.wall_seconds)} wall, {format_duration(attempt.cpu_seconds or 0)} CPU"
            rows.append(("  used", f"{times}, {(attempt.peak_memory_bytes or 0) / 1e6:.0f} MB at peak"))
        rows += [(f"  rank {rank.rank}", _rank_text(rank)) for rank in ranks]
        rows.append(("  sandbox", sandbox))
    return table((name, plain(str(value))) for name, value in rows if value)


def show(
    target: o.Target,
    campaign: o.Campaign = None,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """One payload in full, with each of its attempts."""
    detail = _open(folder).call(Show(o.selection([target], campaign)))
    emit(_flat(detail)) if as_json else print(_detail_text(detail))


def _copy_from(path: str, offset: int, sink: BinaryIO) -> int:
    """Returns the new offset."""
    if not os.path.exists(path):
        return offset
    with open(path, "rb") as file:
        file.seek(offset)
        shutil.copyfileobj(file, sink)
        sink.flush()
        return file.tell()


def logs(
    target: o.Target,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing until the payload ends.")] = False,
    attempt: Annotated[int | None, Option(min=1, help="This attempt; by default the last.")] = None,
    campaign: o.Campaign = None,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """A payload's stdout and stderr, each on the same stream."""
    session, request = _open(folder), Show(o.selection([target], campaign))
    held = {"stdout": io.BytesIO(), "stderr": io.BytesIO()}
    sinks: dict[str, BinaryIO] = dict(held) if as_json else {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
    offsets: dict[str, int] = {}
    first = attempt
    while True:
        detail = session.call(request)
        if attempt and attempt > len(detail.history):
            raise InputError(
                f"there is no attempt {attempt}: payload {detail.summary.id} has had {len(detail.history)}"
            )
        first = first or len(detail.history)
        ranks = range(detail.payload.ranks if detail.payload.streams == Streams.LOCAL else 0)
        for _, sandbox in detail.history[max(first - 1, 0) : attempt]:
            for (name, sink), ending in itertools.product(sinks.items(), ["", *(f".{rank}" for rank in ranks)]):
                path = f"{sandbox}/{name}{ending}"
                offsets[path] = _copy_from(path, offsets.get(path, 0), sink)
        if not (follow and detail.summary.state in UNFINISHED):
            break
        time.sleep(0.3)
    if not detail.history:
        tell(f"Payload {detail.summary.id} has not started: it is {detail.summary.state}.")
    if as_json:
        emit({name: sink.getvalue().decode(errors="replace") for name, sink in held.items()})


def why(
    targets: o.Targets = None,
    campaign: o.Campaign = None,
    folder: o.Dir = o.DEFAULT_DIR,
    config: o.Config = None,
    as_json: o.Json = False,
) -> None:
    """Why payloads are not starting."""
    explanation = _open(folder).call(Why(o.selection(targets, campaign)))
    emit(explanation) if as_json else print("\n".join(map(plain, explanation.reasons)))
