"""Has no line of ours. Shows what a launcher gave it."""

import json
import os
import signal
import sys
import time
from pathlib import Path

out = Path(os.environ["OUT"])
rank = os.environ["RANK"]
seen = {"environment": dict(os.environ), "argv": sys.argv[1:], "path": sys.path[0], "name": __name__, "file": __file__}
(out / f"seen-{rank}.json").write_text(json.dumps(seen))
sys.stdout.write(f"out of {rank}\n")  # in one write, so that ranks don't cut into each other's lines
sys.stderr.write(f"error of {rank}\n")
if "--fail-once" in sys.argv:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    assert type(dist.group.WORLD) is dist.ProcessGroup
    dist.barrier()
    if rank == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise KeyError("the script's own")
if "--wait" in sys.argv and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    signal.signal(signal.SIGUSR1, lambda *_: (out / f"signalled-{rank}").touch())
    (out / f"waiting-{rank}").touch()
    time.sleep(600)
