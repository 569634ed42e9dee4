"""Process groups that behave like torch's own, failures included, but can be unplugged while nothing is in flight."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from samestep._groups.fabric import Fabric
from samestep._groups.lanes import Lane, Link
from samestep._groups.ops import BATCH, Op
from samestep._groups.traffic import Mode, Traffic
from samestep._protocol.cluster import Address, Routes
from samestep._protocol.errors import SamestepError
from samestep._protocol.messages import Seating
from samestep._protocol.points import to_spans
from samestep._transparent import processes
from samestep._transparent.gate import Channel, Gate

_DEVICES = ("/dev/nvidia", "/dev/infiniband")
_OLDEST_LOOKED_AT = 8


class Plugs(Fabric):
    outlives_peers = False

    def __init__(
        self, seating: Seating, secret: str, routes: Callable[[], Routes], gate: Gate, wiring: threading.RLock
    ) -> None:
        super().__init__(seating, secret, routes)
        self._gate, self._wiring = gate, wiring
        self._timeouts: dict[Lane, timedelta] = {}
        self.is_cut = False

    def add(self, lane: Lane) -> None:
        with self._gate.passage():
            # The lanes stay: some member may not have closed one yet, and then all must connect it after a move.
            _free([old for old in self.lanes if old.closed])
            super().add(lane)
            self._gate.count(_channel_of(lane))
            link = lane.link
        if link and "gloo" in lane.backends.values():  # as in torch, where scripts lean on it as a barrier
            if not link.settled.wait(lane.timeout.total_seconds()):
                raise RuntimeError(f"not all of a new group's ranks joined it within {lane.timeout}")
            if link.error:
                raise link.error

    def connected(self, lane: Lane) -> Link:
        if lane.link is None:
            with self._wiring:  # held for as long as the groups are unplugged
                if lane.link is None:
                    raise RuntimeError("this process group has been destroyed")
        link = super().connected(lane)
        if self._timeouts.get(lane) != lane.timeout:  # the script may have set another since
            self._timeouts[lane] = lane.timeout
            link.native.set_timeout(lane.timeout)
        return link

    def await_all(self) -> None:
        for link in [lane.link for lane in self.lanes if lane.link]:
            link.settled.wait()

    def unplug(self) -> None:
        _free(self.lanes)

    def drop_inherited(self, store: Address) -> None:
        """In a forked child, a DataLoader's worker say, whose copies of our connections would spoil a dump."""
        ours = {address for lane in self.lanes if lane.link for address in lane.link.listeners}
        has_nccl = self.has_nccl()
        nothing = os.open(os.devnull, os.O_RDWR)
        for fd, path in processes.open_files(os.getpid()).items():
            ends = _ends_of(fd) if path.startswith("socket:") else []
            # NCCL does not say which connections are its own.
            if path.startswith(_DEVICES) or (has_nccl and ends) or store in ends or ours.intersection(ends):
                os.dup2(nothing, fd, inheritable=False)
        os.close(nothing)


def _free(lanes: list[Lane]) -> None:
    links = [lane.link for lane in lanes if lane.link]
    for lane in lanes:
        lane.link = None
    for link in links:
        link.abort()
    for link in links:
        for thread in link.threads:
            thread.join()
        link.native = None


def _ends_of(fd: int) -> list[Address]:
    # SOCK_NONBLOCK only stops Python from applying its default timeout to a socket that isn't ours.
    sock, ends = socket.socket(socket.AF_INET6, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, fd), []
    with suppress(OSError):
        ends.append(sock.getsockname())
        ends.append(sock.getpeername())
    sock.detach()
    return [(end[0].removeprefix("::ffff:"), end[1]) for end in ends if isinstance(end, tuple)]


def _channel_of(lane: Lane) -> Channel:
    return lane.name, to_spans(lane.ranks)


def _channel_between(lane: Lane, kind: str, peer: int) -> Channel:
    sender, receiver = (lane.rank, peer) if kind == "send" else (peer, lane.rank)
    return f"{lane.name} {sender}>{receiver}", to_spans(tuple({lane.ranks[sender], lane.ranks[receiver]}))


def _channels_of(op: Op) -> list[Channel]:
    if op.name == BATCH:
        return [_channel_between(op.lane, kind, peer) for kind, peer, _tag in op.args[2]]
    if op.name in ("send", "recv"):
        return [_channel_between(op.lane, op.name, op.args[1])]
    return [] if op.name == "recv_anysource" else [_channel_of(op.lane)]


class CountedTraffic(Traffic):
    """Hands each collective to its backend, and can see all of them to their end from another thread."""

    def __init__(self, fabric: Plugs, gate: Gate) -> None:
        super().__init__(fabric, Mode.LOGGED, lambda: None)
        self._plugs, self._gate = fabric, gate
        self._unfinished: dict[Op, threading.Lock] = {}
        self._errors: dict[Op, RuntimeError] = {}
        self._gpus: set[torch.device] = set()

    def issue(self, op: Op) -> None:
        if op.is_cuda and torch.cuda.is_current_stream_capturing():
            raise SamestepError(
                "a CUDA graph would keep using a group that a move replaces; keep collectives out of it"
            )
        self._forget_completed()
        with self._gate.passage():
            if op.is_cuda:
                self._gpus.update(tensor.device for tensor in (op.outputs or op.inputs)[:1])
            channels = _channels_of(op)
            for channel in channels:  # first, since NCCL's first collective blocks until its peers issue theirs
                self._gate.count(channel)
            try:
                op.run(self.fabric.connected(op.lane))
            except BaseException:
                for channel in channels:  # a wrong argument, say, which the script may get over
                    self._gate.count(channel, -1)
                raise
            self._unfinished[op] = threading.Lock()

    def wait(self, op: Op) -> None:
        self._finish(op)
        if op in self._errors:
            raise self._errors.pop(op)

    def future(self, op: Op, outputs: list[torch.Tensor]) -> torch.futures.Future[Any]:
        if len(works := op.works) == 1:
            op.has_future = True
            native: torch.futures.Future[Any] = works[0].get_future()
            return native
        self.wait(op)
        devices: Any = list({tensor.device for tensor in outputs if tensor.is_cuda})
        ready: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
        ready.set_result(outputs)
        return ready

    def drain(self) -> None:
        self._plugs.await_all()
        for op in list(self._unfinished):
            if op.name == "recv_anysource":
                raise SamestepError("it waits for a message from any rank, so no one knows which rank must go on")
            # A reduce-scatter copies its result as it is waited for, and autograd must not take that for a change.
            with torch.inference_mode(), torch._C._AutoDispatchBelowADInplaceOrView():
                self._finish(op)
        for gpu in list(self._gpus):
            torch.cuda.synchronize(gpu)

    def _forget_completed(self) -> None:
        """DDP waits only for futures, and a script may wait for nothing."""
        for op in list(self._unfinished)[:_OLDEST_LOOKED_AT]:
            if all(work.is_completed() for work in op.works):
                self._finish(op)

    def _finish(self, op: Op) -> None:
        if (lock := self._unfinished.get(op)) is None:
            return
        with lock:  # waiting twice for a gloo send or receive never returns
            if not op.done:
                self._wait_natively(op)
                op.works, op.done = [], True
                del self._unfinished[op]

    def _wait_natively(self, op: Op) -> None:
        try:
            for work in op.works:
                work.wait()
                if op.name == "recv_anysource":
                    op.source_rank = work._source_rank()
                    self._gate.count(_channel_between(op.lane, "recv", op.source_rank))
        except RuntimeError as error:
            self._errors[op] = error.with_traceback(None)
