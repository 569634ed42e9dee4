"""Writes training scripts that keep changing state in random places, and attach none of it.

Each piece of state is a kind of value, kept in a kind of place, and changed at some point of the loop. What it
`shows` goes into the log of every step, and into the loss.
"""

import random
from dataclasses import dataclass
from textwrap import indent


@dataclass(frozen=True)
class Value:
    """`X` stands for the place."""

    first: str
    change: str
    shows: str
    is_carried: bool = True


VALUES = {
    "count": Value("0", "X += 1", "X"),
    "float": Value("0.5", "X = X * 0.9 + 0.3", "X"),
    "flag": Value("False", "X = not X", "X"),
    "word": Value("'a'", "X = chr(97 + (ord(X) * 7) % 26)", "ord(X)"),
    "optional": Value("None", "X = 1 if X is None else None if X == 3 else X + 1", "X or 0"),
    "enum": Value("Phase.WARM", "X = Phase((X.value + 1) % 3)", "X.value"),
    "tuple": Value("(0, 1)", "X = (X[1], sum(X) % 17)", "X[0]"),
    "history": Value("[]", "X.append(len(X) * 0.5)", "sum(X)"),
    "tensors": Value("[]", "X.extend(torch.rand(3).unbind())", "sum(X)"),
    "shuffled": Value("list(range(2000))", "random.shuffle(X)", "X[3]"),
    "window": Value("collections.deque(maxlen=3)", "X.append(sum(X) % 5 + 1)", "sum(X)"),
    "set": Value("set()", "X.add(len(X))", "len(X)"),
    "counter": Value("collections.defaultdict(int)", "X[sum(X.values()) % 3] += 1", "X.get(1, 0)"),
    "by parameter": Value("{'a': 0}", "X[net.layers[0].bias] = X.get(net.layers[0].bias, 0) + 1", "sum(X.values())"),
    "by id": Value("{id(net): 0}", "X[id(net)] += 1", "X.get(id(net), -1)"),
    "order": Value("collections.OrderedDict(a=1, b=2)", "X.move_to_end(next(iter(X)))", "X[next(iter(X))]"),
    "in place": Value("torch.ones(3)", "X.mul_(0.9)", "X.sum()"),
    "through data": Value("torch.ones(3)", "X.data.add_(0.1)", "X.sum()"),
    "batch": Value("torch.zeros(4, 8)", "X = torch.randn(8, 4).t()", "X.sum() + X.stride(0)"),
    "large batch": Value("torch.zeros(300, 300)", "X = torch.randn(300, 300)", "X[7].sum()"),
    "large in place": Value("torch.zeros(300, 300)", "X.add_(0.25)", "X[299].sum()"),
    "array": Value("np.zeros(5)", "X[int(X.sum()) % 5] += 1", "X[0] + X[3]"),
    "bytes": Value("bytearray(b'a')", "X.append(len(X))", "sum(X)"),
    "torch generator": Value("torch.Generator().manual_seed(1)", "torch.rand(1, generator=X)", "X.get_state().sum()"),
    "python generator": Value("random.Random(1)", "X.random()", "X.getstate()[1][-1]"),
    "numpy generator": Value("np.random.default_rng(1)", "X.random()", "X.bit_generator.state['state']['state'] % 97"),
    "iterator": Value("[itertools.count(), 0]", "X[1] = next(X[0])", "X[1]"),
    "meter": Value("Meter()", "X.add(2.5)", "X.total"),
    "new meter": Value("Meter()", "X = Meter(X.total + 1)", "X.total"),
    "slots": Value("Slotted()", "X.count += 1", "X.count"),
    "function": Value("math.sin", "X = double if X is math.sin else math.sin", "X(1.0)"),
    "layer": Value("[nn.LeakyReLU(0.5)]", "X[0] = nn.LeakyReLU(X[0].negative_slope * 0.9)", "X[0].negative_slope"),
    "scheduler": Value("new_scheduler()", "X.last_epoch += 1", "X.last_epoch"),
    "teacher": Value("[nn.Linear(2, 2)]", "X[0].weight.data.mul_(0.9)", "X[0].weight.data.sum()", is_carried=False),
    "new teacher": Value("[nn.Linear(2, 2)]", "X[0] = nn.Linear(2, 2)", "X[0].weight.data.sum()", is_carried=False),
    "lambda": Value("[lambda: 0]", "X[0] = lambda n=X[0](): n + 1", "X[0]()", is_carried=False),
    "long history": Value("[0] * 60_000", "X.append(1)", "len(X)", is_carried=False),
}

