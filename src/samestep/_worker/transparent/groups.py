"""Process groups that behave like torch's own, failures included, but can be disconnected for a move."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch

from samestep._compat.c10d import unseen_by_autograd
from samestep._protocol.cluster import Address, Routes
from samestep._protocol.errors import SamestepError
from samestep._protocol.messages import Assignment
from samestep._protocol.points import to_spans
from samestep._worker.collectives.dispatcher import Dispatcher, finished_future
from samestep._worker.collectives.link import Link
from samestep._worker.collectives.ops import BATCH, Op
from samestep._worker.collectives.pool import CommunicatorPool
from samestep._worker.collectives.specs import GroupSpec
from samestep._worker.transparent import processes
from samestep._worker.transparent.gate import CountedGroup, Gate

_DEVICES = ("/dev/nvidia", "/dev/infiniband")
_OLDEST_LOOKED_AT = 8


class MovablePool(CommunicatorPool):
    """It is never aborted. For a move it is disconnected while nothing is in flight, and then connected again."""

    outlives_peers = False

    def __init__(
        self, assignment: Assignment, secret: str, routes: Callable[[], Routes], gate: Gate, move_lock: threading.RLock
    ) -> None:
        super().__init__(assignment, secret, routes)
        self._gate = gate
        self._move_lock = move_lock
        self._timeouts: dict[GroupSpec, timedelta] = {}
        self.is_aborted = False

    def add(self, spec: GroupSpec) -> None:
        with self._gate.passage():
            # The specs stay: some member may not have closed one yet, and then all must connect it after a move.
            self._free([old for old in self._specs if old.is_closed])
            super().add(spec)
            self._gate.count(_channel_of(spec))
            link = self._links.get(spec)
        if link and spec.has_gloo:  # as in torch, where scripts lean on it as a barrier
            if not link.settled.wait(spec.timeout.total_seconds()):
                raise RuntimeError(f"not all of a new group's ranks joined it within {spec.timeout}")
            if link.error:
                raise link.error

    def connected(self, spec: GroupSpec) -> Link:
        if spec not in self._links:
            with self._move_lock:  # held for as long as the groups are disconnected
                if spec not in self._links:
                    raise RuntimeError("this process group has been destroyed")
        link = super().connected(spec)
        if self._timeouts.get(spec) != spec.timeout:  # the script may have set another since
            self._timeouts[spec] = spec.timeout
            link.native.set_timeout(spec.timeout)
        return link

    def await_all(self) -> None:
        for link in list(self._links.values()):
            link.settled.wait()

    def disconnect(self) -> None:
        self._free(self._specs)

    def _free(self, specs: list[GroupSpec]) -> None:
        links = [self._links.pop(spec) for spec in specs if spec in self._links]
        for link in links:
            link.abort_kernels()
        for link in links:
            link.join_threads()
            link.free()

    def drop_inherited(self, store: Address) -> None:
        """In a forked child, a DataLoader's worker say, whose copies of our connections would spoil a dump."""
        ours = {address for link in self._links.values() for address in link.listeners}
        has_nccl = self.has_nccl()
        nothing = os.open(os.devnull, os.O_RDWR)
        for fd, path in processes.open_files(os.getpid()).items():
            ends = _ends_of(fd) if path.startswith("socket:") else []
            # NCCL does not say which connections are its own.
            if path.startswith(_DEVICES) or (has_nccl and ends) or store in ends or ours.intersection(ends):
                os.dup2(nothing, fd, inheritable=False)
        os.close(nothing)


def _ends_of(fd: int) -> list[Address]:
    # SOCK_NONBLOCK only stops Python from applying its default timeout to a socket that isn't ours.
    sock = socket.socket(socket.AF_INET6, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, fd)
    ends = []
    with suppress(OSError):
        ends.append(sock.getsockname())
        ends.append(sock.getpeername())
    sock.detach()
    return [(end[0].removeprefix("::ffff:"), end[1]) for end in ends if isinstance(end, tuple)]


def _channel_of(spec: GroupSpec) -> CountedGroup:
    return spec.name, to_spans(spec.ranks)


def _channel_between(spec: GroupSpec, kind: str, peer: int) -> CountedGroup:
    sender, receiver = (spec.rank, peer) if kind == "send" else (peer, spec.rank)
    return f"{spec.name} {sender}>{receiver}", to_spans(tuple({spec.ranks[sender], spec.ranks[receiver]}))


def _channels_of(op: Op) -> list[CountedGroup]:
    if op.name == BATCH:
        return [_channel_between(op.spec, kind, peer) for kind, peer, _tag in op.args[2]]
    if op.name in ("send", "recv"):
        return [_channel_between(op.spec, op.name, op.args[1])]
    return [] if op.name == "recv_anysource" else [_channel_of(op.spec)]


class CountingDispatcher(Dispatcher):
    """Hands each collective to its backend, and can see all of them to their end from another thread."""

    def __init__(self, pool: MovablePool, gate: Gate) -> None:
        super().__init__(pool, recover=lambda: None, recorder=None)
        self._movable_pool = pool
        self._gate = gate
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
                op.run(self.pool.connected(op.spec))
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
        works = op.works  # another thread may finish the op meanwhile
        if len(works) == 1:
            native: torch.futures.Future[Any] = works[0].get_future()
            return native
        self.wait(op)
        return finished_future(outputs)

    def _make_pollable(self, op: Op) -> None:
        with self._unfinished.get(op) or nullcontext():
            op.make_pollable()

    def drain(self) -> None:
        self._movable_pool.await_all()
        for op in list(self._unfinished):
            if op.name == "recv_anysource":
                raise SamestepError("it waits for a message from any rank, so no one knows which rank must go on")
            with unseen_by_autograd(is_inference=True):
                self._finish(op)
        for gpu in list(self._gpus):
            torch.cuda.synchronize(gpu)

    def _forget_completed(self) -> None:
        """DDP waits only for futures, and a script may wait for nothing."""
        for op in list(self._unfinished)[:_OLDEST_LOOKED_AT]:
            if op.has_completed():
                self._finish(op)

    def _finish(self, op: Op) -> None:
        lock = self._unfinished.get(op)
        if lock is None:
            return
        with lock:  # waiting twice for a gloo send or receive never returns
            if op.is_done:
                return
            try:
                op.wait_without_abort()
                if op.name == "recv_anysource":
                    self._gate.count(_channel_between(op.spec, "recv", op.source_rank))
            except RuntimeError as error:
                self._errors[op] = error.with_traceback(None)
            op.finish()
            del self._unfinished[op]
