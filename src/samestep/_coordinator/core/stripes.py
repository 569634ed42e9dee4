"""Divides a job's groups into stripes, so that each backup is outside its node's domain wherever that is possible."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from samestep._protocol.cluster import Stripe

_STRIPE_NODES = 4


def form_stripes(domains: Sequence[str]) -> list[Stripe]:
    """`domains` is by group. Nodes whose domain is not known count as one domain."""
    if len(set(domains)) < 2:
        return stripes_by_order(len(domains))
    waiting: dict[str, deque[int]] = defaultdict(deque)
    for group, domain in enumerate(domains):
        waiting[domain].append(group)
    count = max(1, len(domains) // _STRIPE_NODES)
    # Only the first stripe can have an odd size. That needs a third domain, and the first has the widest choice.
    sizes = [len(domains) - (count - 1) * _STRIPE_NODES] + [_STRIPE_NODES] * (count - 1)
    return [_take_stripe(waiting, size) for size in sizes]


def stripes_by_order(nodes: int) -> list[Stripe]:
    """With no domains to go by, a stripe's nodes lie far apart, since neighbours tend to share a rack."""
    count = max(1, nodes // _STRIPE_NODES)
    return [tuple(range(first, nodes, count)) for first in range(count)]


def _take_stripe(waiting: dict[str, deque[int]], size: int) -> Stripe:
    """Draws on the domains that have the most groups left, and on none for over half of the stripe if it can."""
    total = sum(map(len, waiting.values()))
    # A domain with most of the groups must keep some backups anyway, so it takes the odd place.
    most = {domain: (size + (2 * len(groups) > total)) // 2 for domain, groups in waiting.items()}
    taken: Counter[str] = Counter()
    members = []
    for _ in range(size):
        left = (domain for domain, groups in waiting.items() if groups)
        domain = min(left, key=lambda domain: (taken[domain] >= most[domain], -len(waiting[domain]), taken[domain]))
        taken[domain] += 1
        members.append((domain, waiting[domain].popleft()))
    # With the commonest domain first, filling every second place keeps the groups of each domain apart.
    members.sort(key=lambda member: (-taken[member[0]], member))
    places = [*range(0, size, 2), *range(1, size, 2)]
    return tuple(group for _, (_, group) in sorted(zip(places, members, strict=True)))
