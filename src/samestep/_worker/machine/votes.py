"""The commit vote: one small sum over all ranks. A rank that gets the sum knows that every rank got this far."""

from typing import NamedTuple

import xxhash


class Vote(NamedTuple):
    """One rank's vote, or the sum of all. A flag is 0 or 1, so its sum counts the ranks that set it."""

    call: int  # from `call_id`
    at_end: int = 0  # it votes at the end of the call, and not before the update
    pause: int = 0
    checkpoint: int = 0
    backup: int = 0
    wants_undo: int = 0
    unsettled: int = 0  # torch may still be building lazy state
    has_full_checksum: int = 0
    full_checksum: int = 0  # this and the next sum to zero when all replicas agree
    sample_checksum: int = 0
    can_afford_full_checksum: int = 0  # the next call has one if all ranks can

    def is_fully_checked(self, world_size: int) -> bool:
        return self.has_full_checksum == world_size

    def shows_different_replicas(self, world_size: int) -> bool:
        """Checksums from before an update can't be compared with those from after it."""
        is_comparable = self.at_end in (0, world_size)
        return is_comparable and bool(
            self.sample_checksum or (self.is_fully_checked(world_size) and self.full_checksum)
        )


def is_checked_after_recovery(calls_since: int) -> bool:
    """Lost state may take effect late. So replicas are compared in 32 calls, and then 16 times as that age doubles."""
    return calls_since % (1 << max(0, calls_since.bit_length() - 5)) == 0


def call_id(call: int, function: str) -> int:
    """Equal on ranks that are in the same call of the same function."""
    return xxhash.xxh32_intdigest(f"{call} {function}".encode())
