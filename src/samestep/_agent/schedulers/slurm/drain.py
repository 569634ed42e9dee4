"""Drains a bad node."""

from samestep._agent.schedulers.slurm.commands import CommandFailed, call, drained_nodes

_PREFIX = "samestep: "


class SlurmDrain:
    def __init__(self, node: str) -> None:
        self.node = node

    def announce(self, reason: str) -> None:
        """The drain's reason is all that Slurm has for this."""

    def take_out_of_service(self, reason: str, limit: int) -> bool:
        drained = drained_nodes()
        if self.node in drained:
            return True
        if _count_ours(drained) >= limit:
            return False
        self._update("State=DRAIN", f"Reason={_PREFIX}{reason}")
        # Slurm has no compare-and-set. A drain stops no job, so one that turns out too many can be taken back.
        if _count_ours(drained_nodes()) > limit:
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


def _count_ours(drained: dict[str, str]) -> int:
    return sum(reason.startswith(_PREFIX) for reason in drained.values())
