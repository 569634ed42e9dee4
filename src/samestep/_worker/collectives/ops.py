"""One collective: which of its tensors go in and come out, and how to run it, stand in for it, or repeat it."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any

import torch

from samestep._compat import c10d, reduce_scatter
from samestep._compat.internals import map_leaves
from samestep._snapshots import tensors
from samestep._worker.collectives import waiting
from samestep._worker.collectives.link import Aborted, Link
from samestep._worker.collectives.specs import GroupSpec

# By ProcessGroup method: the positions of the output and of the input among its arguments.
LAYOUTS: dict[str, tuple[int | None, int | None]] = {
    **dict.fromkeys(c10d.IN_PLACE_COLLECTIVES, (0, 0)),
    **dict.fromkeys(c10d.OUTPUT_THEN_INPUT_COLLECTIVES, (0, 1)),
    "send": (None, 0),
    "recv": (0, None),
    "recv_anysource": (0, None),
    "barrier": (None, None),
}
BATCH = "batch_p2p"  # ours: (tensors received, tensors sent, [(name, peer, tag), ...])
POINT_TO_POINT = ("send", "recv", "recv_anysource", BATCH)
# On gloo a timeout closes the connection under a send or a receive, and a reduce-scatter ignores it.
_HONOUR_TIMEOUTS = frozenset(name for name in LAYOUTS if name not in POINT_TO_POINT and "reduce_scatter" not in name)
_LIBRARIES = ("torch", "samestep", "contextlib", "functools")


def _flatten(item: Any) -> list[torch.Tensor]:
    """Not pytree's, which is several times slower."""
    return [item] if isinstance(item, torch.Tensor) else [tensor for part in item for tensor in _flatten(part)]


def call_site() -> tuple[str, set[str]]:
    """The line of the user's code that led here, and the library functions in between."""
    frame: FrameType | None = sys._getframe(1)
    between = set()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        between.add(frame.f_code.co_name)
        frame = frame.f_back
    return f"{frame.f_code.co_name}:{frame.f_lineno}" if frame else "", between


@dataclass(frozen=True)
class _TensorLayout:
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_TensorLayout":
        return cls(tensor.shape, tensor.dtype, tensor.device)

    def allocate(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)


