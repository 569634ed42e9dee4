"""GPUs, through NVIDIA's management library."""

import ctypes
import importlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from samestep._agent.health.kernel_log import pci_address
from samestep._agent.health.readings import Gpu, SourceUnavailable

CORRECTED = "corrected ECC errors"
UNCORRECTED = "uncorrected ECC errors"
REMAPPED = "remapped rows"
NVLINK = "NVLink errors"


class _Lost(Exception):
    """A GPU has stopped answering."""


class Nvml:
    """Loads the library at the first read. A GPU that has been seen is always listed, if only as lost."""

    def __init__(self) -> None:
        self._nvml: Any = None
        self._known: dict[int, Gpu] = {}  # a lost GPU no longer says who it is

    def _load(self) -> Any:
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

    def read(self) -> list[Gpu]:
        self._nvml = self._nvml or self._load()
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
            address = pci_address(f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}") if pci else ""
            self._known[index] = Gpu(index, address, ask(nvml.nvmlDeviceGetUUID, device) or "")
        links = self._nvlinks(device)
        link_errors = [
            ask(nvml.nvmlDeviceGetNvLinkErrorCounter, device, link, counter)
            for link in links
            for counter in (nvml.NVML_NVLINK_ERROR_DL_REPLAY, nvml.NVML_NVLINK_ERROR_DL_RECOVERY)
        ]
        rows = ask(nvml.nvmlDeviceGetRemappedRows, device)
        ecc = nvml.nvmlDeviceGetTotalEccErrors
        volatile = nvml.NVML_VOLATILE_ECC
        counters = {
            CORRECTED: ask(ecc, device, nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, volatile),
            UNCORRECTED: ask(ecc, device, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, volatile),
            REMAPPED: rows and rows[0] + rows[1],
            NVLINK: sum(link_errors) if link_errors and None not in link_errors else None,
        }
        events = ask(nvml.nvmlDeviceGetCurrentClocksEventReasons, device)
        if events is None:  # older drivers have only this name
            events = ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, device) or 0
        memory = ask(nvml.nvmlDeviceGetMemoryInfo, device)
        return replace(
            self._known[index],
            counters={name: count for name, count in counters.items() if count is not None},
            is_remap_pending=bool(rows and rows[2]),
            has_remap_failed=bool(rows and rows[3]),
            temperature_c=ask(nvml.nvmlDeviceGetTemperature, device, nvml.NVML_TEMPERATURE_GPU),
            slowdown_c=ask(nvml.nvmlDeviceGetTemperatureThreshold, device, nvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN),
            clock_events=events,
            nvlinks=links,
            used_bytes=memory and memory.used,
            free_bytes=memory and memory.free,
            is_exclusive=bool(ask(nvml.nvmlDeviceGetComputeMode, device)),
        )

    def _nvlinks(self, device: Any) -> dict[int, bool]:
        links = {}
        for link in range(self._nvml.NVML_NVLINK_MAX_LINKS):
            state = self._ask(self._nvml.nvmlDeviceGetNvLinkState, device, link)
            if state is not None:
                links[link] = bool(state)
        return links
