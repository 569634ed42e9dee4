"""Fills in what `torch._C` lacks in a CPU build, so that torch.cuda's own Python code runs on the simulated device."""

import ctypes
import importlib.util
import os
import sys
from collections import defaultdict
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

MEMORY_BYTES = 80 << 30
NOT_SUPPORTED = 801  # cudaErrorNotSupported
native = None  # the extension, which can be loaded only once torch.distributed's classes exist


def install():
    sys.meta_path.insert(0, _BeforeImport())


class _BeforeImport:
    def __init__(self):
        self._actions = {
            "torch": _load_device,
            "torch.cuda": _add_cuda,
            "torch.distributed.distributed_c10d": _add_nccl,
        }

    def find_spec(self, name, path=None, target=None):
        if action := self._actions.pop(name, None):
            action()


def _load_device():
    # torch looks for CUDA's hooks once, and remembers if there were none.
    library = Path(importlib.util.find_spec("_simgpu").origin).with_name("libsimgpu.so")
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def _add_cuda():
    core = sys.modules["torch"]._C

    def exchange_device(index):
        return -1 if index < 0 else core._accelerator_exchangeDevice(index)

    def maybe_exchange_device(index):
        return -1 if index < 0 else core._accelerator_maybeExchangeDevice(index)

    def current_stream(index):
        stream = core._accelerator_getStream(index)
        return stream.stream_id, stream.device_index, stream.device_type

    def set_device(index):
        core._accelerator_setDeviceIndex(index)
        sys.modules["torch"].cuda.init()

    vars(core).update(
        _CudaStreamBase=_stream_class(core),
        _CudaEventBase=_event_class(core),
        _CUDAGraph=type("_CUDAGraph", (), {}),
        _graph_pool_handle=None,
        _cudart=SimpleNamespace(
            cudaMemGetInfo=lambda _: (MEMORY_BYTES, MEMORY_BYTES),
            cudaHostRegister=_register_host,
            cudaHostUnregister=_unregister_host,
            cudaError=SimpleNamespace(success=0),
        ),
        _nccl_version=lambda: 2 << 32 | 28 << 16,
        _nccl_version_suffix=lambda: b"",
        _cuda_init=_start_cuda,
        _cuda_isInBadFork=lambda: bool(native and native.is_bad_fork()),
        _cuda_getDeviceCount=lambda: native.device_count() if native else 0,
        _cuda_hasPrimaryContext=lambda index: native.has_context(index),
        _cuda_getDevice=lambda: native.current_device(),
        _cuda_setDevice=set_device,
        _cuda_exchangeDevice=exchange_device,
        _cuda_maybeExchangeDevice=maybe_exchange_device,
        _cuda_getCurrentStream=current_stream,
        _cuda_getCurrentRawStream=lambda index: current_stream(index)[0],
        _cuda_getDefaultStream=lambda index: (0, *current_stream(index)[1:]),
        _cuda_setStream=lambda **ids: core._accelerator_setStream(core.Stream(**ids)),
        _cuda_synchronize=lambda: native.synchronize(native.current_device()),
        _cuda_sleep=lambda cycles: native.sleep(cycles),
        _cuda_isCurrentStreamCapturing=lambda: False,
        _cuda_memoryStats=lambda _: _no_statistics(),
        _cuda_resetPeakMemoryStats=lambda _: None,
        _cuda_emptyCache=lambda: None,
        _cuda_clearCublasWorkspaces=lambda: None,
    )


def _register_host(address, size, _flags):
    if os.environ.get("SIMGPU_CAN_PIN") == "0":
        return NOT_SUPPORTED
    native.register_host(address, size)
    return 0


def _unregister_host(address):
    native.synchronize(native.current_device())
    native.unregister_host(address)
    return 0


def _no_statistics():
    zeros = {"all": {"current": 0, "peak": 0}}
    sizes = dict.fromkeys(("allocated_bytes", "reserved_bytes", "active_bytes"), zeros)
    return defaultdict(int, sizes, num_alloc_retries=0, num_ooms=0)


def _stream_class(core):
    class Stream(core.Stream):
        def __new__(cls, priority=0, **ids):
            if ids:
                return super().__new__(cls, **ids)
            return super().__new__(cls, "cuda", priority=priority)

        @property
        def cuda_stream(self):
            return self.stream_id

        def synchronize(self):  # torch.Stream's keeps the GIL, where torch.cuda.Stream's lets it go
            self.record_event().synchronize()

    return Stream


def _event_class(core):
    class Event(core.Event):
        cuda_event = 0

        def __new__(cls, enable_timing=False, **_):
            self = super().__new__(cls, "cuda")
            # A second event, because torch.Event.elapsed_time() takes no subclass.
            self.timer = core.Event("cuda", enable_timing=True) if enable_timing else None
            return self

        def record(self, stream):
            if self.timer:
                self.timer.record(stream)
            super().record(stream)

        def elapsed_time(self, end):
            return self.timer.elapsed_time(end.timer)

    return Event


def _start_cuda():
    torch = sys.modules["torch"]
    properties = SimpleNamespace(
        name="simulated GPU", major=9, minor=0, total_memory=MEMORY_BYTES, multi_processor_count=132, uuid="simulated"
    )
    native.start()
    torch.cuda.default_generators = tuple(map(native.default_generator, range(native.device_count())))
    torch.cuda._get_device_properties = lambda _: properties
    _add_storage(torch)


def _add_storage(torch):
    """A CPU build refuses to make or resize a CUDA storage. FSDP2, `deepcopy` and `torch.load` do that."""
    storage_class = torch.UntypedStorage
    resize_on_cpu = storage_class.resize_
    make_on_cpu = storage_class.__new__

    def resize(storage, size):
        if storage.device.type != "cuda":
            return resize_on_cpu(storage, size)
        native.resize_storage(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), size)
        return storage

    def make(cls, *args, **kwargs):
        if torch.device(kwargs.get("device") or "cpu").type != "cuda":
            return make_on_cpu(cls, *args, **kwargs)
        return torch.empty(args or 0, dtype=torch.uint8, device=kwargs["device"]).untyped_storage()

    storage_class.resize_ = resize
    storage_class.__new__ = make


class _Options(SimpleNamespace):
    def __init__(self, is_high_priority_stream=False):
        super().__init__(is_high_priority_stream=is_high_priority_stream, config=SimpleNamespace(), _timeout=None)


def _add_nccl():
    global native
    native = importlib.import_module("_simgpu")
    native.ProcessGroupNCCL.Options = _Options
    native.ProcessGroupNCCL._set_default_timeout = lambda *_: None
    native.ProcessGroupNCCL.options = None
    native.ProcessGroupNCCL.perform_nocolor_split = lambda *_: None
    core = sys.modules["torch"]._C
    core._has_cuda = True
    core._distributed_c10d.ProcessGroupNCCL = native.ProcessGroupNCCL
    core._distributed_c10d._DEFAULT_PG_NCCL_TIMEOUT = timedelta(minutes=10)
