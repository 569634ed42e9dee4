"""The CPU time of a replacement, stage by stage. It counts from the script's import of `probe`."""

import functools
import os
import time
from itertools import pairwise

STAGES = ("set-up", "baseline", "warm-up", "copy", "replay")


def install(out):
    from samestep._worker.replacement import Replacement
    from samestep._worker.session import Session

    # In a file, since a replacement gets the lost worker's variables.
    notes = os.open(out / f"stages-{os.getpid()}", os.O_WRONLY | os.O_CREAT)

    def ends_at(stage, owner, name):
        native = getattr(owner, name)

        @functools.wraps(native)
        def method(*args, **kwargs):
            os.write(notes, f"{stage} {time.process_time()}\n".encode())
            setattr(owner, name, native)
            return native(*args, **kwargs)

        setattr(owner, name, method)

    os.write(notes, f"start {time.process_time()}\n".encode())
    ends_at("set-up", Session, "leave_setup")
    ends_at("baseline", Replacement, "prepare")
    ends_at("warm-up", Replacement, "_copy_if_attached")
    ends_at("copy", Replacement, "_play_next_results")
    ends_at("replay", Replacement, "join")


def read_ms(out):
    """For each replacement, the milliseconds of each stage."""
    found = []
    for path in out.glob("stages-*"):
        lines = reversed(path.read_text().splitlines())  # the first counts: `leave_setup` is called again at the end
        at = {stage: float(cpu_s) for stage, cpu_s in map(str.split, lines)}
        if STAGES[-1] in at:
            found.append({end: 1000 * (at[end] - at[begin]) for begin, end in pairwise(("start", *STAGES))})
    return found
