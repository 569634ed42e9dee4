"""Which pairs of nodes to measure, and what their rates say. Pure."""

from collections.abc import Mapping, Sequence

from samestep._protocol.health import Action, HealthVerdict

MOST_ROUNDS = 7
SLOW_SHARE = 0.5

Pair = tuple[int, int]  # from, to


def rounds(nodes: int) -> list[list[Pair]]:
    """A round robin: no node is in two pairs of a round. Up to eight nodes, it covers every pair."""
    circle = list(range(nodes + nodes % 2))
    found = []
    for _ in range(min(len(circle) - 1, MOST_ROUNDS)):
        pairs = [(circle[index], circle[-1 - index]) for index in range(len(circle) // 2)]
        found.append([pair for pair in pairs if max(pair) < nodes])
        circle.insert(1, circle.pop())
    return found


def disjoint(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Puts each pair in the first round in which both of its nodes are free."""
    found: list[tuple[list[Pair], set[int]]] = []
    for pair in pairs:
        for members, busy in found:
            if busy.isdisjoint(pair):
                members.append(pair)
                busy.update(pair)
                break
        else:
            found.append(([pair], set(pair)))
    return [members for members, _ in found]


def find_slow(gbit_s: Mapping[Pair, float], least_gbit_s: float) -> tuple[list[Pair], float]:
    """Also returns the usual rate: the upper quartile, since one bad node among four is in half of the pairs."""
    usual = sorted(gbit_s.values())[3 * len(gbit_s) // 4]
    return [pair for pair, rate in gbit_s.items() if not rate or rate < max(SLOW_SHARE * usual, least_gbit_s)], usual


def blame(names: Sequence[str], gbit_s: Mapping[Pair, float], least_gbit_s: float) -> list[HealthVerdict]:
    """Blames a node if it is slow with all of its peers in one direction, and otherwise the link."""
    slow, usual = find_slow(gbit_s, least_gbit_s)
    unexplained = set(slow)
    verdicts = []

    def evidence(pairs: Sequence[Pair]) -> tuple[str, ...]:
        rates = [f"{names[a]} to {names[b]}: {gbit_s[a, b]:.3g} Gbit/s" for a, b in pairs]
        return *rates, f"the usual rate is {usual:.3g} Gbit/s"

    suspects = {node for pair in slow for node in pair} if len(slow) < len(gbit_s) else set()
    for node in sorted(suspects):
        ways = {way: [pair for pair in gbit_s if pair[end] == node] for end, way in enumerate(("sending", "receiving"))}
        bad = {way: pairs for way, pairs in ways.items() if len(pairs) > 1 and set(pairs) <= set(slow)}
        if bad:
            pairs = [pair for pairs in bad.values() for pair in pairs]
            name = names[node]
            reason = f"{name} is slow in {' and '.join(bad)}, whoever its peer is"
            verdicts.append(HealthVerdict(name, Action.MOVE, "slow node", reason, evidence(pairs), name))
            unexplained -= set(pairs)
    for a, b in sorted({(min(pair), max(pair)) for pair in unexplained}):
        pairs = [pair for pair in ((a, b), (b, a)) if pair in unexplained]
        link = f"{names[a]} and {names[b]}"
        reason = f"the link between {link} is slow"
        verdicts.append(HealthVerdict(names[pairs[0][0]], Action.MOVE, "slow link", reason, evidence(pairs), link))
    return verdicts
