"""Which node gets which group, and what each must then be told."""

from collections import defaultdict
from collections.abc import Iterable

from samestep._coordinator.core.members import Node
from samestep._coordinator.core.membership import Membership
from samestep._protocol.cluster import MOST_SUCCESSORS, Endpoint, Routes
from samestep._protocol.messages import Adopt, Layout

_NAMED_NODES = 4


def in_rank_order(nodes: list[Node]) -> list[Node]:
    """By name, but with each domain's nodes together, since neighbouring ranks exchange the most."""
    by_domain = defaultdict(list)
    for node in sorted(nodes, key=lambda node: node.name):
        by_domain[node.domain].append(node)
    return [node for members in by_domain.values() for node in members]


def spare_nodes(membership: Membership, for_failure: bool = False) -> list[Node]:
    """Those that could take a group now."""
    idle = [node for node in membership.nodes.values() if node.group is None]
    return [node for node in idle if _is_available(membership, node, for_failure)]


def _is_available(membership: Membership, node: Node, for_failure: bool) -> bool:
    may_stay = node.reclaim is not None and node.reclaim.may_stay and not node.signalled
    if node.is_reserved or node.is_unfit or (node.is_leaving and not (for_failure and may_stay)):
        return False
    return node.gone_at is None and membership.is_heard(node) and node.has_path(membership.path)


def match_spares(membership: Membership, groups: list[int], spares: list[Node]) -> dict[int, Node]:
    """A spare for each of the groups. There must be enough."""
    free = list(spares)
    chosen: dict[int, Node] = {}

    def best_for(group: int) -> Node:
        old = membership.groups[group]
        partners = [chosen.get(other, membership.groups[other]) for other in _backup_partners(membership, group)]
        return min(free, key=lambda spare: _drawbacks(membership, spare, old, partners))

    # A group with a spare in its own domain chooses first, so that no other takes that spare.
    for is_first_round in (True, False):
        for group in [group for group in groups if group not in chosen]:
            spare = best_for(group)
            if not is_first_round or _share_domain(spare, membership.groups[group]):
                chosen[group] = spare
                free.remove(spare)
    return {group: chosen[group] for group in groups}


def _drawbacks(membership: Membership, spare: Node, old: Node, partners: list[Node]) -> tuple[int, ...]:
    """The worst first. A spare that is not ready costs seconds once, and one in another domain may slow every step."""
    return (
        spare.is_leaving,
        spare.is_unhealthy,
        spare.is_last_resort,
        not _share_domain(spare, old),
        sum(_share_domain(spare, partner) for partner in partners),
        not is_ready(membership, spare),
        spare.id == membership.coordinator_id,
    )


def _share_domain(one: Node, other: Node) -> bool:
    return bool(one.domain) and one.domain == other.domain


def _backup_partners(membership: Membership, group: int) -> tuple[int, int]:
    """The group whose backups this one holds, and the group that holds its own."""
    stripe = membership.stripes[group]
    place = stripe.index(group)
    return stripe[place - 1], stripe[(place + 1) % len(stripe)]


def announce_domains(membership: Membership) -> None:
    domains = membership.groups_by_domain
    if not domains or len(membership.groups) == 1:
        return
    unknown = [node for node in membership.groups if not node.domain]
    text = f"the nodes are in {len(domains)} domains" if len(domains) > 1 else f"the nodes are in domain {min(domains)}"
    membership.notice(f"{text}, but none is known for {_name_nodes(unknown)}" if unknown else text)
    warn_of_shared_domains(membership, range(len(membership.groups)))


def warn_of_shared_domains(membership: Membership, changed: Iterable[int]) -> None:
    """Names the nodes whose backups are in their own domain, as far as these groups are concerned."""
    if len(membership.groups_by_domain) < 2 and not membership.recorded_stripes:
        return  # a job in one domain has no choice
    nodes = membership.groups
    concerned = {other for group in changed for other in (group, _backup_partners(membership, group)[0])}
    exposed = [
        nodes[group]
        for group in sorted(concerned)
        if _share_domain(nodes[group], nodes[_backup_partners(membership, group)[1]])
    ]
    if exposed:
        membership.notice(f"the backups of {_name_nodes(exposed)} are in the same domain, and would be lost with it")


def _name_nodes(nodes: list[Node]) -> str:
    names = ", ".join(node.name for node in nodes[:_NAMED_NODES])
    more = f" and {len(nodes) - _NAMED_NODES} more" if len(nodes) > _NAMED_NODES else ""
    return f"{'nodes' if len(nodes) > 1 else 'node'} {names}{more}"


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
    mates = membership.mates_of(group)
    return Routes(
        membership.host_of(node),
        membership.path > 0,
        (host, first.join.ports.exchange),
        (host, first.join.ports.store),
        tuple(membership.store_address_of(membership.groups[mate]) for mate in mates),
        membership.stripes[group],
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
        groups.update(*(membership.mates_of(group) for group in groups))
    for group in sorted(groups):
        send_layout(membership, membership.groups[group], group)


def hand_over(membership: Membership, group: int, target: Node) -> None:
    """Ends the planned move of a group. Its old node becomes a spare."""
    old = membership.groups[group]
    membership.move_group(group, target)
    membership.persist()
    warn_of_shared_domains(membership, [group])
    send_layout(membership, old, None)
    reroute(membership, [group])


def request_snapshot_stores(membership: Membership, node: Node, group: int) -> None:
    """From the group's node if that is another, else from the backups in its stripe."""
    sources = [group] if membership.groups[group] is not node else membership.mates_of(group)
    addresses = {source: membership.store_address_of(membership.groups[source]) for source in sources}
    membership.send(node.id, Adopt(membership.generation, group, addresses))
