"""Answers the coordinator's questions about a job that stands still: the workers' stacks, and the links to peers."""

import asyncio
import os
import socket
import time
from collections import defaultdict
from collections.abc import Sequence

from samestep._agent import stack_text
from samestep._agent.process import Process
from samestep._protocol import messages as m
from samestep._protocol.cluster import Address

_CONNECT_S = 1.0
_RETRY_S = 0.3
_LEAST_TRIES = 3  # so that an agent which was held up does not blame a link
_MOST_SOCKETS = 128


async def take_stacks(order: m.TakeStacks, processes: Sequence[Process]) -> m.StacksTaken:
    """Equal workers share one stack, which keeps the coordinator's load small in a large job."""
    stacks = await asyncio.gather(*(process.take_stack() for process in processes))
    stack_of = dict(zip((process.name for process in processes), stacks, strict=True))
    names_by_key = defaultdict(list)
    for name, stack in stack_of.items():
        names_by_key[name in order.suspects, stack_text.digests(stack)].append(name)
    found = (m.EqualWorkers(tuple(names), digests, stack_of[names[0]]) for (_, digests), names in names_by_key.items())
    return m.StacksTaken(order.ticket, tuple(found))


async def probe_links(order: m.ProbeLinks, own_id: str) -> m.LinksProbed:
    """A peer that was not tried in time is not reported. If many are out of reach, their own probes say so."""
    ids = list(order.peers)
    own_place = ids.index(own_id) if own_id in ids else 0
    # Each node begins with its neighbours, so that no peer gets all connections at once.
    untried = iter([peer for peer in ids[own_place:] + ids[:own_place] if peer != own_id])
    last_start_at = time.monotonic() + m.LINK_PATIENCE_S
    errors = {}

    async def probe_in_turn() -> None:
        while time.monotonic() < last_start_at and (peer := next(untried, None)):
            error = await _probe(order.peers[peer])
            if error:
                errors[peer] = error

    await asyncio.gather(*(probe_in_turn() for _ in range(min(_MOST_SOCKETS, len(ids)))))
    return m.LinksProbed(order.ticket, errors)


async def _probe(address: Address) -> str:
    """Returns why no connection could be made for a while, or "". The peer's kernel answers however busy it is."""
    deadline = time.monotonic() + m.LINK_PATIENCE_S
    tries = 0
    while error := await _connect(address):
        tries += 1
        if tries >= _LEAST_TRIES and time.monotonic() > deadline:
            break
        await asyncio.sleep(_RETRY_S)
    return error


async def _connect(address: Address) -> str:
    try:
        sock = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
    except OSError:
        return ""  # a lack of descriptors says nothing of the link
    with sock:
        sock.setblocking(False)
        try:
            async with asyncio.timeout(_CONNECT_S):
                await asyncio.get_running_loop().sock_connect(sock, address)
        except TimeoutError:
            return "no answer"
        except OSError as error:
            return os.strerror(error.errno or 0).lower()
    return ""
