"""A lost worker and its replacement are played in this process, one after the other."""

import gc
import itertools
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler, get_worker_info
from torch.utils.data._utils import fetch, signal_handling
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torchdata.stateful_dataloader import StatefulDataLoader

from samestep._snapshots.serialization import deserialize, serialize_if_plain
from samestep._worker.state import items, iterators, loaders, replays, rng
from samestep._worker.state.script_data import Shared
from samestep._worker.state.sources import Source

pytestmark = pytest.mark.filterwarnings("ignore")

LOADED = torch.zeros((), dtype=torch.int64).share_memory_()
MODULE_GENERATOR = np.random.default_rng()


@pytest.fixture(autouse=True)
def said(monkeypatch):
    """Tracks loaders for one test, and gives what samestep would tell the user."""
    patched = {
        DataLoader: "__init__ __iter__ _get_iterator",
        StatefulDataLoader: "__init__ __iter__ _get_iterator",
        _BaseDataLoaderIter: "__init__ __next__",
        fetch._MapDatasetFetcher: "fetch",
        fetch._IterableDatasetFetcher: "fetch",
        signal_handling: "_set_worker_signal_handlers",
    }
    for owner, names in patched.items():
        for name in names.split():
            monkeypatch.setattr(owner, name, getattr(owner, name))
    said = SimpleNamespace(inexact=[], uncarried=[], notices=[])
    monkeypatch.setattr(loaders, "_shared", Shared())
    monkeypatch.setattr(iterators._context, "on_inexact", said.inexact.append)
    gc.freeze()  # or each search of the heap would take long
    loaders.track(said.inexact.append, said.uncarried.append)
    loaders.replays().report_to(said.notices.append, rank=0)
    yield said
    new_process()
    gc.unfreeze()


def new_process():
    loaders._known.clear()
    loaders.carry_script_data({})
    loaders._shared.random_sites.clear()
    loaders._shared.unwrapped_sites.clear()
    loaders.enter_iteration(None)
    iterators._followed.clear()
    gc.collect()
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    MODULE_GENERATOR.bit_generator.state = np.random.default_rng(0).bit_generator.state
    LOADED.zero_()


def capture():
    return serialize_if_plain((rng.capture(), loaders.capture()))


def restore(blob):
    random_states, states = deserialize(blob)
    loaders.restore(states)
    rng.restore(random_states)


def train(batch):
    """Draws as dropout does, and changes the batch in place."""
    torch.rand(3)
    values = batch.tolist()
    batch.zero_()
    return values


class Samples(Dataset):
    def __init__(self, noise=lambda index: 0, size=24):
        self.noise = noise
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        LOADED.add_(1)
        return index + float(self.noise(index))


class Jitter:
    def __init__(self, generator):
        self.options = {"inner": [SimpleNamespace(generator=generator)]}

    def __call__(self, index):
        generator = self.options["inner"][0].generator
        return torch.rand((), generator=generator) if isinstance(generator, torch.Generator) else generator.random()


class LazyCollator:
    """Makes its generator at the first batch, as Hugging Face's does."""

    generator = None

    def __call__(self, samples):
        if self.generator is None:
            self.generator = torch.Generator().manual_seed(5)
        return torch.tensor(samples) + torch.rand((), generator=self.generator)


class Counting(Samples):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return float(self.calls)


class Cached(Samples):
    """Its counter is true only together with a shard that is too large to carry."""

    def __init__(self):
        super().__init__()
        self.number = None
        self.shard = None

    def __getitem__(self, index):
        if self.number != index // 12:
            self.number = index // 12
            self.shard = np.arange(100_000.0) + 1000 * self.number
        return self.shard[index]


class Epochs(IterableDataset):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return (self.epoch * 100 + index + random.random() for index in range(12))


class Reshuffled(Sampler):
    def __init__(self, size=24):
        self.order = list(range(size))
        self.generator = random.Random(3)

    def __len__(self):
        return 24

    def __iter__(self):
        self.generator.shuffle(self.order)
        return (index % 24 for index in self.order[:24])


