"""One attached job inside a supervised worker: what its marked calls and its loops share."""

import copy
import threading
from typing import Any

import torch
from msgspec import structs

from samestep import _accelerator as accelerator
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._snapshots import replay_log
from samestep._snapshots.replay_log import Moment, ReplayLog
from samestep._transport.addresses import EVERYWHERE, is_loopback
from samestep._worker.call import Call
from samestep._worker.collectives import group
from samestep._worker.collectives.vote import ReplicaCheck
from samestep._worker.marked import Marked
from samestep._worker.recorded_results import GAP_BYTES
from samestep._worker.recovery_client import RecoveryClient
from samestep._worker.replacement import Replacement
from samestep._worker.replica_check import Audit
from samestep._worker.snapshot_writer import SnapshotWriter
from samestep._worker.state.registry import Own, Registry
from samestep._worker.state.transfer import DonorServer
from samestep._worker.warm_up import WarmUp
from samestep._worker.workload import Workload

_LONG_REPLAY_LOG = 1000


class Session:
    def __init__(self, client: RecoveryClient, registry: Registry) -> None:
        self.client, self.registry = client, registry
        registry.scan_sharded()
        self.progress, self.dispatcher, self.control = client.progress, client.dispatcher, client.control
        self._claim_gpu()
        self.replay_log = ReplayLog()
        self.writer = SnapshotWriter(client, registry, self.replay_log)
        host = self.control.routes.host
        self.donor = DonorServer(
            host if is_loopback(host) else EVERYWHERE, client.runtime.secret, lambda: registry.units
        )
        self.functions: dict[str, Marked] = {}
        self.attached_ids = {id(obj) for obj in registry.attached.values()}
        self.warm_up = WarmUp(self)
        self.audit, self.workload = Audit(self), Workload(self)
        self.replacement = None if client.has_arrived else Replacement(self)
        self.is_replacement = client.assignment.start != m.Start.FIRST  # until its first commit
        self.call: Call | None = None
        self.vote_spec = client.add_vote_spec()
        self._in_setup, self._is_retired = True, False
        self._replica_check = ReplicaCheck({}, 0)
        self._hooks = [
            (part.optimizer, part.optimizer.register_step_pre_hook(torch.compiler.disable(self._before_update)))
            for part in registry.optimizers
        ]
        for part in registry.optimizers:
            hook = part.optimizer.register_step_post_hook(torch.compiler.disable(self._after_update))
            part.optimizer._optimizer_step_post_hooks.move_to_end(hook.id, last=False)
        client.session = self
        self.dispatcher.owner = threading.current_thread()
        if threading.current_thread() is threading.main_thread():
            client.runtime.move_on_sigterm()
        client.runtime.report_imports(attached=True)
        if client.has_arrived:
            self.writer.report()

    def _claim_gpu(self) -> None:
        params = [unit.param for unit in self.registry.units.values()]
        gpus = accelerator.claim_for([*params, *self.registry.buffers().values()])
        if len(gpus) > 1:
            text = (
                f"warning: this rank's state is on {len(gpus)} GPUs, and samestep follows only {accelerator.device()}, "
                "so a recovery may change the bits; use one GPU for each rank"
            )
            self.control.send(m.WorkerNotice(text))

    @property
    def passes_through(self) -> bool:
        """Inside a marked call, or in another process or thread, marks and loops are plain Python."""
        return (
            self.call is not None
            or self._is_retired
            or self.warm_up.is_running
            or self.client.runtime.is_forked_child
            or threading.current_thread() is not self.dispatcher.owner
            or self.progress.region == m.Region.FINISHED
        )

    @property
    def is_replaying(self) -> bool:
        return not self.client.has_arrived

    @property
    def replica_check(self) -> ReplicaCheck:
        if self._replica_check.units is not self.registry.units:
            self._replica_check = ReplicaCheck(self.registry.units, self.client.assignment.rank)
        return self._replica_check

    def run(self, marked: Marked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.passes_through:
            if marked.is_step and self.call and not self.call.marked.is_step:
                raise SamestepError(
                    f"{marked.name}() is a step, but was called inside the protected function "
                    f"{self.call.marked.name}(), which must change no state; call it outside"
                )
            return marked.body(*args, **kwargs)
        call = Call(self, marked, args, kwargs)
        self.leave_setup()
        for optimizer, hook in self._hooks:
            optimizer._optimizer_step_pre_hooks.move_to_end(hook.id)  # the script's hooks may communicate
        if self.replacement and self.is_replaying:
            return self.replacement.replay_call(call)
        return call.run()

    def leave_setup(self) -> None:
        """At the first loop or marked call."""
        if not self._in_setup:
            return
        self._in_setup = False
        self.registry.scan()
        self._claim_gpu()
        self.client.runtime.report_imports(attached=True)
        if self.replacement:
            self.replacement.prepare()
        else:
            self.dispatcher.settle()
            self.extend_setup_log(self.client.recorder.restart(GAP_BYTES))
            self.client.runtime.console.unmute()
            self.progress.region = m.Region.BETWEEN

    def extend_setup_log(self, records: list[Any]) -> None:
        try:
            self.client.snapshot_store.extend_setup_log([replay_log.encode(record) for record in records])
        except OSError as error:
            self.control.send(
                m.WorkerNotice(f"warning: no memory is left to record the set-up ({error}); it may not repeat")
            )

    def close_gap(self, budget_bytes: int | None = GAP_BYTES) -> None:
        """Moves the results of the collectives since the last event onto the replay log."""
        self.dispatcher.settle()
        self.replay_log.events += self.client.recorder.restart(budget_bytes)
        self.progress.ticks += 1

    def warn_of_long_replay_log(self) -> None:
        if len(self.replay_log.events) >= _LONG_REPLAY_LOG and self.progress.counters.calls % _LONG_REPLAY_LOG == 0:
            text = (
                "warning: many marked calls run outside job.iterate(), so each is kept in memory for a replacement to "
                "pass through again; wrap the loop's iterable in job.iterate()"
            )
            self.control.send(m.WorkerNotice(text))

    def capture(self, **changes: Any) -> tuple[Moment, Own]:
        own, counters = self.registry.capture(), self.progress.counters
        return Moment(structs.replace(counters, groups=group.group_count(), **changes), own.blob), own

    def adopt(self, moment: Moment) -> None:
        self.progress.counters = copy.copy(moment.counters)
        group.catch_up_group_count(moment.counters.groups)

    def restore(self, moment: Moment) -> None:
        self.registry.restore(moment.own)
        self.adopt(moment)

    def retire(self) -> None:
        """The script trains on where we can't follow, so no one may go on from this worker's weights any more."""
        self.dispatcher.settle()
        self.dispatcher.forget()
        self.client.recorder.restart(None)
        self._is_retired = self.progress.dirty = True

    def check_at_end(self) -> None:
        if self.replacement:
            self.replacement.check_at_end()

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.call and self.call.marked.is_step:
            self.call.before_update(optimizer, has_closure=any([*args[1:], kwargs.get("closure")]))
        elif not (self.warm_up.is_running or self.client.runtime.is_forked_child or self._is_retired):
            raise SamestepError(
                "an attached optimizer stepped outside @job.step, where a failure could lose the update or apply it "
                "twice; move optimizer.step() into the step function"
            )

    def _after_update(self, optimizer: Any, _args: tuple[Any, ...], _kwargs: dict[str, Any]) -> None:
        if self.call:
            self.call.after_update(optimizer)
