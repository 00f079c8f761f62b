"""A payload as it is stored and run: checked, with absolute paths and times in seconds."""

from signal import SIGUSR1

from msgspec import Struct, msgpack

from gapfit.payload.files import Input, Output


class Checkpoint(Struct, frozen=True):
    signal: int = int(SIGUSR1)
    grace: float = 30.0


class Payload(Struct, frozen=True, omit_defaults=True, gc=False):
    command: str | list[str]
    name: str | None = None
    env: dict[str, str] = {}
    setup: str | None = None
    wrapper: list[str] = []
    cwd: str | None = None
    inputs: list[Input] = []
    outputs: list[Output] = []
    cores: int = 1
    time: float | None = None
    timeout: float | None = None
    retries: int = 0
    priority: int = 0
    checkpoint: Checkpoint | None = None

    def content(self) -> tuple[object, ...]:
        """What it computes. The other fields say how to schedule it, and changing them reruns nothing."""
        return self.command, self.env, self.setup, self.wrapper, self.cwd, self.inputs, self.outputs


decode_payload = msgpack.Decoder(Payload).decode


class Origin(Struct, frozen=True):
    """Where, and with what environment, a campaign was submitted."""

    folder: str
    env: dict[bytes, bytes]


def sandbox_path(pilot_folder: str, payload: int, attempt: int) -> str:
    """Sharded, since parallel file systems are slow in large directories."""
    return f"{pilot_folder}/sandboxes/{payload // 1000}/{payload}.{attempt}"
