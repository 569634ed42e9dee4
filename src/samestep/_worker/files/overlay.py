"""The file system as a replacement sees it while it repeats what its rank has already done."""

import errno
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from samestep._worker.files import kinds

_MOST_REWRITTEN = 1000


@dataclass
class SetupMarks:
    """Tells a file that training has changed from one that only a set-up has written, such as a file with a pid."""

    ended_ns: int = 0  # when the rank's first set-up ended; 0 if that is not known
    rewritten: dict[str, int] = field(default_factory=dict)  # by path: the ctime that a later set-up left

    def is_untouched_by_training(self, path: str) -> bool:
        changed_ns = os.lstat(path).st_ctime_ns
        return changed_ns <= self.ended_ns or changed_ns == self.rewritten.get(path)


class Overlay:
    """A change to a file that exists goes to a *stand-in*, a temporary file, and a removal only hides the file.

    The process reads its own changes back. What does not exist is made for real, since a new node needs it, and is
    then the process's *own*. Paths are absolute, and the methods expect the native `os`.
    """

    def __init__(self, marks: SetupMarks, save_marks: Callable[[], None], exempt: Iterable[str]) -> None:
        self.is_in_setup = True
        self.names: set[str] = set()  # a path that has none of these in it looks as it really is
        self._marks = marks
        self._save_marks = save_marks
        self._began_ns = time.time_ns()
        self._exempt = set(exempt)
        self._own: set[str] = set()
        self._seen: dict[str, str | None] = {}  # by path: what is in its place, or None if it is hidden
        self._stand_ins: dict[str, str] = {}  # the path that each stands in for
        self._appended: set[str] = set()
        self._made_late: list[str] = []
        self._folder = ""

    # Looking.

    def locate(self, path: str) -> str | None:
        for above in kinds.lineage(path):
            if above in self._seen:
                found = self._seen[above]
                return found and found + path.removeprefix(above)
        return path

    def _find(self, path: str) -> str | None:
        found = self.locate(path)
        return found if found and os.path.lexists(found) else None

    def _is_own(self, path: str) -> bool:
        is_within = any(above in self._own or above in self._exempt for above in kinds.lineage(path))
        return is_within or kinds.is_shared_by_processes(path)

    def _show(self, path: str, found: str | None) -> None:
        self._seen[path] = found
        self.names.update(path.split(os.sep)[-2:])

    def _adopt(self, path: str) -> None:
        self._seen.pop(path, None)
        if not self._is_own(path):
            self._own.add(path)
        if not (self.is_in_setup or kinds.is_shared_by_processes(path)):
            self._made_late.append(path)

    # Writing.

    def path_to_write(self, path: str, flags: int, may_discard: bool = True) -> str:
        """What to open in place of `path`."""
        if kinds.is_shared_by_processes(path):
            return path
        found = self._find(path)
        if found and (self._is_own(found) or flags & os.O_EXCL or not os.path.isfile(found)):
            return found
        if not (found or flags & os.O_CREAT):
            raise missing(path)
        if not os.path.lexists(found or path):
            self._adopt(path)
            return path
        if found and not flags & os.O_TRUNC:
            return self._path_to_extend(found, flags)
        if kinds.holds_tensors(path):
            return self._path_for_tensors(path, may_discard)
        self._show(path, stand_in := self._make_stand_in(path))
        return stand_in

    def _path_to_extend(self, path: str, flags: int) -> str:
        if not flags & os.O_APPEND:
            return path  # to be changed in place or mapped, and perhaps too large to copy
        if self.is_in_setup:
            self._appended.add(path)  # a line about this process's start harms nothing
            return path
        stand_in = self._make_stand_in(path)
        if flags & os.O_RDWR:
            shutil.copyfile(path, stand_in)
        return stand_in

    def _path_for_tensors(self, path: str, may_discard: bool) -> str:
        """They may be huge. After set-up they are also of another step, so it is the real file that is read back."""
        self._seen.pop(path, None)
        if self.is_in_setup and self._marks.is_untouched_by_training(path):
            return path
        if self.is_in_setup and os.path.getsize(path) < 1 << 28:
            self._show(path, stand_in := self._make_stand_in(path))
            return stand_in
        return os.devnull if may_discard else self._make_stand_in(path, is_scrap=True)

    def _make_stand_in(self, path: str, is_scrap: bool = False) -> str:
        if not self._folder:
            self._folder = os.path.realpath(tempfile.mkdtemp(prefix="samestep-files-"))
            self._exempt.add(self._folder)
        stand_in = os.path.join(tempfile.mkdtemp(dir=self._folder), os.path.basename(path))
        open(stand_in, "x").close()
        if not is_scrap:
            self._stand_ins[stand_in] = path
        return stand_in

    def stands_in(self, path: str) -> bool:
        return path in self._stand_ins

    def on_closed(self, stand_in: str) -> None:
        """If training has not changed the real file, it is the set-up's to write, or an older job's on a new node."""
        path = self._stand_ins.get(stand_in)
        if not path or self._seen.get(path) != stand_in or not os.path.isfile(path):
            return
        is_same = os.path.getsize(path) == os.path.getsize(stand_in) and kinds.is_start_of(path, stand_in)
        if is_same or not self._marks.is_untouched_by_training(path):
            return
        draft = f"{path}.{os.getpid()}.samestep"
        shutil.copyfile(stand_in, draft)
        shutil.copymode(path, draft)
        os.replace(draft, path)  # other ranks may be reading it
        if self.is_in_setup and len(self._marks.rewritten) < _MOST_REWRITTEN:
            self._marks.rewritten[path] = os.lstat(path).st_ctime_ns
            self._save_marks()

    def create(self, path: str, make: Callable[[], None]) -> None:
        """A folder or a link."""
        if self.locate(path) is None and os.path.lexists(path):
            self._seen.pop(path, None)
            for name in os.listdir(path) if os.path.isdir(path) and not os.path.islink(path) else ():
                self._show(os.path.join(path, name), None)
            return
        make()
        self._adopt(path)

    def truncate(self, path: str, length: int) -> None:
        found = self._find(path)
        if not found:
            raise missing(path)
        if self._is_own(found):
            os.truncate(found, length)
        elif not length:
            self._show(path, self._make_stand_in(path))

    def remove(self, path: str, remove: Callable[[str], None]) -> None:
        """What is missing counts as removed, since the lost worker may have done that."""
        if self._is_own(path):
            remove(path)
            self._own.discard(path)
        elif self._find(path):
            for inner in [own for own in self._own if own.startswith(path + os.sep)] if os.path.isdir(path) else ():
                self._own.discard(inner)
                _delete(inner)
            self._hide(path)

    def _hide(self, path: str) -> None:
        if os.path.isdir(path):
            self._seen = {other: found for other, found in self._seen.items() if not other.startswith(path + os.sep)}
        self._show(path, None)

    def rename(self, source: str, target: str) -> None:
        found = self._find(source)
        is_taken = os.path.lexists(target) and not self._is_own(target)
        if not found:
            if not is_taken:
                raise missing(source)
            self._seen.pop(target, None)  # the lost worker has moved it
            return
        is_own = self._is_own(found)
        # A subprocess or a native library may just have made it.
        is_new = is_own or os.lstat(found).st_ctime_ns >= self._began_ns
        if is_new and not is_taken:
            (os.replace if found == source else shutil.move)(found, target)
            self._own.discard(source)
            self._adopt(target)
        elif not is_taken:
            self._show(target, found)
        elif is_own:
            self._put_over(found, target)
            self._own.discard(source)
        else:
            self._seen.pop(target, None)
        if os.path.lexists(source) and source != target:
            self._hide(source)

    def _put_over(self, own: str, target: str) -> None:
        is_file = os.path.isfile(own) and not os.path.islink(own) and not os.path.islink(target)
        if not is_file or kinds.holds_tensors(target):
            if self.is_in_setup and is_file and self._marks.is_untouched_by_training(target):
                shutil.move(own, target)
            else:
                _delete(own)
            self._seen.pop(target, None)
            return
        stand_in = self._make_stand_in(target)
        shutil.move(own, stand_in)
        self._show(target, stand_in)
        self.on_closed(stand_in)

    # The stages. The caller has flushed the open files.

    def end_setup(self) -> None:
        self.is_in_setup = False
        for fd, path in kinds.open_files().items():
            if path in self._appended and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND:
                _reopen(fd, self._make_stand_in(path))

    def forget(self) -> None:
        """The replay has skipped code. What that wrote is in the real files."""
        still_open = set(kinds.open_files().values()) if self._seen else set()
        for stand_in in (self._stand_ins.keys() & self._seen.values()) - still_open:
            with suppress(OSError):
                self.on_closed(stand_in)
        self._seen = {}
        self.names = set()

    def hand_over(self) -> list[str]:
        """Points each file that is still open at the end of the real one. Returns what the user must be told."""
        self.forget()
        problems = []
        for path, stand_in in {path: stand_in for stand_in, path in self._stand_ins.items()}.items():
            with suppress(OSError):
                _complete(path, stand_in)
        for fd, stand_in in kinds.open_files().items():
            if stand_in in self._stand_ins:
                try:
                    _reopen(fd, self._stand_ins[stand_in])
                except OSError as error:
                    problems.append(f"a replacement can't go on writing {self._stand_ins[stand_in]}: {error.strerror}")
        with open("/proc/self/maps", errors="replace") as file:
            maps = file.read() if self._stand_ins else ""
        problems += [
            f"what a replacement writes to its memory map of {path} is lost; open the file with mode 'r+' if it exists"
            for stand_in, path in self._stand_ins.items()
            if stand_in in maps
        ]
        problems += [
            f"a replacement did not find {path} and saved it again, perhaps with the weights of another step; save to "
            "storage that all nodes share, or inside a @job.protect function"
            for path in self._made_late
            if kinds.holds_tensors(path)
        ][:1]
        self.discard()
        return problems

    def discard(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


def missing(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def _delete(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _complete(path: str, stand_in: str) -> None:
    """The lost worker may have died with the end of the file in a buffer."""
    size = os.path.getsize(path)
    if size < os.path.getsize(stand_in) and kinds.is_start_of(path, stand_in):
        with open(stand_in, "rb") as whole, open(path, "ab") as file:
            whole.seek(size)
            shutil.copyfileobj(whole, file)


def _reopen(fd: int, path: str) -> None:
    """To append: in a planned move, the old worker may have yet to write its last lines."""
    access = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
    if access == os.O_RDONLY:
        return
    opened = os.open(path, access | os.O_APPEND | os.O_CREAT, 0o666)
    os.lseek(opened, 0, os.SEEK_END)
    os.dup2(opened, fd, inheritable=os.get_inheritable(fd))
    os.close(opened)
