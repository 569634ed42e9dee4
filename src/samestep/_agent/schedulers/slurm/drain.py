"""Drains a bad node."""

from samestep._agent.schedulers.slurm.commands import CommandFailed, call
from samestep._agent.schedulers.slurm.drained_nodes import NodeDrain, ask_sinfo

_PREFIX = "samestep: "


class SlurmDrain:
    def __init__(self, node: str) -> None:
        self.node = node

    def announce(self, reason: str) -> None:
        """The drain's reason is all that Slurm has for this."""

    def take_out_of_service(self, reason: str, limit: int) -> bool:
        drained = ask_sinfo()
        if self.node in drained:
            return True
        if _count_ours(drained) >= limit:
            return False
        self._update("State=DRAIN", f"Reason={_PREFIX}{reason}")
        # Slurm has no compare-and-set. A drain stops no job, so one that turns out too many can be taken back.
        if _count_ours(ask_sinfo()) > limit:
            self._update("State=UNDRAIN")
            return False
        return True

    def clean_up(self) -> bool:
        return True

    def _update(self, *settings: str) -> None:
        try:
            call("scontrol", "update", f"NodeName={self.node}", *settings)
        except CommandFailed as error:
            if error.is_denied:
                raise OSError("only Slurm's administrators may drain a node, so tell one") from None
            raise


def is_ours(drain: NodeDrain) -> bool:
    return drain.reason.startswith(_PREFIX)


def _count_ours(drained: dict[str, NodeDrain]) -> int:
    return sum(map(is_ours, drained.values()))
