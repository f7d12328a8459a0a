"""The memory of devices that are only described, as in --fit 4x24GB."""

import math
import re

from nybble_model.errors import NybbleError

_DRIVER_BYTES = 500_000_000  # an allowance for what CUDA itself takes on a GPU; a server measures it
_MOST_DEVICES = 1024
_DEVICES = re.compile(
    r"""(?: (?P<count> [0-9]{1,9} ) \s* [x\u00d7] \s* )?
        (?P<size> [0-9]{1,15} (?:\.[0-9]*)? | \.[0-9]+ ) \s*
        (?P<prefix> [kmgt] ) (?P<binary> i? ) b""",
    re.VERBOSE,
)


def usable_on(device_bytes: int, share: float = 0.9, *, on_gpu: bool = True) -> int:
    """What a server may use of an idle device of that size, at a --gpu-memory-utilization of `share`."""
    free_bytes = device_bytes - _DRIVER_BYTES if on_gpu else device_bytes
    return max(0, min(int(device_bytes * share), free_bytes))


def parse_devices(flag: str, text: str) -> list[int]:
    """The bytes of each device in a size such as 24GB, 24GiB or 4x24GB. A GB is 10**9 bytes and a GiB 2**30."""
    found = _DEVICES.fullmatch(text.strip().lower())
    if found:
        count = int(found["count"] or 1)
        base = 1024 if found["binary"] else 1000
        unit = base ** ("kmgt".index(found["prefix"]) + 1)
        nbytes = math.floor(float(found["size"]) * unit)
        if nbytes > 0 and 0 < count <= _MOST_DEVICES:
            return [nbytes] * count
    raise NybbleError(
        f"{flag} cannot be {text!r}.", f"Use a size such as 24GB, 24GiB or 4x24GB, for at most {_MOST_DEVICES} devices."
    )
