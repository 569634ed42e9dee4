"""Real faults at exact moments. A script calls `strike` at each moment; the plan says which fault is due, once."""

import ctypes
import gc
import importlib
import json
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

OUT = Path(os.environ["OUT"])
PLAN = json.loads((OUT / "plan.json").read_text()) if (OUT / "plan.json").exists() else []
RANK = int(os.environ["RANK"])

# The tests start hundreds of workers, which would spend a quarter of their time collecting among torch's modules.
gc.disable()
importlib.import_module("torch._dynamo")
gc.freeze()
gc.enable()
# Accelerate imports DeepSpeed wherever it is installed, which takes every process two seconds.
if "DS_ACCELERATOR" not in os.environ:
    sys.modules.setdefault("deepspeed", None)


def driver():
    from samestep._worker import runtime

    return runtime.current and runtime.current.started_driver


def is_offline():
    """In a replacement's set-up, warm-up or replay."""
    if not driver():
        return False
    return driver().machine.is_catching_up or driver().machine.is_warming_up


def has_fired(index):
    return (OUT / f"fired-{index}").exists()


def strike(moment, step=None):
    if moment == "loop head" and RANK == 0 and str(step) in os.environ.get("AWAIT_PROPOSAL_AT", "").split(","):
        await_proposal()
    for index, fault in enumerate(PLAN):
        if fault["moment"] != moment or fault.get("step", step) != step:
            continue
        if is_offline() != moment.startswith("spare") or ("after" in fault and not has_fired(fault["after"])):
            continue
        if RANK in fault.get("once_waiting", ()) and not has_fired(index):
            threading.Thread(target=tell_when_waiting, args=[index], daemon=True).start()
        if fault["rank"] == RANK and (fault.get("always") or not has_fired(index)):
            while not all((OUT / f"waiting-{index}-{rank}").exists() for rank in fault.get("once_waiting", ())):
                driver().progress.tick()
                time.sleep(0.01)
            (OUT / f"fired-{index}").write_text(json.dumps({"pid": os.getpid(), "time": time.time()}))
            if "with" in fault:
                os.kill(int((OUT / f"pid-{fault['with']}").read_text()), signal.SIGKILL)
            ACTIONS[fault["action"]]()
        if fault["action"] == "move" and RANK == 0 and not (OUT / f"moving-{index}").exists():
            (OUT / f"moving-{index}").touch()
            await_proposal()


def tell_when_waiting(index):
    """So that the fault finds this rank inside a collective, and not on its way there."""
    before = None
    while (activity := driver().activity()) != before or not activity.waiting:
        before = activity
        time.sleep(0.05)
    (OUT / f"waiting-{index}-{RANK}").touch()


def await_proposal():
    """Steps here take milliseconds, so the job would be over before a move or a checkpoint was due."""
    while not (driver().machine.proposals or driver().machine.step_requests or driver().pool.is_aborted):
        driver().progress.tick()
        time.sleep(0.01)


def stop_job():
    os.kill(os.getppid(), signal.SIGTERM)
    while not driver().pool.is_aborted:
        time.sleep(0.01)


def kill_node():
    os.kill(os.getppid(), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def hear_halts_late():
    hear = driver().on_order_arrived

    def hear_late(order):
        if type(order).__name__ == "Halt":
            time.sleep(1)  # as on a busy node
        hear(order)

    driver().on_order_arrived = hear_late


def cut_simulated_nccl():
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError), socket.fromfd(int(name), socket.AF_UNIX, socket.SOCK_STREAM) as sock:
            if "simnccl" in repr([sock.getsockname(), sock.getpeername()]):
                sock.shutdown(socket.SHUT_RDWR)


def break_background_copies():
    from samestep._worker.slot_writer import SlotWriter

    write = SlotWriter._writing

    def write_in_the_foreground_only(*args):
        if threading.current_thread() is not threading.main_thread():
            raise ValueError("planned")
        return write(*args)

    SlotWriter._writing = write_in_the_foreground_only


def fail():
    raise ValueError(f"planned failure on rank {RANK}")


ACTIONS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "kill node": kill_node,
    "crash": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(3),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "stick": lambda: threading.Event().wait(),
    "raise": fail,
    "move": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "stop job": stop_job,
    "hear halts late": hear_halts_late,
    "break background copies": break_background_copies,
    "cut nccl": cut_simulated_nccl,
}


def watch_inner_moments(job):
    """Moments that lie inside samestep, where a script has no line of its own."""
    if "GLOO_TIMEOUT_S" in os.environ:  # stands in for half an hour
        from samestep._worker.collectives.specs import GroupSpec

        GroupSpec.backend_timeout = timedelta(seconds=float(os.environ["GLOO_TIMEOUT_S"]))
    if not PLAN:
        return
    if "LOG_BYTES" in os.environ:  # stands in for a gigabyte of collectives between two steps
        from samestep._worker.collectives import log

        log.LOG_BYTES = int(os.environ["LOG_BYTES"])
    if "CHUNK_BYTES" in os.environ:  # so that a small model has many chunks
        from samestep._snapshots import packing

        packing._HOST_CHUNK_BYTES = int(os.environ["CHUNK_BYTES"])
    from samestep._worker.collectives import nccl
    from samestep._worker.driver import Driver
    from samestep._worker.restoring import Restorer
    from samestep._worker.slot_writer import SlotWriter
    from samestep._worker.transfers import server

    def around(owner, name, before, after=None, only_if=lambda *_: True):
        native = getattr(owner, name)

        def wrapped(*args, **kwargs):
            if only_if(*args):
                strike(before, job.steps_done)
            result = native(*args, **kwargs)
            if after and result is not None:
                strike(after, job.steps_done)
            return result

        setattr(owner, name, wrapped)

    around(Driver, "sum_votes", "before vote", "after vote")
    around(nccl.Communicator, "connect", "connecting")
    around(server._Session, "_send_live", "donating")
    around(Restorer, "install", "spare copying")
    around(Driver, "_rejoin", "rejoining")
    around(Driver, "_report_position", "halting")
    around(SlotWriter, "keep_unsealed", "sending gradients", only_if=lambda _, labels: len(labels) == 3)
    around(SlotWriter, "seal", "overwriting", only_if=is_half_overwritten)


def is_half_overwritten(writer, index, _):
    label = writer.label(index)
    return label and label.is_partial and len(label.chunks) > 8