class CountsPasses:
    """As Fabric's loader does."""

    def __init__(self, loader):
        self.loader = loader
        self.passes = 0

    def __iter__(self):
        self.loader.sampler.set_epoch(self.passes)
        self.passes += 1
        yield from self.loader


def sharded(data, **options):
    return DataLoader(data, 2, sampler=DistributedSampler(data, 1, 0), **options)


def closure_over(generator):
    return lambda index: generator.random()


def counter_in_closure():
    count = 0

    def noise(index):
        nonlocal count
        count += 1
        return count

    return noise


def generator_in_settings():
    settings = {"augment": SimpleNamespace(generator=random.Random(2))}
    return lambda index: settings["augment"].generator.random()


class Tally:
    def __init__(self):
        self.counts = [0]

    def __call__(self, index):
        self.counts[0] += 1
        return self.counts[0]


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
LOADERS = {
    "numpy": lambda: DataLoader(Samples(Jitter(np.random.default_rng(1))), 2, shuffle=True),
    "legacy numpy": lambda: DataLoader(Samples(Jitter(np.random.RandomState(1))), 2),
    "torch": lambda: DataLoader(Samples(Jitter(torch.Generator().manual_seed(1))), 2),
    "closure": lambda: DataLoader(Samples(closure_over(random.Random(1))), 2),
    "module": lambda: DataLoader(Samples(lambda index: MODULE_GENERATOR.random()), 2),
    "collator": lambda: DataLoader(Samples(), 2, collate_fn=LazyCollator()),
    "counter": lambda: DataLoader(Counting(), 2),
    "cache": lambda: DataLoader(Cached(), 2),
    "sampler": lambda: DataLoader(Samples(), 2, sampler=Reshuffled()),
    "wrapper": lambda: CountsPasses(sharded(Samples())),
    "workers": lambda: DataLoader(Samples(Jitter(random.Random(1))), 2, num_workers=2),
    "spawned": lambda: DataLoader(Epochs(), 2, multiprocessing_context="spawn", num_workers=1, persistent_workers=True),
    "variable": lambda: DataLoader(Samples(counter_in_closure()), 2, **PERSISTENT),
    "settings": lambda: DataLoader(Samples(generator_in_settings()), 2, num_workers=1),
    "tally": lambda: DataLoader(Samples(Tally()), 2, num_workers=1),
    "late draw": lambda: DataLoader(Samples(lambda index: index > 20 and random.random()), 1, num_workers=2),
    "persistent": lambda: DataLoader(Samples(Jitter(np.random.default_rng(1))), 2, shuffle=True, **PERSISTENT),
    "persistent and global": lambda: DataLoader(Samples(lambda index: random.random()), 2, **PERSISTENT),
    "persistent and pure": lambda: DataLoader(Samples(), 2, shuffle=True, **PERSISTENT),
    "persistent stream": lambda: DataLoader(Epochs(), 2, **PERSISTENT),
    "stateful": lambda: StatefulDataLoader(Samples(Jitter(random.Random(1))), 2, shuffle=True),
}


def run_epochs(make, epochs, limit=None, resume=None):
    """As `job.iterate` does. Returns each step's batch, and what a replacement would be given before it."""
    new_process()
    loader = make()
    steps = []
    if resume:
        restore(resume.moment)
    for epoch in range(resume.epoch if resume else 0, epochs):
        source = Source(loader, "here")
        if resume and resume.index:
            start, opened = resume.start, resume.opened
            restore(start)
            source.seek(opened, resume.index, resume.place, None)
            restore(resume.moment)
        else:
            if resume:
                restore(resume.start)
            start = capture()
            opened = source.open()
        resume = None
        while source.index != limit:
            step = SimpleNamespace(epoch=epoch, index=source.index, start=start, opened=opened, moment=capture())
            step.place = source.place()
            try:
                step.batch = train(source.take())
            except StopIteration:
                break
            step.loaded = int(LOADED)
            steps.append(step)
        else:
            source.leave_unfinished()
    return steps


