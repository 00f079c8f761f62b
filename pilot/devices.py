"""The GPUs that the scheduler granted, and the variables that show a process only some of them."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

Device = dict[str, str]  # what each vendor's variable calls it

_CUDA, _ROCM, _HIP, _ZERO = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"
VARIABLES = (_ROCM, _CUDA, _HIP, _ZERO)
_NONE = ("", "-1", "NoDevFiles")
_NO_SUCH_DEVICE = "9999"  # to Level Zero, an empty mask means all


def granted_devices() -> list[Device]:
    values = dict(os.environ)
    with contextlib.suppress(OSError):
        # MPICH's mpiexec copies the first node's variables to every rank. Its proxy still has this node's.
        if Path(f"/proc/{os.getppid()}/comm").read_text() == "hydra_pmi_proxy\n":
            entries = Path(f"/proc/{os.getppid()}/environ").read_text(errors="replace").split("\0")
            values.update(entry.partition("=")[::2] for entry in entries)
    lists = {name: values[name].split(",") for name in VARIABLES if values.get(name, "") not in _NONE}
    return [dict(zip(lists, names, strict=True)) for names in zip(*lists.values(), strict=False)]


def visibility(devices: Sequence[Device], variables: Sequence[str]) -> dict[str, str]:
    """The values that show these devices, which may be none."""
    values = {name: ",".join(device[name] for device in devices) for name in variables}
    if _ROCM in values and os.path.exists("/dev/kfd"):
        # On AMD's GPUs these two count among those that the first variable has left.
        values |= {name: ",".join(map(str, range(len(devices)))) for name in (_CUDA, _HIP) if name in values}
    if values.get(_ZERO) == "":
        values[_ZERO] = _NO_SUCH_DEVICE
    return values
