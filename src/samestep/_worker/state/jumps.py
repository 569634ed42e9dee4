"""Takes a loader's pass to a position that another process has reached, and checks the first batches from there."""

from contextlib import suppress
from typing import Any

from samestep._compat import dataloader
from samestep._worker.state import items, replays, rng
from samestep._worker.state.known_loader import KnownLoader
from samestep._worker.state.passes import Pass, PassPosition


def take_pending(known: KnownLoader, iterator: Any, its_pass: Pass) -> Any:
    """Gives the batch at the pass's pending position.

    If that is not the batch that the lost worker had there, the data set has state that it does not tell. Then only
    the way from the start of the pass leads to the same bits.
    """
    position = its_pass.pending
    assert position
    its_pass.expect(None)
    here = _Surroundings(known)
    if not (its_pass.workers or known.is_stateful):
        known.move_fetcher(iterator, position)
        here.restore_generators()
    elif dataloader.batches_yielded(iterator) != position.count:
        iterator = _begin_again(known, iterator, position)
        here.restore()
    if not position.fingerprints:
        return next(iterator)
    with suppress(Exception):  # as when a stream that was moved has no rows left
        batch = next(iterator)
        if items.fingerprint(batch) == position.fingerprints[0]:
            if position.fingerprints[1:]:
                iterator._samestep_pass.expect(
                    PassPosition(position.count + 1, (), fingerprints=position.fingerprints[1:])
                )
            return batch
    iterator = _load_again(known, iterator, position.count)
    here.restore()
    return next(iterator)


class _Surroundings:
    """What beginning a pass changes, and has already changed once."""

    def __init__(self, known: KnownLoader) -> None:
        self._known = known
        self._random_states = rng.capture()
        self._state = known.capture()

    def restore_generators(self) -> None:
        rng.restore(self._random_states)

    def restore(self) -> None:
        self._known.restore(self._state)
        self.restore_generators()


def _begin_again(known: KnownLoader, iterator: Any, position: PassPosition | None) -> Any:
    """The script may hold the old iterator, so that passes each `next()` on to the new one."""
    loader = dataloader.loader_of(iterator)
    dataloader.stop_workers(iterator)
    known.rewind(iterator)
    known.begin_next_pass_at(position)
    successor = known.begin_pass(loader, lambda: dataloader.begin_natively(loader))
    iterator._samestep_successor = successor
    return successor


def _load_again(known: KnownLoader, iterator: Any, count: int) -> Any:
    first_fetch = iterator._samestep_first_fetch
    iterator = _begin_again(known, iterator, None)
    if first_fetch and dataloader.fetcher_of(iterator):
        known.set_pass_start(first_fetch)
    with known.replays.of(count, replays.WRONG_STATE) as replay, suppress(StopIteration):
        for done in range(count):
            replay.on_done(done)
            next(iterator)
    return iterator
