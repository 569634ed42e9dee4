"""A place that holds checkpoints: a folder, or a URL that fsspec opens. Every method may block."""

import logging
import os
import re
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from samestep._protocol.errors import UsageError
from samestep._protocol.urls import is_url, without_credentials

_log = logging.getLogger(__name__)

MANIFEST = "samestep.json"
KEPT = 2
_CHECKPOINT = re.compile(r"step-(\d{9,})(?:\.(\d+))?")
_TERM = re.compile(r"\.term-(\d+)")
_UPLOAD_BYTES = 16 << 20  # S3 takes 10,000 parts, so a rank's file may have 156 GiB


class Deposed(OSError):
    """A later coordinator has opened the directory."""


def order_of(name: str) -> tuple[int, int]:
    """A checkpoint's step, and how many times that step was saved before."""
    found = _CHECKPOINT.fullmatch(name)
    assert found
    return int(found[1]), int(found[2] or 0)


class CheckpointDirectory(ABC):
    """Paths are relative to its root. Each coordinator marks it with its term, which shuts out the earlier ones."""

    def __init__(self, location: str) -> None:
        self.location = location

    def describe(self, path: str = "") -> str:
        return f"{without_credentials(self.location).rstrip('/')}/{path}".rstrip("/")

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """Empty if the folder does not exist."""

    @abstractmethod
    def sizes(self, folder: str) -> dict[str, int]: ...

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def read(self, path: str, offset: int = 0, count: int | None = None) -> bytes: ...

    @abstractmethod
    def create(self, path: str) -> AbstractContextManager[BinaryIO]:
        """The file is durable once the block has ended."""

    def flush(self, file: BinaryIO) -> None:  # noqa: B027
        """Waits for what has been written so far, if the system would otherwise leave it all to the end."""

    @abstractmethod
    def remove(self, folder: str) -> None:
        """A checkpoint is never seen half removed."""

    @abstractmethod
    def remove_file(self, path: str) -> None: ...

    @abstractmethod
    def _make_folder(self, folder: str) -> None: ...

    def _mark_term(self, term: int) -> None:
        self._make_folder(f".term-{term}")

    @abstractmethod
    def _choose_draft(self, term: int, step: int) -> str:
        """Also removes the drafts of saves that failed."""

    @abstractmethod
    def _commit(self, term: int, draft: str, step: int, manifest: bytes) -> str: ...

    def write(self, path: str, data: bytes) -> None:
        with self.create(path) as file:
            file.write(data)

    def checkpoints(self) -> list[str]:
        """The newest first."""
        return sorted(filter(_CHECKPOINT.fullmatch, self.names()), key=order_of, reverse=True)

    def _terms(self) -> list[int]:
        return [int(found[1]) for found in map(_TERM.fullmatch, self.names()) if found]

    def _check_term(self, term: int) -> None:
        if max(self._terms(), default=term) > term:
            raise Deposed("another node has become the coordinator")

    def forget_terms(self) -> None:
        """For a job whose terms start again at 0."""
        for term in filter(None, self._terms()):
            self.remove(f".term-{term}")

    def open_term(self, term: int) -> None:
        """From here on, an earlier coordinator can neither add a checkpoint nor delete one."""
        self._check_term(term)
        self._mark_term(term)
        for earlier in self._terms():
            if earlier < term:
                self.remove(f".term-{earlier}")

    def probe(self, term: int) -> None:
        """Raises if a small file can't be written."""
        try:
            self.write(f".term-{term}/probe", bytes(4096))
        except FileNotFoundError:
            self._check_term(term)  # a later coordinator removes this term's folder
            raise

    def new_draft(self, term: int, step: int) -> tuple[str, str]:
        """An empty folder to write a checkpoint in, and a file by which other nodes can tell that they see it."""
        self.open_term(term)
        draft = self._choose_draft(term, step)
        self._make_folder(draft)
        mark = f"{draft}/.draft-{secrets.token_hex(8)}"
        self.write(mark, b"")
        return draft, mark

    def publish(self, term: int, draft: str, step: int, manifest: bytes, kept_steps: tuple[int, ...] = ()) -> str:
        """Makes the draft appear whole or not at all, and only then drops older checkpoints. Returns its name."""
        self._check_term(term)
        name = self._commit(term, draft, step, manifest)
        _log.info("published the checkpoint %s", self.describe(name))
        with suppress(OSError):  # the next save tries again
            for stale in [other for other in self.checkpoints() if order_of(other) <= order_of(name)][KEPT:]:
                if order_of(stale)[0] not in kept_steps:
                    self._check_term(term)
                    self.remove(stale)
        return name

    def _unused_name(self, step: int) -> str:
        """A second save of one step gets a name of its own, so that the first is kept until it is complete."""
        orders = [order_of(name) for name in self.names() if _CHECKPOINT.fullmatch(name)]
        repeats = [repeat for other_step, repeat in orders if other_step == step]
        return f"step-{step:09d}.{max(repeats) + 1:03d}" if repeats else f"step-{step:09d}"


