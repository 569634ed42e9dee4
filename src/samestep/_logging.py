"""The debug trace. Each module logs to `logging.getLogger(__name__)`, and every process of a job calls `configure`.

Lines for users are not part of it: those are always printed, and start with "samestep:".
"""

import logging
import os

from samestep._protocol.errors import UsageError

LEVEL_VARIABLE = "SAMESTEP_LOG_LEVEL"
_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING}
_FORMAT = "%(asctime)s.%(msecs)03d %(levelname)s [%(who)s] %(name)s: %(message)s"


def configure(process_name: str = "") -> None:
    """Sends the trace to this process's standard error, whatever the script does with the root logger."""
    name = os.environ.get(LEVEL_VARIABLE, "").strip().lower() or "warning"
    if name not in _LEVELS:
        raise UsageError(f"{LEVEL_VARIABLE} is {name!r}; set it to one of {', '.join(_LEVELS)}")
    logger = logging.getLogger("samestep")
    logger.setLevel(_LEVELS[name])
    if name == "warning" or logger.handlers:
        return
    who = f"{process_name} pid {os.getpid()}".strip()
    # A copy of the descriptor, because a replacement's own output is muted until it has caught up.
    handler = logging.StreamHandler(os.fdopen(os.dup(2), "w"))
    handler.setFormatter(logging.Formatter(_FORMAT, "%H:%M:%S", defaults={"who": who}))
    logger.addHandler(handler)
    logger.propagate = False
