"""The launcher's record of the machine, from which the report's timeline is drawn."""

from gapfit.workspace.records import Sample
from gapfit.workspace.store import Store


class Sampler:
    def __init__(self, store: Store) -> None:
        self._store = store
        last = store.query("SELECT * FROM samples ORDER BY time DESC LIMIT 1")
        self._last = Sample(*last[0]) if last else Sample(0, 0, 0, 0, "")

    def add(self, sample: Sample) -> None:
        if sample[1:] != self._last[1:]:
            self._last = sample._replace(time=max(sample.time, self._last.time))  # the clock can step back
            self._store.query("REPLACE INTO samples VALUES (?,?,?,?,?)", *self._last)

    def look_away(self, time: float, cause: str) -> None:
        if any(self._last[1:4]):
            self.add(Sample(time, 0, 0, 0, cause))
