"""What became of the node-hours, in a real run or a simulated one. `--json` prints this, and `--save` writes it."""

from typing import Annotated

from msgspec import Meta, Struct

Amount = Annotated[float, Meta(ge=0, le=1e15)]
Moment = Annotated[float, Meta(ge=-1e10, le=1e11)]


class NodeHours(Struct):
    offered: Amount | None  # idle or ours while the machine was watched; None if it never was
    charged: Amount  # the sum of the next three
    harvested: Amount
    running: Amount
    wasted: Amount
    given_back: Amount


class Waste(Struct):
    """The parts of the wasted node-hours."""

    cut_short: Amount
    failed: Amount
    idle: Amount  # in a pilot: while it started or ended, or had no payload that fitted


class Change(Struct):
    """Seconds of other users' wait."""

    without_pilots: Amount
    with_pilots: Amount
    percent: float | None  # None if nobody waited without pilots


class Simulation(Struct):
    log: str
    nodes: int
    jobs: int
    warm_up: int  # the first of those, which are not measured
    dropped: dict[str, int]  # by reason
    policy: str
    mix: str | None
    seed: int
    idle_without_pilots: Amount  # node-hours, of which the next two are percentages
    harvest: float | None  # kept work, less what other users lost
    waste: float | None
    wait: Change
    wide_wait: Change  # weighted by each job's nodes


class Report(Struct):
    start: Moment | None  # None until a pilot has run, or the machine was watched
    end: Moment | None
    node_hours: NodeHours
    waste: Waste | None  # None: not known
    idle: dict[str, Amount]  # node-hours that no pilot took, by cause, largest first
    pilots: int  # that started
    pilots_given_back: int
    timeline: list[tuple[Amount, Amount, Amount]]  # mean nodes of others, pilots and idle, in equal steps of time
    simulation: Simulation | None = None
