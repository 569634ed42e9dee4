"""The active checks: work with a known answer, for a device that is idle."""

import asyncio
import hashlib
import math
import sys
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from samestep._agent.health import commands
from samestep._agent.health.monitor import Monitor
from samestep._agent.health.readings import CheckResult, Gpu
from samestep._agent.health.rules import name_gpu
from samestep._protocol.health import Action, HealthVerdict
from samestep._protocol.phrases import name_exit
from samestep._transport.threads import in_thread

HOST = "the host"
SOURCE = "active"  # the key of these checks among the monitor's unavailable sources
_TIMEOUT_FACTOR = 5  # times a probe's timeout, since importing torch alone can take a minute
_MILLION_A = "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"  # FIPS 180-2, appendix B.3


def _try_host() -> list[CheckResult]:
    """Takes milliseconds and imports nothing, since every node with a spare does this as the job starts."""
    computes = hashlib.sha256(b"a" * 10**6).hexdigest() == _MILLION_A
    computes &= sum(math.sqrt(number * number) / 2 for number in range(4096)) == 4095 * 4096 / 4
    size = 4 << 20
    wrong = sum(size - (bytearray([byte]) * size).count(byte) for byte in (0x55, 0xAA))
    return [
        CheckResult("compute", computes, "a hash and a sum " + ("are right" if computes else "came out wrong")),
        CheckResult("memory", not wrong, f"{wrong} of {size} bytes read back wrong"),
    ]


async def _try_with_torch(monitor: Monitor, gpu: Gpu | None, is_quick: bool) -> list[CheckResult] | None:
    """Uses a process for each device, since a GPU's fault can take the process with it."""
    command = [sys.executable, "-P", "-m", "samestep._agent.health.exercise", "cuda" if gpu else "cpu"]
    if is_quick:
        command.append("quick")
    visible = (gpu.uuid or str(gpu.index)) if gpu else ""
    limit_s = _TIMEOUT_FACTOR * monitor.config.limits.probe_timeout_s
    try:
        done = await commands.run(monitor.start, command, limit_s, {"CUDA_VISIBLE_DEVICES": visible})
    except OSError as error:
        monitor.note_unavailable(SOURCE, f"active checks ({error})")
        return None
    answers = done.last_lines if done.status == 0 else ()
    for line in answers:
        with suppress(msgspec.DecodeError):
            found = msgspec.json.decode(line, type=list[CheckResult] | str)
            if isinstance(found, list):
                return found
            monitor.note_unavailable(SOURCE, f"active checks of GPUs ({found})")
            return None
    what = f"no answer in {limit_s:g} s" if done.status is None else name_exit(done.status)
    return [CheckResult("compute", False, ": ".join([what, *done.last_lines[-1:]]))]


def judge_bandwidth(by_device: dict[str, list[CheckResult]], least_gb_s: float) -> dict[str, list[CheckResult]]:
    """A GPU must also reach half of what the node's best does."""
    best = max((t.gb_s or 0.0 for name, trials in by_device.items() for t in trials if name != HOST), default=0.0)

    def judge(device: str, trial: CheckResult) -> CheckResult:
        least = least_gb_s if device == HOST else max(least_gb_s, best / 2)
        if trial.gb_s is None or trial.gb_s >= least:
            return trial
        return CheckResult(trial.check, False, f"{trial.detail}, where {least:.1f} is the least", trial.gb_s)

    return {device: [judge(device, trial) for trial in trials] for device, trials in by_device.items()}


async def check_devices(monitor: Monitor, gpus: Sequence[Gpu], is_quick: bool) -> dict[str, list[CheckResult]]:
    """Returns the results by device. What fails becomes a verdict, until that device passes."""
    addresses = {HOST: ""} | {name_gpu(gpu.address, gpu.index): gpu.address for gpu in gpus}
    host = asyncio.shield(in_thread(_try_host)) if is_quick else _try_with_torch(monitor, None, is_quick)
    found = await asyncio.gather(host, *(_try_with_torch(monitor, gpu, is_quick) for gpu in gpus))
    tried = {device: trials for device, trials in zip(addresses, found, strict=True) if trials}
    tried = judge_bandwidth(tried, monitor.config.limits.memory_gb_s)
    for device, trials in tried.items():
        verdicts = [
            HealthVerdict(
                monitor.node,
                Action.MOVE if trial.check == "bandwidth" else Action.LEAVE,
                f"{trial.check} check",
                f"{device} failed the {trial.check} check",
                (trial.detail,),
                device,
                addresses[device],
            )
            for trial in trials
            if not trial.ok
        ]
        monitor.update_verdicts(f"trials of {device}", verdicts)
    return tried
