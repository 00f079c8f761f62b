"""The closing summary of what failed."""

import os

import msgspec

from gapfit.cli.output import label, plain, shorten, tell
from gapfit.launcher.session import Session
from gapfit.payload.states import State
from gapfit.workspace.requests import List, Selection

SHOWN, LINES = 5, 5


def _last_lines(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 4096))
            return file.read().decode(errors="replace").strip().splitlines()[-LINES:]
    except OSError:
        return []


def tell_failures(session: Session, selection: Selection, count: int) -> None:
    failed = session.call(List(msgspec.structs.replace(selection, states=[State.FAILED]), limit=SHOWN)) if count else []
    for payload in failed:
        tell(f"\nFailed: payload {payload.id} ({label(payload)}): {plain(payload.error or '')}")
        for line in _last_lines(f"{payload.sandbox}/stderr") if payload.sandbox else ():
            tell(f"    {shorten(plain(line), 300)}")
    if count > len(failed):
        tell(f"\n... and {count - len(failed)} more: see `gapfit list --state failed`.")
