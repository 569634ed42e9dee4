"""GPUs, through NVIDIA's management library."""

import ctypes
import importlib
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from samestep._agent.health.kernel_log import pci_address
from samestep._agent.health.readings import Gpu, SourceUnavailable

CORRECTED = "corrected ECC errors"
UNCORRECTED = "uncorrected ECC errors"
REMAPPED = "remapped rows"
NVLINK = "NVLink errors"
# Fields of nvmlDeviceGetFieldValues, by number since older bindings lack their names.
_NVLINK5_ERROR_FIELDS = (208, 215)  # packets received with errors, and recoveries of the link
_RECOVERY_ACTION_FIELD = 230
_MEMBERS_BY_VALUE_TYPE = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal")


class _Lost(Exception):
    """A GPU has stopped answering."""


def load_library() -> Any:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # first, since the binding is slow to import
    except OSError:
        raise SourceUnavailable("GPUs (no NVIDIA driver)") from None
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        raise SourceUnavailable("GPUs (pip install nvidia-ml-py)") from None
    warnings.filterwarnings("ignore", category=DeprecationWarning, module=__name__)  # old drivers need those calls
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        raise SourceUnavailable(f"GPUs (NVML: {error})") from None
    return nvml


def address_of(pci: Any) -> str:
    return pci_address(f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}")


class Nvml:
    """Loads the library at the first read. A GPU that has been seen is always listed, if only as lost."""

    def __init__(self) -> None:
        self._nvml: Any = None
        self._known: dict[int, Gpu] = {}  # a lost GPU no longer says who it is
        self._link_errors: dict[int, dict[int, int]] = defaultdict(dict)  # by GPU and link, as last read

    def read(self) -> list[Gpu]:
        self._nvml = self._nvml or load_library()
        nvml = self._nvml
        try:
            count = nvml.nvmlDeviceGetCount()
        except nvml.NVMLError as error:
            if not self._known:
                raise SourceUnavailable(f"GPUs (NVML: {error})") from None
            count = 0
        gpus = []
        for index in range(max(count, len(self._known))):
            try:
                if index >= count:
                    raise _Lost("NVML no longer lists it")
                gpus.append(self._read_one(index))
            except _Lost as error:
                gpus.append(replace(self._known.get(index, Gpu(index)), lost=str(error)))
        return gpus

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        """None for what this GPU or driver doesn't support."""
        try:
            return function(*arguments)
        except self._nvml.NVMLError as error:
            if error.value in (self._nvml.NVML_ERROR_GPU_IS_LOST, self._nvml.NVML_ERROR_RESET_REQUIRED):
                raise _Lost(f"NVML: {error}") from None
            return None

    def _ask_first(self, names: tuple[str, ...], *arguments: object) -> Any:
        """For a call that NVML has renamed. The binding and the driver may each have only one of the names."""
        functions = [getattr(self._nvml, name) for name in names if hasattr(self._nvml, name)]
        answers = (self._ask(function, *arguments) for function in functions)
        return next((answer for answer in answers if answer is not None), None)

    def _ask_fields(self, device: Any, fields: tuple[int, ...], link: int = 0) -> list[int]:
        """Leaves out those that are not supported."""
        values = self._ask(self._nvml.nvmlDeviceGetFieldValues, device, [(field, link) for field in fields]) or ()
        return [
            int(getattr(value.value, _MEMBERS_BY_VALUE_TYPE[value.valueType]))
            for value in values
            if value.nvmlReturn == self._nvml.NVML_SUCCESS and value.valueType < len(_MEMBERS_BY_VALUE_TYPE)
        ]

    def _read_one(self, index: int) -> Gpu:
        nvml = self._nvml
        ask = self._ask
        device = ask(nvml.nvmlDeviceGetHandleByIndex, index)
        if not device:
            if index in self._known:
                raise _Lost("NVML no longer opens it")
            return Gpu(index)
        if index not in self._known:
            pci = ask(nvml.nvmlDeviceGetPciInfo, device)
            address = address_of(pci) if pci else ""
            self._known[index] = Gpu(index, address, ask(nvml.nvmlDeviceGetUUID, device) or "")
        links = self._nvlinks(device)
        rows = ask(nvml.nvmlDeviceGetRemappedRows, device)
        ecc = nvml.nvmlDeviceGetTotalEccErrors
        volatile = nvml.NVML_VOLATILE_ECC
        counters = {
            CORRECTED: ask(ecc, device, nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, volatile),
            UNCORRECTED: ask(ecc, device, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, volatile),
            REMAPPED: rows and rows[0] + rows[1],
            NVLINK: self._count_link_errors(index, device, links),
        }
        events = self._ask_first(
            ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"), device
        )
        temperature_c = self._ask_first(
            ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"), device, nvml.NVML_TEMPERATURE_GPU
        )
        slowdown_c = ask(nvml.nvmlDeviceGetTemperatureThreshold, device, nvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN)
        readings = {**counters, "temperature": temperature_c, "slowdown temperature": slowdown_c, "throttling": events}
        if not any(links.values()):
            del readings[NVLINK]
        memory = ask(nvml.nvmlDeviceGetMemoryInfo, device)
        return replace(
            self._known[index],
            counters={name: count for name, count in counters.items() if count is not None},
            is_remap_pending=bool(rows and rows[2]),
            has_remap_failed=bool(rows and rows[3]),
            temperature_c=temperature_c,
            slowdown_c=slowdown_c,
            clock_events=events or 0,
            nvlinks=links,
            used_bytes=memory and memory.used,
            free_bytes=memory and memory.free,
            is_exclusive=bool(ask(nvml.nvmlDeviceGetComputeMode, device)),
            recovery_action=sum(self._ask_fields(device, (_RECOVERY_ACTION_FIELD,))),
            unread=tuple(name for name, reading in readings.items() if reading is None),
        )

    def _count_link_errors(self, index: int, device: Any, links: dict[int, bool]) -> int | None:
        """A link that can't be read just now keeps its count, or its return would look like new errors."""
        nvml = self._nvml
        for link in links:
            kinds = (nvml.NVML_NVLINK_ERROR_DL_REPLAY, nvml.NVML_NVLINK_ERROR_DL_RECOVERY)
            counts = [self._ask(nvml.nvmlDeviceGetNvLinkErrorCounter, device, link, kind) for kind in kinds]
            if None in counts:  # from Blackwell on
                counts = self._ask_fields(device, _NVLINK5_ERROR_FIELDS, link)
            if counts:
                self._link_errors[index][link] = sum(counts)
        return sum(self._link_errors[index].values()) if self._link_errors[index] else None

    def _nvlinks(self, device: Any) -> dict[int, bool]:
        links = {}
        for link in range(self._nvml.NVML_NVLINK_MAX_LINKS):
            state = self._ask(self._nvml.nvmlDeviceGetNvLinkState, device, link)
            if state is not None:
                links[link] = bool(state)
        return links
