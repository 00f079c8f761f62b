"""simulate."""

import os
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from gapfit.cli import options as o
from gapfit.cli.output import tell
from gapfit.cli.reports import Html, check_outputs, present
from gapfit.launcher.settings import Settings, load_settings
from gapfit.payload.errors import InputError, suggest
lazy from gapfit.launcher.simulator.engine import replay
lazy from gapfit.launcher.simulator.figures import Trial, compare
lazy from gapfit.launcher.simulator.logs import read_log
lazy from gapfit.launcher.simulator.mixes import MIXES
lazy from gapfit.launcher.simulator.schedule import write_schedule

POLICIES = ("gapfit", "no-yield", "none")


def simulate(
    log: Annotated[str, Argument(help="A log in SWF, or the output of sacct. It may be gzipped, or -.")],
    nodes: Annotated[int | None, Option(min=1, max=10**7, metavar="N", help="By default from the SWF header.")] = None,
    cores_per_node: Annotated[int | None, Option(min=1, metavar="N", help="By default from the SWF header.")] = None,
    mix: Annotated[str, Option(metavar="NAME", help="The payloads: mixed, long or checkpointed.")] = "mixed",
    policy: Annotated[str, Option(metavar="NAME", help="gapfit, no-yield (never gives back), or none.")] = "gapfit",
    seed: Annotated[int, Option(min=0, max=2**63 - 1, metavar="N", help="For the payloads' run times.")] = 0,
    schedule: Annotated[str | None, Option(metavar="FILE", help="Write every job, pilot and payload as CSV.")] = None,
    save: Annotated[str | None, Option(metavar="FILE", help="Keep the figures, for `gapfit report FILE`.")] = None,
    html: Html = None,
    folder: o.Dir = o.DEFAULT_DIR,
    config: Annotated[str | None, Option(metavar="FILE", help="Settings to try; gapfit.toml is not read.")] = None,
    as_json: o.Json = False,
) -> None:
    """Replay a scheduler's log: what gapfit would harvest on that machine, and at what cost to others."""
    for kind, word, known in (("mix", mix, list(MIXES)), ("policy", policy, list(POLICIES))):
        if word not in known:
            raise InputError(f"there is no {kind} {word!r}: {suggest(word, known)}")
    check_outputs([log, config], [schedule, save, html])
    settings = load_settings(config) if config else Settings()
    yields = settings.yields and policy != "no-yield"
    settings = msgspec.structs.replace(settings, mode="backfill", budget_node_hours=None, yields=yields)
    machine = read_log(log, nodes, cores_per_node)
    if warning := machine.overload():
        tell(warning)
    name = "standard input" if log == "-" else os.fsencode(os.path.basename(log)).decode(errors="replace")
    trial = Trial(name, policy, None if policy == "none" else mix, seed)
    baseline = replay(machine.jobs, machine.nodes, settings, None, seed)
    result = replay(machine.jobs, machine.nodes, settings, trial.mix, seed) if trial.mix else baseline
    found = compare(machine, trial, result, baseline)
    if schedule:
        write_schedule(result, schedule)
    if save:
        Path(save).write_bytes(msgspec.json.encode(found) + b"\n")
    present(found, name, html, as_json)
