"""Which node gets which group, and what each must then be told."""

from collections.abc import Iterable

from samestep._coordinator.core.members import Node
from samestep._coordinator.core.membership import Membership
from samestep._protocol.cluster import MOST_SUCCESSORS, Endpoint, Routes, stripe_mates
from samestep._protocol.messages import Adopt, Layout


def spare_nodes(membership: Membership) -> list[Node]:
    """Those that could take a group now, the best first."""

    def drawbacks(node: Node) -> tuple[bool, ...]:
        is_coordinator = node.id == membership.coordinator_id
        return node.is_unhealthy, node.is_last_resort, not is_ready(membership, node), is_coordinator

    idle = [node for node in membership.nodes.values() if node.group is None]
    return sorted((node for node in idle if _is_available(membership, node)), key=drawbacks)


def _is_available(membership: Membership, node: Node) -> bool:
    if node.is_reserved or node.is_leaving or node.is_unfit:
        return False
    return node.gone_at is None and membership.is_heard(node) and node.has_path(membership.path)


def is_ready(membership: Membership, node: Node) -> bool:
    return sum(spare.is_ready for spare in node.spares.values()) >= membership.settings.workers


def _fallback_coordinators(membership: Membership) -> tuple[Endpoint, ...]:
    others = [node for node in membership.groups[: MOST_SUCCESSORS + 1] if node.id != membership.coordinator_id]
    return tuple(Endpoint(node.hosts, node.join.ports.endpoint) for node in others[:MOST_SUCCESSORS] if node.join)


def _routes(membership: Membership, node: Node, group: int) -> Routes:
    # The first group's node hosts the store and the address exchange, as under torchrun.
    first = node if group == 0 else membership.groups[0]
    assert first.join
    host = membership.host_of(first)
    mates = stripe_mates(group, len(membership.groups))
    return Routes(
        membership.host_of(node),
        membership.path > 0,
        (host, first.join.ports.exchange),
        (host, first.join.ports.store),
        tuple(membership.store_address_of(membership.groups[mate]) for mate in mates),
    )


def send_layout(membership: Membership, node: Node, group: int | None) -> None:
    """With no group, the node is told to be a spare."""
    layout = Layout(
        len(membership.groups),
        membership.attempt,
        membership.entropy,
        membership.is_resumed,
        _fallback_coordinators(membership),
        group,
        None if group is None else _routes(membership, node, group),
        is_placed=group is not None and node.group == group,
    )
    membership.send(node.id, layout)


def reroute(membership: Membership, changed: Iterable[int] | None = None) -> None:
    """Tells the nodes that a change of these groups concerns. Every group's node must have joined."""
    count = len(membership.groups)
    groups = set(range(count) if changed is None else changed)
    if min(groups) <= MOST_SUCCESSORS:  # every layout names the first nodes
        groups = set(range(count))
    else:
        groups.update(*(stripe_mates(group, count) for group in groups))
    for group in sorted(groups):
        send_layout(membership, membership.groups[group], group)


def hand_over(membership: Membership, group: int, target: Node) -> None:
    """Ends the planned move of a group. Its old node becomes a spare."""
    old = membership.groups[group]
    membership.move_group(group, target)
    membership.persist()
    send_layout(membership, old, None)
    reroute(membership, [group])


def request_snapshot_stores(membership: Membership, node: Node, group: int) -> None:
    """From the group's node if that is another, else from the backups in its stripe."""
    sources = [group] if membership.groups[group] is not node else stripe_mates(group, len(membership.groups))
    addresses = {source: membership.store_address_of(membership.groups[source]) for source in sources}
    membership.send(node.id, Adopt(membership.generation, group, addresses))
