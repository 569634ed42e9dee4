"""One collective: which of its tensors go in and come out, and how to run, fake or repeat it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from samestep._worker.collectives import waiting
from samestep._worker.collectives.specs import Cut, GroupSpec, Link

# The positions of the output and of the input. Names differ between torch versions, so all are here.
_IN_PLACE = ("allreduce", "allreduce_coalesced", "broadcast", "reduce")
_OUT_THEN_IN = (
    "allgather", "allgather_coalesced", "_allgather_base", "all_gather_single", "all_gather_single_coalesced",
    "allgather_into_tensor_coalesced", "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single",
    "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced", "alltoall", "alltoall_base",
    "all_to_all_single", "gather", "gather_single", "gather_into_tensor", "scatter",
)  # fmt: skip
LAYOUTS: dict[str, tuple[int | None, int | None]] = {
    **dict.fromkeys(_IN_PLACE, (0, 0)),
    **dict.fromkeys(_OUT_THEN_IN, (0, 1)),
    "send": (None, 0),
    "recv": (0, None),
    "recv_anysource": (0, None),
    "barrier": (None, None),
}
BATCH = "batch_p2p"  # ours: (tensors received, tensors sent, [(name, peer, tag), ...])
_POINT_TO_POINT = ("send", "recv", "recv_anysource", BATCH)
_LIBRARIES = ("torch", "samestep", "contextlib", "functools")


def flatten(item: Any) -> list[torch.Tensor]:
    return [item] if isinstance(item, torch.Tensor) else [tensor for part in item for tensor in flatten(part)]


def _remake(item: Any, make: Callable[[Any], Any]) -> Any:
    return [_remake(part, make) for part in item] if isinstance(item, list | tuple) else make(item)


def count_bytes(tensors: list[torch.Tensor]) -> int:
    return sum(t._values().nbytes if t.is_sparse else t.nbytes for t in tensors)


def call_site() -> tuple[str, set[str]]:
    """The line of the user's code that led here, and the library functions in between."""
    frame: FrameType | None = sys._getframe(1)
    between = set()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        between.add(frame.f_code.co_name)
        frame = frame.f_back
    return f"{frame.f_code.co_name}:{frame.f_lineno}" if frame else "", between


@dataclass(frozen=True)
class _Blank:
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


