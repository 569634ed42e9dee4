"""Sends Python's file operations through an overlay, by replacing the functions for as long as that is needed."""

import fcntl
import functools
import io
import os
import pkgutil
import shutil
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

from samestep._compat.saving import ZIP_WRITER
from samestep._import_hooks import after_import
from samestep._worker.files.kinds import is_shared_by_processes
from samestep._worker.files.overlay import Overlay, missing

_REPLACES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
# The names under which a module may hold a function that we replace. The first two are in tarfile and bz2.
_NAMES = frozenset({
    "bltn_open", "_builtin_open", "open", "truncate", "fsync", "fdatasync", "remove", "unlink", "rmdir", "rename",
    "replace", "mkdir", "link", "symlink", "stat", "lstat", "access", "listdir", "scandir", "rmtree", "serialize_file",
    ZIP_WRITER[1],
})  # fmt: skip

_without_names: set[str] = set()  # modules in which a spare found none of them


def survey_modules() -> None:
    """In a spare, which saves its replacement two searches through thousands of modules."""
    _without_names.clear()
    for name, module in list(sys.modules.items()):
        if name != "__main__" and _is_module(module) and not any(map(_variables_of(module).__contains__, _NAMES)):
            _without_names.add(name)


class _Patched:
    """Stands for a native function. Like a built-in one, it does not become a method when a class holds it."""

    def __init__(self, guard: "FileGuard", native: Any, handler: Callable[..., Any]) -> None:
        functools.update_wrapper(self, native)
        self.native = native
        self._guard = guard
        self._handler = handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._guard.applies():
            return self._handler(self.native, *args, **kwargs)
        return self.native(*args, **kwargs)

    def __reduce__(self) -> Any:
        """A function that the script sends to another process, or hashes for a cache, may refer to this one."""
        name = self.native.__name__
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return pkgutil.resolve_name, (f"{self.__module__}:{name}",)

    # For `os.stat in os.supports_dir_fd`.

    def __hash__(self) -> int:
        return hash(self.native)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.native


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterable[os.DirEntry[Any]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass


class FileGuard:
    """Between `begin` and `end`, the script's changes to files that exist do not reach them. See `Overlay`.

    `place` says where the replay is: None in set-up, and a new value whenever it has skipped code.
    """

    _overlay: Overlay

    def __init__(
        self, place: Callable[[], Hashable], warn: Callable[[str], None], is_installed: Callable[[str], bool]
    ) -> None:
        self.is_active = False
        self._only_thread: int | None = None
        self._place = place
        self._warn = warn
        self._is_installed = is_installed
        self._last_place: Hashable = None
        self._lock = threading.RLock()
        self._thread = threading.local()
        self._files: weakref.WeakSet[Any] = weakref.WeakSet()
        self._undo = ExitStack()
        self._patches: dict[Any, _Patched] = {}  # by the native function

    def begin(self, overlay: Overlay, in_all_threads: bool = True) -> None:
        self._only_thread = None if in_all_threads else threading.get_ident()
        self._overlay = overlay
        self._last_place = None
        self._patch(io, open=self._open)
        self._patch(os, open=self._open_descriptor, truncate=self._truncate, fsync=_sync, fdatasync=_sync)
        self._patch(os, remove=self._remove, unlink=self._remove, rmdir=self._remove_folder)
        self._patch(os, rename=self._rename, replace=self._rename)
        self._patch(os, mkdir=self._make_folder, link=self._link, symlink=self._link)
        self._patch(os, stat=self._stat, lstat=self._stat, access=self._access, listdir=self._list, scandir=self._scan)
        self._patch(shutil, rmtree=self._remove_tree)
        self._rebind(to_native=False)
        self.is_active = True
        after_import(ZIP_WRITER[0], lambda module: self._patch_writer(module, ZIP_WRITER[1], self._write_zip))
        after_import("torch.jit", lambda module: self._patch_script_modules(module.RecursiveScriptModule))
        after_import("safetensors", lambda module: self._patch_writer(module, "serialize_file", self._write_tensors))

    def end_setup(self) -> None:
        """`place` would tell only at the next file operation, and a write to an open file is none."""
        if self.is_active:
            with self._using():
                self._move_on()

    def _move_on(self) -> None:
        self._flush()
        self._overlay.forget()
        if self._overlay.is_in_setup:
            self._overlay.end_setup()

    def end(self) -> None:
        if not self.is_active:
            return
        with self._using() as overlay:
            self._flush()
            for file in self._files:
                _stop_appending_at_seek(file)
            problems = overlay.hand_over()
            self.is_active = False
        self._rebind(to_native=True)
        self._undo.close()
        self._files.clear()
        for problem in problems:
            self._warn(problem)

    def abandon(self) -> None:
        """The process ends without having joined the job."""
        if self.is_active:
            with self._using() as overlay:
                overlay.discard()

    def leave_in_child(self) -> None:
        """After a fork. The child would never hear of the end."""
        self.is_active = False

    def applies(self) -> bool:
        is_watched = self.is_active and self._only_thread in (None, threading.get_ident())
        return is_watched and not getattr(self._thread, "is_exempt", False)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """In this thread, for a write that the lost worker is known not to have finished."""
        before = getattr(self._thread, "is_exempt", False)
        self._thread.is_exempt = True
        try:
            yield
        finally:
            self._thread.is_exempt = before

    @contextmanager
    def _using(self) -> Iterator[Overlay]:
        with self._lock, self.lifted():
            place = self._place()
            if place != self._last_place:
                self._last_place = place
                self._move_on()
            yield self._overlay

    def _flush(self) -> None:
        for file in list(self._files):
            with suppress(OSError, ValueError, RuntimeError):
                file.flush()

    # The patches.

    def _patch(self, module: Any, **handlers: Callable[..., Any]) -> None:
        for name, handler in handlers.items():
            assert name in _NAMES
            native = getattr(module, name)
            self._patches.setdefault(native, _Patched(self, native, handler))

    def _patch_writer(self, module: Any, name: str, handler: Callable[..., Any]) -> None:
        if self.is_active and hasattr(module, name) and not isinstance(getattr(module, name), _Patched):
            self._patch(module, **{name: handler})
            self._rebind(to_native=False, within=module.__name__)

    def _patch_script_modules(self, kind: Any) -> None:
        native = kind.save

        def save(module: Any, f: Any, **kwargs: Any) -> Any:
            return native(module, self._path_for_writer(f) if self.applies() else f, **kwargs)

        if self.is_active:
            kind.save = save
            self._undo.callback(setattr, kind, "save", native)

    def _rebind(self, to_native: bool, within: str = "") -> None:
        """In every library, since `from os import replace` makes a reference of its own.

        The script is imported after `begin`. It keeps what it got, since a change would count as one of its state.
        """
        pairs = [(patch, native) if to_native else (native, patch) for native, patch in self._patches.items()]
        substitutes = {id(old): new for old, new in pairs}
        for module_name in sys.modules.keys() - _without_names:
            module = sys.modules.get(module_name)
            # The import system uses these two, and writes only caches.
            if not module_name.startswith(within) or module_name in ("posix", "_io") or not _is_module(module):
                continue
            variables = _variables_of(module)
            for name in filter(variables.__contains__, _NAMES):
                path = variables.get("__file__")
                if id(variables[name]) in substitutes and (not path or self._is_installed(path)):
                    variables[name] = substitutes[id(variables[name])]

    # Writing.

    def _open(self, native: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_plain = len(args) < 6 and not kwargs.get("opener") and not isinstance(file, int)
        # A memory map would go on using a stand-in. NumPy's makes the file as long as it needs.
        if is_plain and "+" in mode and sys._getframe(2).f_globals.get("__name__", "").endswith(".memmap"):
            with self.lifted():
                return native(file, "r+b" if os.path.exists(file) else mode, *args, **kwargs)
        if is_plain:
            kwargs["opener"] = lambda path, flags: os.open(path, flags, 0o666)
        opened = native(file, mode, *args, **kwargs)
        if opened.writable():
            self._track(opened)
        return opened

    def _track(self, file: Any) -> None:
        with self._using() as overlay:
            self._files.add(file)
            path = os.readlink(f"/proc/self/fd/{file.fileno()}")
            if overlay.stands_in(path):
                file.close = functools.partial(self._close, weakref.ref(file), path)

    def _close(self, reference: Callable[[], Any], stand_in: str) -> None:
        file = reference()
        if file is None or file.closed:
            return
        type(file).close(file)
        if self.applies():
            with self._using() as overlay:
                overlay.on_closed(stand_in)

    def _open_descriptor(self, native: Any, path: Any, flags: int, mode: int = 0o777, dir_fd: int | None = None) -> Any:
        if not flags & (os.O_ACCMODE | os.O_CREAT) or flags & os.O_TMPFILE == os.O_TMPFILE:
            return native(self._locate(path, dir_fd), flags, mode, dir_fd=dir_fd)
        # Another thread may still be writing at the end, when `fsync` would refuse /dev/null again.
        may_discard = threading.current_thread() is threading.main_thread()
        with self._using() as overlay:
            real = _resolved(path, dir_fd)
            is_hidden = overlay.locate(real) is None
            target = overlay.path_to_write(real, flags, may_discard)
        if target == real:
            return native(path, flags, mode, dir_fd=dir_fd)
        return native(target, flags & ~os.O_EXCL if is_hidden else flags, mode)

    def _path_for_writer(self, path: Any) -> str:
        with self._using() as overlay:
            real = _resolved(path)
            target = overlay.path_to_write(real, _REPLACES)
        return os.fsdecode(path) if target == real else target

    def _write_zip(self, native: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        return native(self._path_for_writer(file) if isinstance(file, str | os.PathLike) else file, *args, **kwargs)

    def _write_tensors(self, native: Any, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        target = self._path_for_writer(filename)
        if target != os.devnull:  # it would rename a draft over that
            native(tensors, target, *args, **kwargs)

    def _truncate(self, native: Any, path: Any, length: int) -> None:
        if isinstance(path, int):
            native(path, length)
            return
        with self._using() as overlay:
            overlay.truncate(_resolved(path), length)

    def _remove(self, native: Any, path: Any, *, dir_fd: int | None = None) -> None:
        with self._using() as overlay:
            whole = _absolute(path, dir_fd)
            if os.path.isdir(whole) and not os.path.islink(whole):
                native(whole)  # which raises
            overlay.remove(whole, native)

    def _remove_folder(self, native: Any, path: Any, *, dir_fd: int | None = None) -> None:
        with self._using() as overlay:
            whole = _absolute(path, dir_fd)
            if os.path.isdir(whole) and any(overlay.locate(f"{whole}/{name}") for name in os.listdir(whole)):
                native(whole)  # which raises, since it is not empty
            overlay.remove(whole, native)

    def _remove_tree(self, native: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        with self._using() as overlay:
            overlay.remove(_absolute(path, dir_fd), lambda own: native(own, *args, **kwargs))

    def _rename(
        self, _native: Any, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        with self._using() as overlay:
            overlay.rename(_absolute(src, src_dir_fd), _absolute(dst, dst_dir_fd))

    def _make_folder(self, native: Any, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        with self._using() as overlay:
            overlay.create(_absolute(path, dir_fd), lambda: native(path, mode, dir_fd=dir_fd))

    def _link(self, native: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        with self._using() as overlay:
            whole = _absolute(dst, kwargs.get("dir_fd", kwargs.get("dst_dir_fd")))
            overlay.create(whole, lambda: native(src, dst, *args, **kwargs))

    # Reading.

    def _may_differ(self, path: Any) -> bool:
        """Quick, since a set-up may look at millions of files."""
        names = self._overlay.names
        if not names or not isinstance(path, str | bytes | os.PathLike):
            return False
        return not names.isdisjoint(os.path.abspath(os.fsdecode(path)).split(os.sep))

    def _locate(self, path: Any, dir_fd: int | None = None) -> Any:
        if not self._may_differ(path):
            return path
        with self._using() as overlay:
            whole = _absolute(path, dir_fd)
            found = overlay.locate(whole)
        if found is None:
            raise missing(path)
        return path if found == whole else found

    def _stat(self, native: Any, path: Any, **kwargs: Any) -> Any:
        return native(self._locate(path, kwargs.get("dir_fd")), **kwargs)

    def _access(self, native: Any, path: Any, mode: int, **kwargs: Any) -> Any:
        try:
            return native(self._locate(path, kwargs.get("dir_fd")), mode, **kwargs)
        except FileNotFoundError:
            return False

    def _visible(self, folder: Any, entries: Iterable[Any]) -> list[Any]:
        with self._using() as overlay:
            real = os.path.realpath(os.fsdecode(folder))
            return [entry for entry in entries if overlay.locate(f"{real}/{os.path.basename(os.fsdecode(entry))}")]

    def _list(self, native: Any, path: Any = ".") -> Any:
        names = native(self._locate(path))
        return self._visible(path, names) if self._may_differ(path) else names

    def _scan(self, native: Any, path: Any = ".") -> Any:
        entries = native(self._locate(path))
        return _Entries(self._visible(path, entries)) if self._may_differ(path) else entries


def _is_module(module: object) -> bool:
    return issubclass(type(module), type(sys))


def _variables_of(module: object) -> dict[str, Any]:
    variables: dict[str, Any] = object.__getattribute__(module, "__dict__")  # which does not wake a lazy module
    return variables


def _absolute(path: Any, dir_fd: int | None = None) -> str:
    """With the links resolved in all but its last part."""
    text = os.fsdecode(path)
    if not text:
        raise missing(text)
    folder, name = os.path.split(os.path.join("" if dir_fd is None else f"/proc/self/fd/{dir_fd}", text))
    if name in ("", ".", ".."):
        return os.path.realpath(os.path.join(folder, name))
    return os.path.join(os.path.realpath(folder), name)


def _resolved(path: Any, dir_fd: int | None = None) -> str:
    whole = _absolute(path, dir_fd)
    return whole if is_shared_by_processes(whole) else os.path.realpath(whole)  # a link in /proc may name no path


def _sync(native: Any, fd: Any) -> None:
    if not os.path.samestat(os.fstat(fd if isinstance(fd, int) else fd.fileno()), os.stat(os.devnull)):
        native(fd)


def _stop_appending_at_seek(file: Any) -> None:
    """A file that was opened with "w" goes on in append mode, which would undo the script's `seek`."""
    if "close" not in vars(file) or file.closed:
        return
    del file.close
    fd = file.fileno()
    if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND:
        return
    reference = weakref.ref(file)

    def seek(*args: Any) -> Any:
        alive: Any = reference()
        vars(alive).pop("seek", None)
        alive.flush()
        fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_APPEND)
        return alive.seek(*args)

    file.seek = seek
