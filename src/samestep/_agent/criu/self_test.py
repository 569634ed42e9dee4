"""The check at start. `criu check` passes on kernels where a restore then fails, so this moves a small process."""

import os
import subprocess
import sys

from samestep._agent.criu import criu
from samestep._protocol.errors import SamestepError
from samestep._worker.transparent import namespaces

_TIMEOUT_S = 120.0


def check() -> None:
    if criu.find() is None:
        named = os.environ.get("SAMESTEP_CRIU")
        lack = f"SAMESTEP_CRIU is {named!r}, which is no program" if named else "there is no `criu` on the PATH"
        raise SamestepError(
            f"--transparent needs CRIU, and {lack}; install CRIU 4 or later, or name it in SAMESTEP_CRIU"
        )
    command = [sys.executable, "-P", "-m", __spec__.name]
    try:
        tried = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_TIMEOUT_S, check=False
        )
    except subprocess.TimeoutExpired:
        raise SamestepError(f"--transparent needs a working CRIU, and {criu.find()} hangs; try another") from None
    if tried.returncode:
        why = (tried.stderr.strip().splitlines() or [f"its trial ended with status {tried.returncode}"])[-1]
        raise SamestepError(f"--transparent needs a working CRIU, but {why}")


def _try(outer_pid: int) -> int:
    namespaces.number_pids_from(outer_pid)
    nothing = subprocess.DEVNULL
    sleeper = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", "import os, signal; os.close(1); signal.pause()"],
        stdin=nothing, stdout=subprocess.PIPE, stderr=nothing, start_new_session=True,
        preexec_fn=namespaces.take_own_clocks,
    )  # fmt: skip
    assert sleeper.stdout
    sleeper.stdout.read()
    try:
        criu.dump(sleeper.pid)
        sleeper.kill()
        sleeper.wait()
        criu.restore({})
    except SamestepError as error:
        print(f"{error}; see `{criu.find()} check`, or try a later CRIU", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    try:
        namespaces.run_as_init(_try)
    except subprocess.SubprocessError:
        sys.exit("no time namespace can be made; use Linux 5.6 or later")
    except (SamestepError, OSError) as error:
        sys.exit(f"it lacks rights: {error}; run as root, and in a container as a privileged one")
