"""How far this rank has got."""

from dataclasses import dataclass, field

from samestep._protocol.messages import Region, StepRequest
from samestep._protocol.points import START, Point, Policy
from samestep._snapshots.replay_log import Counters


@dataclass
class RankProgress:
    counters: Counters = field(default_factory=Counters)
    at: Point = START
    policy: Policy = Policy(0)  # noqa: RUF009 (it is immutable)
    region: Region = Region.SETUP
    function: str = ""
    in_tail_of_step: bool = False  # committed, but not yet returned
    undecided: bool = False
    dirty: bool = False  # the weights are between two commits
    ran_out: bool = False
    survey_due: bool = False
    step_requests: set[StepRequest] = field(default_factory=set)
    ticks: int = 0
    longest_step_s: float = 0.0

    @property
    def committed(self) -> int:
        return self.counters.committed

    @property
    def committed_steps(self) -> int:
        return self.counters.steps_done + self.in_tail_of_step

    @property
    def trusts_replicas(self) -> bool:
        return self.policy & (Policy.SETTLED | Policy.REPLICAS_DIFFER) == Policy.SETTLED