def batches_of(steps):
    return [step.batch for step in steps]


@pytest.mark.parametrize("name", LOADERS)
def test_a_replacement_gets_the_same_batches(name, said):
    steps = run_epochs(LOADERS[name], 3)
    length = len(steps) // 3
    numbers = (length * 2 // 3 + 1, length, 2 * length + 3)
    for number in numbers[-1:] if name == "spawned" else numbers:  # each such worker imports torch
        assert batches_of(run_epochs(LOADERS[name], 3, resume=steps[number])) == batches_of(steps[number:])
    assert not said.inexact and not said.uncarried


@pytest.mark.parametrize("limit", [None, 3])
def test_persistent_workers_go_on_after_many_passes_without_repeating_them(limit, said):
    steps = run_epochs(LOADERS["persistent"], 40, limit)
    assert batches_of(run_epochs(LOADERS["persistent"], 40, limit, steps[-2])) == batches_of(steps[-2:])
    assert LOADED < 60
    assert not said.inexact


@pytest.mark.parametrize("size", [0, 3, 511, 512, 1025])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.bool])
def test_a_fingerprint_does_not_depend_on_a_tensors_strides(size, dtype):
    spread = (torch.arange(2 * size + 4) % 7).to(dtype)[4::2]
    assert items.fingerprint({"a": [spread]}) == items.fingerprint(torch.cat([spread, spread])[size:])


# The way to a position.


def from_globals(index):
    return torch.rand(()) + random.random() + np.random.rand()


class LazyAugmenter(Samples):
    """Makes an object with a generator inside for its first sample."""

    jitter = None

    def __getitem__(self, index):
        self.jitter = self.jitter or Jitter(random.Random(4))
        return super().__getitem__(index) + self.jitter(index)


class CachedAndRandom(Cached):
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        LOADED.add_(1)
        return super().__getitem__(index) + random.random()


class Rows(IterableDataset):
    """A stream with no state_dict(). One worker has more rows than the other."""

    def __init__(self, noise=from_globals):
        self.noise = noise

    def rows(self):
        worker = get_worker_info()
        return range(LENGTH) if worker is None else range(*[(0, 9), (9, LENGTH)][worker.id])

    def row(self, number):
        LOADED.add_(1)
        return number + float(self.noise(number))

    def __iter__(self):
        return map(self.row, self.rows())


class Resumable(Rows):
    """It would begin every later pass at the state that it has loaded."""

    start = 0
    taken = 0

    def __iter__(self):
        self.taken = self.start
        for number in self.rows()[self.start :]:
            self.taken += 1
            yield self.row(number)

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.start = state["taken"]


class Buffered(Resumable):
    """Its state leaves out a row that it holds back."""

    def __iter__(self):
        return ahead(super().__iter__())


class DrawsAsItGoes(Sampler):
    def __len__(self):
        return LENGTH

    def __iter__(self):
        for start in range(0, LENGTH, 20):
            yield from random.sample(range(start, start + 20), 20)


class Pool(Samples):
    """Counts through random numbers that are too many to carry."""

    pool = None

    def __getitem__(self, index):
        if self.pool is None or self.used == 50:
            self.pool = np.random.rand(100_000)
            self.used = 0
        self.used += 1
        return super().__getitem__(index) + self.pool[self.used]


def hugging_face_rows(has_format=True):
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"id": list(range(LENGTH))}).to_iterable_dataset(num_shards=4)
    stream = stream.with_format("python") if has_format else stream
    return stream.map(lambda row: LOADED.add_(1) and {"id": row["id"] + random.random()})


def ids(rows):
    return torch.tensor([row["id"] for row in rows], dtype=torch.float64)


def random_samples(noise=from_globals):
    return Samples(noise, LENGTH)


