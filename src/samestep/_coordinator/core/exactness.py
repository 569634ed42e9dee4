"""Keeps account of whether the job still has the bits of an undisturbed run, and of the last step that did."""

from collections.abc import Iterable

from msgspec import structs

from samestep._coordinator.core.membership import Membership
from samestep._protocol import events
from samestep._protocol.exactness import ExactnessRecord, PastCheckpoint, PastRecovery
from samestep._protocol.points import ranks_in, to_spans

_MOST_TEXTS = 16  # of each kind
_MOST_CHARACTERS = 600
_MOST_RECOVERIES = 8
_MOST_RANKS_LOGGED = 8  # that give one incident the same reason
_MOST_REASONS_COUNTED = 64
_LATEST_KEPT = 2  # recoveries whose checkpoints are kept besides the first one's
_MOST_CHECKPOINTS = 16


class Exactness:
    """Collects the state that can't be carried, the recoveries, and the reasons why some were inexact.

    State that can't be carried is harmless until there is a recovery. Every recovery then loses it, also one that came
    before the state was found. The event log gets `record` whenever the verdict changes, and the lease all the time.
    """

    def __init__(self, membership: Membership, record: ExactnessRecord) -> None:
        self._membership = membership
        self.record = record
        self._inexact_from: int | None = None  # the step of the earliest recovery that this term has found inexact
        self._ranks_logged: dict[tuple[int, str], int] = {}  # by incident and reason
        self._lost_until: dict[str, int] = {}  # by uncarried state: the last incident whose record names it

    def _change(self, **fields: object) -> None:
        changed = structs.replace(self.record, **fields)
        if changed != self.record:
            self.record = changed
            self._membership.record(events.ExactnessChanged(changed))

    # Where the job's state comes from.

    def inherit(self, record: ExactnessRecord, incidents: int) -> None:
        """From the last coordinator's lease. This node's event log may be older than that, or newer."""
        own = self.record
        self._change(
            inexact=_joined(record.inexact, own.inexact),
            uncarried=_joined(record.uncarried, own.uncarried),
            recoveries=max(record.recoveries, own.recoveries, key=lambda some: some[-1].incident if some else -1),
            checkpoints=record.checkpoints or own.checkpoints,
        )
        self._lost_until = {text: incidents for text in self.record.uncarried if text in self.record.inexact}

    def on_loaded(self, path: str, stored: ExactnessRecord, incidents: int) -> None:
        """`stored` is what was known when the checkpoint was written."""
        known = next((one for one in self.record.checkpoints if one.path == path), None)
        inexact = self.record.inexact
        if known and known.is_inexact:
            inexact = inexact or (f"the job went on from {path}, which was written after an inexact recovery",)
        elif known:
            inexact = ()  # --strict kept it from before the recovery that was inexact
            self._inexact_from = None
        self._change(
            inexact=_joined(stored.inexact, inexact),
            uncarried=_joined(self.record.uncarried, stored.uncarried),
            recoveries=self.record.recoveries or tuple(PastRecovery(incidents, one.step) for one in stored.recoveries),
        )
        named = self.record.inexact
        self._lost_until |= {text: incidents - 1 for text in self.record.uncarried if text in named}

    def start_over(self, keeps_uncarried: bool) -> None:
        """The script trains from its first step again."""
        self._inexact_from = None
        self._change(inexact=(), uncarried=self.record.uncarried if keeps_uncarried else (), recoveries=())

    def on_recovered(self, incident: int, step: int, replaced: Iterable[int]) -> None:
        recoveries = [*self.record.recoveries, PastRecovery(incident, step, to_spans(tuple(replaced)))]
        if len(recoveries) > _MOST_RECOVERIES:
            first, second = recoveries[:2]
            both = to_spans(tuple({*ranks_in(first.replaced), *ranks_in(second.replaced)}))
            recoveries[:2] = [PastRecovery(first.incident, min(first.step, second.step), both)]
        self._change(recoveries=tuple(recoveries))
        self._lose_uncarried()

    # What is found.

    def on_uncarried(self, text: str) -> None:
        text = text[:_MOST_CHARACTERS]
        if text not in self.record.uncarried and len(self.record.uncarried) < _MOST_TEXTS:
            self._membership.notice(f"warning: {text}")
            self._change(uncarried=(*self.record.uncarried, text))
            self._lose_uncarried()

    def _lose_uncarried(self) -> None:
        if not (self.record.recoveries and self.record.uncarried):
            return
        first = self.record.recoveries[0]
        last = self.record.recoveries[-1]
        for text in self.record.uncarried:
            for incident in range(max(first.incident, self._lost_until.get(text, 0) + 1), last.incident + 1):
                self._membership.record(events.Inexact(incident, text))
            self._lost_until[text] = last.incident
        new = [text for text in self.record.uncarried if text not in self.record.inexact]
        if new and len(self.record.inexact) < _MOST_TEXTS:
            self._membership.say(f"warning: the recovery at step {first.step} is inexact: {'; '.join(new)}")
        self._add_reasons(self.record.uncarried, first.step)

    def on_inexact(self, incident: int, rank: int | None, text: str, steps_earlier: int = 0) -> None:
        """Training has gone on from that incident. Many ranks may say the same, and it is printed once."""
        logged = self._ranks_logged.get((incident, text), 0)
        self._ranks_logged[incident, text] = logged + 1
        if len(self._ranks_logged) > _MOST_REASONS_COUNTED:
            del self._ranks_logged[next(iter(self._ranks_logged))]
        reason = name_rank(rank, text)
        if logged < _MOST_RANKS_LOGGED:
            self._membership.record(events.Inexact(incident, reason))
        if not logged:
            self._membership.say(f"warning: {reason}")
            self._add_reasons([reason], self._step_of(incident) - steps_earlier)

    def has_heard(self, text: str) -> bool:
        """Whether an earlier coordinator has dealt with this reason, or it would add nothing."""
        reasons = self.record.inexact
        return len(reasons) >= _MOST_TEXTS or any(text[: _MOST_CHARACTERS // 2] in reason for reason in reasons)

    def _step_of(self, incident: int) -> int:
        """Or an earlier step, if that is all that is known."""
        recoveries = self.record.recoveries
        fallback = recoveries[0].step if recoveries else 0
        return next((one.step for one in recoveries if one.incident == incident), fallback)

    def _add_reasons(self, reasons: Iterable[str], step: int) -> None:
        self._inexact_from = step if self._inexact_from is None else min(self._inexact_from, step)
        exact = self._checkpoint_before(self._inexact_from)
        checkpoints = tuple(
            structs.replace(one, is_inexact=True) if one != exact and (not exact or one.step >= exact.step) else one
            for one in self.record.checkpoints
        )
        clipped = (reason[:_MOST_CHARACTERS] for reason in reasons)
        self._change(inexact=_joined(self.record.inexact, clipped), checkpoints=checkpoints)

    # Checkpoints, for --strict.

    def _checkpoint_before(self, step: int) -> PastCheckpoint | None:
        """The newest that a recovery at this step can't have touched. Of two of one step, that is the first."""
        usable = (one for one in self.record.checkpoints if one.step <= step and not one.is_inexact)
        return max(usable, key=lambda one: one.step, default=None)

    @property
    def last_exact_checkpoint(self) -> PastCheckpoint | None:
        return self._checkpoint_before(max((one.step for one in self.record.checkpoints), default=0))

    def kept_steps(self) -> tuple[int, ...]:
        """Those of the checkpoints that later ones must not displace."""
        recoveries = self.record.recoveries
        found = (self._checkpoint_before(one.step) for one in (*recoveries[:1], *recoveries[-_LATEST_KEPT:]))
        return tuple(sorted({one.step for one in found if one}))

    def inexact_paths(self) -> tuple[str, ...]:
        return tuple(one.path for one in self.record.checkpoints if one.is_inexact)

    def on_save_left_running(self, step: int) -> None:
        """It may yet be published beside the last exact checkpoint, and no one will hear of that."""
        exact = self.last_exact_checkpoint
        if exact and step > exact.step:
            path = f"{exact.path.rpartition('/')[0]}/step-{step:09d}"
            self._change(checkpoints=(*self.record.checkpoints, PastCheckpoint(step, path, is_inexact=True)))

    def on_checkpoint_written(self, step: int, path: str) -> None:
        earlier = [one for one in self.record.checkpoints if one.path != path]
        if self._membership.settings.is_strict:
            # The directory now holds the new one, the one before it, those that are kept, and any of later steps.
            kept = self.kept_steps()
            before = sorted((one for one in earlier if one.step <= step), key=lambda one: one.step)[-1:]
            earlier = [one for one in earlier if one.step in kept or one.step > step or one in before]
            written = PastCheckpoint(step, path, is_inexact=bool(self.record.inexact))
            self._change(checkpoints=(*earlier, written)[-_MOST_CHECKPOINTS:])
        else:
            self._change(checkpoints=tuple(earlier))


def name_rank(rank: int | None, text: str) -> str:
    return text if rank is None else f"on rank {rank}, {text}"


def _joined(texts: Iterable[str], more: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*texts, *more]))[:_MOST_TEXTS]
