"""Which GPU stands behind `cuda:LOCAL_RANK` for each worker."""

import os
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


def find_gpus() -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return [name.strip() for name in visible.split(",") if name.strip()]
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


@dataclass(frozen=True)
class GpuView:
    """How a process sees the GPUs. It is fixed once the process has started CUDA."""

    gpu: str  # the one that it trains on
    index: int  # of that GPU, in the process
    visible: str | None  # CUDA_VISIBLE_DEVICES, or None if the node's own setting serves

    @property
    def variables(self) -> dict[str, str]:
        return {} if self.visible is None else {"CUDA_VISIBLE_DEVICES": self.visible}


class Devices:
    """Assigns the node's GPUs to workers. A replacement gets a free GPU if there is one, at its usual index."""

    def __init__(self, gpus: Sequence[str], workers: int, shows_one_gpu: bool = False) -> None:
        self.gpus = list(gpus)
        self._shows_one_gpu = shows_one_gpu
        self.suspect: set[str] = set()  # suspect GPUs, which are assigned only as a last resort
        self._free = self.gpus[workers:]
        self._held: dict[str, str] = {}  # by worker
        self._last = dict(enumerate(self.gpus[:workers]))  # by local rank
        self._unassigned = set(self._last)

    def assign(self, worker: str, local_rank: int, is_first: bool) -> GpuView | None:
        """Returns None if there are too few GPUs to tell workers apart."""
        if local_rank not in self._last:
            return None
        # A replacement takes the GPU that has been free for longest, so the one just vacated comes last.
        for_replacement = self._free or [self._last[local_rank]]
        choices = [self.gpus[local_rank], *self._free] if is_first else for_replacement
        own = min(choices, key=lambda gpu: gpu in self.suspect)
        if own in self._free:
            self._free.remove(own)
        self._held[worker] = own
        self._last[local_rank] = own
        self._unassigned.discard(local_rank)
        return self._view(own, local_rank)

    def _view(self, gpu: str, local_rank: int) -> GpuView:
        if self._shows_one_gpu:
            return GpuView(gpu, 0, gpu)
        visible = list(self.gpus)
        at = visible.index(gpu)
        visible[at], visible[local_rank] = visible[local_rank], visible[at]
        return GpuView(gpu, local_rank, None if at == local_rank else ",".join(visible))

    def upcoming_views(self, spares: int) -> set[GpuView]:
        """What `assign` may return next: for ranks that the node has yet to get, and for that many replacements."""
        usual = {self._view(self.gpus[local_rank], local_rank) for local_rank in self._unassigned}
        free = [gpu for gpu in self._free if gpu not in self.suspect][:spares]
        moved = {self._view(gpu, local_rank) for gpu in free for local_rank in self._last}  # any of them may fail
        return {view for view in usual | moved if view.gpu not in self.suspect}

    def has_free(self) -> bool:
        return bool(self._free)

    def usable_by(self, worker: str) -> list[str]:
        """Its own GPU, or all of them where workers outnumber GPUs and the script chooses."""
        return [self._held[worker]] if worker in self._held else self.gpus

    def reset(self) -> None:
        """Forgets all assignments, when the node becomes a spare."""
        self._free = self.gpus[len(self._last) :]
        self._held = {}
        self._last = dict(enumerate(self.gpus[: len(self._last)]))
        self._unassigned = set(self._last)

    def release(self, worker: str) -> None:
        gpu = self._held.pop(worker, None)
        if gpu is not None and gpu not in self._held.values():
            self._free.append(gpu)

    def avoid(self, gpus: Iterable[str]) -> None:
        self.suspect.update(gpus)

    def avoid_gpu_of(self, worker: str) -> None:
        if worker in self._held:
            self.suspect.add(self._held[worker])

    def holders(self, gpu: str) -> tuple[str, ...]:
        return tuple(worker for worker, held in self._held.items() if held == gpu)

    def idle(self) -> list[str]:
        return [gpu for gpu in self.gpus if gpu not in self._held.values()]

    def count_free(self) -> int | None:
        """Counts only healthy GPUs. None if the node has no GPU."""
        return len(set(self._free) - self.suspect) if self.gpus else None