class LocalDirectory(CheckpointDirectory):
    """A draft lies in its term's folder, and a rename publishes it. That fails once a later term has the directory."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._root = Path(location)

    def names(self, folder: str = "") -> list[str]:
        try:
            return os.listdir(self._root / folder)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def sizes(self, folder: str) -> dict[str, int]:
        return {name: (self._root / folder / name).stat().st_size for name in self.names(folder)}

    def exists(self, path: str) -> bool:
        return (self._root / path).exists()

    def read(self, path: str, offset: int = 0, count: int | None = None) -> bytes:
        with (self._root / path).open("rb") as file:
            file.seek(offset)
            return file.read(count)

    @contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        with (self._root / path).open("wb") as file:
            yield file
            self.flush(file)

    def flush(self, file: BinaryIO) -> None:
        file.flush()
        os.fsync(file.fileno())

    def remove(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            (self._root / folder).rename(self._root / f".void-{secrets.token_hex(4)}")
        for void in self._root.glob(".void-*"):
            shutil.rmtree(void, ignore_errors=True)

    def remove_file(self, path: str) -> None:
        (self._root / path).unlink()

    def _make_folder(self, folder: str) -> None:
        (self._root / folder).mkdir(parents=True, exist_ok=True)

    def _choose_draft(self, term: int, step: int) -> str:
        for name in self.names(f".term-{term}"):
            if name.startswith("draft"):
                self.remove(f".term-{term}/{name}")
        return f".term-{term}/draft-{secrets.token_hex(4)}"

    def _commit(self, term: int, draft: str, step: int, manifest: bytes) -> str:
        self.write(f"{draft}/{MANIFEST}", manifest)
        self._sync(draft)
        name = self._unused_name(step)
        (self._root / draft).rename(self._root / name)
        self._sync("")
        return name

    def _sync(self, folder: str) -> None:
        fd = os.open(self._root / folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


class RemoteDirectory(CheckpointDirectory):
    """An object store has no atomic rename. A draft has its final name, and counts once it has a manifest."""

    def __init__(self, location: str) -> None:
        import fsspec

        super().__init__(location)
        self._fs: Any
        self._fs, root = fsspec.core.url_to_fs(location, use_listings_cache=False)
        self._root: str = root.rstrip("/")

    def _path(self, path: str) -> str:
        return f"{self._root}/{path}".rstrip("/")

    def _list(self, folder: str) -> dict[str, Any]:
        try:
            entries = self._fs.ls(self._path(folder), detail=True)
        except FileNotFoundError:
            return {}
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in entries}

    def names(self, folder: str = "") -> list[str]:
        return list(self._list(folder))

    def sizes(self, folder: str) -> dict[str, int]:
        return {name: entry["size"] for name, entry in self._list(folder).items()}

    def exists(self, path: str) -> bool:
        try:
            self._fs.info(self._path(path))  # fsspec's own `exists` may take an outage for a missing file
        except FileNotFoundError:
            return False
        return True

    def read(self, path: str, offset: int = 0, count: int | None = None) -> bytes:
        if count is None:
            return bytes(self._fs.cat_file(self._path(path)))
        return bytes(self._fs.cat_file(self._path(path), start=offset, end=offset + count))

    def create(self, path: str) -> AbstractContextManager[BinaryIO]:
        file: BinaryIO = self._fs.open(self._path(path), "wb", block_size=_UPLOAD_BYTES)
        return file

    def checkpoints(self) -> list[str]:
        return [name for name in super().checkpoints() if self.exists(f"{name}/{MANIFEST}")]

    def remove(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            self.remove_file(f"{folder}/{MANIFEST}")
        with suppress(FileNotFoundError):
            self._fs.rm(self._path(folder), recursive=True)

    def remove_file(self, path: str) -> None:
        self._fs.rm_file(self._path(path))

    def _make_folder(self, folder: str) -> None:
        # A store without folders needs none, and s3fs would create a bucket whose name was mistyped.
        if not self._fs.async_impl:
            self._fs.makedirs(self._path(folder), exist_ok=True)

    def _mark_term(self, term: int) -> None:
        super()._mark_term(term)
        self.probe(term)  # a folder exists only through its files

    def _choose_draft(self, term: int, step: int) -> str:
        draft = self._unused_name(step)  # not a failed draft's, for which an upload may still arrive
        for name in set(super().checkpoints()) - set(self.checkpoints()):
            self.remove(name)
        return draft

    def _commit(self, term: int, draft: str, step: int, manifest: bytes) -> str:
        self.write(f"{draft}/{MANIFEST}", manifest)
        try:
            self._check_term(term)  # it may have been deposed since the last check
        except Deposed:
            self.remove(draft)
            raise
        return draft


def open_directory(location: str) -> CheckpointDirectory:
    return RemoteDirectory(location) if is_url(location) else LocalDirectory(location)


def parse_location(text: str) -> str:
    """Checks the value of --checkpoint-dir, without using the network."""
    if not is_url(text) or text.startswith(("file://", "local://")):
        return str(Path(text.split("://", 1)[-1]).expanduser().absolute())
    import fsspec
    from fsspec.registry import known_implementations

    for protocol in (link.partition("://")[0] for link in re.split(r"::(?=[\w+.-]+(?:://|::))", text)):
        if protocol == "memory":
            raise UsageError("--checkpoint-dir can't be memory://, which ends with the process; give a path or a URL")
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            package = getattr(error.__cause__, "name", None) or known_implementations[protocol]["class"]
            raise UsageError(
                f"--checkpoint-dir needs the package {package.partition('.')[0]} for {protocol}:// URLs; "
                f"install it on every node ({error})"
            ) from None
        except ValueError:
            raise UsageError(f"fsspec knows no {protocol}:// URLs; check the value of --checkpoint-dir") from None
    return text
