"""Hold one job to the rules, whichever command brought it."""

import math

from gapfit.launcher.rules import qsub
from gapfit.launcher.rules.model import OPTIONS, Refusal, Rules, Scope
from gapfit.payload.units import plural

_EXAMPLES = {"nodes": "COUNT", "walltime": "HH:MM:SS"}


def admit(rules: Rules, job: qsub.Job, command: str) -> dict[str, str]:
    """The defaults that the job must be given. Raises Refusal if it breaks a rule even with those."""
    if rules.submit_with not in (None, command):
        raise Refusal(f"this site takes jobs only through {rules.submit_with}: please submit it with that")
    options = dict(job.options)
    if not options.get("account", "-").strip():  # it would override a default
        raise Refusal("the account is empty: please name one, or leave -A out")
    for name in ("queue", "account", "nodes"):
        if name not in options and name not in job.unclear and (value := rules.default(name, options)):
            options[name] = value
    scopes = rules.scopes(options)
    nodes = _nodes(scopes, options, job.unclear.get("nodes"))
    strictest = min(scopes, key=lambda scope: scope.longest(nodes))
    if "walltime" not in options and (time := rules.default("walltime", options)):
        options["walltime"] = qsub.clock(min(time, strictest.longest(nodes)))
    for scope in scopes:
        if missing := [name for name in scope.require if not options.get(name, "").partition("@")[0].strip()]:
            raise Refusal(f"every job {scope.whom} must give its {' and '.join(missing)}: {_add(*missing)}")
    _check_walltime(strictest, nodes, options.get("walltime"), job.unclear.get("walltime"))
    return {name: value for name, value in options.items() if name not in job.options}


def _add(*names: str) -> str:
    return "please add " + " ".join(OPTIONS[name] + _EXAMPLES.get(name, name.upper()) for name in names)


def _nodes(scopes: list[Scope], options: dict[str, str], unclear: str | None) -> int:
    """The job's nodes, checked. They are only counted if some rule depends on them."""
    if not (bound := [scope for scope in scopes if scope.counts_nodes]):
        return 1
    if unclear:
        raise Refusal(f"limits {bound[0].whom} count nodes, and {unclear} hides them: please use -l nodes=COUNT")
    nodes = qsub.count(options.get("nodes", "1"))
    for scope in bound:
        asks = f"it asks for {plural(nodes, 'node')}"
        if scope.max_nodes and nodes > scope.max_nodes:
            raise Refusal(f"{asks}, and the limit {scope.whom} is {scope.max_nodes}: please ask for fewer")
        if nodes < scope.min_nodes:
            raise Refusal(f"{asks}, and the least {scope.whom} is {scope.min_nodes}: please ask for more")
    return nodes


def _check_walltime(scope: Scope, nodes: int, walltime: str | None, unclear: str | None) -> None:
    if (longest := scope.longest(nodes)) == math.inf:
        return
    size = f" on {plural(nodes, 'node')}" if longest < scope.max_walltime else ""
    limit = f"the limit{size} {scope.whom} is {qsub.clock(longest)}"
    if unclear:
        raise Refusal(f"{unclear} hides its walltime, and {limit}: please use -l walltime=HH:MM:SS alone")
    if walltime is None:
        raise Refusal(f"it gives no walltime, and {limit}: {_add('walltime')}")
    if (seconds := qsub.seconds(walltime)) > longest:
        raise Refusal(f"it asks for a walltime of {qsub.clock(seconds)}, and {limit}: please ask for less")
