"""Runs Slurm's commands."""

import os
import signal
import subprocess
from contextlib import suppress

_TIMEOUT_S = 30.0
# The agent reaps every child, so a status can't be waited for.
_WITH_STATUS = ("/bin/sh", "-c", '"$@"; printf "\\n%d" $?', "sh")
_USERS_DEFAULTS = ("SINFO_", "SQUEUE_", "SCANCEL_", "SCONTROL_")


class CommandFailed(OSError):
    def __init__(self, program: str, slurm_error: str) -> None:
        super().__init__(f"Slurm's {program} failed ({slurm_error})")
        self.is_denied = "Invalid user id" in slurm_error or "permission denied" in slurm_error.lower()


def call(*command: str) -> str:
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_USERS_DEFAULTS)}
    with subprocess.Popen(
        [*_WITH_STATUS, *command],
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise OSError(f"Slurm's {command[0]} did not answer in {_TIMEOUT_S:g} s") from None
    output, _, status = output.rpartition("\n")
    if status != "0":
        cause = (errors.strip() or output.strip() or "it was killed").splitlines()[-1]
        raise CommandFailed(command[0], cause)
    return output
