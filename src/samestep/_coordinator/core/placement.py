"""Which node gets which group, and what each must then be told."""

from collections.abc import Iterable

from samestep._coordinator.core.effects import Drop, Send
from samestep._coordinator.core.membership import Membership, Node
from samestep._protocol.cluster import MOST_SUCCESSORS, Endpoint, Routes, stripe_mates
from samestep._protocol.messages import Adopt, Layout
from samestep._protocol.points import Holdings


def spare_nodes(membership: Membership) -> list[Node]:
    """The best first."""
    usable = [
        node
        for node in membership.nodes.values()
        if node.group is None and not (node.is_reserved or node.signalled or node.recalled) and node.gone_at is None
        if membership.now - node.heard_at < membership.pace.quiet_s
        and node.has_path(membership.path)
        and not node.is_unfit
    ]
    return sorted(
        usable, key=lambda n: (n.is_ailing, n.is_shunned, not is_ready(membership, n), n.id == membership.home)
    )


def is_ready(membership: Membership, node: Node) -> bool:
    return sum(spare.ready for spare in node.spares.values()) >= membership.settings.workers


def _successors(membership: Membership) -> tuple[Endpoint, ...]:
    first = [node for node in membership.groups[: MOST_SUCCESSORS + 1] if node.id != membership.home][:MOST_SUCCESSORS]
    return tuple(Endpoint(node.hosts, node.join.ports.endpoint) for node in first if node.join)


def send_layout(membership: Membership, node: Node, group: int | None) -> None:
    routes = None
    if group is not None:
        # The first group's node hosts the store and the meeting place, as under torchrun.
        hub = node if group == 0 else membership.groups[0]
        assert hub.join
        host, ports = membership.host_of(hub), hub.join.ports
        holders = tuple(
            membership.snapshot_stores_of(membership.groups[mate])
            for mate in stripe_mates(group, len(membership.groups))
        )
        routes = Routes(
            membership.host_of(node), membership.path > 0, (host, ports.exchange), (host, ports.store), holders
        )
    is_placed = group is not None and node.group == group
    layout = Layout(
        len(membership.groups),
        membership.attempt,
        membership.entropy,
        membership.is_resumed,
        _successors(membership),
        group,
        routes,
        is_placed,
    )
    membership.effects.append(Send(node.id, layout))


def reroute(membership: Membership, changed: Iterable[int] | None = None) -> None:
    """Tells those that the change concerns. Every group's node must have joined."""
    count = len(membership.groups)
    groups = set(range(count) if changed is None else changed)
    if min(groups) <= MOST_SUCCESSORS:
        groups = set(range(count))
    else:
        groups.update(*(stripe_mates(group, count) for group in groups))
    for group in sorted(groups):
        send_layout(membership, membership.groups[group], group)


def request_snapshot_stores(membership: Membership, node: Node, group: int) -> None:
    """From the group's node if that is another, else from the backups in its stripe."""
    sources = [group] if membership.groups[group] is not node else stripe_mates(group, len(membership.groups))
    sites = {source: membership.snapshot_stores_of(membership.groups[source]) for source in sources}
    membership.effects.append(Send(node.id, Adopt(membership.generation, group, sites)))


def evict(membership: Membership, node: Node) -> None:
    """Gives up on the node and on all that it holds."""
    if membership.nodes.pop(node.id, None):
        membership.effects.append(Drop(node.id))
    if node.group is not None:
        unassign(membership, node.group)


def unassign(membership: Membership, group: int) -> None:
    for rank_slot in membership.rank_slots_of(group):
        for worker in filter(None, (rank_slot.worker, rank_slot.successor)):
            membership.release(worker)
        rank_slot.holdings, rank_slot.done = Holdings(), False
    membership.leaving = {name: rank for name, rank in membership.leaving.items() if membership.group_of(rank) != group}
