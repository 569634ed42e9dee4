"""The program of every worker and spare: waits for a rank, then runs the user's script as Python would."""

import builtins
import json
import os
import runpy
import sys
import threading
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from zipfile import is_zipfile

from samestep._import_hooks import after_import, wants_integrations
from samestep._integrations import titan
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._protocol.phrases import name_error
from samestep._worker import console, runtime, spare, stamps
from samestep._worker.control import Control, flush_files, leave

_OURS = (str(Path(__file__).parent.parent), "<frozen runpy>")


def main() -> None:
    contact = json.loads(os.environ.pop("SAMESTEP_AGENT"))
    sys.argv = sys.argv[1:]  # the script's, since a library that a spare imports may read them
    try:
        connection, name, assignment = spare.await_assignment(
            tuple(contact["address"]), contact["secret"], contact["name"]
        )
    except OSError:
        os._exit(0)  # the job is over
    os.environ.update(assignment.environment)
    if spare.has_started_gpu_blindly():
        os.execve(
            sys.executable, sys.orig_argv, {**os.environ, "SAMESTEP_AGENT": json.dumps({**contact, "name": name})}
        )
    for fd, path in ((1, assignment.stdout), (2, assignment.stderr)):
        if path:
            console.redirect(fd, path)
    stamps.copy_lines(assignment.line_pipe, assignment.rank)
    worker = runtime.current = runtime.Runtime(assignment, Control(connection, assignment.routes), contact["secret"])
    worker.install()
    if wants_integrations():
        after_import("torchtitan.distributed.utils", titan.watch_for_trainer)
    try:
        try:
            run_script(assignment)
        except SystemExit as exiting:
            if exiting.code not in (0, None):
                raise
        if worker.started_client and not worker.is_forked_child:
            worker.started_client.finish()
    except BaseException as error:
        if worker.uses_samestep and not (worker.is_forked_child or worker.control.dismissed):
            _report_and_wait(worker, error)
        if isinstance(error, SystemExit | KeyboardInterrupt):
            raise
        sys.excepthook(type(error), without_our_frames(error), error.__traceback__)
        sys.exit(1)


def run_script(assignment: m.Assignment) -> None:
    target = assignment.command[0]
    sys.argv = list(assignment.command)
    module = sys.modules["__main__"] = ModuleType("__main__")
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
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))


def without_our_frames(error: BaseException) -> BaseException:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename.startswith(_OURS):
        trace = trace.tb_next
    return error.with_traceback(trace)


def _report_and_wait(worker: runtime.Runtime, error: BaseException) -> None:
    """A bug strikes all ranks at once, so each leaves its state in its snapshot store before it goes."""
    raised_ns, client = stamps.of_error(error), worker.started_client
    if client:
        client.spill_before_leaving()
    committed = client.progress.committed if client else -1
    if isinstance(error, SystemExit):
        status = error.code if isinstance(error.code, int) else 1
        text = f"the script exited with {error.code!r}"
        report = m.Raised("bug", f"exited with status {status}", committed, text)
    else:
        text = "".join(traceback.format_exception(without_our_frames(error)))
        if isinstance(error, SamestepError):
            report = m.Raised("misuse", str(error), committed)
        elif isinstance(error, TypeError) and str(error).startswith("samestep.attach("):
            report = m.Raised("misuse", f"TypeError: {error}", committed)
        else:
            report = m.Raised("bug", f"raised {name_error(error)}"[:300], committed, text)
    if worker.assignment.stderr or worker.assignment.start != m.Start.FIRST:
        with open(worker.assignment.stderr or worker.assignment.muted_log, "a") as log:
            log.write(text)
    flush_files()
    report.monotonic_ns = raised_ns
    worker.control.send(report)
    threading.Event().wait(60)  # for the agent, which must read the report before it sees the exit
    leave(1)


if __name__ == "__main__":
    main()
