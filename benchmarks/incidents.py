"""What each failure cost an arm, from the notes that its workers left."""

PHASES = ("detect", "start", "regroup", "copy")


def measure(arm):
    """For each failure: the pause, its phases, and how much of it was Python starting and importing.

    The pause is timed from outside, in the same way for every arm: until the new process has finished a step, less
    one ordinary step. It begins at the kill; for a move, in which training goes on at first, at the last step before.
    """
    records = arm.ask("report")["incidents"] if arm.name == "samestep" else [None] * len(arm.struck)
    found = []
    for (failure, struck_at), record in zip(arm.struck, records, strict=True):
        notes = arm.notes[failure.rank]
        index = next(index for index, note in enumerate(notes) if "born" in note and note["at"] > struck_at)
        last = notes[index - 1]
        born = notes[index]
        # A replacement may pass through the end of a step that its rank had done.
        first = notes[index + 1] if record and born["step"] == last["step"] else born
        began_at = last["at"] if record and failure.is_planned else struck_at
        pause_s = first["at"] - began_at - arm.step_s()
        if record:
            phases_s = record["phases_s"]
            imports_s = 0.0
        else:
            own = born["phases_s"]
            phases_s = {"detect": born["born"] - struck_at, "copy": own.get("copy", 0.0)}
            phases_s["regroup"] = own.get("regroup and copy", phases_s["copy"] + own.get("regroup", 0.0))
            phases_s["regroup"] -= phases_s["copy"]
            phases_s["start"] = pause_s - sum(phases_s.values())
            imports_s = own["imports"]
        redone = max(0, last["step"] + 1 - first["step"])
        found.append({"planned": failure.is_planned, "pause": pause_s, "imports": imports_s, "redone": redone})
        found[-1] |= phases_s | {"record": record}
    return found


def pause_ratios(ours, theirs, without_python=False):
    """For each unplanned failure, one arm's pause over another's. A spare has started Python before the failure."""

    def pause_s(cost):
        return cost["pause"] - without_python * cost["imports"]

    return [pause_s(mine) / pause_s(other) for mine, other in zip(ours, theirs, strict=True) if not mine["planned"]]


def progress(arm):
    """Rank 0's steps against the arm's own time, without its waits for a turn."""
    points = [(0.0, 0)]
    before_s = 0.0
    for start, end in arm.turns:
        points += [(before_s + note["at"] - start, note["step"]) for note in arm.notes[0] if start < note["at"] <= end]
        before_s += end - start
    return points
