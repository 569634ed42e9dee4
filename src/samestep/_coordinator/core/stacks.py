"""Gathers every worker's stack from the agents, to explain a hang or to answer `samestep stacks`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from samestep._coordinator.core.effects import Reply
from samestep._coordinator.core.members import Worker
from samestep._coordinator.core.membership import Membership
from samestep._protocol import messages as m
from samestep._protocol.stacks import StackGroup, WorkerStack

PATIENCE_S = m.STACK_PATIENCE_S + 2.0
MOST_PLACES = 256  # the ranks of a job that trains are all at different ones

_NODE_SILENT = WorkerStack(note="its node did not answer")
_NOT_KEPT = WorkerStack(note=f"at other places; only {MOST_PLACES} are kept")
_Digests = tuple[int, int]  # an agent's are never negative
_NODE_SILENT_DIGESTS = (-1, 0)
_NOT_KEPT_DIGESTS = (-2, 0)


@dataclass
class _Place:
    stack: WorkerStack
    workers: list[Worker] = field(default_factory=list)


class StackSurvey:
    """One question to all nodes. `roles` says, by worker, what is wrong with those that are about to be replaced."""

    def __init__(self, membership: Membership, ticket: int, roles: Mapping[str, str]) -> None:
        self._membership = membership
        self.ticket = ticket
        self.roles = roles
        self._asked_at = membership.now
        self._unanswered = dict(membership.workers)
        self._places: dict[tuple[str, _Digests], _Place] = {}  # the first part is the role
        suspects_by_node = defaultdict(list)
        for name in roles:
            suspects_by_node[membership.workers[name].node].append(name)
        nodes = (membership.nodes.get(node) for node in dict.fromkeys(w.node for w in membership.workers.values()))
        heard = [node.id for node in nodes if node and membership.is_heard(node)]
        self._awaited = set(heard)
        for node in heard:
            membership.send(node, m.TakeStacks(ticket, tuple(suspects_by_node[node])))

    @property
    def is_over(self) -> bool:
        return not self._awaited or self._membership.now - self._asked_at > PATIENCE_S

    def on_answer(self, node: str, answer: m.StacksTaken) -> None:
        self._awaited.discard(node)
        for equal in answer.found:
            for worker in filter(None, (self._unanswered.pop(name, None) for name in equal.workers)):
                self._add(worker, equal.digests, equal.stack)

    def _add(self, worker: Worker, digests: _Digests, stack: WorkerStack) -> None:
        is_holder = self._membership.is_holder(worker)
        role = self.roles.get(worker.name, "" if is_holder else "a replacement that has not joined yet")
        # Suspects have room of their own, so that they are kept whenever their answer comes.
        room = 2 * MOST_PLACES if worker.name in self.roles else MOST_PLACES
        if (role, digests) not in self._places and len(self._places) >= room and stack is not _NODE_SILENT:
            digests = _NOT_KEPT_DIGESTS
            stack = _NOT_KEPT
        self._places.setdefault((role, digests), _Place(stack)).workers.append(worker)

    def groups(self) -> tuple[StackGroup, ...]:
        """The odd ones first: the suspects, and then those whose place in the code the fewest share."""
        for worker in self._unanswered.values():
            self._add(worker, _NODE_SILENT_DIGESTS, _NODE_SILENT)
        self._unanswered = {}
        names = {node.id: node.name for node in self._membership.known_nodes()}
        suspect_roles = set(self.roles.values())
        ranks_at: Counter[int] = Counter()  # by the place in the code
        for (_, (code, _)), place in self._places.items():
            ranks_at[code] += len(place.workers)
        ranked = []
        for (role, (code, _)), place in self._places.items():
            workers = sorted(place.workers, key=lambda worker: worker.rank)
            nodes = tuple(dict.fromkeys(names.get(worker.node, "?") for worker in workers))
            ranks = tuple(worker.rank for worker in workers)
            stack = place.stack
            order = role not in suspect_roles, ranks_at[code], not stack.note, stack.is_waiting, len(ranks), ranks[0]
            ranked.append((order, StackGroup(ranks, nodes, place.workers[0].rank, stack, role)))
        return tuple(group for _, group in sorted(ranked, key=lambda pair: pair[0]))


class StackSurveys:
    """At most two are under way: one for the watchdog, and one for all commands that ask meanwhile."""

    def __init__(self, membership: Membership, on_hang_explained: Callable[[], None]) -> None:
        self._membership = membership
        self._on_hang_explained = on_hang_explained
        self._tickets = 0
        self._for_hang: StackSurvey | None = None
        self._for_clients: StackSurvey | None = None
        self._clients: list[int] = []

    def _begin(self, roles: Mapping[str, str]) -> StackSurvey:
        self._tickets += 1
        return StackSurvey(self._membership, self._tickets, roles)

    def explain(self, roles: Mapping[str, str]) -> StackSurvey:
        """The survey under way for the hang, or a new one. It keeps its suspects, so that it ends in time."""
        if self._for_hang is None:
            self._for_hang = self._begin(roles)
        return self._for_hang

    def forget_hang(self) -> None:
        self._for_hang = None

    def on_request(self, client: int) -> None:
        self._clients.append(client)
        if self._for_clients is None:
            self._for_clients = self._begin({})
        self.on_tick()

    def on_answer(self, node: str, answer: m.StacksTaken) -> None:
        if self._for_clients and self._for_clients.ticket == answer.ticket:
            self._for_clients.on_answer(node, answer)
            self.on_tick()
        elif self._for_hang and self._for_hang.ticket == answer.ticket:
            self._for_hang.on_answer(node, answer)
            if self._for_hang.is_over:
                self._on_hang_explained()  # the job need not wait for the next tick

    def on_tick(self) -> None:
        if self._for_clients and self._for_clients.is_over:
            answer = m.Stacks(self._membership.step, self._for_clients.groups())
            for client in self._clients:
                self._membership.emit(Reply(client, answer))
            self._for_clients = None
            self._clients = []
