"""The coordinator's debug trace: its inputs and effects at debug level, and the stages of a recovery at info level.

Periodic traffic is left out, and so is anything that could hold a secret: environment variables and the command line.
"""

import logging

from samestep._coordinator.core.criu_migration import CriuMigrations
from samestep._coordinator.core.effects import Broadcast, Effect, Record, Reply, Send
from samestep._coordinator.core.job import JobModel
from samestep._protocol import events
from samestep._protocol import messages as m
from samestep._protocol.phrases import name_ranks

_log = logging.getLogger(__name__)
_PERIODIC = (m.Heartbeat, m.StepTimed, m.StillAdopting, m.AskStatus, m.Status, events.Progress)


class DecisionTrace:
    def __init__(self, job: JobModel) -> None:
        self._job = job
        self._last_stage: tuple[str, int] | None = None  # with its generation

    def on_agent_message(self, node: str, message: m.FromAgent) -> None:
        if not _log.isEnabledFor(logging.DEBUG):
            return
        if isinstance(message, m.Relayed):
            _log_traffic(f"from {self._name_worker(message.worker)}", message.report)
        else:
            _log_traffic(f"from {self._name_node(node)}", message)

    def on_request(self, client: int, request: m.Request) -> None:
        _log_traffic(f"from client {client}", request)

    def on_decided(self, effects: list[Effect]) -> None:
        if not _log.isEnabledFor(logging.INFO):
            return
        self._log_stage_change()
        if _log.isEnabledFor(logging.DEBUG):
            for effect in effects:
                self._log_effect(effect)

    def _log_effect(self, effect: Effect) -> None:
        match effect:
            case Send(node, message):
                _log_traffic(f"to {self._name_node(node)}", message)
            case Broadcast(nodes, message):
                _log_traffic(f"to {len(nodes)} node(s)", message)
            case Reply(client, answer):
                _log_traffic(f"to client {client}", answer)
            case Record(event):
                _log_traffic("to the event log", event)
            case _:
                _log.debug("%r", effect)

    def _log_stage_change(self) -> None:
        """A stage that begins and ends within one decision is not seen."""
        job = self._job
        generation = job.membership.generation
        if job.recovery:
            stage = (f"recovery {job.recovery.stage.name}", generation)
        elif isinstance(job.moves, CriuMigrations) and job.moves.stage:
            stage = (f"migration {job.moves.stage.name}", generation)
        else:
            stage = None
        if stage == self._last_stage:
            return
        self._last_stage = stage
        if stage is None:
            _log.info("the recovery or migration is over at step %d in generation %d", job.membership.step, generation)
        else:
            _log.info("%s in generation %d%s", *stage, self._describe_recovery())

    def _describe_recovery(self) -> str:
        recovery = self._job.recovery
        if recovery is None:
            return ""
        incident = recovery.incident
        awaited = name_ranks(recovery.awaited) if recovery.awaited else "no rank"
        return f" ({incident.kind}, {incident.level}): {incident.describe_causes()}; waiting for {awaited}"

    def _name_node(self, node_id: str) -> str:
        node = self._job.membership.nodes.get(node_id)
        return f"node {node.name}" if node else f"agent {node_id}"

    def _name_worker(self, name: str) -> str:
        worker = self._job.membership.workers.get(name)
        return f"{name} (rank {worker.rank})" if worker else name


def _log_traffic(direction: str, item: object) -> None:
    if isinstance(item, m.Imports):
        _log.debug("%s: Imports(%d modules, attached=%s)", direction, len(item.modules), item.attached)
    elif isinstance(item, events.RunStarted):
        _log.debug("%s: RunStarted(world_size=%d)", direction, item.world_size)
    elif not isinstance(item, _PERIODIC):
        _log.debug("%s: %r", direction, item)
