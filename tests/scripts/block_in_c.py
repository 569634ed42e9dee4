"""Blocks in a system call that any signal would end, with the GIL or without. It needs no torch."""

import ctypes
import os
import select
import signal
import struct
import time
from pathlib import Path

OUT = Path(os.environ["OUT"])
RANK = int(os.environ["RANK"])
TAKEN = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, *range(signal.SIGRTMAX - 10, signal.SIGRTMAX + 1))
received = []


def blöck(libc):
    request = ctypes.create_string_buffer(struct.pack("ihh", os.open(OUT / "fifo", os.O_RDWR), select.POLLIN, 0))
    (OUT / f"blocked-{RANK}").touch()
    return libc.poll(request, 1, -1)


for number in TAKEN:
    signal.signal(number, lambda number, _: received.append(number))
(OUT / f"ready-{RANK}").touch()
while not (OUT / "go").exists():
    time.sleep(0.05)
result = blöck(ctypes.PyDLL(None) if RANK == 2 else ctypes.CDLL(None))
(OUT / f"result-{RANK}").write_text(repr((result, received)))
