"""Runs the user's script as `python` would."""

import builtins
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from zipfile import is_zipfile

from samestep._protocol.messages import Assignment

_OUR_FILES = (str(Path(__file__).parent.parent), "<frozen runpy>")


def run_script(assignment: Assignment) -> None:
    target = assignment.command[0]
    sys.argv = list(assignment.command)
    module = ModuleType("__main__")
    sys.modules["__main__"] = module
    vars(module)["__builtins__"] = builtins
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if assignment.is_module:
        sys.path.insert(0, os.getcwd())
        run_as_main(target)
    elif os.path.isdir(target) or is_zipfile(target):
        sys.path.insert(0, target)
        run_as_main("__main__", alter_argv=False)
    else:
        path = os.path.abspath(target)
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        vars(module).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        exec(compile(assignment.source or Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))


def without_our_frames(error: BaseException) -> BaseException:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename.startswith(_OUR_FILES):
        trace = trace.tb_next
    return error.with_traceback(trace)


def print_exception(error: BaseException) -> None:
    sys.excepthook(type(error), without_our_frames(error), error.__traceback__)
