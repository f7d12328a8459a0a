"""A device's memory as its driver or the OS counts it, which is more than torch's allocator sees."""

import torch

from nybble_model.host import free_memory_bytes, peak_resident_bytes, resident_bytes


class MemoryMeter:
    """Measures one device's memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._peak_bytes = 0

    def usable_bytes(self, share: float) -> int:
        """`share` of a GPU's whole memory, if that much is free; `share` of a CPU's free memory."""
        if self._device.type != "cuda":
            return int(share * free_memory_bytes())
        free, total = torch.cuda.mem_get_info(self._device)
        return min(free, int(share * total))

    def used_and_peak_bytes(self) -> tuple[int, int]:
        """The bytes in use now, and the most that ever were."""
        if self._device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self._device)
            used = total - free
            peak = used + torch.cuda.max_memory_reserved(self._device) - torch.cuda.memory_reserved(self._device)
        else:
            used, peak = resident_bytes(), peak_resident_bytes()
        self._peak_bytes = max(self._peak_bytes, used, peak)
        return used, self._peak_bytes