LENGTH = 80
DATA = {
    "global generators": lambda: {"dataset": random_samples(), "shuffle": True},
    "own generator": lambda: {"dataset": random_samples(Jitter(np.random.default_rng(1))), "shuffle": True},
    "collator": lambda: {"dataset": Samples(size=LENGTH), "collate_fn": LazyCollator()},
    "rare draws": lambda: {"dataset": random_samples(lambda index: index in (37, 77) and random.random())},
    "variable": lambda: {"dataset": random_samples(counter_in_closure())},
    "lazy part": lambda: {"dataset": LazyAugmenter(size=LENGTH)},
    "cache": lambda: {"dataset": CachedAndRandom()},
    "stream": lambda: {"dataset": Resumable()},
    "hugging face": lambda: {"dataset": hugging_face_rows(), "collate_fn": ids},
}
WORKERS = {"none": {}, "two": {"num_workers": 2}, "persistent": PERSISTENT}


class LooksAhead:
    """As Accelerate's loader does."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return ahead(iter(self.loader))


def loaded_by_replacement(make, step, steps, epochs):
    """Checks the bits up to the end. Returns the samples that the way to the step loads, with the step's own batch."""
    resumed = run_epochs(make, epochs, resume=step)
    assert batches_of(resumed) == batches_of(steps[steps.index(step) :])
    return resumed[0].loaded


def window(options):
    """In samples: what the workers load ahead, a batch of each that is checked, and the step's own."""
    workers = options.get("num_workers", 0)
    return 2 * (2 * workers + max(1, workers) + 1)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("data", DATA)
