"""The coordinator's hold on the checkpoint directory: it shuts out earlier terms, and notices when it can't write."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from samestep._protocol.urls import is_url, without_credentials
from samestep._snapshots.checkpoints.directory import Deposed, open_directory
from samestep._snapshots.checkpoints.places import describe_error
from samestep._transport.threads import in_thread

_EVERY_S = 3.0
_EVERY_S_FOR_A_URL = 30.0
_ANSWER_S = 30.0


class CheckpointProbe:
    """All of its I/O is in a thread. It reports each change: the trouble in words, or "" once that is over."""

    def __init__(self, places: tuple[str, ...], term: int, report: Callable[[str], None]) -> None:
        self._places = places
        self._term = term
        self._report = report
        self._is_open = False
        self._trouble = ""

    async def run(self) -> None:
        while True:
            probe = in_thread(self._probe)
            done, _ = await asyncio.wait([probe], timeout=_ANSWER_S)
            if not done:
                self._on_result(f"no answer in {_ANSWER_S:g} s")
            self._on_result(await probe)
            await asyncio.sleep(_EVERY_S_FOR_A_URL if is_url(self._places[0]) else _EVERY_S)

    def _on_result(self, cause: str) -> None:
        if bool(cause) != bool(self._trouble):
            self._trouble = cause and f"{without_credentials(self._places[0])} can't be written ({cause})"
            self._report(self._trouble)

    def _probe(self) -> str:
        try:
            if not self._is_open:
                for location in self._places[1:-1]:
                    with suppress(OSError):  # a save there would report the error
                        self._open(location)
                self._open(self._places[0])
                self._is_open = True
            open_directory(self._places[0]).probe(self._term)
        except Deposed:
            return ""  # the term is about to end
        except Exception as error:  # the libraries behind fsspec have errors of their own
            return describe_error(error, self._places)
        return ""

    def _open(self, location: str) -> None:
        directory = open_directory(location)
        if self._term == 0:
            directory.forget_terms()
        directory.open_term(self._term)
