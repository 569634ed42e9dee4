"""How much later a job ends for one failure. The calculator and the estimate in a run's report both use this."""

import math

CHECKPOINT_INTERVAL_S = 3600.0  # unless the user gives one


def redone_s(checkpoint_interval_s: float, trained_s: float = math.inf) -> float:
    """The mean work since the last checkpoint. No more is lost than was trained since the last recovery."""
    return min(checkpoint_interval_s / 2, trained_s)


def restart_delay_s(detect_s: float, wait_s: float, init_s: float, redo_s: float) -> float:
    """For a restart from a checkpoint. `wait_s` is the time for which the job has too few GPUs to start."""
    return detect_s + wait_s + init_s + redo_s
