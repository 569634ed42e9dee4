"""Writes or reads one checkpoint for all nodes. It is a process of its own, because an agent never imports torch.

The argument names a file that holds the task, which is replaced by the answer.
"""

import os
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import msgspec
from torch.distributed.checkpoint import CheckpointException

from samestep import _logging
from samestep._protocol.messages import CheckpointTask, Loaded, Save, Saved
from samestep._snapshots.backups.remote import NodeUnreachable, SnapshotClient
from samestep._snapshots.checkpoints.load import load_newest
from samestep._snapshots.checkpoints.save import save
from samestep._snapshots.store import CHECKPOINT_SLOT, SnapshotStore


def _cause(error: BaseException) -> BaseException:
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    # torch.save reports a full disk as a bad position, with the real cause behind it.
    while not isinstance(error, OSError) and error.__context__:
        error = error.__context__
    return error


def _free_checkpoint_slots(snapshot_stores: list[SnapshotStore]) -> None:
    for snapshot_store in snapshot_stores:
        with suppress(OSError):
            snapshot_store.slots[CHECKPOINT_SLOT].clear()


def main() -> None:
    _logging.configure()
    warnings.simplefilter("ignore")  # torch warns that one process is doing the work of all
    with open(sys.argv[1], "r+b") as exchange:
        task = msgspec.msgpack.decode(exchange.read(), type=CheckpointTask)
        request = task.request
        root = Path(task.root)
        started = time.monotonic()
        answer: Saved | Loaded
        try:
            clients = [SnapshotClient(address, task.secret, request.generation) for address in request.store_addresses]
            snapshot_stores = [
                clients[rank // task.workers].snapshot_store(rank) for rank in range(len(clients) * task.workers)
            ]
            if isinstance(request, Save):
                path = save(request, snapshot_stores, root, Path(task.staging))
                answer = Saved(request.ticket, str(path), took_s=time.monotonic() - started)
                if request.is_background:
                    _free_checkpoint_slots(snapshot_stores)
            else:
                answer = load_newest(request.generation, snapshot_stores, root)
        except (OSError, CheckpointException) as error:
            cause = _cause(error)
            answer = task.failure(str(cause), lost_a_node=isinstance(cause, NodeUnreachable))
        exchange.seek(0)
        exchange.truncate()
        exchange.write(msgspec.msgpack.encode(answer))
    os._exit(0)


main()
