"""One seed picks a cluster and its faults. Safety is checked throughout, and progress once they stop.

python -m tests.simulation.seeds FIRST COUNT
"""

import random
import sys
import traceback
from collections import Counter

from samestep._coordinator.core.exposure import find_unprotected
from tests.simulation.world import World

FAULTS = ["kill", "freeze_worker", "cut_power", "kill_agent", "terminate", "freeze", "isolate", "lose_first_path"]
FAULTS += ["lose_leases", "migrate", "migrate_rank", "warn", "condemn"]
HONEST_ENDS = ("stopped by SIGTERM", "times in a row in one step", "again with new groups")


LINK_FAULTS = ["drop_packets", "refuse_packets"]


def strike(world, chance, is_calm, faults):
    living = [node for node in world.living() if node.status is None]
    if not living:
        return
    fault = chance.choice(faults)
    if fault in LINK_FAULTS:
        break_links(world, chance, fault, living, is_calm)
        return
    nodes = chance.sample(living, chance.randint(1, len(living)) if fault == "isolate" and not is_calm else 1)
    getattr(world, fault)(*nodes)
    if fault in ("cut_power", "kill_agent", "terminate"):
        world.after(chance.uniform(1, 10), lambda: world.add(f"n{next(world.numbers)}"))
    world.after(chance.choice([chance.uniform(0.3, 4), chance.uniform(4, 12)]), lambda: world.heal(*nodes))


def break_links(world, chance, fault, living, is_calm):
    """Some last long enough to be found. One to the coordinator's node is a node that falls silent."""
    nodes = chance.sample(living, min(len(living), 2 if is_calm else chance.randint(2, 4)))
    getattr(world, fault)(*nodes)
    world.after(chance.choice([chance.uniform(0.3, 12), chance.uniform(12, 40)]), lambda: world.heal(nodes[0]))


def is_at_rest(world, since_call):
    """Training has gone on under a coordinator that has nothing in hand."""
    job = world.terms[world.lease.leader.term].core.job
    return world.oracle.last_vote[1] > since_call and not (job.recovery or job.moves.queue or job.is_taking_over)


def assert_protection_is_whole_again(world):
    job = world.terms[world.lease.leader.term].core.job
    world.run(5, until=lambda: not find_unprotected(job))
    assert job.recovery or not find_unprotected(job), "a job at rest is said to be unprotected"


def simulate(seed, listener=None, faults=FAULTS):
    """Returns the rare branches that it reached."""
    chance = random.Random(seed)
    world = World(
        seed,
        nodes=chance.choice([2, 3, 4, 4, 5, 8]),
        spares=chance.randint(0, 2),
        workers=chance.randint(1, 2),
        layout=chance.choice(["backups", "replicas", "hybrid"]),
        paths=chance.randint(1, 2),
        local_spares=chance.randint(0, 1),
        steps=chance.choice([12, 40]),
    )
    world.slowest_s = chance.choice([0.002, 0.05, 0.3])
    world.keeps_checkpoint = chance.random() < 0.5
    world.uses_nccl = seed % 2 == 1
    world.configure(is_strict=seed % 5 == 0)
    if seed % 3 == 0:
        racks = random.Random(seed)  # so that the faults of a seed don't depend on it
        world.domains = {name: racks.choice(["", "x", "y", "z"]) for name in "abcdefghij"}
    world.listeners += [listener] if listener else []
    oracle = world.oracle
    is_calm = chance.random() < 0.4
    world.run(chance.uniform(1, 6))
    for _ in range(chance.randint(1, 2 if is_calm else 6)):
        if oracle.endings:
            break
        strike(world, chance, is_calm, faults)
        if is_calm:  # one fault at a time must never cost a step
            world.run(12.1)
            call = oracle.last_vote[1]
            world.run(60, until=lambda call=call: oracle.endings or is_at_rest(world, call + 1))
            assert_protection_is_whole_again(world)
        world.run(chance.choice([0, 0.3, 2, 7]) * chance.random())
    world.run(12.1)
    world.add("late")
    lost_every_holder = not any(node.group is not None for node in world.living())
    world.run(400, until=lambda: not world.living())

    assert not world.living(), "the job hangs"
    ending = min(oracle.endings, key=lambda ended: ended.status, default=None)
    if is_calm:
        assert not oracle.went_to_disk, "a single fault lost steps"
    if not (ending and ending.state == "finished"):
        assert not is_calm, f"a single fault ended the job: {ending}"
        assert lost_every_holder or any(text in ending.reason for text in HONEST_ENDS), f"no progress: {ending}"
    reached = {f"{incident.kind} {incident.recovery}" for incident in oracle.incidents}
    reached |= {"new coordinator"} if len(world.terms) > 1 else set()
    reached |= {"cut off" for incident in oracle.incidents if "could not reach" in incident.cause}
    reached |= {"stopped first"} if oracle.stopped_first else set()
    reached |= {"detour"} if any(term.core.links.failovers for term in world.terms.values()) else set()
    return reached | {ending.state if ending else "no coordinator left"}


def simulate_broken_links(seed):
    return simulate(seed, faults=[*FAULTS, *LINK_FAULTS * 6])


def main(first, count):
    reached = Counter()
    failed = []
    for seed in range(first, first + count):
        try:
            reached.update(simulate(seed))
            if seed % 4 == 0:
                reached.update(simulate_broken_links(seed // 4))
        except Exception as error:
            failed.append(seed)
            place = traceback.extract_tb(error.__traceback__)[-1]
            print(f"seed {seed}: {place.name}:{place.lineno}: {error!r}", flush=True)
    print(f"{count - len(failed)} of {count} seeds pass; reached: {dict(reached)}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
