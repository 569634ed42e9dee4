"""Holds the addresses that the members of a group exchange as it connects."""

import asyncio

from samestep._protocol.messages import AddressesFetched, FetchAddresses, PostAddress
from samestep._transport.streams import Stream


class AddressExchange:
    """A key-value store for the newest generation only. A fetch is answered once all of its keys are posted."""

    def __init__(self) -> None:
        self._generation = 0
        self._values: dict[str, asyncio.Future[bytes]] = {}

    async def serve(self, stream: Stream) -> None:
        fetching: asyncio.Task[None] | None = None
        message: PostAddress | FetchAddresses
        async for message in stream.messages():
            if message.generation > self._generation:
                self._generation = message.generation
                self._values = {}
            if message.generation < self._generation:
                continue  # its sender is about to hear of the new one, and will give up
            if isinstance(message, FetchAddresses):
                fetching = asyncio.create_task(_answer(stream, [self._value(key) for key in message.keys]))
            elif not self._value(message.key).done():
                self._value(message.key).set_result(message.value)
        if fetching:
            fetching.cancel()

    def _value(self, key: str) -> asyncio.Future[bytes]:
        return self._values.setdefault(key, asyncio.get_running_loop().create_future())


async def _answer(stream: Stream, values: list[asyncio.Future[bytes]]) -> None:
    await asyncio.wait(values)
    stream.send(AddressesFetched(tuple(value.result() for value in values)))
