"""A replay as CSV, so that others can check it and work out their own figures."""

import csv
import re

from gapfit.launcher.simulator.model import Replay

_FORMULA = re.compile(r"\s*[=+@-](?!\d+$)")


def write_schedule(replay: Replay, path: str) -> None:
    # A spreadsheet takes a cell that starts with an apostrophe for text.
    natives = [job._replace(id=f"'{job.id}") if _FORMULA.match(job.id) else job for job in replay.natives]
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["kind", "id", "nodes", "start", "end"])
        for kind, spans in (("native", natives), ("pilot", replay.pilots), ("work", replay.work)):
            writer.writerows((kind, name, nodes, f"{start:.3f}", f"{end:.3f}") for name, nodes, start, end in spans)
