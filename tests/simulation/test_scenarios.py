"""Each file in scenarios/ is commands, a line of dashes, and what the coordinators then decide.

After a change of behaviour, `REGENERATE=1 pytest tests/simulation` rewrites the transcripts. Read the diff.
"""

import os
from itertools import groupby
from pathlib import Path

import pytest

from samestep._coordinator.core.effects import Drop, Persist, Record, Reply, Send
from samestep._protocol import events
from samestep._protocol import messages as m
from tests.simulation.world import World

DIVIDER = "----\n"


def describe(world, effect):
    """(what, to whom), or None for what would only be noise."""
    match effect:
        case Send(node, m.Tell(order=m.Halt() | m.Connect() | m.Go() as order)):
            return f"{type(order).__name__.lower()} in generation {order.generation}:", world.nodes[node].name
        case Send(node, m.Launch(start=start)):
            return f"launch ({start}):", world.nodes[node].name
        case Send(node, m.Adopt(group=group, store_addresses=store_addresses)):
            return f"fill group {group} from groups {sorted(store_addresses)}:", world.nodes[node].name
        case Send(node, m.Save(steps=steps)):
            return f"save step {steps}:", world.nodes[node].name
        case Send(node, m.Shutdown(status=status)):
            return f"exit {status}:", world.nodes[node].name
        case Drop(node):
            return "drop:", world.nodes[node].name
        case Persist():
            return "write the placement", ""
        case Reply(answer=answer):
            return f"answer ok={answer.ok}", ""
        case Record(events.Incident() as incident):
            return (
                f"incident: {incident.kind} {incident.recovery} {list(incident.ranks)} lost={incident.steps_lost}",
                "",
            )
    return None


def play(commands):
    (_, *options), *steps = [line.split() for line in commands.splitlines() if line and not line.startswith("#")]
    settings = {key: int(value) if value.isdigit() else value for key, value in (pair.split("=") for pair in options)}
    world = World(**{"steps": 400, **settings})
    seen = []
    lines = []
    world.listeners.append(lambda term, effect: seen.append((term.node.name, describe(world, effect))))
    for verb, *words in steps:
        if verb == "wait":
            world.run(float(words[0]))
        elif verb == "add":
            world.add(*words)
        else:
            getattr(world, verb)(*map(world.named, words))
        lines.append(f"> {' '.join([verb, *words])}")
        for (leader, what), same in groupby([entry for entry in seen if entry[1]], lambda e: (e[0], e[1][0])):
            lines.append(f"[{leader}] {what} {' '.join(entry[1][1] for entry in same)}".rstrip())
        seen.clear()
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("scenarios").glob("*.txt")), ids=lambda path: path.stem
)
def test_transcript(path):
    commands, _, expected = path.read_text().partition(DIVIDER)
    if os.environ.get("REGENERATE"):
        path.write_text(commands + DIVIDER + (expected := play(commands)))
    assert play(commands) == expected