@dataclass(eq=False)
class Op:
    spec: GroupSpec
    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[torch.Tensor] = field(init=False)
    inputs: list[torch.Tensor] = field(init=False)
    works: list[Any] = field(default_factory=list)
    device: torch.device = field(init=False)
    carrier: GroupSpec = field(init=False)  # whose backend runs it: its own lane, or on NCCL that of a pair of ranks
    link: Link = field(init=False)
    issued: bool = False  # in this generation
    done: bool = False
    is_logged: bool = False
    has_future: bool = False
    saved_inputs: list[torch.Tensor] = field(default_factory=list)
    source_rank: int = -1
    on_done: Callable[["Op"], None] | None = None

    def __post_init__(self) -> None:
        out_at, in_at = self._layout = LAYOUTS.get(self.name, (0, 1))
        self.outputs = [] if out_at is None else flatten(self.args[out_at])
        self.inputs = [] if in_at is None else flatten(self.args[in_at])
        self.is_p2p = self.name in _POINT_TO_POINT
        tensors = self.outputs or self.inputs
        self.device = tensors[0].device if tensors else self.kwargs["opts"].device
        self.is_cuda = self.device.type == "cuda"
        self.is_nccl = self.spec.backends.get(self.device.type) == "nccl"
        self.carrier = self.spec

    @property
    def peer(self) -> int | None:
        """Of a lone send or receive."""
        return self.args[1] if self.name in ("send", "recv") else None

    def signature(self, site: str) -> str:
        peer = self.args[1] if self.name == "recv" else ""
        return f"{self.name}{peer} {self.spec.ranks[0]}+{len(self.spec.ranks)} {site}"

    def run(self, link: Link) -> None:
        self.link, native = link, link.native
        if native is None:
            raise Cut
        if self.name == BATCH:
            works = self._run_batch(native, *self.args)
        elif self.carrier is not self.spec:
            # As a batch, or torch would connect a second communicator for the same two ranks.
            works = self._run_batch(native, self.outputs, self.inputs, [(self.name, 1 - self.carrier.rank, 0)])
        else:
            works = [getattr(native, self.name)(*self.args, **self.kwargs)]
        self.works, self.issued = [work for work in works if work is not None], True

    def _run_batch(self, native: Any, received: list[Any], sent: list[Any], plan: list[Any]) -> list[Any]:
        tensors = {"recv": iter(received), "send": iter(sent)}

        def run_each() -> list[Any]:
            return [getattr(native, name)([next(tensors[name])], peer, tag) for name, peer, tag in plan]

        if not self.is_nccl:
            return run_each()
        native._start_coalescing(self.device)
        try:
            run_each()
        finally:
            # NCCL's group belongs to the thread. Left open, it would hold back all later work, on any communicator.
            work = native._end_coalescing(self.device)
        return [work]

    def wait_native(self) -> None:
        works, self.works = self.works, []  # waiting twice for a gloo send or receive never returns
        failures = []
        for work in works:
            try:
                can_slice = not self.is_p2p and "reduce_scatter" not in self.name
                if self.is_nccl or (self.is_cuda and not can_slice):  # it orders this thread's stream
                    work.wait()
                else:
                    waiting.wait(work, self.link, self.spec.patience, can_slice)
                if self.name == "recv_anysource":
                    self.source_rank = work._source_rank()
            except RuntimeError as error:
                failures = [error]
        if failures:
            raise failures.pop()  # in a variable, it and its traceback would keep the step's tensors and the backend

    def fake(self) -> None:
        """Fills the outputs with something harmless: where it can, as if every peer had sent what we did."""
        if self.name in _IN_PLACE:
            return
        for index, output in enumerate(self.outputs):
            source = self.inputs[index % len(self.inputs)].data if self.inputs and self.name != BATCH else None
            if source is None or not source.numel() or source.dtype != output.dtype or output.numel() % source.numel():
                output.data.zero_()
            else:
                output.data.copy_(source.reshape(-1).repeat(output.numel() // source.numel()).view(output.shape))

    def prepare_undo(self) -> None:
        """`fake` relies on the inputs, and an aborted kernel spoils those that lie within its outputs."""
        written = {output.untyped_storage().data_ptr() for output in self.outputs}
        if self.needs_inputs_saved() and any(each.untyped_storage().data_ptr() in written for each in self.inputs):
            self.saved_inputs = [tensor.detach().clone() for tensor in self.inputs]

    def undo(self) -> None:
        self.restore_inputs()
        if not self.needs_inputs_saved():  # it was to receive a broadcast
            for output in self.outputs:
                output.data.zero_()

    def needs_inputs_saved(self) -> bool:
        if self.name != "broadcast":
            return True
        options = self.args[1] if len(self.args) > 1 else self.kwargs.get("opts")
        return bool(getattr(options, "rootRank", options or 0) == self.spec.rank)

    def restore_inputs(self) -> None:
        for tensor, saved in zip(self.inputs, self.saved_inputs, strict=False):
            (tensor if tensor.is_sparse else tensor.data).copy_(saved)

    def let_go(self) -> None:
        """Keeps only what `replica` needs, so that the log holds none of the script's tensors."""
        for at in set(self._layout) - {None}:
            assert at is not None
            self.args[at] = _remake(self.args[at], lambda t: _Blank(t.shape, t.dtype, t.device))
        self.outputs, self.inputs = [], []

    def replica(self) -> "Op":
        """The same collective on scratch tensors, for the sake of peers that did not get its result."""
        args, (out_at, in_at) = list(self.args), self._layout
        saved = iter(self.saved_inputs)
        if in_at is not None and self.saved_inputs:
            args[in_at] = _remake(args[in_at], lambda blank: next(saved).to(blank.device, copy=True))
        for at in {out_at, in_at} - {None, in_at if self.saved_inputs else None}:
            assert at is not None
            args[at] = _remake(args[at], lambda b: torch.empty(b.shape, dtype=b.dtype, device=b.device))
        replica = Op(self.spec, self.name, args, self.kwargs)
        replica.carrier = self.carrier
        return replica
