"""State that a script has not attached. Two runs of it in this process stand for a worker and its replacement."""

import json
import os
import signal
import sys
from contextlib import contextmanager
from functools import partial
from textwrap import dedent
from types import FunctionType, ModuleType

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep._snapshots.replay_log import Counters, RankState, ReplayLog, Returned
from samestep._worker.state import iterators
from samestep._worker.state.registry import Registry
from samestep._worker.state.unattached import bytecode
from samestep._worker.state.unattached.audit import Audit
from samestep._worker.state.unattached.changes import Changes, Purpose
from samestep._worker.state.unattached.encoding import origin_of
from samestep._worker.while_loops import WhileLoops, find_call_site
from tests import places
from tests.harness import ROOT

AS_WORKER = {"__name__": "samestep._worker.session"}


class Worker:
    """The script has `net`, `optimizer`, and a `main()` that returns its step."""

    def __init__(self, source):
        self.modules = {name: ModuleType(name) for name in ("__main__", "outcome")}
        for module in self.modules.values():
            module.__file__ = __file__
        self.script = self.modules["__main__"]
        self.named = []
        self.inexact = []
        self.calls = 0
        with self.running():
            exec(compile(source, "<script>", "exec"), vars(self.script))
            self.body = self.script.main()
            attached = getattr(self.script, "attached", {})
            self.registry = Registry({"model": self.script.net, "optimizer": self.script.optimizer, **attached})
            self.registry.unattached = Changes(self.registry, {"step": self.body}, self.inexact.append)
            self.audit = Audit(self.registry.unattached, self.named.append)

    @contextmanager
    def running(self):
        with pytest.MonkeyPatch.context() as patch:
            for name, module in self.modules.items():
                patch.setitem(sys.modules, name, module)
            yield

    def capture(self):
        with self.running():
            self.audit.run_if_due(self.calls, 0)
            small = self.registry.capture()
            self.audit.note_step()
        return small.blob, {entry.name: entry.tensor.clone() for entry in small.large}

    def restore(self, state):
        blob, large = state
        with self.running():
            self.registry.restore(blob, lambda name, tensor: tensor.copy_(large[name]), Purpose.CONTINUE)

    def steps(self, count):
        shown = []
        for _ in range(count):
            self.capture()
            with self.running():
                shown.append(self.body())
            self.calls += 1
        return shown


@pytest.fixture(autouse=True)
def tests_are_no_script(monkeypatch):
    monkeypatch.setattr(
        "samestep._worker.state.unattached.kinds.is_script_frame",
        lambda frame: frame.f_code.co_filename == "<script>",
    )


def moved(source, steps=3):
    """A worker, and a replacement that has warmed up and taken its state over. Also that state."""
    first = Worker(source)
    first.steps(steps)
    state = first.capture()
    second = Worker(source)
    before = second.capture()
    with iterators.playing(None):
        second.steps(1)
    second.restore(before)
    second.inexact.clear()
    second.restore(state)
    return first, second, state


pieces = st.tuples(st.sampled_from(sorted(places.VALUES)), st.sampled_from(sorted(places.PLACES)))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(pieces, min_size=1, max_size=6), st.integers(0, 9))
def test_state_in_any_place_is_carried_and_rolled_back_or_else_named(drawn, steps):
    chosen = [places.Piece(f"state{index}", *pair, "forward") for index, pair in enumerate(drawn)]
    first, second, state = moved(places.without_processes(chosen), steps)
    replaced = second.steps(3)
    first.restore(state)
    with iterators.keeping():
        expected = first.steps(3)
        first.restore(state)
        redone = first.steps(3)
    said = " ".join(first.named + second.inexact)
    for index, piece in enumerate(chosen):
        is_same = all(run[step][index] == expected[step][index] for run in (replaced, redone) for step in range(3))
        if places.VALUES[piece.value].is_carried:
            assert is_same and piece.name not in said, (piece, said)
        else:
            assert piece.name in said + " ".join(first.inexact), piece


def script(setup, step):
    head = "import torch\nnet = torch.nn.Linear(4, 4)\noptimizer = torch.optim.SGD(net.parameters())\n"
    return f"{head}{dedent(setup)}\n{dedent(step)}\ndef main():\n    return step\n"


