"""A PanDA server as a source."""

import math
import socket
from typing import Any

import msgspec

from gapfit.launcher.sources.base import Answer, Ending, Offer, Send, Source, Update, Want
from gapfit.launcher.sources.panda.client import Client, Envelope, without_nulls
from gapfit.launcher.sources.panda.jobs import Job
from gapfit.launcher.sources.panda.offers import decode_ticket, make_offer
from gapfit.launcher.sources.panda.places import Places
from gapfit.launcher.sources.panda.results import final_update
from gapfit.launcher.sources.settings import SourceSettings
from gapfit.payload.states import State
from gapfit.stagers import PassingError, StagingError
from gapfit.stagers.credentials import Credentials
from gapfit.stagers.secrets import scrubbed

_EMPTY = "No jobs in PanDA"  # only these words tell an empty queue from an error
# What a payload wrote can be more than the server's tables take, and it then refuses the result with it, for good.
_PAYLOADS_OWN = dict.fromkeys(("meta_data", "n_events", "exe_error_code", "exe_error_diag", "pilot_error_diag"))
_TRIES_IN_FULL = 3
_URGENT = 800
_STATUSES = {State.ASSIGNED: "starting", State.RUNNING: "running", State.STAGING_OUT: "transferring"}


def _answer(item: Any) -> Answer | str:
    """`success` alone does not mean that it was stored."""
    try:
        envelope = msgspec.convert(item, Envelope)
    except msgspec.ValidationError:
        return "the server's answer cannot be read"
    data = envelope.data if isinstance(envelope.data, dict) else {}
    if not envelope.success or data.get("StatusCode") != 0:
        return scrubbed(envelope.message or f"status code {data.get('StatusCode')}")
    return Answer.UNWANTED if {"tobekilled", "alreadydone"} & {*str(data.get("command")).split(",")} else Answer.TAKEN


class Panda(Source):
    # The server takes 15 to 40 ms for each job, and gives up on a job after two hours of silence.
    most_taken, most_told = 500, 250
    rate, slowest_beat = 5.0, 1800.0

    def __init__(self, settings: SourceSettings, credentials: Credentials) -> None:
        super().__init__(settings, credentials)
        self._client, self._places = Client(settings, credentials), Places(settings.storage, credentials)

    def _refusal(self, envelope: Envelope) -> StagingError:
        return StagingError(f"{self.settings.url} refused: {scrubbed(envelope.message or 'it gave no reason')}")

    def check(self) -> str:
        self.report([])  # needs the same role as all else
        return f"{self.settings.url} accepts our credential. It cannot say whether it knows {self.settings.queue}"

    def longest_wait(self, priority: int) -> float:
        return 3600.0 * (3 if priority >= _URGENT else 46)  # the server allows 4 and 48 hours

    def acquire(self, want: Want) -> bytes | None:
        settings = self.settings
        arguments = {
            "site_name": settings.queue,
            "n_jobs": want.payloads,
            "prod_source_label": settings.label,
            "resource_type": settings.resource_type,
            "remaining_time": max(int(want.seconds), 1) if want.seconds < math.inf else None,
            "memory": want.size.memory and want.size.memory // 2**20,
            "node": socket.gethostname(),
            "scheduler_id": "gapfit",
        }
        envelope, reply = self._client.call("pilot/acquire_jobs", arguments)
        if envelope.success or envelope.message == _EMPTY:
            return reply if envelope.success else None
        raise self._refusal(envelope)

    def unpack(self, reply: bytes) -> list[Offer]:
        data = msgspec.json.decode(reply, type=Envelope).data
        offers = []
        for fields in (data.get("jobs") if isinstance(data, dict) else None) or ():
            try:
                job = Job(fields)
            except LookupError, TypeError, ValueError:
                continue  # with no id there is no way to answer for it, and the server's time-out takes it back
            offers.append(make_offer(job, self.settings, self._places))
        return offers

    def destination(self, ticket: bytes) -> str:
        return log.url if (log := decode_ticket(ticket).log) else ""

    def conclude(self, ticket: bytes, ending: Ending, send: Send) -> bytes:
        return msgspec.json.encode(final_update(decode_ticket(ticket), ending, self.settings.queue, send))

    def report(self, updates: list[Update]) -> list[Answer | str]:
        items, lasts = [], []
        for update in updates:
            ticket, news = decode_ticket(update.ticket), {"job_status": _STATUSES[update.state], "node": update.host}
            who = {"job_id": ticket.id, "attempt_nr": ticket.attempt, "site_name": self.settings.queue}
            news = msgspec.json.decode(update.result) if update.result else news
            items.append(without_nulls(who | news))
            # The first that the server can store wins, so a passing fault of its own costs nothing.
            if update.result and update.refusals >= _TRIES_IN_FULL:
                items.append(without_nulls(who | news | _PAYLOADS_OWN))
            lasts.append(len(items) - 1)
        envelope, _ = self._client.call("pilot/update_jobs_bulk", {"job_list": items})
        if not envelope.success and envelope.data == [] and items:  # it stopped at one of them, and does not say which
            return [str(self._refusal(envelope))] * len(updates)
        if not envelope.success:
            raise self._refusal(envelope)
        if not isinstance(envelope.data, list) or len(envelope.data) != len(items):
            raise PassingError(f"{self.settings.url} did not answer for each job")
        return [_answer(envelope.data[index]) for index in lasts]


SOURCE = Panda
