"""Runs the transfers of payloads that are staging in or out. What is to be done is read from their states."""

import itertools
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from gapfit.launcher.pilots.delivery import Delivery
from gapfit.launcher.pilots.intake import Intake
from gapfit.launcher.pilots.lanes import Lanes, Transfer
from gapfit.launcher.pilots.post import Post
from gapfit.launcher.pilots.warden import Warden
from gapfit.launcher.settings import Settings
from gapfit.payload.files import masked
from gapfit.payload.units import plural
from gapfit.stagers.base import Stagers
from gapfit.stagers.cache import DISK_FULL
from gapfit.stagers.deliver import Parcel, deliver
from gapfit.stagers.meter import Meter
from gapfit.workspace.owner import Owner
from gapfit.workspace.requests import Retry, StagingStatus, Submit, TransferStatus

SHOWN = 20  # transfers, in each direction


class Staging:
    def __init__(self, owner: Owner, post: Post, settings: Settings) -> None:
        self._warden = warden = Warden(owner, settings.credentials)
        self._lanes = {way: Lanes(owner, settings.staging, warden) for way in ("in", "out")}
        self.credentials, self._confirm = warden.credentials, owner.confirm
        self._stagers = stagers = Stagers(warden.credentials)
        self._intake = Intake(owner, post, self._lanes["in"], stagers, settings.staging)
        self._delivery = Delivery(owner, self._lanes["out"], stagers, self._intake.supply.distrust)
        for kind in (Submit, Retry):
            owner.handlers[kind] = partial(self._afresh, owner.handlers[kind])

    def collect(self) -> None:
        self._warden.tend()
        for lanes in self._lanes.values():
            lanes.collect()
        self._intake.step()

    def start(self) -> None:
        self._delivery.start()
        for lanes in self._lanes.values():
            lanes.start()

    def add(self, transfer: Transfer) -> None:
        """An upload that is no payload's output."""
        self._lanes["out"].add(transfer)

    def send(self, path: str, url: str, meter: Meter) -> None:
        """One try, in such a transfer."""
        deliver(self._stagers[url], Parcel(path, path, url), self._confirm, meter)

    def distrust(self) -> None:
        """New payloads have come, and expect their inputs as they are now."""
        self._intake.distrust()

    def close(self) -> None:
        self._warden.close()
        for lanes in self._lanes.values():
            lanes.close()

    def status(self) -> StagingStatus:
        supply, shown = self._intake.supply, []
        for way, lanes in self._lanes.items():
            cramped = (supply.transfers[source] for source in supply.cramped if way == "in")
            for it in itertools.islice(itertools.chain(lanes.running, lanes.delayed(), cramped), SHOWN):
                fault = None if it in lanes.running else it.fault
                shown.append(TransferStatus(way, masked(it.url), it.meter.done, it.meter.size, fault))
        more = max(len(supply.transfers) + self._delivery.pending - len(shown), 0)
        return StagingStatus(shown, more, supply.cache.used, supply.cache.cap, self._warden.problem)

    def reasons(self) -> list[str]:
        """What holds transfers up."""
        supply, reasons = self._intake.supply, []
        if problem := self._warden.problem:
            reasons.append(f"No new work is taken and outputs are held, until the credentials are good: {problem}.")
        for way, verb in (("in", "fetch"), ("out", "deliver")):
            if delayed := list(self._lanes[way].delayed()):
                first = f"{masked(delayed[0].url)}: {delayed[0].fault}"
                reasons.append(f"Will try again to {verb} {plural(len(delayed), 'file')}, such as {first}.")
        causes = Counter(supply.transfers[source].fault for source in supply.cramped)
        reasons += [f"No room yet for {plural(count, 'input')}: {cause}." for cause, count in causes.items()]
        if count := len(self._intake.cramped):
            reasons.append(f"No room yet for the inputs in the sandboxes of {plural(count, 'payload')}: {DISK_FULL}.")
        if count := len(supply.transfers):
            reasons.append(f"Fetching {plural(count, 'input')}: `gapfit status` shows how far.")
        return reasons

    def _afresh(self, handle: Callable[[Any], Any], request: Submit | Retry) -> Any:
        self.distrust()
        return handle(request)