def test_a_teacher_on_a_trainer_is_named_with_its_cure_and_a_frozen_one_is_not():
    setup = """
        class Trainer:
            def __init__(self):
                self.student = net
                self.teacher = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
                self.reference = torch.nn.Linear(4, 4)
        trainer = Trainer()
    """
    step = """
        def step():
            for model in (trainer.student, trainer.teacher):
                for param in model.parameters():
                    param.data.mul_(0.9)
    """
    worker = Worker(script(setup, step))
    worker.steps(5)
    assert worker.named == ["`trainer.teacher` changes each step and is not attached; pass it to samestep.attach()"]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("teacher.bias.data += 1", "`teacher` changes during training"),
        ("net.register_forward_hook(lambda *_: None)", "`model` got a hook"),
        ("net.extra = torch.nn.Tanh()", "`model.extra` was set during training"),
    ],
)
def test_a_change_late_in_the_run_is_named_by_a_later_audit(change, name):
    step = f"""
        def step():
            global count
            count += 1
            if count == 20:
                {change}
    """
    worker = Worker(script("count = 0; teacher = torch.nn.Linear(4, 4)", step))
    worker.steps(20)
    assert worker.named == []
    worker.steps(13)
    assert len(worker.named) == 1 and name in worker.named[0]


@pytest.mark.parametrize("saves_it", [True, False])
def test_a_large_tensor_on_an_attached_object_is_carried_once(saves_it):
    setup = f"""
        class Average:
            values = None
            def state_dict(self):
                return {{"values": self.values.clone()}} if {saves_it} else {{}}
            def load_state_dict(self, state):
                vars(self).update(state)
        attached = {{"average": Average()}}
        attached["average"].values = torch.zeros(500, 500)
    """
    first, second, state = moved(script(setup, "def step(): attached['average'].values.add_(1)"), steps=5)
    assert len(state[1]) == 1 and not first.named
    assert torch.equal(second.script.attached["average"].values, torch.full((500, 500), 5.0))


def test_what_belongs_to_a_process_stays_its_own():
    setup = """
        import os, tempfile, threading
        folder = tempfile.mktemp()
        state = {"started": object(), "lock": threading.Lock(), "count": 0}
        is_open = False
        is_late = False
    """
    step = """
        def step():
            global is_open, is_late, log
            state["count"] += 1
            if state["count"] > 1 and not is_open:
                log = open(os.devnull, "w")
                is_open = True
            is_late = state["count"] > 1
            return state["count"], is_late, is_open and log.write("a")
    """
    first, second, _ = moved(script(setup, step))
    assert second.script.is_late and not second.script.is_open
    assert second.script.folder != first.script.folder
    assert second.script.state["lock"] is not first.script.state["lock"]
    assert second.steps(1) == first.steps(1) == [(4, True, 1)]
    assert second.script.log is not first.script.log
    assert not (first.named or second.named or second.inexact)


def test_a_redo_never_writes_into_the_data_that_a_batch_is_a_view_of():
    step = """
        def step():
            global at, batch
            at += 1
            batch = {"x": data[at]}
    """
    worker = Worker(script("data = torch.arange(8.0).view(8, 1); at = 0; batch = None", step))
    worker.steps(2)
    state = worker.capture()
    worker.steps(1)
    worker.restore(state)
    assert worker.script.batch == {"x": 2}
    assert worker.script.data.flatten().tolist() == list(range(8))


def test_two_names_for_one_object_stay_so_and_the_weights_are_not_copied():
    step = """
        def step():
            global one, other, weights
            one = other = [1]
            weights = net.state_dict()
    """
    _, second, _ = moved(script("", step))
    assert second.script.one is second.script.other
    assert second.script.weights["weight"].data_ptr() == second.script.net.weight.data_ptr()


def test_what_a_thread_or_a_signal_handler_changes_is_neither_undone_nor_carried(request):
    setup = """
        import queue, signal, threading
        class Uploader:
            def __init__(self):
                self.queue = queue.Queue()
                self.pending = 0
                self.sent = []
            def run(self):
                while has_begun := self.queue.get():
                    self.send()
                    has_begun.set()
            def send(self):
                self.sent.append(state["step"])
                self.pending -= 1
        def stop(*_):
            state["stops"] = True
        state = {"step": 0, "stops": False}
        uploader = Uploader()
        threading.Thread(target=uploader.run, daemon=True).start()
        signal.signal(signal.SIGUSR1, stop)
    """
    step = """
        def step():
            state["step"] += 1
            uploader.pending += 2
            uploader.queue.put(is_sent := threading.Event())
            is_sent.wait()
    """
    request.addfinalizer(partial(signal.signal, signal.SIGUSR1, signal.getsignal(signal.SIGUSR1)))
    first = Worker(script(setup, step))
    first.steps(1)
    state = first.capture()
    first.steps(1)
    signal.raise_signal(signal.SIGUSR1)
    first.restore(state)
    assert (first.script.state, first.script.uploader.sent) == ({"step": 1, "stops": True}, [1, 2])
    second = Worker(script(setup, step))
    second.restore(first.capture())
    assert (second.script.state, second.script.uploader.pending) == ({"step": 1, "stops": False}, 0)
    assert not (first.named or second.inexact)
    for worker in (first, second):
        worker.script.uploader.queue.put(None)


