"""Collectives and the vote on real connections, with each rank in a thread of this process."""

import select
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from samestep._compat import c10d, reduce_scatter
from samestep._worker.collectives import gloo, tree
from samestep._worker.collectives.dispatcher import Dispatcher
from samestep._worker.collectives.ops import Op
from samestep._worker.collectives.specs import GroupSpec

RANKS = 3
PATIENCE = timedelta(seconds=60)
REDUCE_SCATTER = next(name for name in reduce_scatter._NAMES if hasattr(dist.ProcessGroup, name))


def on_all(action, size=RANKS):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(action, range(size)))


@pytest.fixture
def groups():
    store = dist.HashStore()

    def connect(rank):
        devices, _, _ = gloo.open_devices("127.0.0.1", is_failover=True)
        backend = gloo.connect(store, rank, RANKS, devices, PATIENCE)
        return c10d.new_native_group(rank, RANKS, {"cpu": "gloo"}, {"gloo": backend})

    return on_all(connect)


def options_for(reduction):
    options = dist.distributed_c10d.ReduceScatterOptions()
    options.reduceOp = reduction
    return options


@pytest.mark.skipif(not reduce_scatter._IS_KNOWN, reason="torch's own is used on this release")
@pytest.mark.parametrize("reduction", [dist.ReduceOp.SUM, dist.ReduceOp.AVG, dist.ReduceOp.MAX])
def test_our_reduce_scatter_has_torchs_bits_also_beside_it(groups, reduction):
    sources = [torch.randn(RANKS * 1000, 7) for _ in range(RANKS)]

    def run(rank, ours_on):
        args = torch.empty(1000, 7), sources[rank], options_for(reduction)
        if rank in ours_on:
            reduce_scatter.start(groups[rank], REDUCE_SCATTER, args, rank, RANKS).wait(PATIENCE)
            assert args[0]._version == 0
        else:
            getattr(groups[rank], REDUCE_SCATTER)(*args).wait()
        return args[0]

    expected = torch.cat(on_all(lambda rank: run(rank, ())))
    assert torch.equal(torch.cat(on_all(lambda rank: run(rank, (0, 1, 2)))), expected)
    assert torch.equal(torch.cat(on_all(lambda rank: run(rank, (1,)))), expected)


@pytest.mark.parametrize("source", [torch.ones(7), torch.ones(6, 1), torch.ones(6, dtype=torch.int64)])
def test_a_wrong_reduce_scatter_is_left_to_torch(source):
    args = torch.empty(2), source, options_for(dist.ReduceOp.SUM)
    assert reduce_scatter.start(None, REDUCE_SCATTER, args, 0, RANKS) is None


def dispatcher_in_a_step(group):
    link = SimpleNamespace(native=group, quiet=threading.Event(), device_threads=set())
    dispatcher = Dispatcher(SimpleNamespace(ready_link=lambda _: link, is_aborted=False), None, None)
    dispatcher.use_droppable_mode(drops_at_once=False)
    return dispatcher, link


def gather_op(rank):
    spec = GroupSpec("world", tuple(range(RANKS)), rank, {"cpu": "gloo"})
    return Op(spec, "allgather", ([[torch.zeros(1) for _ in range(RANKS)]], [torch.tensor([rank + 1.0])]), {})


def test_a_collective_that_succeeds_never_lists_its_tensors(groups):
    def gather(rank):
        dispatcher, _ = dispatcher_in_a_step(groups[rank])
        op = gather_op(rank)
        assert dispatcher.issue_directly(op)
        dispatcher.wait_for_all()
        assert op.is_done
        assert not {"inputs", "outputs"} & vars(op).keys()
        return torch.cat(op.outputs).tolist()

    assert on_all(gather) == [[1, 2, 3]] * RANKS


def test_a_collective_on_the_short_path_gives_placeholders_after_an_abort(groups):
    dispatcher, link = dispatcher_in_a_step(groups[1])
    op = gather_op(1)
    assert dispatcher.issue_directly(op)
    dispatcher.pool.is_aborted = True
    link.quiet.set()
    dispatcher.wait(op)
    assert torch.cat(op.outputs).tolist() == [2, 2, 2]
    for work in [groups[rank].allgather(*gather_op(rank).args) for rank in (0, 2)]:  # so that gloo's threads end
        work.wait()


def test_the_short_path_is_only_for_the_scripts_thread_inside_a_step():
    dispatcher, _ = dispatcher_in_a_step(None)
    assert on_all(lambda _: dispatcher.issue_directly(gather_op(0)), size=1) == [False]
    with dispatcher.tapped(print):
        assert not dispatcher.issue_directly(gather_op(0))
    dispatcher.use_logged_mode()
    assert not dispatcher.issue_directly(gather_op(0))


@pytest.fixture
def trees(monkeypatch):
    """Seven ranks on three levels."""
    monkeypatch.setattr(tree, "_BRANCHES", 2)
    store = dist.HashStore()
    made = [tree.Tree(rank, 7) for rank in range(7)]
    on_all(lambda rank: made[rank].connect(store, "127.0.0.1", "secret"), size=7)
    yield made
    for each in made:
        each.shut_down()


def test_every_rank_gets_each_sum(trees):
    totals = on_all(lambda rank: [trees[rank].sum((rank, -turn)) for turn in range(50)], size=7)
    assert totals == [[(21, -7 * turn) for turn in range(50)]] * 7


@pytest.mark.parametrize("slowest", [0, 1, 6])
def test_the_sum_of_the_others_waits_for_the_slowest_rank(trees, slowest):
    with ThreadPoolExecutor(6) as pool:
        others = [pool.submit(trees[rank].sum, (1 << rank,)) for rank in range(7) if rank != slowest]
        have_come = [select.select([fd], [], [], PATIENCE.seconds)[0] for fd in trees[slowest]._neighbours]
        has_any_ended = any(other.done() for other in others)
        totals = [trees[slowest].sum((1 << slowest,)), *(other.result() for other in others)]
    assert all(have_come)
    assert not has_any_ended
    assert totals == [(127,)] * 7


def test_a_shut_down_ends_the_wait_for_several_neighbours(trees):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(trees[1].sum, (1,))
        trees[1].shut_down()
        assert isinstance(waiting.exception(PATIENCE.seconds), OSError)


def test_dynamo_traces_neither_a_marked_method_nor_what_it_calls():
    def helper(tensor):
        return tensor.cos()

    class Marked:
        def method(self, tensor):
            return helper(tensor.tan())

    traced = []

    def backend(graph, _):
        traced.extend(node.target for node in graph.graph.nodes if node.op == "call_method")
        return graph

    c10d.keep_out_of_graphs(Marked, ["method"])
    marked = Marked()
    torch.compile(lambda tensor: marked.method(tensor.sin()).exp(), backend=backend)(torch.ones(2))
    assert traced == ["sin", "exp"]
