"""Asks NVIDIA's management library about the GPUs, which does not start CUDA."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator

_LONGEST_TEXT = 96


class _PciInfo(ctypes.Structure):
    """nvmlPciInfo_t."""

    _fields_ = (
        ("legacy", ctypes.c_char * 16),
        ("numbers", ctypes.c_uint * 5),
        ("address", ctypes.c_char * 32),
    )


class Device:
    """What the library cannot say of it is empty."""

    def __init__(self, library: ctypes.CDLL, handle: ctypes.c_void_p) -> None:
        self._library, self._handle = library, handle
        self.uuid = self._text("nvmlDeviceGetUUID")

    def model(self) -> str:
        return self._text("nvmlDeviceGetName")

    def pci_address(self) -> str:
        """As sysfs writes it: in small letters, and with a domain of four digits or more, not eight."""
        info = _PciInfo()
        if not self._ask("nvmlDeviceGetPciInfo_v3", ctypes.byref(info)):
            return ""
        domain, _, rest = info.address.decode().lower().partition(":")
        return f"{domain.lstrip('0'):0>4}:{rest}"

    def mig_devices(self) -> Iterator[Device]:
        most = ctypes.c_uint()
        self._ask("nvmlDeviceGetMaxMigDeviceCount", ctypes.byref(most))
        for index in range(most.value):
            if self._ask(
                "nvmlDeviceGetMigDeviceHandleByIndex", index, ctypes.byref(part := ctypes.c_void_p())
            ):
                yield Device(self._library, part)

    def _text(self, function: str) -> str:
        text = ctypes.create_string_buffer(_LONGEST_TEXT)
        return text.value.decode() if self._ask(function, text, len(text)) else ""

    def _ask(self, function: str, *arguments: object) -> bool:
        found = getattr(self._library, function, None)  # an older driver lacks some
        return found is not None and found(self._handle, *arguments) == 0


def devices() -> Iterator[Device]:
    """Those that this process may use, in the order of their PCI addresses. Ask them before the loop ends."""
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return
    if library.nvmlInit_v2() != 0:
        return
    try:
        count = ctypes.c_uint()
        library.nvmlDeviceGetCount_v2(ctypes.byref(count))
        for index in range(count.value):
            # It fails for a GPU that this process's cgroup may not use.
            is_usable = (
                library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(one := ctypes.c_void_p())) == 0
            )
            if is_usable and (device := Device(library, one)).uuid:
                yield device
    finally:
        library.nvmlShutdown()
