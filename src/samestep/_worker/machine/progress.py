"""How far this rank has got, and how its current call is protected."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

from samestep._protocol.messages import Region
from samestep._protocol.points import START, Phase, Point, Policy
from samestep._snapshots.replay_log import Counters

FIRST_CALLS = 2  # DDP rebuilds its buckets in the second forward pass


class CallKind(NamedTuple):
    """What the state machine needs to know of a marked function."""

    name: str
    key: str  # differs between functions that share a name
    is_step: bool
    counts_as_step: bool  # false for a step that only accumulates gradients


@dataclass(frozen=True)
class CallPlan:
    """How one marked call survives a failure."""

    # While torch builds lazy state, a step can't be dropped. Its collectives are logged and repeated instead.
    is_logged: bool
    commits_at_end: bool  # and not before its first optimizer update
    copies_all_state: bool  # at its entry, so that changes to the weights can be undone
    region: Region


class RankProgress:
    """The rank's position in the script. A replacement takes over `counters`, `at` and `policy`."""

    def __init__(self) -> None:
        self.counters = Counters()
        self.at = START
        self.policy = Policy(0)
        self.are_weights_in_flux = False  # they are as they stood at no commit, so no rank may copy them
        self.has_run_out = False  # a loop has ended since the last marked call
        self.ticks = 0  # rises with any progress, so the coordinator can tell slow from stuck
        self.longest_step_s = 0.0
        self._has_unreturned_step = False

    @property
    def committed(self) -> int:
        return self.counters.committed

    @property
    def committed_steps(self) -> int:
        return self.counters.steps_done + self._has_unreturned_step

    @property
    def is_settled(self) -> bool:
        return Policy.SETTLED in self.policy

    @property
    def trusts_replicas(self) -> bool:
        return self.is_settled and Policy.REPLICAS_DIFFER not in self.policy

    def plan_call(self, kind: CallKind) -> CallPlan:
        earlier_calls = self.counters.by_function.get(kind.key, 0)
        if not kind.is_step:
            # An evaluation may swap other weights in for a while. One that runs every step can't afford a copy.
            is_rare = earlier_calls < FIRST_CALLS or 2 * earlier_calls < self.counters.steps_done
            return CallPlan(is_logged=False, commits_at_end=True, copies_all_state=is_rare, region=Region.PROTECTED)
        if earlier_calls < FIRST_CALLS or not self.is_settled:
            return CallPlan(is_logged=True, commits_at_end=True, copies_all_state=True, region=Region.FIRST_STEPS)
        needs_undo = Policy.UNDO in self.policy
        return CallPlan(is_logged=False, commits_at_end=needs_undo, copies_all_state=needs_undo, region=Region.STEP)

    def tick(self) -> None:
        self.ticks += 1

    def learn(self, policy: int) -> None:
        self.policy |= Policy(policy)

    def enter_call(self) -> None:
        self.at = Point(self.counters.calls, Phase.ENTRY)
        self.has_run_out = False
        self.are_weights_in_flux = False

    def commit(self, counts_as_step: bool) -> None:
        self.counters.committed = self.counters.calls
        self.counters.commits += 1
        self.at = Point(self.committed, Phase.COMMIT)
        self._has_unreturned_step = counts_as_step

    def return_from_call(self, counters: Counters) -> None:
        self._has_unreturned_step = False
        self.are_weights_in_flux = False
        self.adopt(counters)
        self.at = Point(self.committed, Phase.RETURN)

    def raise_from_call(self) -> None:
        """The script may catch the exception and go on, so the call counts."""
        self.counters.steps_done = self.committed_steps
        self._has_unreturned_step = False
        self.counters.calls += 1

    def leave_call(self) -> None:
        self._has_unreturned_step = False
        self.tick()

    def begin_weight_change(self) -> None:
        self.are_weights_in_flux = True

    def end_weight_change(self) -> None:
        self.are_weights_in_flux = False

    def note_late_weight_change(self) -> None:
        self.counters.changes_weights_late = True

    def begin_loop(self) -> int:
        """Returns the loop's number."""
        self.counters.loops += 1
        return self.counters.loops

    def run_out(self) -> None:
        self.has_run_out = True

    def note_step_time(self, step_s: float) -> None:
        self.longest_step_s = max(self.longest_step_s, step_s)

    def count_steps_from(self, steps_done: int) -> None:
        self.counters.steps_done = steps_done

    def adopt(self, counters: Counters) -> None:
        self.counters = copy.copy(counters)

    def take_over(self, at: Point, policy: int) -> None:
        """In a replacement, which from here on stands where the lost worker did."""
        self.at = at
        self.policy = Policy(policy)