# How the script writes each place; `N` is the piece's name.
PLACES = {
    "global": "N",
    "local": "N",
    "dict": "options['N']",
    "nested dict": "options['inner'][0]['N']",
    "namespace": "args.N",
    "object": "trainer.helper.N",
    "class": "Trainer.N",
    "function": "double.N",
    "submodule": "net.layers[1].N",
    "optimizer": "optimizer.N",
    "other module": "outcome.N",
}
POINTS = ["epoch head", "before the step", "forward", "after the update", "after the step", "every third step"]

_DEFINITIONS = """
import argparse, collections, enum, itertools, math, random
import numpy as np
import torch
from torch import nn
import outcome


class Phase(enum.Enum):
    WARM, STABLE, DECAY = range(3)


class Meter:
    def __init__(self, total=0.0):
        self.total = total

    def add(self, value):
        self.total += value


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


class Trainer:
    def __init__(self):
        self.helper = Meter()
        self.file = open(__file__)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))

    def forward(self, x):
        return self.layers(x)


def double(x):
    return 2 * x


def new_scheduler():
    return torch.optim.lr_scheduler.StepLR(optimizer, 10**6)


torch.manual_seed(0)
random.seed(0)
net = Net()
optimizer = torch.optim.AdamW(net.parameters(), 1e-2)
options = {"inner": [{}]}
args = argparse.Namespace()
trainer = Trainer()
"""


@dataclass(frozen=True)
class Piece:
    name: str
    value: str
    place: str
    point: str

    def line(self, field):
        place = PLACES[self.place].replace("N", self.name)
        text = getattr(VALUES[self.value], field)
        return f"{place} = {text}" if field == "first" else text.replace("X", place)


def draw(seed, count, values=VALUES):
    """Each kind of value comes once before any comes again."""
    chance = random.Random(seed)
    kinds = chance.sample(list(values), len(values))
    return [
        Piece(f"state{index}", kinds[index % len(kinds)], chance.choice(list(PLACES)), chance.choice(POINTS))
        for index in range(count)
    ]


def _lines(pieces, field, depth):
    return indent("\n".join(piece.line(field) for piece in pieces) or "pass", "    " * depth).lstrip()


def _declare(keyword, pieces, place):
    names = [piece.name for piece in pieces if piece.place == place]
    return f"{keyword} {', '.join(names)}" if names else "pass"


def _shown(pieces):
    return "[" + ", ".join(f"float({piece.line('shows')})" for piece in pieces) + "]"


def without_processes(pieces):
    """`main()` returns a function that changes every piece, and returns what they show."""
    return f"""{_DEFINITIONS}
{_lines([piece for piece in pieces if piece.place != "local"], "first", 0)}


def main():
    {_lines([piece for piece in pieces if piece.place == "local"], "first", 1)}

    def step():
        {_declare("global", pieces, "global")}
        {_declare("nonlocal", pieces, "local")}
        {_lines(pieces, "change", 2)}
        return {_shown(pieces)}

    return step
"""


def training_script(pieces, is_while_loop, steps):
    def at(point, depth):
        return _lines([piece for piece in pieces if piece.point == point], "change", depth)

    in_step = [piece for piece in pieces if piece.point in ("forward", "after the update")]
    loops = f"""for epoch in job.iterate(range({steps // 5})):
        {at("epoch head", 2)}
        for _ in job.iterate(range(5)):"""
    if is_while_loop:
        loops = f"""while steps < {steps}:
        if steps % 5 == 0:
            {at("epoch head", 3)}
        if True:"""
    return f"""import faults, samestep
{_DEFINITIONS}
{_lines([piece for piece in pieces if piece.place != "local"], "first", 0)}


def main():
    {_declare("global", pieces, "global")}
    {_lines([piece for piece in pieces if piece.place == "local"], "first", 1)}
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
    torch.manual_seed(1 + faults.RANK)
    job = samestep.attach(model=model, optimizer=optimizer)

    @job.step
    def step(x):
        {_declare("global", in_step, "global")}
        {_declare("nonlocal", in_step, "local")}
        {at("forward", 2)}
        loss = model(x * math.sin(sum({_shown(pieces)}))).square().mean()
        faults.strike("forward", job.steps_done)
        loss.backward()
        optimizer.step()
        faults.strike("update", job.steps_done)
        optimizer.zero_grad()
        {at("after the update", 2)}
        return loss.detach()

    steps = drift = 0
    {loops}
            faults.strike("loop head", steps)
            {at("before the step", 3)}
            norm = net.layers[0].weight.detach().norm()
            loss = step(torch.randn(4, 8))
            drift += float(net.layers[0].weight.detach().norm() - norm)
            {at("after the step", 3)}
            if steps % 3 == 0:
                {at("every third step", 4)}
            faults.strike("between", steps)
            outcome.log(steps, loss, drift, {_shown(pieces)})
            steps += 1
    outcome.save(model=model, optimizer=optimizer, loss=loss, shown={_shown(pieces)})


main()
"""
