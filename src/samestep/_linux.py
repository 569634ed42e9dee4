"""System calls that Python lacks, or that some of its builds leave out because they target an old glibc."""

import ctypes
import mmap
import os
import platform
import weakref

_MFD_CLOEXEC = 1
_FALLOC_PUNCH_HOLE_KEEP_SIZE = 3
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250, "s390x": 241}  # glibc has the function only from 2.30
_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def signal_thread(pid: int, thread_id: int, number: int) -> bool:
    """Returns whether the signal was sent. No other thread of that process can get it."""
    call = _TGKILL.get(platform.machine())
    return call is not None and _libc.syscall(*map(ctypes.c_long, (call, pid, thread_id, number))) == 0


def punch_hole(fd: int, offset: int, count: int) -> None:
    """Gives the memory of that part of a file back to the kernel."""
    if _libc.fallocate(fd, _FALLOC_PUNCH_HOLE_KEEP_SIZE, ctypes.c_int64(offset), ctypes.c_int64(count)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def map_file(fd: int, offset: int, count: int) -> memoryview:
    """Python's own mmap keeps a descriptor open for each mapping, and a rank has thousands of them."""
    _libc.mmap.restype = ctypes.c_void_p
    size = ctypes.c_size_t(count)
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, ctypes.c_int64(offset))
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    mapping = (ctypes.c_char * count).from_address(address)
    weakref.finalize(mapping, _libc.munmap, ctypes.c_void_p(address), size).atexit = False
    return memoryview(mapping).cast("B")
