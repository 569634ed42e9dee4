"""When a node that has lost its coordinator may try to take its place.

Safety does not rest on these times. A coordinator writes each placement to the lease before any rank trains under it,
and replaces a node only while another node of that placement obeys it.
"""

from samestep._protocol.cluster import Lease

RENEW_S = 0.5
STALE_S = 2.5
STALE_IF_GONE_S = 2 * RENEW_S


class Candidacy:
    """Follows the lease by this node's own clock, and says when the lease may be claimed."""

    def __init__(self) -> None:
        self.was_weak = False  # as a coordinator: it would do no better a second time
        self._seen: tuple[int, int] | None = None  # the lease's term, and its count of renewals
        self._since = 0.0  # when that last changed
        self.saw_renewal = False

    def may_claim(self, lease: Lease, now: float, is_member: bool, is_leader_gone: bool) -> bool:
        seen = lease.leader.term, lease.beat
        if seen != self._seen:
            self.saw_renewal = self._seen is not None and self._seen[0] == seen[0]
            self._seen = seen
            self._since = now
        if lease.is_weak and is_member and not self.was_weak:
            return True
        return now - self._since > (STALE_IF_GONE_S if is_leader_gone else STALE_S)

    def on_stepped_down(self, was_weak: bool) -> None:
        self.was_weak = was_weak

    def on_led(self, by_itself: bool) -> None:
        """The node has a coordinator again."""
        self._seen = None
        self.saw_renewal = False
        self.was_weak &= by_itself
