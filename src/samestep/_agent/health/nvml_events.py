"""Xids from an NVML event set. Unlike the kernel log that needs no privileges, but it gives only their numbers."""

from typing import Any

from samestep._agent.health import nvml
from samestep._agent.health.readings import SourceUnavailable, XidEntry

_MOST_AT_ONCE = 1000


class XidEvents:
    """Each `read` returns the Xids since the last. The driver keeps none from before the first."""

    def __init__(self) -> None:
        self._nvml: Any = None
        self._events: Any = None
        self._addresses: dict[bytes, str] = {}  # by handle, since a lost GPU no longer says who it is
        self.unwatched = ""  # why some GPUs send no events

    def read(self) -> list[XidEntry]:
        try:
            self._nvml = self._nvml or nvml.load_library()
        except SourceUnavailable:
            return []  # the readings of the GPUs say so
        entries: list[XidEntry] = []
        try:
            self._events = self._events or self._subscribe()
            while len(entries) < _MOST_AT_ONCE:
                event = self._nvml.nvmlEventSetWait_v2(self._events, 0)
                address = self._addresses.get(bytes(event.device), "")
                text = f"NVML reports Xid {event.eventData}"
                entries.append(XidEntry(False, event.eventData, address, text))
        except self._nvml.NVMLError as error:
            # A lost GPU gets its verdict from the readings.
            is_expected = error.value in (self._nvml.NVML_ERROR_TIMEOUT, self._nvml.NVML_ERROR_GPU_IS_LOST)
            if not (is_expected or entries):
                raise SourceUnavailable(f"Xids from NVML ({error})") from None
        return entries

    def _subscribe(self) -> Any:
        library = self._nvml
        count = library.nvmlDeviceGetCount()
        events = library.nvmlEventSetCreate()
        for index in range(count):
            try:
                device = library.nvmlDeviceGetHandleByIndex(index)
                self._addresses[bytes(device)] = nvml.address_of(library.nvmlDeviceGetPciInfo(device))
                library.nvmlDeviceRegisterEvents(device, library.nvmlEventTypeXidCriticalError, events)
            except library.NVMLError as error:
                self.unwatched = f"Xids from NVML for GPU {index} ({error})"
        return events
