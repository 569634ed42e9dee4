"""Leads a save or a load, or helps with one. It is a process of its own, because an agent never imports torch.

The argument names a file that holds the task. A leader touches that file as it makes progress, and replaces the task
with its answer. Its standard input is the socket on which it listens for its helpers.
"""

import logging
import os
import socket
import sys
import time
import warnings

import msgspec

from samestep import _logging
from samestep._protocol.messages import CheckpointTask, Help, Load, Loaded, Save, Saved
from samestep._snapshots.backups.remote import NodeUnreachable
from samestep._snapshots.checkpoints.directory import Deposed
from samestep._snapshots.checkpoints.load import load_newest
from samestep._snapshots.checkpoints.parts import PartContext
from samestep._snapshots.checkpoints.places import describe_error
from samestep._snapshots.checkpoints.team import Team, at_most_now_and_then, help_leader
from samestep._snapshots.checkpoints.writing import free_staged

_log = logging.getLogger("samestep.checkpoints")


def _lead(task: CheckpointTask, request: Save | Load, context: PartContext) -> Saved | Loaded:
    started = time.monotonic()
    if isinstance(request, Save):
        # Only this process needs torch's checkpoint package, which takes seconds to import.
        from samestep._snapshots.checkpoints.save import save
    context.tick()
    team = Team(context, request, socket.socket(fileno=os.dup(0)))
    try:
        if isinstance(request, Load):
            return load_newest(context, team, request)
        path = save(context, team, request, task.term)
        return Saved(request.ticket, path, took_s=time.monotonic() - started, is_last_place=task.is_for_last_place)
    except Exception as error:  # the libraries behind fsspec have errors of their own
        if isinstance(request, Save) and not isinstance(error, NodeUnreachable | Deposed):
            for group in range(len(request.store_addresses)):
                free_staged(context, group, request)
        cause = describe_error(error, task.places)
        return task.failure(cause, isinstance(error, NodeUnreachable), isinstance(error, Deposed))


def main() -> None:
    _logging.configure()
    warnings.simplefilter("ignore")
    with open(sys.argv[1], "r+b") as exchange:
        task = msgspec.msgpack.decode(exchange.read(), type=CheckpointTask)
        context = PartContext(
            task.workers, task.secret, task.places, at_most_now_and_then(lambda: os.utime(sys.argv[1]))
        )
        if isinstance(task.request, Help):
            try:
                help_leader(context, task.request)
            except Exception as error:  # the leader does this node's part, or reports the failure
                _log.info("the leader is out of reach: %s", error)
        else:
            answer = _lead(task, task.request, context)
            exchange.seek(0)
            exchange.truncate()
            exchange.write(msgspec.msgpack.encode(answer))
    os._exit(0)


main()