class Op:
    """It outlives the native Work objects: after a recovery it runs again, on the next generation's backend.

    A step makes many, and most just succeed. So fields start as the class's, and tensors are listed only on demand.
    """

    link: Link  # of its latest run
    works: Sequence[Any] = ()
    is_cuda = False
    is_nccl = False
    is_valid = False  # it was issued in this generation, and is not known to have failed
    is_done = False  # the script has its result
    is_logged = False
    is_direct = False  # it is inside a step, and nothing was saved or checked for it
    has_future = False
    source_rank = -1
    _saved_inputs: Sequence[torch.Tensor] = ()
    _on_result: "Callable[[Op], None] | None" = None

    def __init__(
        self,
        spec: GroupSpec,
        name: str,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        on_first_use: Callable[[], None] | None = None,
    ) -> None:
        self.spec = spec
        self.carrier = spec  # whose backend runs it: its own group, or on NCCL that of a pair of ranks
        self.name = name
        self.args = args
        self.kwargs = kwargs
        self.on_first_use = on_first_use  # of its group in a generation
        self._honours_timeouts = name in _HONOUR_TIMEOUTS
        if "cuda" in spec.backends and self.device.type == "cuda":
            self.is_cuda = True
            self.is_nccl = spec.backends["cuda"] == "nccl"

    @property
    def _output_at(self) -> int | None:
        return LAYOUTS.get(self.name, (0, 1))[0]

    @property
    def _input_at(self) -> int | None:
        return LAYOUTS.get(self.name, (0, 1))[1]

    @cached_property
    def outputs(self) -> list[torch.Tensor]:
        at = self._output_at
        return [] if at is None else _flatten(self.args[at])

    @cached_property
    def inputs(self) -> list[torch.Tensor]:
        at = self._input_at
        return [] if at is None else _flatten(self.args[at])

    @cached_property
    def device(self) -> torch.device:
        operands = self.outputs or self.inputs
        return operands[0].device if operands else self.kwargs["opts"].device

    @property
    def is_p2p(self) -> bool:
        return self.name in POINT_TO_POINT

    @property
    def peer(self) -> int | None:
        """Of a lone send or receive."""
        return self.args[1] if self.name in ("send", "recv") else None

    @property
    def reads_inputs(self) -> bool:
        """False only on the receivers of a broadcast."""
        if self.name != "broadcast":
            return True
        options = self.args[1] if len(self.args) > 1 else self.kwargs.get("opts")
        return bool(getattr(options, "rootRank", options or 0) == self.spec.rank)

    def signature(self, site: str) -> str:
        peer = self.args[1] if self.name == "recv" else ""
        return f"{self.name}{peer} {self.spec.ranks[0]}+{len(self.spec.ranks)} {site}"

    def send_through(self, carrier: GroupSpec) -> None:
        self.carrier = carrier

    def run(self, link: Link) -> None:
        self.link = link
        native = link.native
        if native is None:
            raise Aborted
        if self.is_p2p:
            self.spec.tally.note_point_to_point(self.name, self.peer)
        else:
            self.spec.tally.count_collective(self.name)
        if self.name == BATCH:
            works = self._run_batch(native, *self.args)
        elif self.carrier is not self.spec:
            # As a batch, or torch would connect a second communicator for the same two ranks.
            works = self._run_batch(native, self.outputs, self.inputs, [(self.name, 1 - self.carrier.rank, 0)])
        else:
            works = [getattr(native, self.name)(*self.args, **self.kwargs)]
        self.works = [work for work in works if work is not None]
        self.is_valid = True

    def run_directly(self, link: Link) -> None:
        """For a collective of the whole group, on a link that is connected."""
        self.link = link
        self.is_direct = True
        self.spec.tally.count_collective(self.name)
        work = None
        if not (self._honours_timeouts or self.is_cuda):
            work = reduce_scatter.start(link.native, self.name, self.args, self.spec.rank, len(self.spec.ranks))
            self._honours_timeouts = work is not None
        if work is None:
            work = getattr(link.native, self.name)(*self.args, **self.kwargs)
        if work is not None:
            self.works = (work,)
        self.is_valid = True

    def finishes_soon(self) -> bool:
        """A short wait on gloo. After False it is still open, and `wait_native` waits on or raises its error."""
        if self.is_cuda or not (self._honours_timeouts and self.works):
            return False
        try:
            self.works[0].wait(waiting.SLICE)
        except RuntimeError:
            return False
        self.works = ()
        self.is_done = True
        return True

    def _run_batch(self, native: Any, received: list[Any], sent: list[Any], plan: list[Any]) -> list[Any]:
        operands = {"recv": iter(received), "send": iter(sent)}

        def run_each() -> list[Any]:
            return [getattr(native, name)([next(operands[name])], peer, tag) for name, peer, tag in plan]

        return [c10d.run_coalesced(native, self.device, run_each)] if self.is_nccl else run_each()

    def has_completed(self) -> bool:
        return all(work.is_completed() for work in self.works)

    def make_pollable(self) -> None:
        """gloo completes its sends, receives and reduce-scatters only inside `wait`."""
        if not (self._honours_timeouts or self.is_cuda):
            self.works = [waiting.PolledWork.of(work, self.link) for work in self.works]

    def native_future(self) -> torch.futures.Future[Any]:
        self.has_future = True
        future: torch.futures.Future[Any] = self.works[0].get_future()
        return future

    def wait_native(self) -> None:
        works = self.works
        self.works = []  # waiting twice for a gloo send or receive never returns
        failures = []
        for work in works:
            try:
                if self.is_nccl or (self.is_cuda and not self._honours_timeouts):  # it orders this thread's stream
                    work.wait()
                elif self._honours_timeouts:
                    waiting.wait_in_slices(work, self.link)
                else:
                    waiting.wait_in_thread(work, self.link, self.spec.backend_timeout)
                self._note_source(work)
            except RuntimeError as error:
                failures = [error]
        if failures:
            raise failures.pop()  # in a variable, it and its traceback would keep the step's tensors and the backend

    def wait_without_abort(self) -> None:
        """As torch waits. Another thread may look at `works` meanwhile, so they stay until the end."""
        try:
            for work in self.works:
                work.wait()
                self._note_source(work)
        finally:
            self.works = []

    def _note_source(self, work: Any) -> None:
        if self.name == "recv_anysource":
            self.source_rank = c10d.source_rank(waiting.PolledWork.unwrap(work))

    def invalidate(self) -> None:
        self.is_valid = False

    def call_with_result(self, callback: Callable[["Op"], None]) -> None:
        self._on_result = callback

    def announce_result(self) -> None:
        if self._on_result:
            self._on_result(self)

    def finish(self) -> None:
        self.is_done = True
        if self.is_logged:
            self._release_tensors()

    # In place of a true result.

    def fill_recorded(self, values: list[torch.Tensor], source_rank: int) -> None:
        self.source_rank = source_rank
        for output, value in zip(self.outputs, values, strict=True):
            tensors.assign(output, value)

    def fill_placeholders(self) -> None:
        """Fills the outputs with something harmless: where it can, as if every peer had sent what we did."""
        if self.name in c10d.IN_PLACE_COLLECTIVES:
            return
        for index, output in enumerate(self.outputs):
            source = self.inputs[index % len(self.inputs)].data if self.inputs and self.name != BATCH else None
            if source is None or not source.numel() or source.dtype != output.dtype or output.numel() % source.numel():
                output.data.zero_()
            else:
                output.data.copy_(source.reshape(-1).repeat(output.numel() // source.numel()).view(output.shape))

    def prepare_undo(self) -> None:
        """Placeholders come from the inputs, and an aborted kernel spoils those that lie within its outputs."""
        if self.reads_inputs and self._has_inputs_in_outputs():
            self._saved_inputs = [tensor.detach().clone() for tensor in self.inputs]

    def _has_inputs_in_outputs(self) -> bool:
        written = {output.untyped_storage().data_ptr() for output in self.outputs}
        return any(each.untyped_storage().data_ptr() in written for each in self.inputs)

    def undo(self) -> None:
        self.restore_inputs()
        if not self.reads_inputs:
            for output in self.outputs:
                output.data.zero_()

    # For the log.

    def mark_logged(self) -> None:
        self.is_logged = True

    def save_inputs(self, as_copies: bool) -> None:
        if as_copies:
            self._saved_inputs = [each.detach().to("cpu", copy=True) for each in self.inputs]
        elif self.is_nccl and self.name not in c10d.IN_PLACE_COLLECTIVES and self._has_inputs_in_outputs():
            # An all-gather of weights into their own buffer. If it is aborted, it may spoil this rank's shard too.
            self._saved_inputs = [each.detach().clone() for each in self.inputs]
        else:
            self._saved_inputs = self.inputs

    def restore_inputs(self) -> None:
        for tensor, saved in zip(self.inputs, self._saved_inputs, strict=False):
            (tensor if tensor.is_sparse else tensor.data).copy_(saved)

    def _tensor_positions(self) -> set[int]:
        return {at for at in (self._output_at, self._input_at) if at is not None}

    def _release_tensors(self) -> None:
        """Keeps only what `on_scratch_tensors` needs, so that the log holds none of the script's tensors."""
        if self.outputs or self.inputs:
            args = list(self.args)
            for at in self._tensor_positions():
                args[at] = map_leaves(_TensorLayout.of, args[at])
            self.args = args
        self.outputs = []
        self.inputs = []

    def on_scratch_tensors(self) -> "Op":
        """The same collective again, for the sake of peers that did not get its result."""
        args = list(self.args)
        saved = iter(self._saved_inputs)
        for at in self._tensor_positions():
            if at == self._input_at and self._saved_inputs:
                args[at] = map_leaves(lambda layout: next(saved).to(layout.device, copy=True), args[at])
            else:
                args[at] = map_leaves(_TensorLayout.allocate, args[at])
        copy = Op(self.spec, self.name, args, self.kwargs, self.on_first_use)
        copy.send_through(self.carrier)
        return copy
