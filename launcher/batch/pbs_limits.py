"""Which of PBS's queued jobs a limit holds back.

A job's comment names its limit only while nodes are free. Once pilots have filled them it blames the nodes, and
believing that would end one pilot after another for a job that cannot start.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache

from gapfit.launcher.batch.pbs_output import Record, owner
from gapfit.launcher.batch.pbs_site import Site, job_limits

_REMEMBERED = 3600.0


class Limited:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[float, set[str]]] = {}  # when a limit was named, and what its owner then ran

    def among(self, site: Site, jobs: Mapping[str, Record], now: float) -> set[str]:
        """A limit that was named is taken to hold until one of the owner's jobs ends, or for an hour."""
        running = defaultdict[str, set[str]](set)
        for number, job in jobs.items():
            if job.get("job_state") == "R":
                running[owner(job)].add(number)

        @cache
        def at_max_run(user: str, queue: str) -> bool:
            here = sum(jobs[number].get("queue") == queue for number in running[user])
            in_queue, in_all = (job_limits(record, user)[1] for record in (site.queues.get(queue, {}), site.server))
            return here >= in_queue or len(running[user]) >= in_all

        queued = {number: job for number, job in jobs.items() if job.get("job_state") in ("Q", "B")}
        self._seen = {
            number: (when, ran)
            for number, (when, ran) in self._seen.items()
            if number in queued and now < when + _REMEMBERED and ran <= running[owner(queued[number])]
        }
        for number, job in queued.items():
            if "limit" in str(job.get("comment")):
                self._seen[number] = now, running[owner(job)]
        return {number for number, job in queued.items() if at_max_run(owner(job), job["queue"])} | self._seen.keys()
