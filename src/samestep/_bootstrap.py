"""The program of every worker and spare: waits for a rank, sets up the runtime, and runs the user's script."""

import json
import os
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from samestep import _logging
from samestep._integrations import registry as integrations
from samestep._protocol import messages as m
from samestep._protocol.errors import AttachError, SamestepError
from samestep._protocol.phrases import name_error
from samestep._worker import console, runtime, script, spare, stamps
from samestep._worker.control import Control


def main() -> None:
    worker = _become_worker()
    try:
        try:
            script.run_script(worker.assignment)
        except SystemExit as exiting:
            if exiting.code not in (0, None):
                raise
        worker.finish()
    except BaseException as error:
        if worker.uses_samestep and not (worker.is_forked_child or worker.control.is_terminating):
            _report_and_exit(worker, error)
        if isinstance(error, SystemExit | KeyboardInterrupt):
            raise
        script.print_exception(error)
        sys.exit(1)


def _become_worker() -> runtime.Runtime:
    contact = json.loads(os.environ.pop("SAMESTEP_AGENT"))
    sys.argv = sys.argv[1:]  # the script's, since a library that a spare imports may read them
    try:
        connection, name, assignment = spare.await_assignment(
            tuple(contact["address"]), contact["secret"], contact["name"], integrations.prepare_spare
        )
    except OSError:
        os._exit(0)  # the job is over
    os.environ.update(assignment.environment)
    if spare.has_started_gpu_blindly():
        variables = {**os.environ, "SAMESTEP_AGENT": json.dumps({**contact, "name": name})}
        os.execve(sys.executable, sys.orig_argv, variables)
    _logging.configure(f"rank {assignment.rank}")
    for fd, path in ((1, assignment.stdout), (2, assignment.stderr)):
        if path:
            console.redirect(fd, path)
    stamps.copy_lines(assignment.line_pipe, assignment.rank)
    control = Control(connection, assignment.routes, assignment.stack_file)
    worker = runtime.Runtime(assignment, control, contact["secret"])
    worker.install()
    integrations.install()
    return worker


def _report_and_exit(worker: runtime.Runtime, error: BaseException) -> NoReturn:
    """A bug strikes all ranks at once, so each leaves its state in its snapshot store before it goes."""
    raised_ns = stamps.of_error(error)
    committed = -1
    if worker.started_driver:
        worker.started_driver.spill_before_exit()
        committed = worker.started_driver.progress.committed
    if isinstance(error, SystemExit):
        text = f"the script exited with {error.code!r}"
        status = error.code if isinstance(error.code, int) else 1
        report = m.Raised("bug", f"exited with status {status}", committed, text, raised_ns)
    else:
        text = "".join(traceback.format_exception(script.without_our_frames(error)))
        if isinstance(error, SamestepError):
            report = m.Raised("misuse", str(error), committed, "", raised_ns)
        elif isinstance(error, AttachError):
            report = m.Raised("misuse", f"TypeError: {error}", committed, "", raised_ns)
        else:
            report = m.Raised("bug", f"raised {name_error(error)}"[:300], committed, text, raised_ns)
    if worker.assignment.stderr or worker.assignment.start != m.Start.FIRST:
        with suppress(OSError), open(worker.assignment.stderr or worker.assignment.muted_log, "a") as log:
            log.write(text)
    worker.files.abandon()
    worker.control.report_and_exit(report)


if __name__ == "__main__":
    main()
