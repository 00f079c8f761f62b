"""Turn a job into a payload."""

import fnmatch
import re
import shlex

import msgspec
from msgspec import Struct

from gapfit.launcher.sources.base import Offer
from gapfit.launcher.sources.panda.jobs import File, Job
from gapfit.launcher.sources.panda.places import Places
from gapfit.launcher.sources.settings import Software, SourceSettings
from gapfit.payload import fields, files
from gapfit.payload.errors import InputError
from gapfit.payload.files import Input, Output
from gapfit.payload.model import Payload

SECRETS = "panda_secrets.json"
# The server's figure is a little under what most jobs of the task have taken, so many rightly take more.
MEMORY_LEEWAY = 2.0
_SOFTWARE = {"release": "swRelease", "package": "homepackage", "platform": "cmtConfig", "container": "container_name"}


class Ticket(Struct, omit_defaults=True):
    id: int
    attempt: int
    cores: int = 1
    inputs: list[str] = []
    outputs: list[File] = []
    log: File | None = None
    log_guid: str = ""
    script: str | None = None  # the URL of its transformation
    secretive: bool = False
    data_files: int = 0  # among its inputs


decode_ticket = msgspec.msgpack.Decoder(Ticket).decode


def _software(job: Job, table: dict[str, Software]) -> Software:
    """The first entry that matches, with the job's own words filled in as text."""
    words = {name: fields.text(job.text(field)) for name, field in _SOFTWARE.items()}
    wanted = words["container"] or words["release"]
    entry = next((entry for pattern, entry in table.items() if fnmatch.fnmatchcase(wanted, pattern)), None)
    if entry is None:
        if words["container"] or (wanted and table):
            raise InputError(f"no entry under [software] matches {wanted!r}")
        return Software()
    exports = "".join(f"export PANDA_{name.upper()}={shlex.quote(word)}\n" for name, word in words.items())
    wrapper = [re.sub(rf"\{{({'|'.join(words)})\}}", lambda it: words[it[1]], word) for word in entry.wrapper]
    return Software(entry.setup and exports + entry.setup, wrapper)


def _name(text: str) -> str:
    if files.is_glob(text) or files.sandbox_name(text) != text:
        raise InputError(f"{text!r} cannot be the name of a file in its sandbox")
    return text


def _translate(job: Job, offer: Offer, settings: SourceSettings, places: Places) -> None:
    job.check_protocol()
    software, sources, targets = _software(job, settings.software), job.inputs(), job.outputs()
    places.find(sources, targets)
    log = next((file for file in targets if file.name == job.text("logFile")), None)
    made = [file for file in targets if file is not log]
    inputs = [Input(file.url, _name(file.name), file.checksum) for file in sources]
    if not (program := job.text("transformation").strip()):
        raise InputError("it has no transformation")
    if script := program if files.scheme_of(program) in ("http", "https") else None:
        inputs.append(files.make_input({"url": files.location(script, "/")}))
        program = "chmod +x {0} && {0}".format(shlex.quote(f"./{inputs[-1].name}"))
    else:
        program = shlex.quote(program)
    extra = job.lists() | ({SECRETS: job.text("secrets").encode()} if job.text("secrets") else {})
    names = [it.name for it in files.refuse_repeats(inputs + [Input("", _name(name)) for name in extra])]
    env = {"PandaID": str(job.id), "PanDA_AttemptNr": str(job.attempt), "PanDA_TaskID": job.text("taskID")}
    env["PANDA_OUTPUTS"] = ",".join(file.name for file in made)
    limit, usual = (max(job.number(name), 0) for name in ("maxWalltime", "maxCpuCount"))
    offer.payload = Payload(
        fields.text(f"{program} {job.text('jobPars')}".strip()),
        offer.payload.name,
        env={name: fields.text(value) for name, value in env.items()},
        setup=software.setup,
        wrapper=software.wrapper,
        inputs=inputs,
        outputs=[Output(_name(file.name), file.url, file.optional) for file in made],
        cores=max(job.number("coreCount"), 1),
        memory=max(job.number("minRamCount"), 0) * 2**20,
        leeway=MEMORY_LEEWAY,
        time=min(filter(None, (limit, usual)), default=None),
        timeout=limit or None,
        priority=job.number("currentPriority"),
    )
    about = offer.payload.cores, names, made, log, job.text("logGUID"), script, SECRETS in extra, len(sources)
    offer.ticket, offer.files = msgspec.msgpack.encode(Ticket(job.id, job.attempt, *about)), extra


def make_offer(job: Job, settings: SourceSettings, places: Places) -> Offer:
    """The jobs of one task are one campaign, so that each tells how long the others take."""
    campaign = f"task-{job.text('taskID')}" if job.text("taskID") else settings.queue
    payload = Payload(job.text("transformation"), f"panda-{job.id}")
    offer = Offer(campaign, payload, msgspec.msgpack.encode(Ticket(job.id, job.attempt)))
    try:
        _translate(job, offer, settings, places)
    except InputError as error:
        offer.refusal = str(error)
    return offer
