"""A replay as CSV, so that others can check it and work out their own figures."""

import csv
import re

from gapfit.launcher.simulator.model import Replay

_FORMULA = re.compile(r"\s*[=+@-](?!\d+$)")


def write_schedule(replay: Replay, path: str) -> None:
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["kind", "id", "nodes", "start", "end"])
        # A spreadsheet takes a cell that starts with an apostrophe for text.
        writer.writerows(("native", "'" * bool(_FORMULA.match(name)) + name, *rest) for name, *rest in replay.natives)
        for kind, spans in (("pilot", replay.pilots), ("work", replay.work)):
            file.writelines(f"{kind},{name},{nodes},{start:.3f},{end:.3f}\n" for name, nodes, start, end in spans)
