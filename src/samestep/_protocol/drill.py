"""The files by which a drill and the workers of its runs talk. They lie in the folder that SAMESTEP_DIGESTS names."""

from enum import StrEnum

from msgspec import Struct

DIGEST_BYTES = 4  # for each tensor and step


class FaultMoment(StrEnum):
    STEP = "step"
    LOADING = "loading"
    EVALUATION = "evaluation"


class TensorNames(Struct, tag=True):
    """Those of the digests that follow."""

    names: list[str]


class StepDone(Struct, tag=True):
    steps_done: int
    digests: bytes
    loading_s: float  # from the last marked call to this one


class Evaluated(Struct, tag=True):
    """A protected function has returned."""

    steps_done: int
    seconds: float


class LoopBegun(Struct, tag=True):
    steps_done: int


TraceLine = TensorNames | StepDone | Evaluated | LoopBegun


class Strike(Struct):
    """From the drill to one rank: kill yourself in the first such moment after this step."""

    moment: FaultMoment
    after_step: int
    delay_s: float  # into the moment, or else at its end
    last_step: int  # if no such moment has come, before this step


def trace_name(rank: int) -> str:
    return f"trace{rank}.jsonl"


def strike_name(rank: int) -> str:
    return f"strike{rank}.json"
