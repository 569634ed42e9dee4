"""Made-up event logs, for sizes and mishaps that no job on this machine could have."""

import random

from msgspec import structs

from samestep._protocol import events as e
from samestep._rundir.event_log import EventWriter

BEGAN_AT = 1_760_000_000.0


def write_log(folder, timed):
    """`timed` has seconds from the start, each with an event."""
    folder.mkdir(parents=True, exist_ok=True)
    log = EventWriter(folder / "events.jsonl")
    for after_s, event in timed:
        log.append(structs.replace(event, time=BEGAN_AT + after_s))
    log.close()
    return folder


def incident(number, ranks, step, pause_s, cause="killed by SIGKILL", kind="unplanned", lost=0, **phases_s):
    return e.Incident(number, kind, cause, tuple(ranks), step, "disk" if lost else "live", pause_s, lost, phases_s)


def by_hand(node="b", text="GPU 3 has fallen off the bus"):
    """Two ranks at a step a second. 20 s of set-up, pauses of 10, 4 and 30 s, 50 steps lost, 100 s stopped."""
    start = e.RunStarted(1, ("train.py", "--key", "hunter2"), 2)
    return [
        (-5, e.Notice("node c waits as a spare")),
        (0, start),
        (0, e.RankAssigned(0, "a", 1)),
        (0, e.RankAssigned(1, node, 2)),
        (20, e.Progress(0)),
        (50, e.VerdictLogged("a", "ignore", "hot", "GPU 0", "GPU 0 is warm", ())),
        (119, e.VerdictLogged(node, "leave", "Xid 79", "GPU 3", text, (f"NVRM: Xid 79, {text}",))),
        (121, e.Fault(1, "a", 0, "raised", 2_000_000, bound_ns=1000)),
        (121, e.Fault(1, node, 1, "was killed", 1_000_000, bound_ns=1000)),
        (129, e.RankAssigned(1, "c", 3)),
        (130, incident(1, [1], 100, 10, text, detect=1, start=6, copy=2, regroup=1)),
        (233, e.RankAssigned(0, "d", 4)),
        (234, incident(2, [0], 200, 4, "moved on request", "planned", copy=3, regroup=1)),
        (284, e.Checkpointed(250, "step-250")),
        (334, e.Progress(300)),
        (430, e.Notice("node b waits as a spare")),
        (434, start),
        (464, incident(3, [], 300, 30, "the job was lost", lost=50, start=30)),
        (465, e.Inexact(3, text)),
        (614, e.RunEnded("finished", 0, 400)),
    ]


def busy(ranks, incidents, padding=0):
    """Nodes of eight ranks, a step in 2 s, and an incident every 45 minutes on average."""
    chance = random.Random(0)
    nodes = [f"gpu-{index:04}" for index in range(-(-ranks // 8))]
    yield 0, e.RunStarted(1, ("pretrain.py",), ranks)
    yield from ((1, e.RankAssigned(rank, nodes[rank // 8], rank)) for rank in range(ranks))
    yield 240, e.Progress(0)
    at_s = 240.0
    step = 0
    spares = iter(range(len(nodes), 10**6))
    for number in range(1, incidents + 2):
        for _ in range(1 + int(chance.expovariate(1 / 9))):
            at_s = at_s + 300
            step = step + 150
            yield at_s, e.Progress(step)
        if number > incidents:
            break
        group = chance.randrange(len(nodes))
        luck = chance.random()
        node = nodes[group]
        struck = range(8 * group, min(ranks, 8 * group + 8))
        phases_s = {"detect": 0.0, "start": chance.uniform(8, 20), "copy": chance.uniform(2, 5), "regroup": 3.0}
        cause = "killed by SIGKILL"
        kind = "unplanned"
        lost = 0
        if luck < 0.25:
            reason = "GPU 5 has a row that could not be remapped"
            yield at_s, e.VerdictLogged(node, "move", "Xid 64", "GPU 5", reason, ("NVRM: Xid 64" + "<" * padding,))
            cause = f"moved off node {node} ({reason})"
            kind = "planned"
            phases_s["start"] = 0.0
        elif luck < 0.6:
            cause = f"lost with node {node}"
            phases_s["detect"] = chance.uniform(5, 9)
        elif luck < 0.96:
            struck = [chance.choice(struck)]
        else:
            cause = "lost with its replicas"
            lost = min(step, chance.randrange(1, 900))
            phases_s["start"] = 240.0
        if len(struck) > 1:
            nodes[group] = f"gpu-{next(spares):04}"
        pause_s = sum(phases_s.values())
        at_s += pause_s
        yield from ((at_s, e.RankAssigned(rank, nodes[group], number)) for rank in struck)
        yield at_s, incident(number, struck, step, pause_s, cause + "<" * padding, kind, lost, **phases_s)
        step -= lost
    yield at_s, e.RunEnded("finished", 0, step)