@pytest.mark.parametrize(("work", "is_named"), [("torch.ones, 2", True), ("print, ''", False)])
def test_a_future_is_named_only_if_it_brings_data(work, is_named):
    setup = "from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor()"
    worker = Worker(script(setup, f"def step():\n    global ahead\n    (ahead := pool.submit({work})).result()"))
    worker.steps(3)
    assert ["`ahead`" in text for text in worker.named] == [True] * is_named


def test_large_activations_that_a_hook_keeps_are_neither_copied_nor_named():
    setup = "kept = {}\nnet.register_forward_hook(lambda _, __, output: kept.update(output=output, last=output[-1]))"
    first, second, (_, large) = moved(script(setup, "def step(): net(torch.randn(1_100_000, 4))"))
    assert torch.equal(first.script.kept["last"], second.script.kept["last"])
    assert not (large or first.named or second.inexact)


def test_a_forked_spare_does_not_take_its_parents_objects_for_its_own():
    value = []
    origin = origin_of(value)
    if (child := os.fork()) == 0:
        os._exit(origin_of(value) == origin)
    assert os.waitpid(child, 0)[1] == 0


def test_between_two_trainings_a_number_is_carried_and_a_tensor_compared():
    between = """
        step = None
        def between(begin_training):
            scale = net.weight.sum().item()
            weights = {"weight": net.weight.detach().clone()}
            return begin_training(), scale, weights
    """

    def run(state):
        worker = Worker(script("", between))  # each has other weights

        def begin_training():
            earlier = worker.registry.unattached
            changes = worker.registry.unattached = Changes(worker.registry, {}, worker.inexact.append)
            checksum = changes.follow_on(earlier)
            with changes.scopes.in_call([]):
                worker.registry.restore(blob := state or worker.registry.capture().blob)
            return checksum, blob

        with worker.running():
            return worker.script.between(begin_training)

    (first_checksum, state), first_scale, _ = run(None)
    (second_checksum, _), second_scale, _ = run(state)
    assert first_checksum != second_checksum and first_scale == second_scale


def test_an_object_that_raises_when_it_is_looked_at_ends_no_job():
    setup = """
        class Touchy(list):
            def __iter__(self):
                raise RuntimeError
        from_setup = Touchy()
    """
    _, second, _ = moved(script(setup, "def step():\n    global later\n    later = Touchy()"))
    assert len(second.inexact) == 1 and "`later`" in second.inexact[0]


def test_stored_variables_of_every_kind_are_still_read():
    """The sample has a script, its state after three steps, and what the next step shows."""
    sample = ROOT / "tests" / "samples" / "variables-2"
    worker = Worker((sample / "script.txt").read_text())
    worker.restore(((sample / "state").read_bytes(), {}))
    assert worker.steps(1) == [pytest.approx(json.loads((sample / "next-step.json").read_text()), rel=1e-5)]
    assert not worker.inexact


def test_a_large_tensor_from_the_set_up_is_not_confused_with_the_one_that_takes_its_place():
    setup = "batch = first_batch = torch.zeros(300, 300)"
    step = "def step():\n    global batch\n    first_batch.add_(1)\n    batch = -first_batch"
    _, second, _ = moved(script(setup, step))
    assert (second.script.first_batch.unique().item(), second.script.batch.unique().item()) == (3, -3)


def test_a_class_that_an_edited_script_no_longer_has_is_reported():
    step = "def step():\n    global meter\n    meter = Meter()"
    first = Worker(script("class Meter: pass", step))
    first.steps(1)
    second = Worker(script("", step))
    second.restore(first.capture())
    assert len(second.inexact) == 1 and "`meter`" in second.inexact[0]


def test_the_replay_log_of_a_while_loop_stays_short_and_that_of_a_for_loop_whole():
    def lengths(loop):
        log = ReplayLog()
        loops = WhileLoops(log)
        seen = []

        def step(calls):
            site = find_call_site((code, -1))
            log.append(Returned("step", -1, RankState(Counters(calls), b""), is_step=True, result=None))
            loops.note_return(calls, site)
            loops.shorten_log(calls)
            seen.append(len(log.events))

        code = compile(f"calls = 0\n{loop}:\n    calls += 1\n    step(calls)", "<script>", "exec")
        exec(code, {"step": FunctionType(step.__code__, {**globals(), **AS_WORKER}, closure=step.__closure__)})
        return seen

    assert max(lengths("while calls < 200")[64:]) <= 7
    assert lengths("for _ in range(200)")[-1] == 200


def test_only_what_a_later_iteration_may_read_is_live():
    def train(loader, model):
        total = 0
        previous = None
        for batch in loader:
            logits = model(batch, previous)
            total += logits
            if total > 3:
                previous = logits
        return total

    live = []

    def loader():
        frame = sys._getframe(1)
        live.append(bytecode.live_after(frame.f_code, frame.f_lasti))
        yield 1

    train(loader(), lambda *_: 1)
    assert live == [{"model", "total", "previous"}]