def test_a_replacement_loads_only_the_prefetch_window(data, workers, said):
    def make():
        return DataLoader(batch_size=2, **DATA[data](), **WORKERS[workers])

    epochs = 1 if workers == "two" else 3  # such workers keep nothing from pass to pass
    steps = run_epochs(make, epochs)
    late = next(step for step in steps if (step.epoch, step.index) == (epochs // 2, 25))
    extra = 4 if data == "lazy part" else 0  # each worker loads a batch to make its parts
    assert loaded_by_replacement(make, late, steps, epochs) <= window(WORKERS[workers]) + extra
    assert not said.inexact and not said.uncarried and not said.notices


@pytest.mark.parametrize("data", ["global generators", "stream"])
@pytest.mark.parametrize(
    ("kind", "workers"),
    [*((DataLoader, name) for name in WORKERS), (StatefulDataLoader, "none"), (StatefulDataLoader, "two")],
)
def test_so_does_one_whose_loader_is_inside_another_iterator(kind, data, workers, said):
    def make():
        return LooksAhead(kind(batch_size=2, **DATA[data](), **WORKERS[workers]))

    epochs = 1 if kind is StatefulDataLoader or workers == "two" else 3
    steps = run_epochs(make, epochs)
    late = next(step for step in steps if (step.epoch, step.index) == (epochs // 2, 35))
    # Workers load ahead for the iterator's first item too, and persistent ones also in their very first pass.
    windows = 3 if workers == "persistent" else 2
    assert loaded_by_replacement(make, late, steps, epochs) <= windows * window(WORKERS[workers]) + 6
    assert not said.inexact and not said.uncarried


@pytest.mark.parametrize(("data", "every"), [("global generators", 4), ("stream", 1)])
def test_the_workers_of_a_stateful_loader_keep_their_generators(data, every):
    def make():
        return StatefulDataLoader(batch_size=2, num_workers=2, snapshot_every_n_steps=every, **DATA[data]())

    steps = run_epochs(make, 1)
    assert loaded_by_replacement(make, steps[35], steps, 1) <= window({"num_workers": 2}) + 2 * every


@pytest.mark.parametrize(("data", "wrapped"), [("global generators", True), ("stream", False)])
def test_a_replacement_can_be_replaced_in_turn(data, wrapped, said):
    def make():
        loader = DataLoader(batch_size=8, **DATA[data](), **PERSISTENT)
        return LooksAhead(loader) if wrapped else loader

    steps = expected = run_epochs(make, 2)
    for further in (8, 3, sum(step.epoch == 0 for step in steps) - 11):  # the last is at the start of a pass
        steps = run_epochs(make, 2, resume=steps[further])
        assert batches_of(steps) == batches_of(expected[-len(steps) :])
    assert not said.inexact


@pytest.mark.parametrize("stream", [Resumable, Buffered, Rows])
def test_a_stream_needs_no_loader_around_it(stream, said):
    class Tensors(stream):
        def row(self, number):
            return torch.tensor(super().row(number))

    def make():
        data = Tensors(Jitter(random.Random(1)))
        loaders.carry_script_data({"data": data})
        return data

    steps = run_epochs(make, 3)
    assert len(said.notices) == (stream is Rows)
    assert (loaded_by_replacement(make, steps[LENGTH + 50], steps, 3) == 2) == (stream is Resumable)

    new_process()
    steps = draw(iterators.follow(iter(make())), 60)
    new_process()
    assert go_on(iterators.follow(iter(make())), steps[50], 10) == batches_of(steps[50:])
    assert (LOADED == 11) == (stream is Resumable)
    assert not said.inexact


@pytest.mark.parametrize("limit", [20, 40])
def test_persistent_workers_do_not_repeat_a_pass_that_a_loop_has_left(limit):
    def make():
        return LooksAhead(DataLoader(random_samples(), 2, **PERSISTENT)) if limit < 40 else plain()

    def plain():
        return DataLoader(random_samples(), 2, **PERSISTENT)

    steps = run_epochs(make, 2, limit)
    resumed = run_epochs(make, 2, limit, steps[limit])
    assert batches_of(resumed) == batches_of(steps[limit:])
    assert resumed[0].loaded <= 2 * window(PERSISTENT)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("data", ["no state", "wrong state", "pool", "sampler"])
def test_data_that_cannot_jump_is_replayed_to_the_same_bits(data, wrapped, workers, said):
    options = {
        "no state": lambda: {"dataset": Rows(Jitter(random.Random(1)))},
        "wrong state": lambda: {"dataset": Buffered(Jitter(random.Random(1)))},
        "pool": lambda: {"dataset": Pool(size=LENGTH)},
        "sampler": lambda: {"dataset": random_samples(lambda index: random.random()), "sampler": DrawsAsItGoes()},
    }

    def make():
        loader = DataLoader(batch_size=2, num_workers=workers, **options[data]())
        return LooksAhead(loader) if wrapped else loader

    steps = run_epochs(make, 1)
    reasons = {"no state": replays.NO_STATE, "pool": replays.HIDDEN_STATE}
    reason = reasons.get(data) or (replays.DRAWING_SAMPLER if data == "sampler" and not workers else None)
    assert [notice.text.partition("10,000 batches: ")[2] for notice in said.notices] == ([reason] if reason else [])
    assert batches_of(run_epochs(make, 1, resume=steps[30])) == batches_of(steps[30:])
    assert not said.inexact


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_hugging_face_stream_that_counts_whole_tables_is_replayed(kind, said):
    def make():
        return kind(hugging_face_rows(has_format=False), 2, collate_fn=ids)

    steps = run_epochs(make, 1)
    assert [notice.text.endswith(replays.WHOLE_TABLES) for notice in said.notices] == [True]
    assert batches_of(run_epochs(make, 1, resume=steps[25])) == batches_of(steps[25:])


@pytest.mark.parametrize("wrap", [lambda loader: loader, LooksAhead])
def test_a_run_resumes_with_another_number_of_workers(wrap):
    def make(workers):
        return wrap(DataLoader(random_samples(Jitter(random.Random(1))), 2, num_workers=workers))

    steps = run_epochs(lambda: make(1), 1)
    resumed = run_epochs(lambda: make(0), 1, resume=steps[30])
    assert [int(step.batch[0]) for step in resumed[:8]] == list(range(60, 76, 2))


def test_the_state_of_every_worker_is_checked():
    class OneIsWrong(Resumable):
        def load_state_dict(self, state):
            self.start = state["taken"] + get_worker_info().id

    def make():
        return DataLoader(OneIsWrong(), 1, num_workers=2)

    steps = run_epochs(make, 1)
    for step in steps[11:13]:
        assert batches_of(run_epochs(make, 1, resume=step)) == batches_of(steps[step.index :])


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_replay_shows_life_for_each_batch_and_says_how_long_it_has_to_go(kind, wrapped, said, monkeypatch):
    def make():
        loader = kind(Rows(lambda number: 0), 2)
        return LooksAhead(loader) if wrapped else loader

    steps = run_epochs(make, 1)
    said.notices.clear()
    loaded_at_ticks = []
    loaders.replays().show_life_to(lambda: loaded_at_ticks.append(int(LOADED)))
    monkeypatch.setattr(replays, "time", SimpleNamespace(monotonic=lambda: float(LOADED)))  # a second for each row
    run_epochs(make, 1, 30, steps[30])
    assert set(loaded_at_ticks) >= set(range(2, 60, 2))
    first, *_, last = said.notices
    assert (first.total, first.obstacle, last.done) == (30, replays.NO_STATE, 30)
    assert first.done == 1 and first.left_s >= 2 * 29
    assert len(said.notices) == 30


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_loader_whose_samples_do_not_draw_is_skipped_by_index(workers, wrapped):
    def make():
        loader = sharded(Samples(size=200), num_workers=workers)
        return CountsPasses(loader) if wrapped else loader

    steps = run_epochs(make, 1)
    assert loaded_by_replacement(make, steps[90], steps, 1) < 60


def test_a_large_change_is_named_unless_a_replacement_repeats_it(said):
    new_process()
    data = Samples()
    loader = DataLoader(data, 12, sampler=Reshuffled(5000))
    epochs = Source(range(3), "here")
    epochs.open()
    for _ in range(3):
        data.at_head = np.full(100_000, epochs.take())
        capture()
        list(loader)
        data.at_tail = np.zeros(100_000)
        capture()
    assert [text.split("`")[1] for text in said.uncarried] == ["Reshuffled.order", "Samples.at_tail"]


def test_two_loaders_over_one_data_set_leave_its_cache_alone(said):
    def make():
        data = Cached()
        loader = DataLoader(data, 2)
        loader.sibling = DataLoader(data, 4)
        return loader

    steps = run_epochs(make, 2)
    assert batches_of(run_epochs(make, 2, resume=steps[12])) == batches_of(steps[12:])
    assert not said.uncarried


def test_loaders_from_one_helper_are_told_apart_when_a_replacement_has_only_some():
    def make():
        return sharded(Samples())

    def for_training():
        return make()

    def for_evaluation():
        return make()

    def create(*makers):
        return [maker() for maker in makers]

    new_process()
    training, evaluation = create(for_training, for_evaluation)
    training.sampler.set_epoch(3)
    evaluation.sampler.set_epoch(7)
    state = capture()
    for makers, epochs in (([for_training], [3]), ([for_evaluation, for_training], [7, 3])):
        new_process()
        made = create(*makers)
        restore(state)
        assert [loader.sampler.epoch for loader in made] == epochs


def test_a_data_set_keeps_its_state_between_the_loaders_of_two_epochs():
    def run(epochs, state=None):
        new_process()
        data = Samples(Jitter(random.Random(1)))
        loaders.carry_script_data({"data": data})
        if state:
            restore(state)
        return [(capture(), [batch.tolist() for batch in DataLoader(data, 8)]) for _ in range(epochs)]

    epochs = run(3)
    assert run(1, epochs[2][0])[0][1] == epochs[2][1]


def test_a_data_set_that_is_indexed_directly_keeps_its_counter_and_not_its_cache(said):
    class Both(Cached):
        calls = 0

        def __getitem__(self, index):
            self.calls += 1
            return Cached.__getitem__(self, index) + self.calls

    def begin():
        new_process()
        data = Both()
        loaders.carry_script_data({"data": data})
        return data

    data = begin()
    steps = [(capture(), data[index]) for index in range(20)]
    data = begin()
    restore(steps[15][0])
    assert data[15] == steps[15][1]
    assert not said.uncarried


class Unending(IterableDataset):
    def __init__(self):
        self.rows = itertools.count()

    def __iter__(self):
        return itertools.islice(self.rows, 8)


class OnePass:
    """Keeps its workers from epoch to epoch, as timm's MultiEpochsDataLoader does."""

    def __init__(self):
        self.batches = iter(DataLoader(Samples(), 2))

    def __iter__(self):
        return (next(self.batches) for _ in range(4))


@pytest.mark.parametrize(("make", "name"), [(lambda: DataLoader(Unending(), 2), "Unending.rows"), (OnePass, "OnePass")])
def test_an_iterator_that_lasts_from_pass_to_pass_is_named(make, name, said):
    run_epochs(make, 1)
    assert not said.uncarried
    run_epochs(make, 2)
    assert [text.split("`")[1] for text in said.uncarried] == [name]


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_keeps_its_rows(shuffled):
    datasets = pytest.importorskip("datasets")

    def make():
        stream = datasets.Dataset.from_dict({"id": list(range(32))}).to_iterable_dataset(num_shards=4)
        stream = stream.shuffle(seed=1, buffer_size=8) if shuffled else stream
        return StatefulDataLoader(stream, 2, collate_fn=lambda rows: torch.tensor([row["id"] for row in rows]))

    steps = run_epochs(make, 3, limit=12)
    for number in (5, 17):
        assert batches_of(run_epochs(make, 3, 12, steps[number])) == batches_of(steps[number:])


# Iterators that the script advances itself.


def endless(loader):
    while True:
        yield from loader


def with_epochs(loader):
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader


def ahead(batches):
    held = next(batches)
    for batch in batches:
        yield held
        held = batch


def packed(batches):
    """Uses more or fewer batches for an item, depending on what is in them."""
    total = 0
    for batch in batches:
        total += batch.sum()
        if total > 40:
            yield total.reshape(1)
            total = 0


def mixed(*streams):
    while True:
        yield next(random.choice(streams))


def shuffled(data=None, **options):
    return DataLoader(data or Samples(), 2, shuffle=True, **options)


ITERATORS = {
    "endless": lambda: endless(shuffled()),
    "workers": lambda: endless(shuffled(num_workers=1)),
    "random": lambda: endless(shuffled(Samples(lambda index: torch.rand(())))),
    "own generator": lambda: endless(shuffled(Samples(Jitter(random.Random(1))))),
    "persistent": lambda: endless(LOADERS["persistent"]()),
    "epochs": lambda: with_epochs(sharded(Samples())),
    "wrapper": lambda: endless(CountsPasses(sharded(Samples()))),
    "ahead": lambda: ahead(endless(shuffled())),
    "cycle": lambda: (batch.clone() for batch in itertools.cycle(shuffled(Samples(size=100)))),
    "packed": lambda: packed(endless(DataLoader(Samples(), 2))),
    "stream": lambda: endless(DataLoader(Resumable(), 4)),
    "stream and workers": lambda: endless(DataLoader(Resumable(), 2, num_workers=2)),
    "long and short": lambda: map(
        torch.add, endless(DataLoader(Samples(from_globals, 300), 2, num_workers=1)), endless(LOADERS["numpy"]())
    ),
    "mixed": lambda: mixed(endless(shuffled()), endless(DataLoader(Samples(size=10), 2))),
    "no loader": lambda: (torch.randint(100, (2,)) for _ in itertools.count()),
}


def draw(followed, count):
    return [
        SimpleNamespace(moment=capture(), state=followed.capture(), batch=train(next(followed))) for _ in range(count)
    ]


def go_on(followed, step, count):
    restore(step.moment)
    followed.restore(pickle.loads(pickle.dumps(step.state)))
    return batches_of(draw(followed, count))


@pytest.mark.parametrize("name", ITERATORS)
def test_an_iterator_goes_back_for_a_redo_and_forward_in_a_replacement(name, said):
    new_process()
    plain = ITERATORS[name]()
    expected = [train(next(plain)) for _ in range(104)]
    del plain

    new_process()
    followed = iterators.follow(ITERATORS[name]())
    steps = []
    while len(steps) < 104:
        with iterators.keeping():
            tried = draw(followed, 4)
            assert go_on(followed, tried[0], 4) == batches_of(tried)
        steps += tried
    assert batches_of(steps) == expected

    for number in (30, 72, 73, 89):
        del followed
        new_process()
        followed = iterators.follow(ITERATORS[name]())
        followed.restore(steps[-1].state)
        assert go_on(followed, steps[number], 104 - number) == expected[number:]
    assert not said.inexact and not said.uncarried


@pytest.mark.parametrize("follows", [False, True])
def test_the_earlier_passes_of_an_endless_iterator_are_not_loaded(follows):
    make = ITERATORS["endless"]
    if follows:
        new_process()
        steps = draw(iterators.follow(make()), 1200)
        new_process()
        assert go_on(iterators.follow(make()), steps[-3], 3) == batches_of(steps[-3:])
        assert len(pickle.dumps(steps[-1].state)) < 40_000
    else:
        steps = run_epochs(make, 1, limit=1200)
        assert batches_of(run_epochs(make, 1, 1200, steps[-3])) == batches_of(steps[-3:])
    assert LOADED < 60


def test_a_generator_that_has_run_out_is_not_run_again(said):
    def follow():
        new_process()
        return iterators.follow(batch for batch in DataLoader(random_samples(), 2))

    followed = follow()
    assert len([train(batch) for batch in followed]) == LENGTH // 2
    state = followed.capture()
    followed = follow()
    followed.restore(state)
    iterators.catch_up()
    assert (list(followed), int(LOADED), said.inexact) == ([], 0, [])


def test_an_iterator_that_cannot_be_repeated_is_named(said):
    def walk():
        total = torch.zeros(1)
        while True:
            total = total + torch.rand(1)
            yield total.clone()

    new_process()
    steps = draw(iterators.follow(walk()), 20)
    new_process()
    go_on(iterators.follow(walk()), steps[15], 1)
    assert len(said.inexact) == 1 and "walk" in said.inexact[0]


@pytest.mark.parametrize("name", ["numpy", "wrapper", "persistent", "persistent and pure"])
def test_an_iterator_that_was_made_in_mid_run_is_rebuilt(name, said):
    def draw_on(loader, followed, count):
        steps = []
        for _ in range(count):
            step = SimpleNamespace(moment=capture(), state=followed.capture())
            try:
                batch = next(followed)
            except StopIteration:
                iterator = iter(loader)
                batch = next(iterator)
                followed = iterators.follow(iterator)
            step.batch = train(batch)
            steps.append(step)
        return steps

    new_process()
    loader = LOADERS[name]()
    steps = draw_on(loader, iterators.follow(iter(loader)), 50)
    for number in (25, 31, 36):
        new_process()
        loader = LOADERS[name]()
        restore(steps[number].moment)
        rebuilt = iterators.rebuild(steps[number].state)
        assert batches_of(draw_on(loader, rebuilt, 50 - number)) == batches_of(steps[number:])
    assert not said.inexact


def test_a_warm_up_step_leaves_the_iterator_alone():
    new_process()
    followed = iterators.follow(ITERATORS["endless"]())
    with iterators.recording() as drawn:
        expected = batches_of(draw(followed, 2))
    new_process()
    followed = iterators.follow(ITERATORS["endless"]())
    with iterators.playing(drawn.blob):
        assert batches_of(draw(followed, 2)) == expected
    assert LOADED == 0
