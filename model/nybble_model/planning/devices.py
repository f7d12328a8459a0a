"""The memory of devices that are only described, as in --fit 4x24GB."""

import math
import re

from nybble_model.errors import NybbleError

_DRIVER_BYTES = 500_000_000  # an allowance for what CUDA itself takes on a GPU; a server measures it
# What stays free on a GPU, for other programs to grow into and for what CUDA and NCCL allocate late.
_HEADROOM_SHARE = 0.05
_LEAST_HEADROOM_BYTES = 256 << 20
_MOST_DEVICES = 1024
_DEVICES = re.compile(
    r"""(?: (?P<count> [0-9]{1,9} ) \s* [x\u00d7] \s* )?
        (?P<size> [0-9]{1,15} (?:\.[0-9]*)? | \.[0-9]+ ) \s*
        (?P<prefix> [kmgt] ) (?P<binary> i? ) b""",
    re.VERBOSE,
)


def usable_on_gpu(free_bytes: int, total_bytes: int, share: float) -> int:
    """What a server may use of a GPU: `share` of all its memory, but never all that is free."""
    headroom_bytes = max(_LEAST_HEADROOM_BYTES, int(min(_HEADROOM_SHARE, 1 - share) * free_bytes))
    return max(0, min(int(share * total_bytes), free_bytes - headroom_bytes))


def usable_on(device_bytes: int, share: float = 0.9, *, on_gpu: bool = True) -> int:
    """What a server may use of an idle device of that size, at a --gpu-memory-utilization of `share`."""
    if on_gpu:
        return usable_on_gpu(device_bytes - _DRIVER_BYTES, device_bytes, share)
    return max(0, int(device_bytes * share))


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
